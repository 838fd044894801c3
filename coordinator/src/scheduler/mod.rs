//! Continuous batching, as a state machine: `handle_*` takes events, and `poll_step` yields work.
//!
//! Tokens are the truth and state is a cache. When a pipeline is lost, its sequences wait for the next one and are
//! read again from their first token, so that their streams go on.

mod sequence;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};

use skein_model::engine::{Capacity, Row, Step, Want};

use sequence::Sequence;
pub(crate) use sequence::{Finish, Goal, Update, Work};

/// A sequence that was running in this many lost pipelines may be what breaks them.
const MAX_LOSSES: u32 = 3;

/// Grows with each request, so a lower id is an older sequence.
pub(crate) type SequenceId = u64;

pub(crate) struct Scheduler {
    prefill_chunk: usize,
    waiting: BTreeMap<SequenceId, Sequence>,
    waiting_tokens: usize,
    running: BTreeMap<SequenceId, Sequence>,
    pipeline: Option<Pipeline>,
    /// Decoding starts here in the next step, so that all get their turn when not all fit.
    cursor: SequenceId,
}

struct Pipeline {
    stages: usize,
    capacity: Capacity,
    free_slots: Vec<u32>,
    /// Results are matched to sequences through this, never by slot: a slot may have a new owner by then.
    in_flight: VecDeque<Vec<(SequenceId, Row)>>,
}

/// A step being filled, with the owner of each row.
#[derive(Default)]
struct Draft {
    step: Step,
    owners: Vec<SequenceId>,
    picks: usize,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("its result does not match the step that was sent")]
pub(crate) struct Mismatch;

impl Scheduler {
    pub(crate) fn new(prefill_chunk: usize) -> Self {
        Self {
            prefill_chunk,
            waiting: BTreeMap::new(),
            waiting_tokens: 0,
            running: BTreeMap::new(),
            pipeline: None,
            cursor: 0,
        }
    }

    /// Picks the rows of the next step: decoding sequences first, so that a long prompt never stalls a stream.
    pub(crate) fn poll_step(&mut self) -> Option<Step> {
        // One step more than there are stages, so that each has its next step at hand.
        let pipeline = self.pipeline.as_ref().filter(|pipeline| pipeline.in_flight.len() <= pipeline.stages)?;
        let (stages, capacity) = (pipeline.stages, pipeline.capacity);
        self.admit();
        let mut draft = Draft::default();
        self.add_decodes(&mut draft, stages, capacity);
        self.add_prefills(&mut draft, stages, capacity);

        let Draft { step, owners, .. } = Some(draft).filter(|draft| !draft.owners.is_empty())?;
        self.pipeline.as_mut()?.in_flight.push_back(owners.into_iter().zip(step.rows.iter().copied()).collect());
        Some(step)
    }

    /// Takes the result of the oldest step in flight, and gives the news for each sequence in it.
    pub(crate) fn handle_result(
        &mut self,
        tokens: &[u32],
        logprobs: &[f32],
    ) -> Result<Vec<(SequenceId, Update)>, Mismatch> {
        let rows = self.pipeline.as_mut().and_then(|pipeline| pipeline.in_flight.pop_front()).ok_or(Mismatch)?;
        let count = |want| rows.iter().filter(|(_, row)| row.want == want).map(|(_, row)| row.picks() as usize).sum();
        if (tokens.len(), logprobs.len()) != (count(Want::Sample), count(Want::Score)) {
            return Err(Mismatch);
        }
        let (mut tokens, mut logprobs) = (tokens.iter().copied(), logprobs.iter().copied());
        let mut updates = Vec::with_capacity(rows.len());
        for (id, row) in rows {
            let token = if row.want == Want::Sample { tokens.next() } else { None };
            let scores: Vec<f32> =
                logprobs.by_ref().take(if row.want == Want::Score { row.len as usize } else { 0 }).collect();
            let Some(sequence) = self.running.get_mut(&id) else { continue };
            if let Some(last) = sequence.handle_output(token, scores, |token| updates.push((id, Update::Token(token))))
            {
                updates.push((id, last));
                self.handle_cancel(id);
            }
        }
        Ok(updates)
    }

    pub(crate) fn handle_submit(&mut self, id: SequenceId, work: Work) {
        self.enqueue(id, Sequence::new(work));
    }

    /// The slot is free at once: its next owner's commands travel behind the steps in flight.
    pub(crate) fn handle_cancel(&mut self, id: SequenceId) {
        if let Some(sequence) = self.waiting.remove(&id) {
            self.waiting_tokens -= sequence.len();
        } else if let (Some(sequence), Some(pipeline)) = (self.running.remove(&id), &mut self.pipeline) {
            pipeline.free_slots.push(sequence.slot);
        }
    }

    /// A paused sequence keeps its slot, and gets no rows.
    pub(crate) fn handle_pause(&mut self, id: SequenceId, paused: bool) {
        if let Some(sequence) = self.running.get_mut(&id).or(self.waiting.get_mut(&id)) {
            sequence.paused = paused;
        }
    }

    pub(crate) fn handle_ready(&mut self, stages: usize, capacity: Capacity) {
        let free_slots = (0..capacity.slots as u32).rev().collect();
        self.pipeline = Some(Pipeline { stages, capacity, free_slots, in_flight: VecDeque::new() });
    }

    /// Puts the running sequences back in the queue, except those that it gives up on and returns.
    pub(crate) fn handle_loss(&mut self) -> Vec<SequenceId> {
        self.pipeline = None;
        let mut abandoned = Vec::new();
        for (id, mut sequence) in std::mem::take(&mut self.running) {
            sequence.losses += 1;
            if sequence.losses < MAX_LOSSES { self.enqueue(id, sequence) } else { abandoned.push(id) }
        }
        abandoned
    }

    pub(crate) fn running(&self) -> usize {
        self.running.len()
    }

    /// How many sequences have no slot, and how many tokens they hold.
    pub(crate) fn waiting(&self) -> (usize, usize) {
        (self.waiting.len(), self.waiting_tokens)
    }

    /// Gives free slots to the oldest waiting sequences.
    pub(crate) fn admit(&mut self) {
        while !self.waiting.is_empty()
            && let Some(slot) = self.pipeline.as_mut().and_then(|pipeline| pipeline.free_slots.pop())
            && let Some((id, mut sequence)) = self.waiting.pop_first()
        {
            self.waiting_tokens -= sequence.len();
            sequence.start(slot);
            self.running.insert(id, sequence);
        }
    }

    fn enqueue(&mut self, id: SequenceId, sequence: Sequence) {
        self.waiting_tokens += sequence.len();
        self.waiting.insert(id, sequence);
    }

    fn add_decodes(&mut self, draft: &mut Draft, stages: usize, capacity: Capacity) {
        // Each stage works on a different share of the streams. While prompts wait, they get an eighth of the step.
        let decoding = self.running.values().filter(|sequence| sequence.is_decoding()).count();
        let reserved =
            |room: usize| if decoding < self.running.len() { room - room.div_ceil(8).min(room - 1) } else { room };
        let limit = decoding.div_ceil(stages).min(reserved(capacity.picks)).min(reserved(capacity.tokens));

        let turns = self.running.range(self.cursor..).chain(self.running.range(..self.cursor));
        let ready = turns.filter(|(_, sequence)| sequence.can_decode(stages == 1)).map(|(&id, _)| id);
        for id in ready.take(limit).collect::<Vec<_>>() {
            self.add_row(draft, id, 1, capacity);
            self.cursor = id + 1;
        }
    }

    /// The oldest prompt is sure of half the budget, and the rest goes to the shortest. So a short request passes a
    /// long prompt, and a flood of short ones does not starve it.
    fn add_prefills(&mut self, draft: &mut Draft, stages: usize, capacity: Capacity) {
        let mut prompts: Vec<(usize, SequenceId)> = (self.running.iter())
            .filter(|(_, sequence)| !sequence.is_decoding() && !sequence.paused && sequence.unread() > 0)
            .map(|(&id, sequence)| (sequence.unread(), id))
            .collect();
        let Some(&(oldest_unread, oldest)) = prompts.first() else { return };
        prompts[1..].sort_unstable();

        let nobody_waits = stages == 1 && !self.running.values().any(Sequence::is_decoding);
        let room = capacity.tokens - draft.step.tokens.len();
        let mut budget = if nobody_waits { room } else { room.min(self.prefill_chunk) };
        let reserved = oldest_unread.min(budget.div_ceil(2));
        // The oldest must also find a pick left.
        let shared = Capacity { picks: capacity.picks - 1, ..capacity };
        for &(_, id) in &prompts[1..] {
            budget -= self.add_row(draft, id, budget - reserved, shared);
        }
        self.add_row(draft, oldest, budget, capacity);
    }

    /// Adds a row of up to `tokens`, and says how many it took.
    fn add_row(&mut self, draft: &mut Draft, id: SequenceId, tokens: usize, capacity: Capacity) -> usize {
        let picks = capacity.picks.saturating_sub(draft.picks);
        let row = self.running.get_mut(&id).and_then(|sequence| sequence.add_row(&mut draft.step, tokens, picks));
        row.map_or(0, |row| {
            draft.owners.push(id);
            draft.picks += row.picks() as usize;
            row.len as usize
        })
    }
}
