//! One request's tokens, and how far the pipeline has read them.

use std::time::Instant;

use skein_model::engine::{Command, Output, Row, Step, Want};
use skein_model::sampling::Sampling;
use skein_proto::security::Owner;

use super::PipelineId;

/// After this many crashes with no progress between them, a sequence runs alone. If that crashes too, it is the cause.
const SUSPECT_AFTER: u32 = 2;

/// A validated request. Its prompt has a token at least, or two if it is to be scored.
#[derive(Debug, Clone)]
pub(crate) struct Work {
    pub(crate) prompt: Vec<u32>,
    pub(crate) goal: Goal,
    pub(crate) owner: Owner,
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
    /// It broke a pipeline on its own.
    Crashed,
    /// It has waited too long for a pipeline.
    NoPipeline,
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
    pub(super) owner: Owner,
    pub(super) submitted: Instant,
    pub(super) place: Option<(PipelineId, u32)>,
    pub(super) paused: bool,
    /// Whether its state is on its way into or out of its slot.
    pub(super) is_moving: bool,
    /// Whether it is in its lane's line for a decoding turn.
    pub(super) has_turn: bool,
    /// Tokens sent to the slot. When running ahead, that includes some which have not come back yet.
    sent: usize,
    /// Tokens that the slot is known to have read.
    read: usize,
    /// Tokens asked for that have not come back yet.
    awaited: usize,
    decoding: bool,
    next_snapshot: usize,
    /// The pipelines that broke under its rows, and the token count that would clear it.
    crashes: u32,
    cleared_at: usize,
}

impl Sequence {
    pub(super) fn new(Work { prompt, goal, owner }: Work, submitted: Instant, first_snapshot: usize) -> Self {
        Self {
            goal,
            prompt_len: prompt.len(),
            tokens: prompt,
            logprobs: Vec::new(),
            owner,
            submitted,
            place: None,
            paused: false,
            is_moving: false,
            has_turn: false,
            sent: 0,
            read: 0,
            awaited: 0,
            decoding: false,
            next_snapshot: first_snapshot,
            crashes: 0,
            cleared_at: 0,
        }
    }

    /// Goes on in a slot that has read `position` tokens, or whose content is unknown if that is 0. Says how many
    /// tokens it will read for the second time.
    pub(super) fn start(&mut self, position: usize) -> usize {
        let again = self.read.saturating_sub(position);
        (self.sent, self.read) = (position, position);
        self.logprobs.truncate(position);
        again
    }

    /// Forgets whatever was in flight.
    pub(super) fn leave_slot(&mut self) -> Option<(PipelineId, u32)> {
        (self.sent, self.awaited) = (self.read, 0);
        (self.decoding, self.is_moving, self.has_turn) = (false, false, false);
        self.place.take()
    }

    /// Gives the tokens that the slot has read.
    pub(super) fn finish_move(&mut self) -> usize {
        self.is_moving = false;
        self.read
    }

    pub(super) fn wants_snapshot(&self) -> bool {
        self.read >= self.next_snapshot && !self.is_moving
    }

    pub(super) fn note_snapshot(&mut self, interval: usize) {
        self.next_snapshot = self.sent.saturating_add(interval);
    }

    /// Notes that a pipeline broke with one of its rows in flight. Says whether it is now held to be the cause.
    pub(super) fn handle_crash(&mut self, was_alone: bool) -> bool {
        let is_guilty = was_alone && self.is_suspect();
        (self.crashes, self.cleared_at) = (self.crashes + 1, self.cleared_at.max(self.sent));
        is_guilty
    }

    pub(super) fn is_suspect(&self) -> bool {
        self.crashes >= SUSPECT_AFTER
    }

    pub(super) fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Known tokens that have not been sent. Scoring never reads its last token.
    pub(super) fn unread(&self) -> usize {
        (self.tokens.len() - usize::from(matches!(self.goal, Goal::Score))).saturating_sub(self.sent)
    }

    pub(super) fn can_run(&self) -> bool {
        !self.paused && !self.is_moving
    }

    pub(super) fn can_prefill(&self) -> bool {
        self.can_run() && !self.decoding && self.unread() > 0
    }

    pub(super) fn can_decode(&self, run_ahead: bool) -> bool {
        let Goal::Generate { max_tokens, .. } = self.goal else { return false };
        self.decoding
            && self.can_run()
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

        let (_, slot) = self.place?;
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
                        biases: Default::default(),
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
        row: Row,
        token: Option<u32>,
        logprobs: Vec<f32>,
        deliver: impl FnOnce(u32),
    ) -> Option<Update> {
        self.read += row.len as usize;
        if self.read >= self.cleared_at {
            self.crashes = 0;
        }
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
