//! A sequence that holds a slot: its phase, and the rows that it adds to steps.

use std::time::{Duration, Instant};

use skein_model::engine::{Command, OutputKind, Row, RowOutput, Step};

use super::Sequence;
use crate::action::Outbox;
use crate::{ModelId, Task, Update};

/// The hidden vectors of a step travel in one message, so a step has no more rows than this that want one.
const MAX_HIDDEN_ROWS: usize = 32;
/// With one token on its way and the row for the next already sent, no stage ever waits for the coordinator.
const MAX_AWAITED: usize = 2;
/// How long a move waits for a held output to be sampled. The permit for that comes only while the client reads.
const SETTLING_TIME: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// It waits for the pipeline to load its adapter.
    AwaitingAdapter,
    /// It waits for another sequence to reach the prefix that they share, and will start from the cache's copy.
    Following,
    /// A state is on its way into its slot.
    Loading,
    /// It sends the tokens that it knows, as many in a row as fit.
    Prefill,
    /// Its slot's sampler is set, and each row is the token that was sampled last.
    Decode,
    /// Its last token has been sent without a permit for the next, so its slot holds the output until that comes.
    Holding,
    /// It stands still while its state is copied out.
    Unloading { was_decoding: bool },
}

pub(super) struct Running {
    pub(super) sequence: Sequence,
    slot: u32,
    phase: Phase,
    /// How many tokens have been sent to the slot. When running ahead, that includes some which are not known yet.
    sent: usize,
    /// How many sampled tokens have been asked for, and have not come back.
    awaited: usize,
    /// The number of the last step that had a row of it.
    last_step: Option<u64>,
    holds: Holds,
}

/// Whether a sequence goes on to [`Phase::Holding`] while it waits for a permit.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Holds {
    Yes,
    /// A held output is no part of a state, so it could not move with one. `since` is the first tick after a move was
    /// wanted.
    NotUntilMoved {
        since: Option<Instant>,
    },
    /// In a split pipeline, a second trip through the stages would cost what it saves.
    Never,
}

/// What is left in a step for one more row.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub(super) tokens: usize,
    pub(super) logit_rows: usize,
}

impl Running {
    pub(super) fn new(sequence: Sequence, slot: u32, stages: usize) -> Self {
        let holds = if stages == 1 { Holds::Yes } else { Holds::Never };
        Self { sequence, slot, phase: Phase::Loading, sent: 0, awaited: 0, last_step: None, holds }
    }

    /// Its slot will have taken in `position` tokens when its first row comes.
    pub(super) fn start(&mut self, position: usize, out: &mut Outbox) {
        self.sequence.start(position, out);
        self.sent = position;
        self.phase = Phase::Prefill;
    }

    pub(super) fn await_adapter(&mut self) {
        self.phase = Phase::AwaitingAdapter;
    }

    pub(super) fn awaits(&self, adapter: ModelId) -> bool {
        self.phase == Phase::AwaitingAdapter && self.sequence.adapter() == Some(adapter)
    }

    pub(super) fn follow(&mut self) {
        self.phase = Phase::Following;
    }

    pub(super) fn load(&mut self) {
        self.phase = Phase::Loading;
    }

    /// Has it stop holding outputs, so that it is soon settled if it is not yet.
    pub(super) fn prepare_to_move(&mut self) {
        if self.holds == Holds::Yes {
            self.holds = Holds::NotUntilMoved { since: None };
        }
    }

    /// Lets it hold again a while after [`Self::prepare_to_move`].
    pub(super) fn handle_tick(&mut self, now: Instant) {
        if let Holds::NotUntilMoved { since } = &mut self.holds {
            let waited = now - *since.get_or_insert(now);
            if waited > SETTLING_TIME && self.phase != Phase::Holding {
                self.holds = Holds::Yes;
            }
        }
    }

    /// Whether a move has waited too long for the permit that would settle it.
    pub(super) fn blocks_a_move(&self, now: Instant) -> bool {
        let Holds::NotUntilMoved { since: Some(since) } = self.holds else { return false };
        now - since > SETTLING_TIME && self.phase == Phase::Holding && !self.may_sample() && !self.has_rows_in_flight()
    }

    pub(super) fn unload(&mut self) {
        self.phase = Phase::Unloading { was_decoding: self.is_decoding() };
    }

    /// Goes on as it did before its state was copied out.
    pub(super) fn resume(&mut self) {
        self.phase = if self.is_decoding() { Phase::Decode } else { Phase::Prefill };
    }

    /// Adds the sequence's next row to step `number`, if there is room for one.
    pub(super) fn add_row(&mut self, step: &mut Step, number: u64, room: Room) -> Option<Row> {
        let (len, output) = self.next_row(step, room);
        let samples_held_output = self.phase == Phase::Holding && output.samples();
        if len == 0 && !samples_held_output {
            return None;
        }
        let tokens = self.sequence.tokens();
        if len > 0 {
            step.tokens.extend(tokens.get(self.sent..self.sent + len).unwrap_or(&[Step::LAST_SAMPLED]));
        }
        match self.sequence.task() {
            Task::Generate(params) if output.samples() => {
                if self.phase == Phase::Prefill {
                    step.commands.push(Command::SetSampler {
                        slot: self.slot,
                        sampling: params.sampling,
                        biases: params.biases.clone(),
                        prompt_ids: params.sampling.penalised_ids(self.sequence.prompt()),
                        history: self.sequence.generated().to_vec(),
                    });
                }
                if let Some(mask) = &params.permit.mask {
                    step.masks.push((self.slot, mask.clone()));
                }
                self.awaited += 1;
                self.phase = Phase::Decode;
            }
            Task::Generate(_) if output == OutputKind::Hold => self.phase = Phase::Holding,
            Task::Score { .. } if output.scores() => step.targets.extend(&tokens[self.sent + 1..][..len]),
            Task::Embed { layer } if output == OutputKind::Hidden => step.hidden_layer = *layer,
            _ => {}
        }
        self.sent += len;
        self.last_step = Some(number);
        let row = Row { slot: self.slot, len: len as u32, output };
        step.rows.push(row);
        Some(row)
    }

    /// The length of the next row, and what it asks for. If none fits, it has no tokens and asks for nothing.
    fn next_row(&self, step: &Step, room: Room) -> (usize, OutputKind) {
        // A row that runs ahead has one token that is not known yet.
        let unsent = if self.phase == Phase::Holding { 0 } else { self.unsent().max(1) };
        // The last token is sent only in a row that can also ask for what is wanted after it.
        let finish_with = |output: OutputKind, is_allowed: bool| {
            let logit_rows = Row { slot: self.slot, len: 1, output }.logit_rows() as usize;
            if is_allowed && unsent <= room.tokens && logit_rows <= room.logit_rows {
                (unsent, output)
            } else {
                (unsent.saturating_sub(1).min(room.tokens), OutputKind::Nothing)
            }
        };
        match *self.sequence.task() {
            Task::Generate(_) if self.phase == Phase::Decode && !self.may_sample() => {
                finish_with(OutputKind::Hold, self.may_hold())
            }
            Task::Generate(ref params) => match params.top_logprobs {
                None => finish_with(OutputKind::Sample, self.may_sample()),
                Some(top) => finish_with(OutputKind::SampleWithLogprobs { top: top as u8 }, self.may_sample()),
            },
            Task::Score { from, .. } if self.sent + 1 < from => {
                ((from - 1 - self.sent).min(room.tokens), OutputKind::Nothing)
            }
            Task::Score { top_logprobs, .. } => {
                let len = self.unsent().min(room.tokens).min(room.logit_rows);
                (len, OutputKind::Score { top: top_logprobs.unwrap_or(0) as u8 })
            }
            Task::Embed { layer } => {
                let others = step.rows.iter().filter(|row| row.output == OutputKind::Hidden).count();
                finish_with(OutputKind::Hidden, others == 0 || (others < MAX_HIDDEN_ROWS && step.hidden_layer == layer))
            }
            Task::Save => (self.unsent().min(room.tokens), OutputKind::Nothing),
        }
    }

    /// Takes the output of its oldest row in flight. If the sequence ends there, gives its last update.
    pub(super) fn handle_output(&mut self, row: Row, output: RowOutput, out: &mut Outbox) -> Option<Update> {
        if row.output.samples() {
            self.awaited -= 1;
        }
        self.sequence.handle_output(row.len as usize, output, out)
    }

    /// The known tokens that have not been sent. Scoring never sends its last token, which is only a target.
    pub(super) fn unsent(&self) -> usize {
        let known = self.sequence.tokens().len();
        let to_send = if self.is_scoring() { known - 1 } else { known };
        to_send.saturating_sub(self.sent)
    }

    pub(super) fn is_scoring(&self) -> bool {
        matches!(self.sequence.task(), Task::Score { .. })
    }

    pub(super) fn can_prefill(&self) -> bool {
        self.phase == Phase::Prefill && !self.sequence.is_paused() && self.unsent() > 0
    }

    /// A decode row may run ahead: its input is then the token that the row before it is still to sample.
    pub(super) fn can_decode(&self) -> bool {
        let has_a_row = self.may_sample() || self.may_hold();
        self.phase == Phase::Decode && !self.sequence.is_paused() && has_a_row && self.awaited < MAX_AWAITED
    }

    pub(super) fn can_sample_held_output(&self) -> bool {
        self.phase == Phase::Holding && self.may_sample() && self.awaited < MAX_AWAITED
    }

    /// Whether the token that it sampled last has come back.
    pub(super) fn knows_its_input(&self) -> bool {
        self.awaited == 0
    }

    pub(super) fn awaits_permit(&self) -> bool {
        let has_no_row = self.phase == Phase::Holding || (self.phase == Phase::Decode && self.knows_its_input());
        has_no_row && !self.may_sample()
    }

    /// Whether its state is in its slot, and no move is under way.
    pub(super) fn is_settled(&self) -> bool {
        matches!(self.phase, Phase::Prefill | Phase::Decode)
    }

    /// Whether it is settled, or has yet to be asked to be.
    pub(super) fn could_move(&self) -> bool {
        self.is_settled() || (self.phase == Phase::Holding && self.holds == Holds::Yes)
    }

    pub(super) fn has_rows_in_flight(&self) -> bool {
        self.sent > self.sequence.processed()
    }

    pub(super) fn slot(&self) -> u32 {
        self.slot
    }

    pub(super) fn sent(&self) -> usize {
        self.sent
    }

    pub(super) fn last_step(&self) -> Option<u64> {
        self.last_step
    }

    fn is_decoding(&self) -> bool {
        matches!(self.phase, Phase::Decode | Phase::Unloading { was_decoding: true })
    }

    fn may_hold(&self) -> bool {
        let Task::Generate(params) = self.sequence.task() else { return false };
        let has_tokens_left = self.sequence.generated().len() + self.awaited < params.max_tokens;
        self.holds == Holds::Yes && has_tokens_left && !self.sequence.is_suspect()
    }

    fn may_sample(&self) -> bool {
        let Task::Generate(params) = self.sequence.task() else { return false };
        self.sequence.generated().len() + self.awaited < params.permit.until.min(params.max_tokens)
    }
}
