//! Finds tool calls in an answer as it is written. A call is a fenced block of JSON with `name` and `arguments`.

use serde_json::Value;

use super::Piece;
use super::stops::Stops;

pub(crate) const OPENING_FENCE: &str = "```json";
/// No string in JSON can hold this line break.
pub(crate) const CLOSING_FENCE: &str = "\n```";

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Call {
    pub(crate) name: String,
    pub(crate) arguments: Value,
}

pub(crate) struct Calls {
    tools: Vec<String>,
    limit: usize,
    found: usize,
    /// The fence that comes next.
    fence: Stops,
    /// What is inside the block that is open.
    block: Option<String>,
    follows_call: bool,
}

impl Calls {
    /// A block that calls none of these tools is only text.
    pub(crate) fn new(tools: Vec<String>, limit: usize) -> Self {
        Self { tools, limit, found: 0, fence: fence(OPENING_FENCE), block: None, follows_call: false }
    }

    /// Takes the calls out of the piece's text. Says whether the last call that is allowed has been made.
    pub(super) fn extract(&mut self, piece: &mut Piece) -> bool {
        let mut rest = Some(std::mem::take(&mut piece.text).into_bytes());
        while let Some(bytes) = rest.filter(|_| self.found < self.limit) {
            let before;
            (before, rest) = self.fence.push(&bytes);
            self.write(&before, piece);
            if rest.is_some() && self.block.is_none() {
                (self.block, self.fence) = (Some(String::new()), fence(CLOSING_FENCE));
            } else if rest.is_some() {
                self.close(CLOSING_FENCE, piece);
            }
        }
        self.found >= self.limit
    }

    /// A block that is whole but for its fence still counts.
    pub(super) fn finish(&mut self, piece: &mut Piece) {
        self.extract(piece);
        let held = self.fence.flush();
        match self.block {
            Some(_) => self.close(&String::from_utf8_lossy(&held), piece),
            None => self.write(&held, piece),
        }
    }

    /// Fences are ASCII, so cutting at them leaves whole characters.
    fn write(&mut self, bytes: &[u8], piece: &mut Piece) {
        let bytes = if self.follows_call { bytes.trim_ascii_start() } else { bytes };
        self.follows_call &= bytes.is_empty();
        *self.block.as_mut().unwrap_or(&mut piece.text) += &String::from_utf8_lossy(bytes);
    }

    fn close(&mut self, closing: &str, piece: &mut Piece) {
        let block = self.block.take().unwrap_or_default();
        self.fence = fence(OPENING_FENCE);
        match self.parse(&block) {
            Some(call) => {
                (self.found, self.follows_call) = (self.found + 1, true);
                piece.calls.push(call);
            }
            None => piece.text += &format!("{OPENING_FENCE}{block}{closing}"),
        }
    }

    fn parse(&self, block: &str) -> Option<Call> {
        let mut call: serde_json::Map<String, Value> = serde_json::from_str(block).ok()?;
        let name = self.tools.iter().find(|name| call.get("name").is_some_and(|called| called == *name))?.clone();
        let arguments = call.remove("arguments").unwrap_or_else(|| Value::Object(Default::default()));
        arguments.is_object().then_some(Call { name, arguments })
    }
}

fn fence(text: &str) -> Stops {
    Stops::new(vec![text.into()])
}

#[cfg(test)]
mod tests {
    use super::*;

    const CALL: &str = "```json\n{\"name\": \"f\", \"arguments\": {\"x\": \"é```\"}}\n```";

    /// The text and the number of calls, when the answer comes one character at a time.
    fn split(answer: &str, limit: usize) -> (String, usize) {
        let (mut calls, mut pieces) = (Calls::new(vec!["f".into()], limit), Vec::new());
        answer.chars().any(|letter| calls.extract(pieces.push_mut(Piece { text: letter.into(), ..Piece::default() })));
        calls.finish(pieces.push_mut(Piece::default()));
        let found: Vec<_> = pieces.iter().flat_map(|piece| &piece.calls).collect();
        assert!(found.iter().all(|call| call.arguments["x"] == "é```"));
        (pieces.iter().map(|piece| piece.text.as_str()).collect(), found.len())
    }

    #[test]
    fn calls_are_taken_out_and_other_blocks_stay() {
        assert_eq!(split(&format!("See:\n{CALL}\n{CALL}\nDone `"), 9), ("See:\nDone `".into(), 2));
        assert_eq!(split(&format!("{CALL}\n{CALL}"), 1), (String::new(), 1));
        assert_eq!(split(&CALL[..CALL.len() - 2], 9), (String::new(), 1));
        for text in [&CALL.replace("\"f\"", "\"g\""), "```json\n[1]\n```\nmore", "```json\n{\"name\": \"f\"\n`"] {
            assert_eq!(split(text, 9), (text.into(), 0));
        }
    }
}
