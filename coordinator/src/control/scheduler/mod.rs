//! Continuous batching over any number of pipelines.
//!
//! Tokens are the truth and state is a cache. A sequence that loses its slot waits for another, and goes on from its
//! parked state, or else its snapshot, or else its first token.

mod lane;
mod queue;
mod sequence;
#[cfg(test)]
mod tests;
mod transfers;

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use skein_model::engine::{Capacity, Want};
use skein_proto::security::Owner;

use super::{Action, Duty, Outbox, PipelineId, SequenceId, Settings, Stages};
use lane::Lane;
use queue::Queue;
use sequence::Sequence;
pub(crate) use sequence::{Finish, Goal, Update, Work};

type Sequences = HashMap<SequenceId, Sequence>;

pub(super) struct Scheduler {
    settings: Settings,
    sequences: Sequences,
    queue: Queue,
    lanes: BTreeMap<PipelineId, Lane>,
    /// The last time at which a lane was seen to take sequences.
    last_open: Instant,
    /// The sequences that have a parked state, with the stages that hold it.
    parked: BTreeMap<SequenceId, (super::Parked, usize)>,
    /// Each snapshot, with the tokens that it has read.
    snapshots: BTreeMap<SequenceId, (super::State, usize)>,
}

impl Scheduler {
    pub(super) fn new(settings: Settings, now: Instant) -> Self {
        let (sequences, queue, lanes) = Default::default();
        Self { settings, sequences, queue, lanes, last_open: now, parked: BTreeMap::new(), snapshots: BTreeMap::new() }
    }

    /// Admits what fits, starts the transfers that are due, and fills each pipeline with steps.
    pub(super) fn poll(&mut self, out: &mut Outbox) {
        self.admit(out);
        for (&pipeline, lane) in &mut self.lanes {
            lane.start_transfers(pipeline, out);
            while let Some((number, step)) = lane.poll_step(&mut self.sequences, self.settings.prefill_chunk) {
                out.push(Action::Step { pipeline, number, step });
            }
        }
    }

    /// Takes the result of the pipeline's oldest step. Says whether it matches that step.
    pub(super) fn handle_result(
        &mut self,
        pipeline: PipelineId,
        tokens: &[u32],
        logprobs: &[f32],
        out: &mut Outbox,
    ) -> bool {
        let Some(rows) = self.lanes.get_mut(&pipeline).and_then(|lane| lane.finish_step(tokens.len(), logprobs.len()))
        else {
            return false;
        };
        let (mut tokens, mut logprobs) = (tokens.iter().copied(), logprobs.iter().copied());
        for (id, row) in rows {
            let token = if row.want == Want::Sample { tokens.next() } else { None };
            let scores = logprobs.by_ref().take(if row.want == Want::Score { row.len as usize } else { 0 }).collect();
            let Some(sequence) = self.sequences.get_mut(&id) else { continue };
            match sequence
                .handle_output(row, token, scores, |token| out.push(Action::Deliver(id, Update::Token(token))))
            {
                Some(last) => self.end(id, last, out),
                None => self.wake(id),
            }
        }
        true
    }

    pub(super) fn handle_submit(&mut self, id: SequenceId, work: Work, now: Instant, out: &mut Outbox) {
        let sequence = Sequence::new(work, now, self.settings.snapshot_interval);
        self.queue.push(id, &sequence);
        self.sequences.insert(id, sequence);
        self.admit(out);
    }

    pub(super) fn handle_cancel(&mut self, id: SequenceId, out: &mut Outbox) {
        if self.sequences.contains_key(&id) {
            self.requeue(id);
        }
        if let Some(sequence) = self.sequences.remove(&id) {
            self.queue.remove(id, &sequence);
            self.snapshots.remove(&id);
            self.discard_parked(id, out);
        }
    }

    pub(super) fn handle_pause(&mut self, id: SequenceId, paused: bool) {
        if let Some(sequence) = self.sequences.get_mut(&id) {
            sequence.paused = paused;
            self.wake(id);
        }
    }

    pub(super) fn handle_tick(&mut self, now: Instant, out: &mut Outbox) {
        if self.is_open() {
            self.last_open = now;
            return self.take_snapshots(out);
        }
        let is_late =
            |id: &SequenceId| now - self.sequences[id].submitted.max(self.last_open) > self.settings.pipeline_timeout;
        for id in self.queue.ids().filter(is_late).collect::<Vec<_>>() {
            self.end(id, Update::NoPipeline, out);
        }
    }

    pub(super) fn add_lane(&mut self, pipeline: PipelineId, stages: Stages, capacity: Capacity, token_seconds: f32) {
        self.lanes.insert(pipeline, Lane::new(stages, capacity, token_seconds));
    }

    /// Puts the lane's sequences back in the queue. Those with a row in flight may be what broke it.
    pub(super) fn remove_lane(&mut self, pipeline: PipelineId, out: &mut Outbox) {
        let Some(lane) = self.lanes.get(&pipeline) else { return };
        lane.discard_unfinished(out);
        let (members, in_flight) = (lane.members.clone(), lane.in_flight_ids());
        for id in members {
            let is_guilty = in_flight.contains(&id) && self.sequence(id).handle_crash(in_flight.len() == 1);
            self.requeue(id);
            if is_guilty {
                self.end(id, Update::Crashed, out);
            }
        }
        self.lanes.remove(&pipeline);
    }

    /// Says whether the lane has retired, with nothing left in it.
    pub(super) fn set_duty(&mut self, pipeline: PipelineId, duty: Duty, out: &mut Outbox) -> bool {
        let Some(lane) = self.lanes.get_mut(&pipeline) else { return false };
        lane.is_open = duty == Duty::Serve;
        duty != Duty::Serve && self.evacuate(pipeline, duty == Duty::Vacate, out)
    }

    pub(super) fn is_open(&self) -> bool {
        self.lanes.values().any(|lane| lane.is_open)
    }

    /// Sequences that hold a slot, and that wait for one.
    pub(super) fn load(&self) -> (usize, usize) {
        (self.sequences.len() - self.queue.len(), self.queue.len())
    }

    pub(super) fn waiting(&self, owner: Owner) -> (usize, usize) {
        self.queue.waiting(owner)
    }

    /// Each free slot goes to the next in the queue, on the lane that would be quickest with it.
    fn admit(&mut self, out: &mut Outbox) {
        while self.queue.len() > 0
            && let lanes = self.lanes.iter_mut().filter(|(_, lane)| lane.room() > 0)
            && let Some((&pipeline, lane)) = lanes.min_by(|a, b| a.1.burden().total_cmp(&b.1.burden()))
            && let Some(id) = self.queue.pop(&self.sequences)
        {
            let slot = lane.enter(id);
            self.sequence(id).place = Some((pipeline, slot));
            self.resume(id, out);
        }
    }

    /// Takes the sequence's slot from it, if it has one.
    fn requeue(&mut self, id: SequenceId) {
        let sequence = self.sequences.get_mut(&id).expect("the caller knows the sequence");
        if let Some((pipeline, slot)) = sequence.leave_slot() {
            self.lanes.get_mut(&pipeline).expect("a slot belongs to a lane").leave(id, slot);
            self.queue.push_again(id, sequence);
        }
    }

    fn wake(&mut self, id: SequenceId) {
        if let Some(sequence) = self.sequences.get_mut(&id)
            && let Some(lane) = sequence.place.and_then(|(pipeline, _)| self.lanes.get_mut(&pipeline))
        {
            lane.wake(id, sequence);
        }
    }

    fn end(&mut self, id: SequenceId, last: Update, out: &mut Outbox) {
        out.push(Action::Deliver(id, last));
        self.handle_cancel(id, out);
    }

    fn sequence(&mut self, id: SequenceId) -> &mut Sequence {
        self.sequences.get_mut(&id).expect("lanes and the queue hold only sequences that exist")
    }

    /// Whether every slot is free and nothing is kept for any sequence.
    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        let is_idle = |lane: &Lane| lane.members.is_empty() && lane.free_slots.len() == lane.capacity.slots;
        self.sequences.len() + self.parked.len() + self.snapshots.len() == 0
            && self.queue.is_idle()
            && self.lanes.values().all(is_idle)
    }
}
