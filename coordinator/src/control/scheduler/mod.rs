//! Continuous batching over any number of pipelines.
//!
//! Tokens are the truth and state is a cache. A sequence that loses its slot waits for another, and goes on from its
//! parked state, or else its snapshot, or else the longest prefix that is cached, or else its first token.

mod cache;
mod lane;
mod prefixes;
mod queue;
mod sequence;
mod transfers;

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use skein_model::engine::{Capacity, RowOutput};
use skein_proto::security::Owner;

use super::{Action, Duty, Failure, Job, Outbox, Permit, PipelineId, SequenceId, Settings, Stages, Update};
use lane::Lane;
use queue::Queue;
use sequence::Sequence;

/// A request is taken to cost as much as this many prompt tokens, beyond those that it must read.
const TYPICAL_REPLY: usize = 256;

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
        loop {
            while let Some(id) = self.lanes.values_mut().find_map(|lane| lane.released.pop_first()) {
                self.resume(id, out);
            }
            self.admit(out);
            for (&pipeline, lane) in &mut self.lanes {
                lane.start_transfers(pipeline, out);
                while lane.released.is_empty()
                    && let Some((number, step)) = lane.poll_step(&mut self.sequences, self.settings.prefill_chunk)
                {
                    out.push(Action::Step { pipeline, number, step });
                }
            }
            if self.lanes.values().all(|lane| lane.released.is_empty()) {
                return;
            }
        }
    }

    /// Takes the result of the pipeline's oldest step. Says whether it matches that step.
    pub(super) fn handle_result(&mut self, pipeline: PipelineId, outputs: Vec<RowOutput>, out: &mut Outbox) -> bool {
        let Some(rows) = self.lanes.get_mut(&pipeline).and_then(|lane| lane.finish_step(&outputs)) else {
            return false;
        };
        for ((id, row), output) in rows.into_iter().zip(outputs) {
            let Some(sequence) = self.sequences.get_mut(&id) else { continue };
            let last = sequence.handle_output(row, output, |update| out.push(Action::Deliver(id, update)));
            if let (Some(Update::Failed(_)), Some(lane)) = (&last, self.lanes.get_mut(&pipeline)) {
                lane.forget(id, sequence);
            }
            match last {
                Some(last) => self.end(id, last, out),
                None => self.wake(id, out),
            }
        }
        true
    }

    pub(super) fn handle_submit(&mut self, id: SequenceId, work: Job, now: Instant, out: &mut Outbox) {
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

    pub(super) fn handle_pause(&mut self, id: SequenceId, paused: bool, out: &mut Outbox) {
        if let Some(sequence) = self.sequences.get_mut(&id) {
            sequence.paused = paused;
            self.wake(id, out);
        }
    }

    pub(super) fn handle_permit(&mut self, id: SequenceId, permit: Permit, out: &mut Outbox) {
        if let Some(sequence) = self.sequences.get_mut(&id) {
            sequence.permit(permit);
            self.wake(id, out);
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
            self.end(id, Update::Failed(Failure::NoPipeline), out);
        }
    }

    pub(super) fn add_lane(&mut self, pipeline: PipelineId, stages: Stages, capacity: Capacity, token_seconds: f32) {
        self.lanes.insert(pipeline, Lane::new(stages, capacity, token_seconds, &self.settings));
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
                self.end(id, Update::Failed(Failure::Crashed), out);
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

    pub(super) fn owners(&self, pipeline: PipelineId, step: u64) -> impl Iterator<Item = SequenceId> {
        self.lanes.get(&pipeline).into_iter().flat_map(move |lane| lane.owners(step))
    }

    /// Each free slot goes to the next in the queue, on the lane that would be quickest with it.
    fn admit(&mut self, out: &mut Outbox) {
        while self.lanes.values().any(|lane| lane.room() > 0)
            && let Some(id) = self.queue.pop(&self.sequences)
        {
            let sequence = &self.sequences[&id];
            let cost = |lane: &Lane| lane.burden() * (TYPICAL_REPLY + sequence.len() - lane.cached(sequence)) as f32;
            let lanes = self.lanes.iter_mut().filter(|(_, lane)| lane.room() > 0).map(|lane| (cost(lane.1), lane));
            let (_, (&pipeline, lane)) = lanes.min_by(|a, b| a.0.total_cmp(&b.0)).expect("one has room");
            let slot = lane.enter(id, sequence);
            self.sequence(id).place = Some((pipeline, slot));
            self.resume(id, out);
        }
    }

    /// Takes the sequence's slot from it, if it has one.
    fn requeue(&mut self, id: SequenceId) {
        let sequence = self.sequences.get_mut(&id).expect("the caller knows the sequence");
        if let Some((pipeline, slot)) = sequence.leave_slot() {
            self.lanes.get_mut(&pipeline).expect("a slot belongs to a lane").leave(id, sequence, slot);
            self.queue.push_again(id, sequence);
        }
    }

    fn wake(&mut self, id: SequenceId, out: &mut Outbox) {
        if let Some(sequence) = self.sequences.get_mut(&id)
            && let Some(lane) = sequence.place.and_then(|(pipeline, _)| self.lanes.get_mut(&pipeline))
        {
            lane.wake(id, sequence);
            if sequence.is_ready_to_save() {
                self.begin_move(id, super::Transfer::Snapshot, out);
            }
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
        let is_idle = |lane: &Lane| {
            lane.members.is_empty()
                && !lane.cache.has_promises()
                && lane.free_slots.len() + lane.cache.slots() == lane.capacity.slots
        };
        self.sequences.len() + self.parked.len() + self.snapshots.len() == 0
            && self.queue.is_idle()
            && self.lanes.values().all(is_idle)
    }
}
