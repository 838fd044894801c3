//! Checks a chat, and turns it into a prompt.

use std::sync::Arc;

use serde_json::Value;
use skein_proto::v1::{self, Effort, Role, ToolChoice};
use tonic::Status;

use super::prompt::{Prompt, pending};
use super::validate::schema;
use super::{require, within};
use crate::Config;
use crate::states::Loaded;
use crate::text::Call;
use crate::text::chat::{self, Thinking, Tool, Turn};

const NO_PARAMETERS: &str = r#"{"type":"object","properties":{},"additionalProperties":false}"#;

#[derive(Clone)]
pub(super) struct Chat {
    state: Option<Arc<Loaded>>,
    /// Its turns, as they follow that state.
    history: String,
    is_question: bool,
    pub(super) thinking: Thinking,
    pub(super) think_budget: Option<usize>,
    /// Those that the model may call now.
    pub(super) tools: Vec<Tool>,
    /// A hash of the tools that the model has been told of.
    pub(super) known_tools: Option<String>,
    pub(super) must_call: bool,
    pub(super) is_strict: bool,
    pub(super) max_calls: usize,
}

impl Chat {
    pub(super) fn check(config: &Config, state: Option<Arc<Loaded>>, chat: v1::Chat) -> Result<Self, Status> {
        within("the number of messages is", chat.messages.len(), config.limits.max_messages, "max-messages")?;
        let known = |what: &str| Status::invalid_argument(format!("the chat's {what} is not a known one"));
        let choice = ToolChoice::try_from(chat.tool_choice).map_err(|_| known("tool choice"))?;
        let effort = match Effort::try_from(chat.effort).map_err(|_| known("effort"))? {
            Effort::Unspecified => "",
            Effort::Low => "(think a bit)",
            Effort::Medium => "(think)",
            Effort::High => "(think a lot)",
        };
        let thinks = chat.think_budget.map_or(chat.think || !effort.is_empty(), |budget| budget > 0);
        let must_call = choice == ToolChoice::Required || !chat.tool_name.is_empty();

        let mut tools = if choice == ToolChoice::None { Vec::new() } else { tools(config, &chat.tools)? };
        let turns: Vec<_> = chat.messages.into_iter().enumerate().map(turn).collect::<Result<_, _>>()?;
        let told = state.as_ref().and_then(|state| state.context.tools.clone());
        let listed =
            (!tools.is_empty()).then(|| blake3::hash(chat::listing(&tools).to_string().as_bytes()).to_string());
        let history =
            separator(config, &state).to_owned() + &chat::history(&turns, if listed == told { &[] } else { &tools });

        tools.retain(|tool| chat.tool_name.is_empty() || tool.name == chat.tool_name);
        require(!(must_call && tools.is_empty()), "the chat requires a call, but has no such tool")?;
        Ok(Self {
            state,
            history,
            is_question: turns.last().is_some_and(|turn| match turn {
                Turn::User(text) => !text.trim().is_empty(),
                other => matches!(other, Turn::Output(_)),
            }),
            thinking: if thinks { Thinking::On(effort) } else { Thinking::Off },
            think_budget: chat.think_budget.filter(|_| thinks).map(|budget| budget as usize),
            is_strict: !tools.is_empty() && chat.tools.iter().any(|tool| tool.strict),
            tools,
            known_tools: listed.or(told),
            must_call,
            max_calls: if chat.single_call { 1 } else { usize::MAX },
        })
    }

    /// The prompt for the assistant's next turn.
    pub(super) fn ask(&self, config: &Config) -> Result<Prompt, Status> {
        require(self.is_question, "a chat must end with a message from the user that is not empty, or with a tool's")?;
        let (text, lasting) = chat::ask(&self.history, self.thinking);
        let passing = text.len() - lasting;
        Ok(Prompt::from_text(config, self.state.clone(), text.into())?.ending_in(config, passing))
    }

    /// The turns so far, and perhaps one more.
    pub(super) fn transcript(&self, config: &Config, next: Option<Turn>) -> Result<Prompt, Status> {
        let text = self.history.clone() + &chat::history(next.as_slice(), &[]);
        Prompt::from_text(config, self.state.clone(), text.into())
    }
}

/// What it takes for a turn to begin after the state's text.
fn separator(config: &Config, state: &Option<Arc<Loaded>>) -> &'static str {
    match config.bytes(pending(state))[..] {
        [] | [.., b'\n', b'\n'] => "",
        [.., b'\n'] => "\n",
        _ => "\n\n",
    }
}

fn turn((index, message): (usize, v1::ChatMessage)) -> Result<Turn, Status> {
    let wrong = |fault: &str| Status::invalid_argument(format!("message {index} {fault}"));
    let call = |v1::ToolCall { name, arguments, .. }| {
        let arguments = serde_json::from_str(if arguments.trim().is_empty() { "{}" } else { &arguments });
        let arguments =
            arguments.map_err(|error| wrong(&format!("has a call whose arguments are not JSON: {error}")))?;
        Ok::<_, Status>(Call { name, arguments })
    };
    match (message.role(), message.content) {
        (Role::Assistant, text) => {
            Ok(Turn::Assistant(text, message.tool_calls.into_iter().map(call).collect::<Result<_, _>>()?))
        }
        (Role::Unspecified, _) => Err(wrong("has no known role")),
        _ if !message.tool_calls.is_empty() => Err(wrong("has tool calls, but is not the assistant's")),
        (Role::System, text) => Ok(Turn::System(text)),
        (Role::User, text) => Ok(Turn::User(text)),
        (Role::Tool, text) => Ok(Turn::Output(text)),
    }
}

fn tools(config: &Config, asked: &[v1::Tool]) -> Result<Vec<Tool>, Status> {
    let bytes = asked.iter().map(|tool| tool.name.len() + tool.parameters.len()).sum();
    within("the size of the tools' schemas in bytes is", bytes, config.limits.max_schema_bytes, "max-schema-bytes")?;
    let mut names = std::collections::HashSet::new();
    let check = |v1::Tool { name, description, parameters, .. }: &v1::Tool| {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
        require(
            is_plain && (1..=64).contains(&name.len()),
            "a tool's name has 1 to 64 letters, digits, `_`, `-` and `.`",
        )?;
        require(names.insert(name.clone()), &format!("two tools are named {name:?}"))?;
        let parameters: Value = schema(config, if parameters.is_empty() { NO_PARAMETERS } else { parameters })
            .map_err(|status| Status::invalid_argument(format!("tool {name:?}: {}", status.message())))?;
        Ok(Tool { name: name.clone(), description: description.clone(), parameters })
    };
    asked.iter().map(check).collect()
}
