//! Turns the bytes of generated tokens into the text that a client sees.

use std::ops::Range;

use super::characters::Characters;
use super::chat::END_OF_TURN;
use super::opening::{Opening, Progress};
use super::stops::Stops;
use super::{Call, Calls};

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
    /// Present until the answer has begun.
    opening: Option<Opening>,
    stops: Stops,
    characters: Characters,
    calls: Option<Calls>,
    answer: Range<usize>,
}

impl Reply {
    pub(crate) fn new(style: Style, stops: Vec<String>, calls: Option<Calls>) -> Self {
        let opening = || Opening::new(style != Style::Answer, style == Style::ThoughtThenPlain);
        Self {
            opening: (style != Style::Plain).then(opening),
            stops: Stops::new(stops.into_iter().map(String::into_bytes).collect()),
            characters: Characters::default(),
            calls,
            answer: 0..0,
        }
    }

    /// Adds what a token lets through to `piece`, and says whether it ended the reply.
    pub(crate) fn push(&mut self, token: &[u8], piece: &mut Piece) -> bool {
        let Some(opening) = &mut self.opening else { return self.push_answer(token, piece) };
        let progress = opening.push(token, &mut piece.reasoning);
        self.answer = opening.len()..opening.len();
        match progress {
            Progress::GoesOn => false,
            Progress::TurnEnded => true,
            Progress::Answer(bytes) => {
                self.opening = None;
                self.push_answer(&bytes, piece)
            }
        }
    }

    /// Which of the bytes that were pushed are known to be the answer: after any thought, and before any stop.
    pub(crate) fn answer(&self) -> Range<usize> {
        self.answer.clone()
    }

    /// For a chat that is cut short: the start of the user's turn is no text of its own.
    pub(crate) fn drop_start_of_turn(&mut self) {
        self.opening.iter_mut().for_each(Opening::drop_start_of_turn);
        self.stops.drop_start_of(END_OF_TURN.as_bytes());
    }

    /// Adds all that was held back.
    pub(crate) fn finish(&mut self, piece: &mut Piece) {
        if let Some(mut opening) = self.opening.take() {
            let bytes = opening.finish(&mut piece.reasoning);
            self.answer = opening.len()..opening.len();
            self.push_answer(&bytes, piece);
        }
        let (held, earlier) = (self.stops.flush(), std::mem::take(&mut piece.text));
        self.answer.end += held.len();
        self.characters.push(&held, &mut piece.text);
        self.characters.finish(&mut piece.text);
        self.calls.iter_mut().for_each(|calls| calls.finish(piece));
        piece.text = earlier + &piece.text;
    }

    fn push_answer(&mut self, bytes: &[u8], piece: &mut Piece) -> bool {
        let ((bytes, after_stop), earlier) = (self.stops.push(bytes), std::mem::take(&mut piece.text));
        self.answer.end += bytes.len();
        self.characters.push(&bytes, &mut piece.text);
        let has_called = self.calls.as_mut().is_some_and(|calls| calls.extract(piece));
        piece.text = earlier + &piece.text;
        after_stop.is_some() || has_called
    }
}

#[cfg(test)]
mod tests {
    use skein_model::Tokenizer;

    use super::*;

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
                let mut reply = Reply::new(style, vec!["\n".into(), "think".into(), END_OF_TURN.into()], None);
                let mut piece = Piece::default();
                assert!(written.as_bytes().chunks(size).any(|token| reply.push(token, &mut piece)));
                reply.finish(&mut piece);
                assert_eq!((&*piece.text, &written[reply.answer()]), (answer, answer), "{written:?} by {size}");
            }
        }
    }
}
