//! One request's tokens, and how far the pipeline has read them.

use std::collections::BTreeSet;
use std::time::Instant;

use skein_model::engine::{Command, Logprobs, OutputKind, Row, RowOutput, Step};
use skein_proto::security::Owner;

use super::PipelineId;
use super::cache::Scope;
use crate::control::{Failure, Finish, InitialState, Job, Permit, SamplingParams, Task, Update};

/// After this many crashes with no progress between them, a sequence runs alone. If that crashes too, it is the cause.
const SUSPECT_AFTER: u32 = 2;

/// Their vectors travel in one message.
const HIDDEN_ROWS: usize = 32;

pub(super) struct Sequence {
    task: Task,
    initial_state: Option<InitialState>,
    /// The prompt, and then what has been generated.
    tokens: Vec<u32>,
    prompt_len: usize,
    scores: Vec<Logprobs>,
    checkpoint: Option<usize>,
    /// The prefixes that it has promised to its lane's cache. No row goes past one.
    pub(super) marks: BTreeSet<usize>,
    /// Whether it has ever had its state in a slot.
    pub(super) has_started: bool,
    /// Moves of its state that it cannot do without, and that were refused.
    pub(super) refusals: u32,
    pub(super) owner: Owner,
    pub(super) submitted: Instant,
    pub(super) place: Option<(PipelineId, u32)>,
    pub(super) paused: bool,
    /// Whether its state is on its way into or out of its slot, or it waits for a prefix.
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
    pub(super) fn new(
        Job { owner, initial_state, prompt, checkpoint, task }: Job,
        submitted: Instant,
        first_snapshot: usize,
    ) -> Self {
        Self {
            task,
            prompt_len: prompt.len(),
            tokens: prompt,
            initial_state,
            scores: Vec::new(),
            checkpoint,
            marks: BTreeSet::new(),
            has_started: false,
            refusals: 0,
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

    /// Goes on in a slot that has read `position` tokens. Says how many it will read for the second time.
    pub(super) fn start(&mut self, position: usize) -> usize {
        let again = self.read.saturating_sub(position);
        (self.sent, self.read) = (position, position);
        self.is_moving = false;
        if let Task::Score { from, .. } = self.task {
            self.scores.truncate((position + 1).saturating_sub(from));
        }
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

    pub(super) fn scope(&self) -> Scope {
        (self.owner, self.initial_state().map(|initial_state| initial_state.id))
    }

    pub(super) fn initial_state(&self) -> Option<&InitialState> {
        self.initial_state.as_ref()
    }

    /// The tokens after which it needs nothing but the state.
    pub(super) fn reusable(&self) -> &[u32] {
        &self.tokens[..match self.task {
            Task::Generate(_) | Task::Embed { .. } => self.prompt_len - 1,
            Task::Score { from, .. } => from - 1,
            Task::Save => self.prompt_len,
        }]
    }

    pub(super) fn checkpoint(&self) -> Option<usize> {
        self.checkpoint.map(|mark| mark.min(self.reusable().len()))
    }

    /// Whether it could still take a mark there.
    pub(super) fn is_before(&self, position: usize) -> bool {
        self.sent < position && !self.paused
    }

    /// Takes the mark at which the tokens that were sent end, if there is one.
    pub(super) fn reach_mark(&mut self) -> Option<usize> {
        self.marks.take(&self.sent)
    }

    pub(super) fn permit(&mut self, permit: Permit) {
        if let Task::Generate(params) = &mut self.task {
            params.permit = permit;
        }
    }

    /// Whether its slot holds the state that it was to save.
    pub(super) fn is_ready_to_save(&self) -> bool {
        matches!(self.task, Task::Save) && self.read == self.tokens.len() && !self.is_moving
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
    fn unread(&self) -> usize {
        (self.tokens.len() - usize::from(matches!(self.task, Task::Score { .. }))).saturating_sub(self.sent)
    }

    /// Those up to the next mark.
    pub(super) fn stretch(&self) -> usize {
        self.marks.first().map_or(self.unread(), |mark| mark - self.sent)
    }

    pub(super) fn can_run(&self) -> bool {
        !self.paused && !self.is_moving
    }

    pub(super) fn can_prefill(&self) -> bool {
        self.can_run() && !self.decoding && self.unread() > 0
    }

    pub(super) fn can_decode(&self, run_ahead: bool) -> bool {
        self.decoding && self.can_run() && (self.awaited == 0 || run_ahead) && self.may_draw()
    }

    pub(super) fn awaits_permit(&self) -> bool {
        self.decoding && self.awaited == 0 && !self.may_draw()
    }

    fn may_draw(&self) -> bool {
        let Task::Generate(SamplingParams { max_tokens, permit, .. }) = &self.task else { return false };
        self.generated() + self.awaited < permit.until.min(*max_tokens)
    }

    /// Adds this sequence's next row, if one fits in that many tokens and logit rows.
    pub(super) fn add_row(&mut self, step: &mut Step, tokens: usize, logit_rows: usize) -> Option<Row> {
        let (len, output) =
            self.next_row(step, if self.marks.is_empty() { tokens } else { tokens.min(self.stretch()) }, logit_rows);
        let (_, slot) = self.place.filter(|_| len > 0)?;
        step.tokens.extend(self.tokens.get(self.sent..self.sent + len).unwrap_or(&[Step::LAST_SAMPLED]));
        match &self.task {
            Task::Generate(SamplingParams { sampling, biases, permit, .. }) if output.samples() => {
                if !std::mem::replace(&mut self.decoding, true) {
                    let history = self.tokens[self.prompt_len..].to_vec();
                    step.commands.push(Command::SetSampler {
                        slot,
                        sampling: *sampling,
                        biases: biases.clone(),
                        history,
                    });
                }
                step.masks.extend(permit.mask.clone().map(|mask| (slot, mask)));
                self.awaited += 1;
            }
            Task::Score { .. } if output.scores() => step.targets.extend(&self.tokens[self.sent + 1..][..len]),
            Task::Embed { layer } if output == OutputKind::Hidden => step.hidden_layer = *layer,
            _ => {}
        }
        self.sent += len;
        Some(*step.rows.push_mut(Row { slot, len: len as u32, output }))
    }

    fn next_row(&self, step: &Step, tokens: usize, logit_rows: usize) -> (usize, OutputKind) {
        let unread = self.unread().max(1);
        let to_the_end = |output, is_possible: bool| {
            if is_possible && unread <= tokens {
                (unread, output)
            } else {
                ((unread - 1).min(tokens), OutputKind::Nothing)
            }
        };
        match self.task {
            Task::Generate(SamplingParams { top_logprobs: None, .. }) => {
                to_the_end(OutputKind::Sample, logit_rows >= 1 && self.may_draw())
            }
            Task::Generate(SamplingParams { top_logprobs: Some(top), .. }) => {
                to_the_end(OutputKind::SampleWithLogprobs { top: top as u8 }, logit_rows >= 2 && self.may_draw())
            }
            Task::Score { from, .. } if self.sent + 1 < from => {
                ((from - 1 - self.sent).min(tokens), OutputKind::Nothing)
            }
            Task::Score { top_logprobs, .. } => {
                (self.unread().min(tokens).min(logit_rows), OutputKind::Score { top: top_logprobs.unwrap_or(0) as u8 })
            }
            Task::Embed { layer } => {
                let others = step.rows.iter().filter(|row| row.output == OutputKind::Hidden).count();
                to_the_end(OutputKind::Hidden, others == 0 || (others < HIDDEN_ROWS && step.hidden_layer == layer))
            }
            Task::Save => (self.unread().min(tokens), OutputKind::Nothing),
        }
    }

    /// Takes what one of this sequence's rows put out. If that ends the sequence, gives its last update.
    pub(super) fn handle_output(
        &mut self,
        row: Row,
        output: RowOutput,
        deliver: impl FnOnce(Update),
    ) -> Option<Update> {
        let (token, mut scores, hidden) = (output.token(), output.logprobs().to_vec(), output.values().to_vec());
        self.read += row.len as usize;
        if self.read >= self.cleared_at {
            self.crashes = 0;
        }
        let mut values = scores.iter().map(|score| &score.logprob).chain(&hidden);
        if output == RowOutput::NotFinite || values.any(|value| !value.is_finite()) {
            return Some(Update::Failed(Failure::NotFinite));
        }
        match self.task {
            Task::Generate(SamplingParams { end_of_text, .. }) if Some(token?) == end_of_text => {
                Some(Update::Finished(Finish::Stop))
            }
            Task::Generate(SamplingParams { max_tokens, .. }) => {
                self.awaited -= 1;
                self.tokens.push(token?);
                deliver(Update::Token(token?, scores.pop().map(Box::new)));
                (self.generated() == max_tokens).then_some(Update::Finished(Finish::Length))
            }
            Task::Score { from, .. } => {
                self.scores.extend(scores);
                (from + self.scores.len() == self.tokens.len())
                    .then(|| Update::Scored(std::mem::take(&mut self.scores)))
            }
            Task::Embed { .. } => (row.output == OutputKind::Hidden).then_some(Update::Embedded(hidden)),
            Task::Save => None,
        }
    }

    fn generated(&self) -> usize {
        self.tokens.len() - self.prompt_len
    }
}
