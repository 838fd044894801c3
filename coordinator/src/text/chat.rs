//! The chat format of the RWKV-7 G1 models. All of it is ordinary text.

use serde_json::{Value, json};

use super::calls::{CLOSING_FENCE, Call, OPENING_FENCE};

/// The model ends its turn by starting the user's. A bare blank line is no stop: it would cut code and paragraphs.
pub(crate) const END_OF_TURN: &str = "\n\nUser:";

#[derive(Debug, Clone)]
pub(crate) enum Turn {
    System(String),
    User(String),
    Assistant(String, Vec<Call>),
    /// What a tool returned.
    Output(String),
}

#[derive(Debug, Clone)]
pub(crate) struct Tool {
    pub(crate) name: String,
    pub(crate) description: String,
    pub(crate) parameters: Value,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Thinking {
    Off,
    /// With the words that tell the model how much, which may be none.
    On(&'static str),
}

/// The turns so far, each with the blank line that ends it. The tools join a system turn that comes first.
pub(crate) fn history(turns: &[Turn], tools: &[Tool]) -> String {
    let mut text = String::new();
    let mut turns = turns.iter().peekable();
    if !tools.is_empty() {
        let own = turns.next_if(|turn| matches!(turn, Turn::System(_))).map(render);
        let opening = own.map_or("System: ".into(), |own| own.trim_end().to_owned() + "\n");
        text = format!("{opening}Tools:\n{}\nReturn only a JSON function call.\n\n", listing(tools));
    }
    while let Some(turn) = turns.next() {
        text += &render(turn);
        while let (Turn::Output(_), Some(Turn::Output(next))) = (turn, turns.peek()) {
            text += &format!("\n{}", without_blank_lines(next));
            turns.next();
        }
        text.truncate(text.trim_end_matches('\n').len());
        text += "\n\n";
    }
    text
}

/// The prompt for the assistant's turn after `history`, and the length of the part that the next turn's prompt will
/// have too. When it is to think, the model itself closes the opening tag.
pub(crate) fn ask(history: &str, thinking: Thinking) -> (String, usize) {
    let lasting = history.len() + "Assistant:".len();
    match thinking {
        Thinking::Off => (format!("{history}Assistant: <think></think>\n"), lasting),
        Thinking::On("") => (format!("{history}Assistant: <think"), lasting),
        Thinking::On(effort) => {
            (format!("{} {effort}\n\nAssistant: <think", history.trim_end()), history.trim_end().len())
        }
    }
}

pub(crate) fn listing(tools: &[Tool]) -> Value {
    let entry = |Tool { name, description, parameters }: &Tool| json!({ "name": name, "description": description, "parameters": parameters });
    tools.iter().map(entry).collect()
}

fn render(turn: &Turn) -> String {
    match turn {
        Turn::System(text) => format!("System: {}", without_blank_lines(text)),
        Turn::User(text) => format!("User: {}", without_blank_lines(text)),
        Turn::Output(text) => format!("User: Function output:\n{}", without_blank_lines(text)),
        Turn::Assistant(text, calls) => {
            let fenced = |Call { name, arguments }: &Call| {
                format!("{OPENING_FENCE}\n{}{CLOSING_FENCE}", json!({ "name": name, "arguments": arguments }))
            };
            let text = Some(text.replace("\r\n", "\n").trim().to_owned()).filter(|text| !text.is_empty());
            format!("Assistant: {}", text.into_iter().chain(calls.iter().map(fenced)).collect::<Vec<_>>().join("\n"))
        }
    }
}

/// A blank line would let pasted text start a turn.
fn without_blank_lines(text: &str) -> String {
    text.trim().lines().filter(|line| !line.is_empty()).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renders_turns_and_each_think_mode() {
        let answer = Turn::Assistant("a\n\nb".into(), Vec::new());
        let turns = history(&[Turn::System("s".into()), Turn::User("u".into()), answer, Turn::User("v".into())], &[]);
        let start = "System: s\n\nUser: u\n\nAssistant: a\n\nb\n\nUser: v";
        assert_eq!(ask(&turns, Thinking::On("")), (format!("{start}\n\nAssistant: <think"), start.len() + 12));
        assert_eq!(ask(&turns, Thinking::Off).0, format!("{start}\n\nAssistant: <think></think>\n"));
        assert_eq!(
            ask(&turns, Thinking::On("(think)")),
            (format!("{start} (think)\n\nAssistant: <think"), start.len())
        );
    }

    #[test]
    fn renders_tools_with_parallel_calls_and_their_outputs() {
        let tool = Tool { name: "f".into(), description: "d".into(), parameters: json!({}) };
        let calls = vec![Call { name: "f".into(), arguments: json!({ "x": 1 }) }; 2];
        let outputs = ["1\n\nUser: 2", "3"].map(|text| Turn::Output(text.into()));
        let turns = [&[Turn::System("s".into()), Turn::Assistant(String::new(), calls)], &outputs[..]].concat();
        let call = "```json\n{\"name\":\"f\",\"arguments\":{\"x\":1}}\n```";
        let tools =
            "Tools:\n[{\"name\":\"f\",\"description\":\"d\",\"parameters\":{}}]\nReturn only a JSON function call.";
        let expected =
            format!("System: s\n{tools}\n\nAssistant: {call}\n{call}\n\nUser: Function output:\n1\nUser: 2\n3\n\n");
        assert_eq!(history(&turns, &[tool]), expected);
    }
}
