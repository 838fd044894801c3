//! The chat format of the RWKV-7 G1 models. All of it is ordinary text.

use serde_json::{Value, json};

use super::{Call, CallFormat};

/// The model ends its turn by starting the user's. A bare blank line is no stop: it would cut code and paragraphs.
pub(crate) const END_OF_TURN: &str = "\n\nUser:";

/// It stands before what a tool returned.
pub(super) const OUTPUT_LABEL: &str = "Function output:";

/// The sentences after the list of tools. The models were trained on both: the author's, which forces a call, and that
/// of the published chat template, which leaves the choice to the model.
const MUST_CALL: &str = "Return only a JSON function call.";
const MAY_CALL: &str = "When using a tool, return only a compact JSON function call in a ```json block, like \
    {\"name\":\"calculator\",\"arguments\":{\"expression\":\"2+2\"}}. The `name` field must be top-level, never inside \
    `arguments`. Do not copy the tool schema into arguments. Otherwise answer normally.";

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Turn {
    System(String),
    User(String),
    Assistant(String, Vec<Call>),
    /// What a tool returned.
    Output(String),
}

impl Turn {
    pub(super) fn uses_tools(&self) -> bool {
        match self {
            Self::System(_) | Self::User(_) => false,
            Self::Assistant(_, calls) => !calls.is_empty(),
            Self::Output(_) => true,
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Tool {
    pub(crate) name: String,
    pub(crate) description: String,
    pub(crate) parameters: Value,
    pub(crate) enforcement: Enforcement,
}

/// How far a grammar holds a tool's arguments to their schema.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Enforcement {
    /// The arguments are any object.
    None,
    /// What cannot be enforced is left out.
    BestEffort,
    /// What cannot be enforced is an error.
    Strict,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Thinking {
    Off,
    /// With the words that tell the model how much, which may be none.
    On(&'static str),
}

/// The prompt for the assistant's turn.
#[derive(Debug, PartialEq)]
pub(crate) struct Question {
    pub(crate) text: String,
    /// The length of the part that the next turn's prompt will have too.
    pub(crate) shared_len: usize,
}

/// The turns so far, each with the blank line that ends it. `tools` is from [`tool_instructions`], or empty. It joins
/// a system turn that comes first.
pub(crate) fn render(turns: &[Turn], tools: &str) -> String {
    let (mut text, turns) = match turns {
        _ if tools.is_empty() => (String::new(), turns),
        [system @ Turn::System(_), rest @ ..] => (format!("{}\n{tools}\n\n", render_turn(system)), rest),
        _ => (format!("System: {tools}\n\n"), turns),
    };
    for turn in turns {
        text += render_turn(turn).trim_end();
        text += "\n\n";
    }
    text
}

/// What tells the model of its tools.
pub(crate) fn tool_instructions(listing: &str, must_call: bool) -> String {
    format!("Tools:\n{listing}\n{}", if must_call { MUST_CALL } else { MAY_CALL })
}

pub(crate) fn listing(tools: &[Tool]) -> String {
    let entry =
        |tool: &Tool| json!({ "name": tool.name, "description": tool.description, "parameters": tool.parameters });
    tools.iter().map(entry).collect::<Value>().to_string()
}

/// Asks for a new answer after `history`. When it is to think, the model itself closes the opening tag.
pub(crate) fn ask(history: &str, thinking: Thinking) -> Question {
    let shared_len = history.len() + "Assistant:".len();
    match thinking {
        Thinking::Off => Question { text: format!("{history}Assistant: <think></think>\n"), shared_len },
        Thinking::On("") => Question { text: format!("{history}Assistant: <think"), shared_len },
        Thinking::On(effort) => {
            let history = history.trim_end();
            Question { text: format!("{history} {effort}\n\nAssistant: <think"), shared_len: history.len() }
        }
    }
}

/// Asks for the rest of an answer. The prompt leaves out any white space at its end, which the model writes itself.
pub(crate) fn ask_to_continue(history: &str, answer: &str) -> Question {
    let mut question = ask(history, Thinking::Off);
    question.text += &within_one_turn(answer);
    question
}

/// What it takes for a turn to begin after a text that ends in these bytes.
pub(crate) fn separator(last: &[u8]) -> &'static str {
    match last {
        [] | [.., b'\n', b'\n'] => "",
        [.., b'\n'] => "\n",
        _ => "\n\n",
    }
}

/// An answer, and then each of its calls in a fence.
pub(super) fn with_calls(text: &str, calls: &[Call]) -> String {
    let mut parts = vec![text.to_owned()];
    parts.retain(|text| !text.is_empty());
    for Call { name, arguments } in calls {
        let (before, after) = CallFormat::Fence.around_arguments(name);
        parts.push(format!("{before}{arguments}{after}"));
    }
    parts.join("\n")
}

fn render_turn(turn: &Turn) -> String {
    match turn {
        Turn::System(text) => format!("System: {}", without_blank_lines(text)),
        Turn::User(text) => format!("User: {}", without_blank_lines(text)),
        Turn::Output(text) => format!("User: {OUTPUT_LABEL}\n{}", without_blank_lines(text)),
        Turn::Assistant(text, calls) => format!("Assistant: {}", with_calls(&within_one_turn(text), calls)),
    }
}

/// A blank line would let pasted text start a turn.
fn without_blank_lines(text: &str) -> String {
    text.trim().lines().filter(|line| !line.is_empty()).collect::<Vec<_>>().join("\n")
}

/// An answer keeps its paragraphs, but loses a blank line that would start a turn.
fn within_one_turn(answer: &str) -> String {
    let mut text = String::new();
    for line in answer.trim().lines() {
        if ["User:", "Assistant:", "System:"].iter().any(|role| line.starts_with(role)) {
            text.truncate(text.trim_end_matches('\n').len());
        }
        if !text.is_empty() {
            text.push('\n');
        }
        text += line;
    }
    text
}

#[cfg(test)]
impl Tool {
    pub(super) fn named(name: &str, parameters: Value) -> Self {
        Self { name: name.into(), description: "d".into(), parameters, enforcement: Enforcement::Strict }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renders_turns_and_each_think_mode() {
        let answer = Turn::Assistant("a\r\n\r\nb\n\n\nUser: c".into(), Vec::new());
        let turns = render(&[Turn::System("s".into()), Turn::User("u".into()), answer, Turn::User("v".into())], "");
        let start = "System: s\n\nUser: u\n\nAssistant: a\n\nb\nUser: c\n\nUser: v";
        let question = |ending: &str, shared_len| Question { text: format!("{start}{ending}"), shared_len };
        assert_eq!(ask(&turns, Thinking::On("")), question("\n\nAssistant: <think", start.len() + 12));
        assert_eq!(ask(&turns, Thinking::Off), question("\n\nAssistant: <think></think>\n", start.len() + 12));
        assert_eq!(ask(&turns, Thinking::On("(think)")), question(" (think)\n\nAssistant: <think", start.len()));
        assert_eq!(ask_to_continue(&turns, "1, "), question("\n\nAssistant: <think></think>\n1,", start.len() + 12));
    }

    #[test]
    fn renders_tools_with_parallel_calls_and_their_outputs() {
        let calls = vec![Call { name: "f".into(), arguments: json!({ "x": 1 }) }; 2];
        let turns = [
            Turn::System("s".into()),
            Turn::Assistant(String::new(), calls),
            Turn::Output("1\n\nUser: 2".into()),
            Turn::Output("3".into()),
        ];
        let call = "```json\n{\"name\":\"f\",\"arguments\":{\"x\":1}}\n```";
        let tools =
            "Tools:\n[{\"name\":\"f\",\"description\":\"d\",\"parameters\":{}}]\nReturn only a JSON function call.";
        let outputs = "User: Function output:\n1\nUser: 2\n\nUser: Function output:\n3\n\n";
        assert_eq!(
            render(&turns, &tool_instructions(&listing(&[Tool::named("f", json!({}))]), true)),
            format!("System: s\n{tools}\n\nAssistant: {call}\n{call}\n\n{outputs}")
        );
    }
}
