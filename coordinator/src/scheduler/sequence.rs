//! One request's tokens, and how far the pipeline has read them.

use skein_model::engine::{Command, Output, Row, Step, Want};
use skein_model::sampling::Sampling;

/// A validated request. Its prompt has a token at least, or two if it is to be scored.
#[derive(Debug, Clone)]
pub(crate) struct Work {
    pub(crate) prompt: Vec<u32>,
    pub(crate) goal: Goal,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Goal {
    Generate { sampling: Sampling, max_tokens: usize, end_of_text: Option<u32> },
    Score,
}

/// News of a sequence. All but `Token` are its last.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Update {
    Token(u32),
    Finished(Finish),
    Scored(Vec<f32>),
    NotFinite,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Finish {
    Stop,
    Length,
}

pub(super) struct Sequence {
    goal: Goal,
    /// The prompt, and then what has been generated.
    tokens: Vec<u32>,
    prompt_len: usize,
    logprobs: Vec<f32>,
    pub(super) paused: bool,
    pub(super) losses: u32,
    pub(super) slot: u32,
    /// Tokens sent to the slot. When running ahead, that includes some which have not come back yet.
    sent: usize,
    /// Tokens asked for that have not come back yet.
    awaited: usize,
    decoding: bool,
}

impl Sequence {
    pub(super) fn new(Work { prompt, goal }: Work) -> Self {
        Self {
            goal,
            prompt_len: prompt.len(),
            tokens: prompt,
            logprobs: Vec::new(),
            paused: false,
            losses: 0,
            slot: 0,
            sent: 0,
            awaited: 0,
            decoding: false,
        }
    }

    /// Begins to read from the first token, in a slot whose content is unknown.
    pub(super) fn start(&mut self, slot: u32) {
        (self.slot, self.sent, self.awaited, self.decoding) = (slot, 0, 0, false);
        self.logprobs.clear();
    }

    pub(super) fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Known tokens that have not been sent. Scoring never reads its last token.
    pub(super) fn unread(&self) -> usize {
        (self.tokens.len() - usize::from(matches!(self.goal, Goal::Score))).saturating_sub(self.sent)
    }

    pub(super) fn is_decoding(&self) -> bool {
        self.decoding
    }

    pub(super) fn can_decode(&self, run_ahead: bool) -> bool {
        let Goal::Generate { max_tokens, .. } = self.goal else { return false };
        self.decoding
            && !self.paused
            && (self.awaited == 0 || run_ahead)
            && self.generated() + self.awaited < max_tokens
    }

    /// Adds this sequence's next row, if one fits in that many tokens and picks.
    pub(super) fn add_row(&mut self, step: &mut Step, tokens: usize, picks: usize) -> Option<Row> {
        let unread = self.unread().max(1);
        let (len, want) = match self.goal {
            Goal::Score => (unread.min(tokens).min(picks), Want::Score),
            Goal::Generate { .. } if unread <= tokens && picks > 0 => (unread, Want::Sample),
            Goal::Generate { .. } => ((unread - 1).min(tokens), Want::Nothing),
        };
        if len == 0 {
            return None;
        }

        let slot = self.slot;
        if self.sent == 0 {
            step.commands.push(Command::Reset { slot });
        }
        step.tokens.extend(self.tokens.get(self.sent..self.sent + len).unwrap_or(&[Step::LAST_SAMPLED]));
        match self.goal {
            Goal::Score => step.targets.extend(&self.tokens[self.sent + 1..][..len]),
            Goal::Generate { sampling, .. } if want == Want::Sample => {
                if !std::mem::replace(&mut self.decoding, true) {
                    step.commands.push(Command::SetSampler {
                        slot,
                        sampling,
                        history: self.tokens[self.prompt_len..].to_vec(),
                    });
                }
                self.awaited += 1;
            }
            Goal::Generate { .. } => {}
        }
        self.sent += len;
        step.rows.push(Row { slot, len: len as u32, want });
        step.rows.last().copied()
    }

    /// Takes what one of this sequence's rows put out. If that ends the sequence, gives its last update.
    pub(super) fn handle_output(
        &mut self,
        token: Option<u32>,
        logprobs: Vec<f32>,
        deliver: impl FnOnce(u32),
    ) -> Option<Update> {
        if token == Some(Output::NOT_FINITE) || logprobs.iter().any(|logprob| !logprob.is_finite()) {
            return Some(Update::NotFinite);
        }
        let Goal::Generate { max_tokens, end_of_text, .. } = self.goal else {
            self.logprobs.extend(logprobs);
            return (self.logprobs.len() + 1 == self.tokens.len())
                .then(|| Update::Scored(std::mem::take(&mut self.logprobs)));
        };
        let token = token?;
        if Some(token) == end_of_text {
            return Some(Update::Finished(Finish::Stop));
        }
        self.awaited -= 1;
        self.tokens.push(token);
        deliver(token);
        (self.generated() == max_tokens).then_some(Update::Finished(Finish::Length))
    }

    fn generated(&self) -> usize {
        self.tokens.len() - self.prompt_len
    }
}
