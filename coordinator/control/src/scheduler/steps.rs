//! The steps that a pipeline has been sent and has not answered. Nothing else counts them or numbers them.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use skein_model::engine::{OutputKind, Row, RowOutput, StepTime};

use crate::{ModelSettings, SequenceId};

pub(super) struct StepsInFlight {
    /// The rows of each, oldest first. A result goes to these sequences, whoever holds their slots by then.
    steps: VecDeque<Vec<(SequenceId, Row)>>,
    /// How many steps have been answered, which is also the number of the oldest.
    finished: u64,
    /// Since when the oldest has been the one that is waited for.
    since: Instant,
    time: StepTime,
    width: usize,
    vocab: usize,
}

/// The step whose result is due next.
pub(crate) struct AwaitedStep {
    pub(crate) number: u64,
    pub(crate) since: Instant,
    /// How long its pipeline may show no progress.
    pub(crate) limit: Duration,
}

#[derive(Debug, thiserror::Error)]
#[error("its result does not match the step")]
pub(crate) struct Mismatch;

impl StepsInFlight {
    pub(super) fn new(time: StepTime, model: &ModelSettings, now: Instant) -> Self {
        Self { steps: VecDeque::new(), finished: 0, since: now, time, width: model.width, vocab: model.vocab }
    }

    pub(super) fn push(&mut self, sequences: &[SequenceId], rows: &[Row], now: Instant) {
        if self.steps.is_empty() {
            self.since = now;
        }
        self.steps.push_back(sequences.iter().copied().zip(rows.iter().copied()).collect());
    }

    /// Takes out the oldest step, if these are its outputs, and gives its rows.
    pub(super) fn finish(
        &mut self,
        number: u64,
        outputs: &[RowOutput],
        now: Instant,
    ) -> Result<Vec<(SequenceId, Row)>, Mismatch> {
        let rows = self.steps.front().ok_or(Mismatch)?;
        let all_fit = rows.iter().zip(outputs).all(|((_, row), output)| self.fits(row, output));
        if number != self.finished || rows.len() != outputs.len() || !all_fit {
            return Err(Mismatch);
        }
        self.time.observe(tokens(rows), now - self.since);
        self.finished += 1;
        self.since = now;
        self.steps.pop_front().ok_or(Mismatch)
    }

    pub(super) fn awaited(&self, timeout: Duration) -> Option<AwaitedStep> {
        let limit = self.time.limit(tokens(self.steps.front()?), timeout);
        Some(AwaitedStep { number: self.finished, since: self.since, limit })
    }

    /// The sequences that have a row in flight.
    pub(super) fn sequences(&self) -> BTreeSet<SequenceId> {
        self.steps.iter().flatten().map(|(id, _)| *id).collect()
    }

    /// Steps that only sample take so little time that they are not counted.
    pub(super) fn passes(&self) -> usize {
        self.steps.iter().filter(|rows| !only_samples(rows)).count()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    pub(super) fn newest_only_samples(&self) -> bool {
        self.steps.back().is_some_and(|rows| only_samples(rows))
    }

    pub(super) fn finished(&self) -> u64 {
        self.finished
    }

    pub(super) fn last_finished(&self) -> Option<u64> {
        self.finished.checked_sub(1)
    }

    pub(super) fn next_number(&self) -> u64 {
        self.finished + self.steps.len() as u64
    }

    /// The seconds that one token took through the whole pipeline when it loaded.
    pub(super) fn token_seconds(&self) -> f32 {
        self.time.one_token
    }

    fn fits(&self, row: &Row, output: &RowOutput) -> bool {
        let is_known = |id: u32| (id as usize) < self.vocab;
        let is_of_its_kind = match (row.output, output) {
            (OutputKind::Nothing | OutputKind::Hold, RowOutput::Nothing) => true,
            (OutputKind::Sample, RowOutput::Sampled(token, None)) => is_known(*token),
            (OutputKind::SampleWithLogprobs { .. }, RowOutput::Sampled(token, Some(_))) => is_known(*token),
            (OutputKind::Score { .. }, RowOutput::Scored(scores)) => scores.len() == row.len as usize,
            (OutputKind::Hidden, RowOutput::Hidden(vector)) => vector.len() == self.width,
            (kind, RowOutput::NotFinite) => kind != OutputKind::Nothing,
            _ => false,
        };
        let top = row.output.top_logprobs().min(self.vocab);
        is_of_its_kind && output.logprobs().iter().all(|entry| entry.top.len() == top && entry.logprob.is_finite())
    }
}

fn tokens(rows: &[(SequenceId, Row)]) -> usize {
    rows.iter().map(|(_, row)| row.len as usize).sum()
}

fn only_samples(rows: &[(SequenceId, Row)]) -> bool {
    rows.first().is_some_and(|(_, row)| row.len == 0)
}
