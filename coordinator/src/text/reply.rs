//! Turns the bytes of generated tokens into the text that a client sees.

use std::ops::Range;

use super::characters::Characters;
use super::opening::{Opening, Progress};
use super::stops::Stops;
use super::{Call, Calls};

/// What the model is about to write.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Style {
    /// Text that is passed on exactly.
    Plain,
    /// The rest of a chat answer. The client's part ends in this white space, which the prompt left out.
    Continuation(String),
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
    /// Present until the answer has begun.
    opening: Option<Opening>,
    stops: Stops,
    /// The text with which the model starts the user's turn, unless that takes a special token.
    end_of_turn: Option<String>,
    /// The stop that ended the reply.
    stop: Option<Vec<u8>>,
    /// White space that the client already has, and that the model may be about to write.
    known_space: Vec<u8>,
    characters: Characters,
    calls: Option<Calls>,
    answer: Range<usize>,
}

impl Reply {
    /// It has no stops at first.
    pub(crate) fn new(style: &Style, end_of_turn: Option<&str>, calls: Option<Calls>) -> Self {
        let opening = match style {
            Style::Plain | Style::Continuation(_) => None,
            Style::Answer => Some(Opening::new(false, false)),
            Style::Thought => Some(Opening::new(true, false)),
            Style::ThoughtThenPlain => Some(Opening::new(true, true)),
        };
        let known_space = match style {
            Style::Continuation(space) => space.clone().into_bytes(),
            _ => Vec::new(),
        };
        let characters = Characters::default();
        let end_of_turn = end_of_turn.map(str::to_owned);
        Self { opening, stops: Stops::default(), end_of_turn, stop: None, known_space, characters, calls, answer: 0..0 }
    }

    /// From now on, the answer ends before any of these.
    pub(crate) fn stop_at(&mut self, stops: &[String]) {
        stops.iter().for_each(|stop| self.stops.add(stop));
    }

    /// From now on, the reply ends where the user's turn begins, even in a thought.
    pub(crate) fn stop_at_end_of_turn(&mut self) {
        let Some(end_of_turn) = &self.end_of_turn else { return };
        self.stops.add(end_of_turn);
        if let Some(opening) = &mut self.opening {
            opening.stop_at_end_of_turn(end_of_turn);
        }
    }

    /// Adds what a token lets through to `piece`.
    pub(crate) fn push(&mut self, token: &[u8], piece: &mut Piece) {
        let Some(opening) = &mut self.opening else { return self.push_answer(token, piece) };
        let progress = opening.push(token, &mut piece.reasoning);
        self.answer = opening.len()..opening.len();
        match progress {
            Progress::GoesOn => {}
            Progress::TurnEnded => self.stop = self.end_of_turn.clone().map(Vec::from),
            Progress::Answer(bytes) => {
                self.opening = None;
                self.push_answer(&bytes, piece);
            }
        }
    }

    /// Whether a stop has been written, or the last call that is allowed.
    pub(crate) fn has_ended(&self) -> bool {
        self.stop.is_some() || self.calls.as_ref().is_some_and(Calls::is_exhausted)
    }

    pub(crate) fn stop(&self) -> Option<&[u8]> {
        self.stop.as_deref()
    }

    pub(crate) fn is_thinking(&self) -> bool {
        self.opening.as_ref().is_some_and(Opening::is_thinking)
    }

    /// Which of the bytes that were pushed are known to be the answer: after any thought, and before any stop.
    pub(crate) fn answer(&self) -> Range<usize> {
        self.answer.clone()
    }

    /// For a chat that is cut short: the start of the user's turn is no text of its own.
    pub(crate) fn drop_start_of_turn(&mut self) {
        let Some(end_of_turn) = &self.end_of_turn else { return };
        if let Some(opening) = &mut self.opening {
            opening.drop_start_of_turn(end_of_turn);
        }
        self.stops.drop_start_of(end_of_turn.as_bytes());
    }

    /// Adds all that was held back.
    pub(crate) fn finish(&mut self, piece: &mut Piece) {
        if let Some(mut opening) = self.opening.take() {
            let bytes = opening.finish(&mut piece.reasoning);
            self.answer = opening.len()..opening.len();
            self.push_answer(&bytes, piece);
        }
        let held = self.stops.flush();
        let mut text = self.decode(&held);
        self.characters.finish(&mut text);
        self.write(&text, piece);
        if let Some(calls) = &mut self.calls {
            calls.finish(piece);
        }
    }

    fn push_answer(&mut self, bytes: &[u8], piece: &mut Piece) {
        let (before, found) = self.stops.push(bytes);
        if let Some(found) = found {
            self.stop = Some(found.stop);
        }
        let text = self.decode(&before);
        self.write(&text, piece);
    }

    /// Gives the whole characters that these bytes of the answer complete.
    fn decode(&mut self, bytes: &[u8]) -> String {
        self.answer.end += bytes.len();
        let known = bytes.iter().zip(&self.known_space).take_while(|(byte, space)| byte == space).count();
        if known == bytes.len() {
            self.known_space.drain(..known);
        } else {
            self.known_space.clear();
        }
        let mut text = String::new();
        self.characters.push(&bytes[known..], &mut text);
        text
    }

    fn write(&mut self, text: &str, piece: &mut Piece) {
        match &mut self.calls {
            Some(calls) => calls.push(text, piece),
            None => piece.text += text,
        }
    }
}

#[cfg(test)]
mod tests {
    use skein_model::Tokenizer;

    use super::*;
    use crate::text::chat::END_OF_TURN;

    /// The piece that each token gives, then the last piece; and whether a stop ended the reply.
    fn stream<'a>(style: Style, stop: &str, tokens: impl IntoIterator<Item = &'a [u8]>) -> (Vec<Piece>, bool) {
        let mut reply = Reply::new(&style, Some(END_OF_TURN), None);
        match stop {
            END_OF_TURN => reply.stop_at_end_of_turn(),
            stop => reply.stop_at(&[stop.into()]),
        }
        let mut pieces = Vec::new();
        let stopped = tokens.into_iter().any(|token| {
            reply.push(token, pieces.push_mut(Piece::default()));
            reply.has_ended()
        });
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
    fn the_reply_ends_before_the_users_turn() {
        assert_eq!(answer(" Hello.\n\nUser: Hi"), ("Hello.".into(), true));
        assert_eq!(answer("你好。\n\nUser: 再见"), ("你好。".into(), true));
    }

    #[test]
    fn paragraphs_arrive_whole() {
        let text = "The User asked.\n\nUser names are free.\n\nUse";
        assert_eq!(answer(text), (text.into(), false));
    }

    #[test]
    fn a_stop_over_three_tokens_never_shows() {
        let (pieces, stopped) = stream(Style::Plain, "END", [" EN", "d E", "N", "D!"].map(str::as_bytes));
        assert_eq!((texts(&pieces), stopped), (vec![" ", "ENd ", "", "", ""], true));
    }

    #[test]
    fn characters_are_never_split() {
        let world = Tokenizer::open("world").unwrap();
        let tokens = [18815, 3266, 150, 19052, 18777, 18862].map(|id| world.piece(id));
        assert_eq!(texts(&stream(Style::Plain, "END", tokens).0), ["안", "", "녕", "하", "세", "요", ""]);
        assert_eq!(texts(&stream(Style::Plain, "END", tokens[..2].to_vec()).0), ["안", "", "\u{fffd}"]);
        assert_eq!(texts(&stream(Style::Plain, "END", [&b"a\xff"[..], b"\xe4b"]).0), ["a\u{fffd}", "\u{fffd}b", ""]);
    }

    #[test]
    fn a_continuation_does_not_repeat_the_white_space_that_the_client_has() {
        for (given, written, text) in [(" ", " 4, 5", "4, 5"), ("\n", "\n\nSo", "\nSo"), (" ", "! ", "! ")] {
            let (pieces, _) = stream(Style::Continuation(given.into()), END_OF_TURN, written.as_bytes().chunks(1));
            assert_eq!(texts(&pieces).concat(), text);
        }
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

    #[test]
    fn a_stop_applies_only_to_the_answer_and_the_users_turn_to_all() {
        for (style, written, answer) in [
            (Style::Thought, ">One.\nTwo.</think>\n\nYes\nNo", "Yes"),
            (Style::Thought, ">One.\n\nUser: Hi</think>Yes", ""),
            (Style::Thought, ">One.</think>\n\nUser: Hi", ""),
            (Style::ThoughtThenPlain, ">One.</think>\n Yes\n", " Yes"),
            (Style::Answer, "\n\nUse it\n\nUser:", "Use it"),
        ] {
            for size in 1..=written.len() {
                let mut reply = Reply::new(&style, Some(END_OF_TURN), None);
                reply.stop_at(&["\n".into(), "think".into()]);
                reply.stop_at_end_of_turn();
                let mut piece = Piece::default();
                assert!(written.as_bytes().chunks(size).any(|token| {
                    reply.push(token, &mut piece);
                    reply.has_ended()
                }));
                reply.finish(&mut piece);
                assert_eq!((&*piece.text, &written[reply.answer()]), (answer, answer), "{written:?} by {size}");
            }
        }
    }
}
