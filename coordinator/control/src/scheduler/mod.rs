//! Continuous batching of one model, over any number of its pipelines.
//!
//! A sequence is in exactly one place: in the `queue`, or running in the `replica` that schedules one pipeline. Tokens
//! are the truth and state is a cache, so a sequence that loses its slot simply goes back to the queue.

mod adapters;
mod backups;
mod batch;
mod models;
mod moves;
mod prefix_cache;
mod prefix_index;
mod queue;
mod replica;
mod running;
mod sequence;
mod slots;
mod steps;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use skein_model::engine::{AdapterKey, Capacity, RowOutput, StepTime};

use crate::action::Outbox;
use crate::pool::Duty;
use crate::{
    Failure, ModelId, ModelSettings, Outcome, Owner, Permit, PipelineId, SequenceId, Settings, Stages, Submission,
    Update, WorkerId,
};
pub(crate) use models::Schedulers;
use moves::MOVES_AT_ONCE;
use queue::Queue;
pub(crate) use queue::Queued;
use replica::Replica;
use sequence::Sequence;
pub(crate) use steps::{AwaitedStep, Mismatch};

/// An owner that has waited this long for its fair share of the slots takes one from another owner. Most waits end
/// sooner by themselves, and cost nobody a move.
const PREEMPT_AFTER: Duration = Duration::from_secs(1);

pub(crate) struct Scheduler {
    settings: Settings,
    model: ModelSettings,
    adapters: BTreeSet<ModelId>,
    queue: Queue,
    replicas: BTreeMap<PipelineId, Replica>,
    /// When a replica was last seen to take sequences.
    last_open: Instant,
}

/// Sequences that hold a slot, and sequences that wait for one.
#[derive(Clone, Copy, Default)]
pub(crate) struct Load {
    pub(crate) running: usize,
    pub(crate) waiting: usize,
}

impl Scheduler {
    pub(crate) fn new(settings: Settings, model: ModelSettings, now: Instant) -> Self {
        Self {
            settings,
            model,
            adapters: BTreeSet::new(),
            queue: Queue::default(),
            replicas: BTreeMap::new(),
            last_open: now,
        }
    }

    /// Gives out the free slots, starts the moves that are due, and fills each pipeline with steps.
    pub(crate) fn schedule(&mut self, now: Instant, out: &mut Outbox) {
        self.give_out_slots(now, out);
        for replica in self.replicas.values_mut() {
            replica.schedule(now, out);
        }
    }

    /// Takes the result of a pipeline's oldest step.
    pub(crate) fn handle_result(
        &mut self,
        pipeline: PipelineId,
        number: u64,
        rows: Vec<RowOutput>,
        now: Instant,
        out: &mut Outbox,
    ) -> Result<(), Mismatch> {
        match self.replicas.get_mut(&pipeline) {
            Some(replica) => replica.handle_result(number, rows, now, out),
            None => Err(Mismatch),
        }
    }

    pub(crate) fn submit(&mut self, id: SequenceId, submission: Submission, now: Instant, out: &mut Outbox) {
        let adapter = self.adapters.get(&submission.job.model).copied();
        self.queue.push(Sequence::new(id, submission, adapter, &self.settings, now), now);
        self.give_out_slots(now, out);
    }

    pub(crate) fn cancel(&mut self, id: SequenceId, out: &mut Outbox) {
        if let Some(sequence) = self.remove(id) {
            sequence.discard(out);
        }
    }

    pub(crate) fn handle_transferred(
        &mut self,
        pipeline: PipelineId,
        transfer: u64,
        outcome: Outcome,
        now: Instant,
        out: &mut Outbox,
    ) {
        let Some(replica) = self.replicas.get_mut(&pipeline) else { return };
        if let Some(parked) = replica.handle_transferred(transfer, outcome, out) {
            self.queue.push(parked, now);
        }
    }

    pub(crate) fn handle_backlog(&mut self, id: SequenceId, unread: usize, now: Instant) {
        if let Some(sequence) = self.sequence_mut(id) {
            sequence.note_backlog(unread, now);
        }
        for replica in self.replicas.values_mut() {
            replica.release_followers_if_paused(id);
        }
    }

    pub(crate) fn handle_permit(&mut self, id: SequenceId, permit: Permit) {
        if let Some(sequence) = self.sequence_mut(id) {
            sequence.permit(permit);
        }
    }

    /// `detail` says why no pipeline is serving, if none is. Snapshots may take `snapshot_bytes` in all.
    pub(crate) fn handle_tick(&mut self, detail: &str, snapshot_bytes: usize, now: Instant, out: &mut Outbox) {
        let Settings { pipeline_timeout, queue_timeout, reader_timeout, .. } = self.settings;
        let stalled = self.sequences().filter(|sequence| sequence.paused_for(now) > reader_timeout);
        self.fail(stalled.map(Sequence::id).collect(), Failure::SlowReader(reader_timeout), out);
        for sequence in self.replicas.values_mut().flat_map(|replica| replica.handle_tick(now)) {
            self.queue.push(sequence, now);
        }

        if self.is_open() {
            self.last_open = now;
            self.fail(self.queue.starved(queue_timeout, now), Failure::NoSlot(queue_timeout), out);
            self.preempt(now, out);
            self.take_snapshots(snapshot_bytes, out);
        } else {
            let late =
                self.queue.iter().filter(|sequence| now - sequence.submitted().max(self.last_open) > pipeline_timeout);
            let failure = Failure::NoPipeline { timeout: pipeline_timeout, detail: detail.into() };
            self.fail(late.map(Sequence::id).collect(), failure, out);
        }
    }

    pub(crate) fn add_replica(
        &mut self,
        id: PipelineId,
        stages: Stages,
        capacity: Capacity,
        step_time: StepTime,
        now: Instant,
    ) {
        let mut replica = Replica::new(id, stages, capacity, step_time, &self.settings, &self.model, now);
        for &adapter in &self.adapters {
            replica.add_adapter(adapter);
        }
        self.replicas.insert(id, replica);
    }

    pub(crate) fn add_adapter(&mut self, adapter: ModelId) {
        self.adapters.insert(adapter);
        for replica in self.replicas.values_mut() {
            replica.add_adapter(adapter);
        }
    }

    /// Any sequences that it still has fail.
    pub(crate) fn remove_adapter(&mut self, adapter: ModelId, out: &mut Outbox) {
        self.adapters.remove(&adapter);
        let own = self.sequences().filter(|sequence| sequence.adapter() == Some(adapter));
        self.fail(own.map(Sequence::id).collect(), Failure::ModelGone, out);
        for replica in self.replicas.values_mut() {
            replica.remove_adapter(adapter);
        }
    }

    /// Gives the adapter of that load, if it is still wanted.
    pub(crate) fn finish_adapter_load(
        &mut self,
        pipeline: PipelineId,
        key: AdapterKey,
        refusal: Option<&str>,
        out: &mut Outbox,
    ) -> Option<ModelId> {
        self.replicas.get_mut(&pipeline)?.finish_adapter_load(key, refusal, out)
    }

    /// Whether every replica that takes sequences has the adapter.
    pub(crate) fn has_loaded(&self, adapter: ModelId) -> bool {
        self.replicas.values().all(|replica| !replica.is_open() || replica.has_adapter(adapter))
    }

    /// Puts the replica's sequences back in the queue. `cause` is why its pipeline failed, if it had any left.
    pub(crate) fn remove_replica(&mut self, pipeline: PipelineId, cause: &str, now: Instant, out: &mut Outbox) {
        let Some(replica) = self.replicas.remove(&pipeline) else { return };
        for sequence in replica.abandon(cause, out) {
            self.queue.push(sequence, now);
        }
    }

    /// For a model that is no longer served.
    fn fail_all(mut self, out: &mut Outbox) {
        let ids = self.sequences().map(Sequence::id).collect();
        self.fail(ids, Failure::ModelGone, out);
        for replica in self.replicas.into_values() {
            replica.abandon("", out);
        }
    }

    fn take_all(&mut self, model: ModelId, now: Instant) -> Vec<(SequenceId, Submission)> {
        let ids: Vec<_> = self.sequences().map(Sequence::id).collect();
        let jobs = ids.into_iter().filter_map(|id| Some((id, self.remove(id)?.into_submission(model)))).collect();
        self.replicas.clear();
        self.last_open = now;
        jobs
    }

    /// A replica that is to retire parks a few of its sequences at each call.
    pub(crate) fn set_duty(&mut self, pipeline: PipelineId, duty: Duty, out: &mut Outbox) {
        let Some(replica) = self.replicas.get_mut(&pipeline) else { return };
        replica.set_open(duty == Duty::Serve);
        let moves = match duty {
            Duty::Serve => return,
            Duty::Vacate => MOVES_AT_ONCE,
            Duty::WindDown => {
                // A sequence stands still from here to there, so it leaves only if it can soon arrive.
                let open = self.replicas.values().filter(|replica| replica.is_open());
                let arriving: usize = open.map(Replica::moves).sum();
                self.room().min((2 * MOVES_AT_ONCE).saturating_sub(arriving)).min(MOVES_AT_ONCE)
            }
        };
        if let Some(replica) = self.replicas.get_mut(&pipeline) {
            replica.evacuate(moves, out);
        }
    }

    /// Whether the replica takes no more sequences, and has none left.
    pub(crate) fn has_retired(&self, pipeline: PipelineId) -> bool {
        self.replicas.get(&pipeline).is_some_and(|replica| !replica.is_open() && replica.is_empty())
    }

    fn has_replica(&self, pipeline: PipelineId) -> bool {
        self.replicas.contains_key(&pipeline)
    }

    pub(crate) fn awaited_step(&self, pipeline: PipelineId) -> Option<AwaitedStep> {
        self.replicas.get(&pipeline)?.awaited_step(self.settings.step_timeout)
    }

    pub(crate) fn has_parked_on(&self, worker: WorkerId) -> bool {
        self.sequences().any(|sequence| sequence.backups.is_parked_on(worker))
    }

    pub(crate) fn is_open(&self) -> bool {
        self.replicas.values().any(Replica::is_open)
    }

    /// How many more sequences could run now.
    pub(crate) fn room(&self) -> usize {
        self.replicas.values().map(Replica::room).sum()
    }

    /// By the sequences' adapter.
    pub(crate) fn loads(&self) -> BTreeMap<Option<ModelId>, Load> {
        let mut loads = BTreeMap::<_, Load>::new();
        for sequence in self.replicas.values().flat_map(Replica::sequences) {
            loads.entry(sequence.adapter()).or_default().running += 1;
        }
        for sequence in self.queue.iter() {
            loads.entry(sequence.adapter()).or_default().waiting += 1;
        }
        loads
    }

    pub(crate) fn queued(&self, owner: Owner) -> Queued {
        self.queue.of(owner)
    }

    /// Whether every slot is free or cached, and nothing is kept for any sequence.
    #[cfg(test)]
    pub(crate) fn is_idle(&self) -> bool {
        self.queue.iter().next().is_none() && self.replicas.values().all(Replica::is_idle)
    }

    /// Each free slot goes to the next in the queue, on the replica that would be quickest with it.
    fn give_out_slots(&mut self, now: Instant, out: &mut Outbox) {
        while self.room() > 0
            && let Some(sequence) = self.queue.pop(|owner| running_for(&self.replicas, owner), now)
        {
            let candidates = self.replicas.values_mut().filter(|replica| replica.room() > 0);
            let costs = candidates.map(|replica| (replica.cost_of(&sequence), replica));
            let (_, replica) = costs.min_by(|a, b| a.0.total_cmp(&b.0)).expect("one of them has room");
            replica.add(sequence, out);
        }
    }

    /// Parks one sequence of the owner that holds the most slots, if another owner waits for its fair share.
    fn preempt(&mut self, now: Instant, out: &mut Outbox) {
        let running = |owner| running_for(&self.replicas, owner);
        let Some(next) = self.queue.peek(running) else { return };
        if now - next.submitted() < PREEMPT_AFTER || self.room() > 0 || self.replicas.values().any(Replica::is_parking)
        {
            return;
        }
        let owners = self.replicas.values().flat_map(Replica::owners);
        let Some(greediest) = owners.max_by_key(|&owner| running(owner)) else { return };
        // With a difference of one, the two would only take the slot from each other in turn.
        if running(greediest) < running(next.owner()) + 2 {
            return;
        }
        let open = self.replicas.values_mut().filter(|replica| replica.is_open());
        if let Some(replica) = open.max_by_key(|replica| replica.running_for(greediest)) {
            replica.preempt(greediest, out);
        }
    }

    /// The coordinator's memory that snapshots take, or may soon.
    fn snapshot_bytes(&self) -> usize {
        let kept = self.sequences().filter(|sequence| sequence.backups.has_snapshot()).count();
        let moving: usize = self.replicas.values().map(Replica::moves).sum();
        (kept + moving) * self.model.state_bytes
    }

    /// Starts one snapshot on each replica that has no other move, and no more in all than fit into `bytes`.
    fn take_snapshots(&mut self, bytes: usize, out: &mut Outbox) {
        let mut room = bytes.saturating_sub(self.snapshot_bytes()) / self.model.state_bytes;
        for replica in self.replicas.values_mut().filter(|replica| replica.is_open() && replica.moves() == 0) {
            // Without room, only a sequence that has a snapshot can take another, in its place.
            let is_due =
                |sequence: &&Sequence| sequence.wants_snapshot() && (room > 0 || sequence.backups.has_snapshot());
            let due = replica.movable().find(is_due).map(Sequence::id);
            if let Some(id) = due {
                replica.snapshot(id, self.settings.snapshot_interval, out);
                room = room.saturating_sub(1);
            }
        }
    }

    fn fail(&mut self, ids: Vec<SequenceId>, failure: Failure, out: &mut Outbox) {
        for id in ids {
            if let Some(sequence) = self.remove(id) {
                sequence.end(Update::Failed(failure.clone()), out);
            }
        }
    }

    fn remove(&mut self, id: SequenceId) -> Option<Sequence> {
        let running = self.replicas.values_mut().find_map(|replica| replica.remove(id));
        running.or_else(|| self.queue.remove(id))
    }

    fn sequences(&self) -> impl Iterator<Item = &Sequence> {
        self.replicas.values().flat_map(Replica::sequences).chain(self.queue.iter())
    }

    fn sequence_mut(&mut self, id: SequenceId) -> Option<&mut Sequence> {
        let running = self.replicas.values_mut().find_map(|replica| replica.sequence_mut(id));
        running.or_else(|| self.queue.get_mut(id))
    }
}

fn running_for(replicas: &BTreeMap<PipelineId, Replica>, owner: Owner) -> usize {
    replicas.values().map(|replica| replica.running_for(owner)).sum()
}
