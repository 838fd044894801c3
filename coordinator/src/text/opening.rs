//! What a model writes before its answer in a chat: perhaps a thought, and then white space. A request's stops do not
//! apply to it, so only the user's turn can end the reply here.

use super::characters::Characters;
use super::stops::{Found, Stops};

pub(super) const END_OF_THOUGHT: &[u8] = b"</think>";

pub(super) struct Opening {
    end_of_turn: Stops,
    /// Present while the model is thinking.
    thought: Option<Thought>,
    /// Whether the answer may begin with white space other than a line break.
    keeps_spaces: bool,
    /// The bytes that are known to come before the answer.
    len: usize,
}

pub(super) enum Progress {
    GoesOn,
    TurnEnded,
    /// The opening is over, and these bytes came after it.
    Answer(Vec<u8>),
}

impl Opening {
    pub(super) fn new(thinks: bool, keeps_spaces: bool) -> Self {
        Self { end_of_turn: Stops::default(), thought: thinks.then(Thought::new), keeps_spaces, len: 0 }
    }

    pub(super) fn stop_at_end_of_turn(&mut self, end_of_turn: &str) {
        self.end_of_turn.add(end_of_turn);
    }

    pub(super) fn is_thinking(&self) -> bool {
        self.thought.is_some()
    }

    pub(super) fn push(&mut self, token: &[u8], reasoning: &mut String) -> Progress {
        let (bytes, end_of_turn) = self.end_of_turn.push(token);
        let answer = self.pass(bytes, reasoning);
        match end_of_turn {
            None if answer.is_empty() => Progress::GoesOn,
            None => Progress::Answer([answer, self.end_of_turn.flush()].concat()),
            Some(_) if answer.is_empty() => Progress::TurnEnded,
            Some(Found { stop, after }) => Progress::Answer([answer, stop, after].concat()),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn drop_start_of_turn(&mut self, end_of_turn: &str) {
        self.end_of_turn.drop_start_of(end_of_turn.as_bytes());
    }

    /// Gives up what was held back, as reasoning or as the answer. A fragment of the closing tag is neither.
    pub(super) fn finish(&mut self, reasoning: &mut String) -> Vec<u8> {
        let held = self.end_of_turn.flush();
        let answer = self.pass(held, reasoning);
        if let Some(thought) = &mut self.thought {
            thought.characters.finish(reasoning);
        }
        answer
    }

    /// Gives those of the bytes that are the answer.
    fn pass(&mut self, mut bytes: Vec<u8>, reasoning: &mut String) -> Vec<u8> {
        self.len += bytes.len();
        if let Some(thought) = &mut self.thought {
            let Some(after) = thought.push(&bytes, reasoning) else { return Vec::new() };
            self.thought = None;
            bytes = after;
        }
        let is_blank = |byte: &&u8| **byte == b'\n' || (byte.is_ascii_whitespace() && !self.keeps_spaces);
        let answer = bytes.split_off(bytes.iter().take_while(is_blank).count());
        self.len -= answer.len();
        answer
    }
}

/// The prompt may end in `<think`, so a thought may begin with the `>` of its tag.
struct Thought {
    end: Stops,
    tag_is_open: bool,
    at_start: bool,
    characters: Characters,
}

impl Thought {
    fn new() -> Self {
        let end = Stops::new(vec![END_OF_THOUGHT.into()]);
        Self { end, tag_is_open: true, at_start: true, characters: Characters::default() }
    }

    /// Once the thought has ended, gives what came after its closing tag.
    fn push(&mut self, mut bytes: &[u8], reasoning: &mut String) -> Option<Vec<u8>> {
        if self.tag_is_open && !bytes.is_empty() {
            self.tag_is_open = false;
            bytes = bytes.strip_prefix(b">").unwrap_or(bytes);
        }
        let (thought, closing_tag) = self.end.push(bytes);
        let thought = if self.at_start { thought.trim_ascii_start() } else { &thought };
        self.at_start &= thought.is_empty();
        self.characters.push(thought, reasoning);
        let after = closing_tag?.after;
        self.characters.finish(reasoning);
        Some(after)
    }
}
