//! Turns the bytes of generated tokens into the text that a client sees.

use std::ops::Range;

use super::stops::Stops;
use super::{Call, Calls};

pub(super) const END_OF_THOUGHT: &[u8] = b"</think>";

/// What the model is about to write.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Style {
    /// A continuation, which is passed on exactly.
    Plain,
    /// A chat answer, which loses its leading white space.
    Answer,
    /// `>`, a thought, `</think>`, and then an answer.
    Thought,
    /// The same, but the answer loses only the line breaks before it.
    ThoughtThenPlain,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Piece {
    pub(crate) text: String,
    pub(crate) reasoning: String,
    pub(crate) calls: Vec<Call>,
}

pub(crate) struct Reply {
    stops: Stops,
    /// Present while the model is thinking.
    end_of_thought: Option<Stops>,
    tag_is_open: bool,
    keeps_spaces: bool,
    at_start: bool,
    /// The start of a character whose other bytes are still to come.
    partial: Vec<u8>,
    calls: Option<Calls>,
    answer: Range<usize>,
}

impl Reply {
    pub(crate) fn new(style: Style, stops: Vec<String>, calls: Option<Calls>) -> Self {
        let thinks = matches!(style, Style::Thought | Style::ThoughtThenPlain);
        Self {
            stops: Stops::new(stops.into_iter().map(String::into_bytes).collect()),
            end_of_thought: thinks.then(|| Stops::new(vec![END_OF_THOUGHT.into()])),
            tag_is_open: thinks,
            keeps_spaces: style == Style::ThoughtThenPlain,
            at_start: style != Style::Plain,
            partial: Vec::new(),
            calls,
            answer: 0..0,
        }
    }

    /// Adds what a token lets through to `piece`, and says whether it ended the reply.
    pub(crate) fn push(&mut self, token: &[u8], piece: &mut Piece) -> bool {
        let (bytes, after_stop) = self.stops.push(token);
        let earlier = std::mem::take(&mut piece.text);
        self.route(&bytes, piece);
        let has_called = self.calls.as_mut().is_some_and(|calls| calls.extract(piece));
        piece.text = earlier + &piece.text;
        after_stop.is_some() || has_called
    }

    /// Which of the bytes that were pushed are known to be the answer: after any thought, and before any stop.
    pub(crate) fn answer(&self) -> Range<usize> {
        self.answer.clone()
    }

    /// For a reply that is cut short: the start of this stop is no text of its own.
    pub(crate) fn drop_start_of(&mut self, stop: &str) {
        self.stops.drop_start_of(stop.as_bytes());
    }

    /// Adds all that was held back. A character that was cut off becomes U+FFFD.
    pub(crate) fn finish(&mut self, piece: &mut Piece) {
        let (held, earlier) = (self.stops.flush(), std::mem::take(&mut piece.text));
        self.route(&held, piece);
        // What the thought still holds is a fragment of its closing tag, which is no text.
        self.end_part(if self.end_of_thought.is_some() { &mut piece.reasoning } else { &mut piece.text });
        self.calls.iter_mut().for_each(|calls| calls.finish(piece));
        piece.text = earlier + &piece.text;
    }

    fn route(&mut self, mut bytes: &[u8], piece: &mut Piece) {
        self.answer.end += bytes.len();
        let Some(end_of_thought) = &mut self.end_of_thought else { return self.decode(bytes, &mut piece.text) };
        self.answer.start = self.answer.end;
        if !bytes.is_empty() && std::mem::take(&mut self.tag_is_open) {
            bytes = bytes.strip_prefix(b">").unwrap_or(bytes);
        }
        let (thought, answer) = end_of_thought.push(bytes);
        self.decode(&thought, &mut piece.reasoning);
        if let Some(answer) = answer {
            self.end_part(&mut piece.reasoning);
            (self.end_of_thought, self.at_start) = (None, true);
            self.decode(&answer, &mut piece.text);
        }
    }

    fn decode(&mut self, mut bytes: &[u8], text: &mut String) {
        if self.at_start {
            let is_blank = |byte: &&u8| **byte == b'\n' || (byte.is_ascii_whitespace() && !self.keeps_spaces);
            bytes = &bytes[bytes.iter().take_while(is_blank).count()..];
            self.at_start = bytes.is_empty();
            if self.end_of_thought.is_none() {
                self.answer.start = self.answer.end - bytes.len();
            }
        }
        self.partial.extend_from_slice(bytes);
        let tail = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.partial.len() - if unfinished { tail.len() } else { 0 };
        text.push_str(&String::from_utf8_lossy(&self.partial[..whole]));
        self.partial.drain(..whole);
    }

    fn end_part(&mut self, text: &mut String) {
        text.push_str(&String::from_utf8_lossy(&std::mem::take(&mut self.partial)));
    }
}

#[cfg(test)]
mod tests {
    use skein_model::Tokenizer;

    use super::*;
    use crate::text::chat::END_OF_TURN;

    /// The piece that each token gives, then the last piece; and whether a stop ended the reply.
    fn stream<'a>(style: Style, stop: &str, tokens: impl IntoIterator<Item = &'a [u8]>) -> (Vec<Piece>, bool) {
        let (mut reply, mut pieces) = (Reply::new(style, vec![stop.into()], None), Vec::new());
        let stopped = tokens.into_iter().any(|token| reply.push(token, pieces.push_mut(Piece::default())));
        reply.finish(pieces.push_mut(Piece::default()));
        (pieces, stopped)
    }

    fn texts(pieces: &[Piece]) -> Vec<&str> {
        pieces.iter().map(|piece| piece.text.as_str()).collect()
    }

    /// What a client sees when the model writes `text` in World tokens.
    fn answer(text: &str) -> (String, bool) {
        let world = Tokenizer::open("world").unwrap();
        let tokens = world.encode(text.as_bytes()).unwrap();
        let (pieces, stopped) = stream(Style::Answer, END_OF_TURN, tokens.iter().map(|&id| world.piece(id)));
        (texts(&pieces).concat(), stopped)
    }

    #[test]
    fn g1_the_reply_ends_before_the_users_turn() {
        assert_eq!(answer(" Hello.\n\nUser: Hi"), ("Hello.".into(), true));
        assert_eq!(answer("你好。\n\nUser: 再见"), ("你好。".into(), true));
    }

    #[test]
    fn g2_paragraphs_arrive_whole() {
        let text = "The User asked.\n\nUser names are free.\n\nUse";
        assert_eq!(answer(text), (text.into(), false));
    }

    #[test]
    fn g3_a_stop_over_three_tokens_never_shows() {
        let (pieces, stopped) = stream(Style::Plain, "END", [" EN", "d E", "N", "D!"].map(str::as_bytes));
        assert_eq!((texts(&pieces), stopped), (vec![" ", "ENd ", "", "", ""], true));
    }

    #[test]
    fn g7_characters_are_never_split() {
        let world = Tokenizer::open("world").unwrap();
        let tokens = [18815, 3266, 150, 19052, 18777, 18862].map(|id| world.piece(id));
        assert_eq!(texts(&stream(Style::Plain, "END", tokens).0), ["안", "", "녕", "하", "세", "요", ""]);
        assert_eq!(texts(&stream(Style::Plain, "END", tokens[..2].to_vec()).0), ["안", "", "\u{fffd}"]);
        assert_eq!(texts(&stream(Style::Plain, "END", [&b"a\xff"[..], b"\xe4b"]).0), ["a\u{fffd}", "\u{fffd}b", ""]);
    }

    #[test]
    fn a_thought_is_kept_apart_without_its_tags() {
        let parts = |written: &str, size| {
            let (pieces, _) = stream(Style::Thought, END_OF_TURN, written.as_bytes().chunks(size));
            (pieces.iter().map(|piece| piece.reasoning.as_str()).collect::<String>(), texts(&pieces).concat())
        };
        for size in 1..12 {
            assert_eq!(parts(">\n1 < 2 > é</think>\n>Yes\n\nUser:", size), ("1 < 2 > é".into(), ">Yes".into()));
            assert_eq!(parts(">Hm</thi", size), ("Hm".into(), String::new()));
        }
    }
}
