//! Checks a chat, and turns it into a prompt.

use std::collections::HashMap;
use std::sync::Arc;

use serde::de::IgnoredAny;
use skein_proto::v1::{self, Effort, Role, ToolChoice};
use tonic::Status;

use super::constraint::{check_schema, must_call, parse_schema};
use super::prompt::{Prompt, pending, tokenizer};
use super::{require, within};
use crate::Limits;
use crate::models::ServedModel;
use crate::states::Loaded;
use crate::text::chat::{self, END_OF_TURN, Enforcement, Thinking, Tool, Turn};
use crate::text::history::{self, History};
use crate::text::template::{Dialogue, Offer, Template, Thoughts};
use crate::text::{Call, Style};

const NO_PARAMETERS: &str = r#"{"type":"object","properties":{},"additionalProperties":false}"#;
const MAX_TOOL_NAME_BYTES: usize = 256;

pub(super) struct Chat {
    state: Option<Arc<Loaded>>,
    history: Turns,
    /// The start of an answer, which the reply continues.
    unfinished: Option<String>,
    has_turns: bool,
    pub(super) thinking: Thinking,
    pub(super) think_budget: Option<usize>,
    /// Those that the model may call now.
    pub(super) tools: Arc<[Tool]>,
    /// A hash of the tools that the model has been told of.
    pub(super) known_tools: Option<String>,
    pub(super) must_call: bool,
    pub(super) max_calls: usize,
    pub(super) stops_at_end_of_turn: bool,
}

/// A chat's whole turns, as they follow its state.
enum Turns {
    /// In RWKV's format.
    Rendered(String),
    ForTemplate(Arc<Template>, Dialogue),
}

impl Chat {
    pub(super) fn check(model: &ServedModel, state: Option<Arc<Loaded>>, chat: v1::Chat) -> Result<Self, Status> {
        Self::check_constrained(model, state, chat, false)
    }

    /// A constraint on the answer also holds the calls to their schemas.
    pub(super) fn check_constrained(
        model: &ServedModel,
        state: Option<Arc<Loaded>>,
        mut chat: v1::Chat,
        has_constraint: bool,
    ) -> Result<Self, Status> {
        within("the number of messages is", chat.messages.len(), model.limits.max_messages, "max-messages")?;
        let messages = std::mem::take(&mut chat.messages).into_iter().enumerate();
        let turns = messages.map(|(index, message)| turn(index, message)).collect::<Result<_, _>>()?;
        let History { turns, unfinished } =
            if model.template.is_some() { History::tidy_answers(turns) } else { History::tidy(turns) };
        let thinking = if unfinished.is_some() { Thinking::Off } else { thinking(model, &chat)? };

        let must_call = must_call(&chat);
        let mut tools = match ToolChoice::try_from(chat.tool_choice).map_err(|_| unknown("tool choice"))? {
            ToolChoice::None => Vec::new(),
            _ => tools(&model.limits, &chat, must_call || has_constraint)?,
        };
        let mut known_tools = state.as_ref().and_then(|state| state.context.tools.clone());
        let mut instructions = String::new();
        if !tools.is_empty() {
            let listing = chat::listing(&tools);
            let hash = Some(blake3::hash(listing.as_bytes()).to_string());
            if hash != known_tools {
                instructions = chat::tool_instructions(&listing, must_call);
                known_tools = hash;
            }
        }
        let has_turns = !turns.is_empty() || unfinished.is_some();
        let history = match &model.template {
            Some(template) => {
                let offer = Offer { tools: &tools, instructions: &instructions };
                let dialogue = template.dialogue(tokenizer(model)?, pending(&state), turns, offer);
                Turns::ForTemplate(template.clone(), dialogue)
            }
            None => {
                let separator = chat::separator(&model.bytes(pending(&state)));
                Turns::Rendered(separator.to_owned() + &chat::render(&turns, &instructions))
            }
        };
        tools.retain(|tool| may_call(&chat, &tool.name));
        require(!(must_call && tools.is_empty()), "the chat requires a call, but has no such tool")?;

        Ok(Self {
            history,
            state,
            has_turns,
            unfinished,
            thinking,
            think_budget: chat.think_budget.filter(|_| thinking != Thinking::Off).map(|budget| budget as usize),
            tools: tools.into(),
            known_tools,
            must_call,
            max_calls: if chat.single_call { 1 } else { usize::MAX },
            stops_at_end_of_turn: !chat.ignore_end_of_turn,
        })
    }

    pub(super) fn has_strict_tool(&self) -> bool {
        self.tools.iter().any(|tool| tool.enforcement == Enforcement::Strict)
    }

    /// The text with which the model ends its turn or starts the user's, unless that takes a special token.
    pub(super) fn end_of_turn(&self) -> Option<&str> {
        match &self.history {
            Turns::Rendered(_) => Some(END_OF_TURN),
            Turns::ForTemplate(template, dialogue) => template.end_text(dialogue),
        }
    }

    /// The prompt for the assistant's turn.
    pub(super) fn ask(&self, model: &ServedModel) -> Result<Prompt, Status> {
        require(self.has_turns, "a chat needs a message that is not empty")?;
        let question = match (&self.history, &self.unfinished) {
            (Turns::Rendered(history), Some(answer)) => chat::ask_to_continue(history, answer),
            (Turns::Rendered(history), None) => chat::ask(history, self.thinking),
            (Turns::ForTemplate(template, dialogue), Some(answer)) => {
                template.ask_to_continue(dialogue, answer).map_err(refused)?
            }
            (Turns::ForTemplate(template, dialogue), None) => template.ask(dialogue, self.thinking).map_err(refused)?,
        };
        // The last token is always run, for its logits.
        let unshared_len = (question.text.len() - question.shared_len).max(1);
        Ok(self.prompt(model, question.text)?.with_checkpoint_before(model, unshared_len))
    }

    /// What the model writes after that prompt. A constrained answer keeps its leading spaces.
    pub(super) fn style(&self, has_constraint: bool) -> Style {
        match (&self.unfinished, self.thinking) {
            (None, Thinking::On(_)) if has_constraint => Style::ThoughtThenPlain,
            (None, Thinking::On(_)) => Style::Thought,
            _ if has_constraint => Style::Plain,
            (Some(answer), _) => Style::Continuation(answer[answer.trim_end().len()..].to_owned()),
            (None, Thinking::Off) => Style::Answer,
        }
    }

    /// The turns so far, and the text and calls of a reply to them if there is one.
    pub(super) fn transcript(&self, model: &ServedModel, reply: Option<(String, Vec<Call>)>) -> Result<Prompt, Status> {
        let mut answer = None;
        if self.unfinished.is_some() || reply.is_some() {
            let (rest, calls) = reply.unwrap_or_default();
            answer = Some(Turn::Assistant(self.unfinished.clone().unwrap_or_default() + &rest, calls));
        }
        let text = match &self.history {
            Turns::Rendered(history) => history.clone() + &chat::render(answer.as_slice(), ""),
            Turns::ForTemplate(template, dialogue) => template.transcript(dialogue, answer).map_err(refused)?,
        };
        self.prompt(model, text)
    }

    fn prompt(&self, model: &ServedModel, text: String) -> Result<Prompt, Status> {
        match &self.history {
            Turns::Rendered(_) => Prompt::from_text(model, self.state.clone(), text.into()),
            Turns::ForTemplate(template, _) => Prompt::from_marked(model, self.state.clone(), template, &text),
        }
    }
}

fn refused(cause: String) -> Status {
    Status::invalid_argument(format!("the model's chat template cannot render this chat: {cause}"))
}

fn thinking(model: &ServedModel, chat: &v1::Chat) -> Result<Thinking, Status> {
    let words = match Effort::try_from(chat.effort).map_err(|_| unknown("effort"))? {
        Effort::Unspecified => "",
        Effort::Low => "(think a bit)",
        Effort::Medium => "(think)",
        Effort::High => "(think a lot)",
    };
    let thoughts = model.template.as_ref().map_or(Thoughts::OnRequest, |template| template.thoughts());
    let thinks = match (thoughts, chat.think_budget) {
        (Thoughts::Never, _) => false,
        (_, Some(budget)) => budget > 0,
        (Thoughts::Always, None) => true,
        (Thoughts::OnRequest, None) => chat.think || !words.is_empty(),
    };
    // The built-in model was not trained on those words, and would take them for a part of the question.
    let words = if model.checkpoint.is_built_in() { "" } else { words };
    Ok(if thinks { Thinking::On(words) } else { Thinking::Off })
}

fn unknown(what: &str) -> Status {
    Status::invalid_argument(format!("the chat's {what} is not a known one"))
}

fn turn(index: usize, message: v1::ChatMessage) -> Result<Turn, Status> {
    let wrong = |fault: &str| Err(Status::invalid_argument(format!("message {index} {fault}")));
    let call = |call: v1::ToolCall| Call { name: call.name, arguments: history::arguments(call.arguments) };
    match (message.role(), message.content) {
        (Role::Assistant, text) => Ok(Turn::Assistant(text, message.tool_calls.into_iter().map(call).collect())),
        (Role::Unspecified, _) => wrong("has no known role"),
        _ if !message.tool_calls.is_empty() => wrong("has tool calls, but is not the assistant's"),
        (Role::System, text) => Ok(Turn::System(text)),
        (Role::User, text) => Ok(Turn::User(text)),
        (Role::Tool, text) => Ok(Turn::Output(text)),
    }
}

fn may_call(chat: &v1::Chat, tool: &str) -> bool {
    chat.tool_name.is_empty() || chat.tool_name == tool
}

/// The limits on schemas are for those that are compiled. A tool that is not strict, and is past them, is only listed.
fn tools(limits: &Limits, chat: &v1::Chat, enforces_all: bool) -> Result<Vec<Tool>, Status> {
    let is_strict = |tool: &v1::Tool| tool.strict && may_call(chat, &tool.name);
    let mut bytes = chat.tools.iter().filter(|tool| is_strict(tool)).map(|tool| tool.parameters.len()).sum();
    within("the size of the strict tools' schemas in bytes is", bytes, limits.max_schema_bytes, "max-schema-bytes")?;

    let mut by_name = HashMap::new();
    let mut tools = Vec::new();
    for tool in &chat.tools {
        let v1::Tool { name, description, parameters: text, .. } = tool;
        if !(1..=MAX_TOOL_NAME_BYTES).contains(&name.len()) {
            return Err(Status::invalid_argument(format!("a tool's name has 1 to {MAX_TOOL_NAME_BYTES} bytes")));
        }
        if let Some(earlier) = by_name.insert(name, tool) {
            require(earlier == tool, &format!("two tools are named {name:?}"))?;
            continue;
        }
        let named = |status: Status| Status::invalid_argument(format!("tool {name:?}: {}", status.message()));
        let parameters = match parse_schema(if text.is_empty() { NO_PARAMETERS } else { text }) {
            // It is JSON, but too deep for a tree.
            Err(_) if !is_strict(tool) && text.starts_with('{') && serde_json::from_str::<IgnoredAny>(text).is_ok() => {
                serde_json::json!({ "type": "object" })
            }
            parsed => parsed.map_err(named)?,
        };

        let mut enforcement = Enforcement::None;
        if is_strict(tool) {
            check_schema(limits, &parameters).map_err(named)?;
            enforcement = Enforcement::Strict;
        } else if enforces_all
            && may_call(chat, name)
            && bytes + text.len() <= limits.max_schema_bytes
            && check_schema(limits, &parameters).is_ok()
        {
            bytes += text.len();
            enforcement = Enforcement::BestEffort;
        }
        tools.push(Tool { name: name.clone(), description: description.clone(), parameters, enforcement });
    }
    Ok(tools)
}
