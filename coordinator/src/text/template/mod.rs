//! A chat format that is given as a template, as Hugging Face's models have one. What it renders is text with marks,
//! which stand for special tokens.

mod borders;
mod jinja;
mod layout;
mod marks;
mod runner;
#[cfg(test)]
mod tests;
mod tojson;

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use skein_model::{ChatConfig, Tokenizer};

use super::CallFormat;
use super::chat::{self, Question, Thinking, Tool, Turn};
use borders::Borders;
use jinja::Jinja;
use layout::Layout;
pub(crate) use layout::Thoughts;
pub(crate) use marks::{MARK_BYTES, is_mark};
use marks::{Marks, PLACEHOLDER};

pub(crate) struct Template {
    renderer: Renderer,
    layout: Layout,
}

/// A chat, ready to be rendered.
pub(crate) struct Dialogue {
    start: Start,
    messages: Vec<Value>,
    /// Null if there are none, or if the messages tell of them.
    tools: Value,
    /// Whether the template gets tools, calls or their results.
    has_tools: bool,
}

enum Start {
    Fresh,
    /// A state holds earlier turns, so the template's preamble is left out.
    AfterTurns,
    /// A state holds other text, or lacks the tools or a system message. The preamble follows it, after this separator.
    AfterText(String),
}

/// A request's tools.
pub(crate) struct Offer<'a> {
    pub(crate) tools: &'a [Tool],
    /// What RWKV's format would say of them. It is empty if the model has been told of them already.
    pub(crate) instructions: &'a str,
}

struct Renderer {
    jinja: Jinja,
    marks: Marks,
    /// Variables such as `bos_token`.
    named_tokens: Map<String, Value>,
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    /// The text ends with the last message's turn.
    Turn,
    /// It goes on to start the assistant's.
    Question { thinks: bool },
}

impl Template {
    /// `special_tokens` is from [`special_tokens`].
    pub(crate) fn new(
        source: &str,
        config: &ChatConfig,
        special_tokens: &BTreeMap<String, u32>,
    ) -> Result<Self, String> {
        let texts = Vec::from_iter(config.named_tokens.values().map(String::as_str).chain([source]));
        let marks = Marks::new(special_tokens, &texts)?;
        let source = marks.mark(source);
        let named_tokens = config.named_tokens.iter().map(|(name, token)| (name.clone(), marks.mark(token).into()));
        let renderer = Renderer { jinja: Jinja::compile(&source)?, named_tokens: named_tokens.collect(), marks };

        let chat = ["user", "assistant", "user"].map(placeholder);
        let sample = renderer.render(&chat, Value::Null, Ending::Question { thinks: false })?;
        if let Some(name) = special_tokens.keys().find(|name| sample.contains(*name)) {
            return Err(format!("it puts the special token {name:?} together from parts; write that name whole"));
        }
        Ok(Self { layout: Layout::probe(&renderer, &source)?, renderer })
    }

    pub(crate) fn marks(&self) -> &Marks {
        &self.renderer.marks
    }

    pub(crate) fn end_token(&self) -> Option<u32> {
        self.layout.plain.end_token
    }

    pub(crate) fn end_text(&self, dialogue: &Dialogue) -> Option<&str> {
        self.borders(dialogue.has_tools).end_text.as_deref()
    }

    pub(crate) fn call_format(&self) -> CallFormat {
        self.layout.calls.unwrap_or(CallFormat::Fence)
    }

    pub(crate) fn thoughts(&self) -> Thoughts {
        self.layout.thoughts
    }

    /// `before` is the last few tokens of the state that the chat follows.
    pub(crate) fn dialogue(
        &self,
        tokenizer: &Tokenizer,
        before: &[u32],
        mut turns: Vec<Turn>,
        offer: Offer,
    ) -> Dialogue {
        let last = Vec::from_iter(before.iter().flat_map(|&id| match self.marks().of_id(id) {
            Some(mark) => mark.to_string().into_bytes(),
            None if tokenizer.piece(id).is_empty() => char::REPLACEMENT_CHARACTER.to_string().into_bytes(),
            None => tokenizer.piece(id).to_vec(),
        }));
        let has_tools = self.layout.calls.is_some() && (!offer.tools.is_empty() || turns.iter().any(Turn::uses_tools));
        let borders = self.borders(has_tools);
        // Some templates move every system message into their preamble.
        let needs_preamble = !offer.instructions.is_empty() || turns.iter().any(|turn| matches!(turn, Turn::System(_)));
        let start = if before.is_empty() {
            Start::Fresh
        } else if !borders.ends_turn(&String::from_utf8_lossy(&last)) {
            Start::AfterText(chat::separator(&last).into())
        } else if needs_preamble {
            Start::AfterText(borders.between_turns().into())
        } else {
            Start::AfterTurns
        };

        let mut tools = Value::Null;
        if self.layout.calls.is_some() && !offer.tools.is_empty() {
            tools = self.harmless(offer.tools.iter().map(describe).collect());
        } else if !offer.instructions.is_empty() {
            match turns.first_mut() {
                Some(Turn::System(text)) => *text += &format!("\n{}", offer.instructions),
                _ => turns.insert(0, Turn::System(offer.instructions.to_owned())),
            }
        }
        Dialogue { start, messages: turns.iter().map(|turn| self.message(turn)).collect(), tools, has_tools }
    }

    /// Asks for a new answer. If that is to begin with a thought, the prompt opens it.
    pub(crate) fn ask(&self, dialogue: &Dialogue, thinking: Thinking) -> Result<Question, String> {
        let thinks = thinking != Thinking::Off;
        let mut text = self.render(dialogue, &[], Ending::Question { thinks })?;
        // RWKV's templates leave the `>` of a tag to the model.
        text += match (thinks, has_open_thought(&text)) {
            (true, true) => "",
            (true, false) => "<think>\n",
            (false, true) if text.ends_with("<think") => "></think>\n",
            (false, true) => "</think>\n\n",
            (false, false) if text.ends_with("</think") => ">\n",
            (false, false) => "",
        };
        Ok(self.question(dialogue, text))
    }

    /// Asks for the rest of an answer. The prompt leaves out any white space at its end, which the model writes itself.
    pub(crate) fn ask_to_continue(&self, dialogue: &Dialogue, answer: &str) -> Result<Question, String> {
        let content = format!("{}{PLACEHOLDER}", self.harmless_text(answer.trim_end()));
        let text = self.render(dialogue, &[json!({ "role": "assistant", "content": content })], Ending::Turn)?;
        let (text, _) = text.split_once(PLACEHOLDER).ok_or("it drops the answer that is to be continued")?;
        Ok(self.question(dialogue, text.to_owned()))
    }

    /// The turns so far and any answer to them, as a longer chat would begin.
    pub(crate) fn transcript(&self, dialogue: &Dialogue, answer: Option<Turn>) -> Result<String, String> {
        let mut more = Vec::from_iter(answer.map(|answer| self.message(&answer)));
        let last_role = more.last().or(dialogue.messages.last()).and_then(|message| message["role"].as_str());
        if last_role.is_none() && dialogue.tools.is_null() {
            return Ok(String::new());
        }
        // Some templates write the last answer in another way than earlier ones, so a user's turn is put after it.
        if !matches!(last_role, Some("user" | "tool")) {
            more.push(placeholder("user"));
            if let Ok(text) = self.render(dialogue, &more, Ending::Turn)
                && let Some((text, _)) = text.split_once(PLACEHOLDER)
                && let Some(text) = text.strip_suffix(&self.borders(dialogue.has_tools).before_user)
            {
                return Ok(text.to_owned());
            }
            more.pop();
        }
        self.render(dialogue, &more, Ending::Turn)
    }

    fn question(&self, dialogue: &Dialogue, text: String) -> Question {
        let next = self.render(dialogue, &["assistant", "user"].map(placeholder), Ending::Turn).unwrap_or_default();
        Question { shared_len: common_prefix(&text, &next).len(), text }
    }

    /// Renders the dialogue and more messages, as they follow its state.
    fn render(&self, dialogue: &Dialogue, more: &[Value], ending: Ending) -> Result<String, String> {
        let messages = [&dialogue.messages, more].concat();
        let render = |messages: &[Value]| self.renderer.render(messages, dialogue.tools.clone(), ending);
        let borders = self.borders(dialogue.has_tools);
        match &dialogue.start {
            Start::Fresh => render(&messages),
            Start::AfterText(separator) => {
                let text = render(&messages)?;
                let opening = self.renderer.named_tokens.get("bos_token").and_then(Value::as_str);
                // A token that opens a text may open each turn as well.
                let opening = opening.filter(|&opening| !borders.before_user.starts_with(opening));
                Ok(format!("{separator}{}", text.strip_prefix(opening.unwrap_or_default()).unwrap_or(&text)))
            }
            // Stand-ins for the state's turns are rendered too, and cut off again.
            Start::AfterTurns => {
                let (earlier, closing) = if messages.first().is_some_and(|message| message["role"] == "assistant") {
                    (vec![placeholder("user")], &borders.after_user)
                } else {
                    let question = json!({ "role": "user", "content": "?" });
                    (vec![question, placeholder("assistant")], &borders.after_answer)
                };
                let text = render(&[earlier, messages].concat())?;
                let (_, text) = text.split_once(PLACEHOLDER).ok_or("it drops earlier turns")?;
                Ok(text[common_prefix(text, closing).len()..].to_owned())
            }
        }
    }

    /// A template with no place for tools gets calls and their results as text, in the words of RWKV's format.
    fn message(&self, turn: &Turn) -> Value {
        let knows_tools = self.layout.calls.is_some();
        self.harmless(match turn {
            Turn::System(text) => json!({ "role": "system", "content": text }),
            Turn::User(text) => json!({ "role": "user", "content": text }),
            Turn::Assistant(text, calls) if knows_tools && !calls.is_empty() => {
                let calls = calls.iter().map(
                    |call| json!({ "type": "function", "function": { "name": call.name, "arguments": call.arguments } }),
                );
                json!({ "role": "assistant", "content": text, "tool_calls": Value::from_iter(calls) })
            }
            Turn::Assistant(text, calls) => json!({ "role": "assistant", "content": chat::with_calls(text, calls) }),
            Turn::Output(text) if knows_tools => json!({ "role": "tool", "content": text }),
            Turn::Output(text) => json!({ "role": "user", "content": format!("{}\n{text}", chat::OUTPUT_LABEL) }),
        })
    }

    /// Every text of a request passes through here, so that none becomes a special token or starts a turn.
    fn harmless(&self, value: Value) -> Value {
        match value {
            Value::String(text) => self.harmless_text(&text).into(),
            Value::Array(items) => items.into_iter().map(|item| self.harmless(item)).collect(),
            Value::Object(fields) => {
                fields.into_iter().map(|(key, value)| (self.harmless_text(&key), self.harmless(value))).collect()
            }
            other => other,
        }
    }

    fn harmless_text(&self, text: &str) -> String {
        let text = self.layout.plain.within_one_turn(marks::cleared(text));
        self.layout.with_tools.within_one_turn(text)
    }

    fn borders(&self, has_tools: bool) -> &Borders {
        if has_tools { &self.layout.with_tools } else { &self.layout.plain }
    }
}

impl Renderer {
    fn render(&self, messages: &[Value], tools: Value, ending: Ending) -> Result<String, String> {
        let thinks = ending == Ending::Question { thinks: true };
        let mut variables = self.named_tokens.clone();
        variables.extend(
            [
                ("messages", Value::from(messages)),
                ("tools", tools),
                ("documents", Value::Null),
                ("add_generation_prompt", Value::from(ending != Ending::Turn)),
                ("enable_thinking", Value::from(thinks)),
                ("thinking", Value::from(thinks)),
            ]
            .map(|(name, value)| (name.to_owned(), value)),
        );
        self.jinja.render(variables.into()).map_err(|cause| self.marks.spell(&cause))
    }
}

/// The ids of a model's special tokens, by name. Only an id with no text is one.
pub(crate) fn special_tokens(config: &ChatConfig, tokenizer: &Tokenizer, vocab: usize) -> BTreeMap<String, u32> {
    let mut tokens = config.special_tokens.clone();
    tokens.extend(tokenizer.special_tokens().clone());
    tokens.retain(|name, &mut id| !name.is_empty() && (id as usize) < vocab && tokenizer.piece(id).is_empty());
    tokens
}

fn describe(tool: &Tool) -> Value {
    let mut function = Map::from_iter([("name".to_owned(), Value::from(&*tool.name))]);
    if !tool.description.is_empty() {
        function.insert("description".into(), tool.description.clone().into());
    }
    function.insert("parameters".into(), tool.parameters.clone());
    json!({ "type": "function", "function": function })
}

fn placeholder(role: &str) -> Value {
    json!({ "role": role, "content": PLACEHOLDER })
}

fn has_open_thought(prompt: &str) -> bool {
    prompt.trim_end().ends_with("<think>") || prompt.ends_with("<think")
}

fn common_prefix<'a>(text: &'a str, other: &str) -> &'a str {
    let len = text.bytes().zip(other.bytes()).take_while(|(ours, theirs)| ours == theirs).count();
    &text[..text.floor_char_boundary(len)]
}
