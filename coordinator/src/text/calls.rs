//! Finds tool calls in an answer as it is written. A block that may hold calls is held back until it ends.

use std::sync::Arc;

use serde_json::Value;

use super::chat::Tool;
use super::{Piece, call_shapes};

/// The texts that open and close a block.
const MARKERS: [(&str, &str); 3] =
    [(CallFormat::Fence.opening(), "```"), (CallFormat::Tags.opening(), "</tool_call>"), ("```\n", "```")];

/// How a chat format writes a call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallFormat {
    /// Compact JSON in a fence, as RWKV's has it.
    Fence,
    /// JSON with spaces in `<tool_call>` tags, as Qwen's has it.
    Tags,
}

impl CallFormat {
    pub(super) const fn opening(self) -> &'static str {
        match self {
            Self::Fence => "```json",
            Self::Tags => "<tool_call>",
        }
    }

    /// What stands before and after the arguments of a call of this tool.
    pub(super) fn around_arguments(self, name: &str) -> (String, &'static str) {
        let (opening, name) = (self.opening(), Value::from(name));
        match self {
            Self::Fence => (format!("{opening}\n{{\"name\":{name},\"arguments\":"), "}\n```"),
            Self::Tags => (format!("{opening}\n{{\"name\": {name}, \"arguments\": "), "}\n</tool_call>"),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Call {
    pub(crate) name: String,
    pub(crate) arguments: Value,
}

/// Where calls are looked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Markers {
    /// Only as the chat format writes them. Under a grammar, any other text is an answer.
    Only(CallFormat),
    /// In a fence with or without a language, in `<tool_call>` tags, and in bare JSON that begins the answer.
    Any,
}

pub(crate) struct Calls {
    tools: Arc<[Tool]>,
    markers: Markers,
    /// How many more calls the reply may make.
    remaining: usize,
    place: Place,
    /// The start of what may be an opening marker, or the open block with its marker.
    held: String,
}

enum Place {
    /// The answer has had no text yet, or none since a call.
    Start {
        follows_call: bool,
    },
    Text,
    Block(Block),
}

struct Block {
    /// Both are empty for bare JSON, which ends with its last bracket.
    opening: &'static str,
    closing: &'static str,
    has_begun: bool,
    depth: usize,
    string: InString,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum InString {
    No,
    Yes,
    AfterBackslash,
}

impl Calls {
    /// A block that calls none of these tools is only text.
    pub(crate) fn new(tools: Arc<[Tool]>, markers: Markers, max_calls: usize) -> Self {
        Self { tools, markers, remaining: max_calls, place: Place::Start { follows_call: false }, held: String::new() }
    }

    /// Adds to the piece what is now known to be text or a call.
    pub(super) fn push(&mut self, text: &str, piece: &mut Piece) {
        for letter in text.chars() {
            if self.is_exhausted() {
                return;
            }
            self.push_letter(letter, piece);
        }
    }

    /// Whether the last call that is allowed has been made.
    pub(super) fn is_exhausted(&self) -> bool {
        self.remaining == 0
    }

    /// A block that is whole but for its closing marker still counts.
    pub(super) fn finish(&mut self, piece: &mut Piece) {
        self.close(piece);
    }

    fn push_letter(&mut self, letter: char, piece: &mut Piece) {
        if let Place::Start { follows_call } = self.place {
            if follows_call && letter.is_whitespace() {
                return;
            }
            let is_bare_json = self.markers == Markers::Any && matches!(letter, '{' | '[');
            self.place = if is_bare_json { Place::Block(Block::new("", "")) } else { Place::Text };
        }
        let Place::Block(block) = &mut self.place else { return self.push_text(letter, piece) };

        // Code and prose in a fence are not held back.
        if !block.has_begun && !letter.is_whitespace() && !matches!(letter, '{' | '[') {
            self.close(piece);
            return self.push_text(letter, piece);
        }
        self.held.push(letter);
        block.read(letter);
        if block.has_ended(&self.held) {
            self.close(piece);
        }
    }

    fn push_text(&mut self, letter: char, piece: &mut Piece) {
        let markers = match self.markers {
            Markers::Only(CallFormat::Fence) => &MARKERS[..1],
            Markers::Only(CallFormat::Tags) => &MARKERS[1..2],
            Markers::Any => &MARKERS[..],
        };
        self.held.push(letter);
        while !markers.iter().any(|(opening, _)| opening.starts_with(&self.held)) {
            piece.text.push(self.held.remove(0));
        }
        if let Some((opening, closing)) = markers.iter().find(|(opening, _)| *opening == self.held) {
            self.place = Place::Block(Block::new(opening, closing));
        }
    }

    /// Gives up what was held, as calls or as text.
    fn close(&mut self, piece: &mut Piece) {
        let held = std::mem::take(&mut self.held);
        let calls = match &self.place {
            Place::Block(block) => call_shapes::parse(block.inside(&held), &self.tools),
            _ => None,
        };
        let Some(mut calls) = calls else {
            piece.text += &held;
            self.place = Place::Text;
            return;
        };
        calls.truncate(self.remaining);
        self.remaining -= calls.len();
        piece.calls.append(&mut calls);
        self.place = Place::Start { follows_call: true };
    }
}

impl Block {
    fn new(opening: &'static str, closing: &'static str) -> Self {
        Self { opening, closing, has_begun: false, depth: 0, string: InString::No }
    }

    /// Follows the JSON far enough to tell a marker or a bracket from the same letters in a string.
    fn read(&mut self, letter: char) {
        self.has_begun |= !letter.is_whitespace();
        match (self.string, letter) {
            (InString::No, '"') => self.string = InString::Yes,
            (InString::No, '{' | '[') => self.depth += 1,
            (InString::No, '}' | ']') => self.depth = self.depth.saturating_sub(1),
            (InString::No, _) => {}
            // No string can hold a line break, so a missing quote spoils only its own line.
            (_, '\n') | (InString::Yes, '"') => self.string = InString::No,
            (InString::Yes, '\\') => self.string = InString::AfterBackslash,
            _ => self.string = InString::Yes,
        }
    }

    fn has_ended(&self, held: &str) -> bool {
        if self.closing.is_empty() {
            return self.depth == 0;
        }
        self.has_begun && self.string == InString::No && held.ends_with(self.closing)
    }

    /// The block without its markers. The closing one may have been cut short.
    fn inside<'a>(&self, held: &'a str) -> &'a str {
        let inside = &held[self.opening.len()..];
        (0..=self.closing.len()).rev().find_map(|len| inside.strip_suffix(&self.closing[..len])).unwrap_or(inside)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const JSON: &str = r#"{"name": "f", "arguments": {"x": "é```}\""}}"#;

    fn finder(markers: Markers, max_calls: usize) -> Calls {
        Calls::new([Tool::named("f", json!({}))].into(), markers, max_calls)
    }

    /// The text and the number of calls in an answer, in which `JSON` stands for a call.
    fn split(answer: &str, markers: Markers, max_calls: usize) -> (String, usize) {
        let mut calls = finder(markers, max_calls);
        let mut piece = Piece::default();
        calls.push(&answer.replace("JSON", JSON), &mut piece);
        calls.finish(&mut piece);
        assert!(piece.calls.iter().all(|call| call.arguments == json!({ "x": "é```}\"" })));
        (piece.text.replace(JSON, "JSON"), piece.calls.len())
    }

    #[test]
    fn calls_are_taken_out_whatever_marks_them() {
        for (answer, text, count) in [
            ("See:\n```json\nJSON\n```\n```json\nJSON\n```\nDone `", "See:\nDone `", 2),
            ("```json\nJSON\n``", "", 1),
            ("```json JSON``` and", "and", 1),
            ("```\nJSON\nJSON\n```", "", 2),
            ("So <tool_call>\nJSON\n</tool_call>", "So ", 1),
            ("JSON\n[JSON, JSON]", "", 3),
            ("```sh\nls\n```\n```json\nJSON\n```", "```sh\nls\n```\n", 1),
            ("```json\n{\"a\n```\n```json\nJSON\n```", "```json\n{\"a\n```\n", 1),
        ] {
            assert_eq!(split(answer, Markers::Any, 9), (text.into(), count), "{answer}");
        }
        assert_eq!(split("```json\n[JSON, JSON]\n```\nmore", Markers::Any, 1), (String::new(), 1));
    }

    #[test]
    fn other_blocks_stay_text() {
        for text in ["```json\n[1]\n```\nmore", "```json\n{\"name\": \"f\"\n`", "[a](b) JSON", "<tool_call>no", "{"] {
            assert_eq!(split(text, Markers::Any, 9), (text.into(), 0));
        }
        for text in ["JSON", "```\nJSON\n```", "<tool_call>JSON</tool_call>"] {
            assert_eq!(split(text, Markers::Only(CallFormat::Fence), 9), (text.into(), 0));
        }
    }

    #[test]
    fn code_is_not_held_back() {
        let mut piece = Piece::default();
        finder(Markers::Any, 9).push("```\nlet x", &mut piece);
        assert_eq!(piece.text, "```\nlet x");
    }
}
