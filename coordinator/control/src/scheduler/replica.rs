//! Schedules one pipeline: it takes sequences into slots, sends their rows in steps, and applies the results.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use skein_model::engine::{AdapterKey, Capacity, RowOutput, StepTime};

use super::Sequence;
use super::adapters::Adapters;
use super::batch::{Batcher, Draft};
use super::moves::{Move, Moves};
use super::prefix_cache::{PrefixCache, Start};
use super::running::Running;
use super::slots::SlotTable;
use super::steps::{AwaitedStep, Mismatch, StepsInFlight};
use crate::action::Outbox;
#[cfg(test)]
use crate::simulation::{Bug, is_planted};
use crate::{
    Action, Failure, ModelId, ModelSettings, Outcome, Owner, Parked, PipelineId, SequenceId, Settings, Stages,
    Transfer, Update,
};

/// When replicas are compared, a job's reply counts as this many tokens on top of its prompt. Otherwise any cached prefix
/// would outweigh any load.
const TYPICAL_REPLY: usize = 256;

pub(super) struct Replica {
    pipeline: PipelineId,
    stages: Stages,
    /// Whether it takes new sequences.
    is_open: bool,
    /// How many slots sequences may hold. The cache has the others, and any that are idle.
    max_running: usize,
    running: BTreeMap<SequenceId, Running>,
    /// How many of those each owner has.
    owners: BTreeMap<Owner, usize>,
    slots: SlotTable,
    cache: PrefixCache,
    moves: Moves,
    adapters: Adapters,
    batcher: Batcher,
    steps: StepsInFlight,
}

impl Replica {
    pub(super) fn new(
        pipeline: PipelineId,
        stages: Stages,
        capacity: Capacity,
        step_time: StepTime,
        settings: &Settings,
        model: &ModelSettings,
        now: Instant,
    ) -> Self {
        Self {
            pipeline,
            is_open: true,
            max_running: model.running(capacity.slots),
            running: BTreeMap::new(),
            owners: BTreeMap::new(),
            slots: SlotTable::new(capacity.slots),
            cache: PrefixCache::new(model.cache_slots > 0),
            moves: Moves::default(),
            adapters: Adapters::default(),
            batcher: Batcher::new(stages.len(), capacity, settings.prefill_chunk),
            steps: StepsInFlight::new(step_time, model, now),
            stages,
        }
    }

    /// Sends as many steps as the pipeline has room for, and begins the moves and loads that are due.
    pub(super) fn schedule(&mut self, now: Instant, out: &mut Outbox) {
        loop {
            while let Some(follower) = self.cache.pop_released() {
                self.start(follower, out);
            }
            match self.batcher.next(&mut self.running, &self.steps, &self.cache) {
                Some(draft) if !draft.sequences.is_empty() || self.slots.has_commands() => self.send(draft, now, out),
                _ => break,
            }
        }
        for Move { id, slot, kind, .. } in self.moves.begin_due(self.steps.finished()) {
            out.push(Action::Transfer { pipeline: self.pipeline, stages: self.stages.clone(), id, slot, kind });
        }
        for key in self.adapters.take_unused(self.steps.finished()) {
            out.push(Action::UnloadAdapter { pipeline: self.pipeline, stages: self.stages.clone(), key });
        }
        if let Some((adapter, key)) = self.adapters.begin_load(out) {
            out.push(Action::LoadAdapter { pipeline: self.pipeline, stages: self.stages.clone(), adapter, key });
        }
    }

    fn send(&mut self, Draft { mut step, sequences, .. }: Draft, now: Instant, out: &mut Outbox) {
        step.commands.splice(..0, self.slots.take_commands());
        for running in sequences.iter().filter_map(|id| self.running.get(id)) {
            self.cache.pass(running, &mut self.slots);
        }
        let number = self.steps.next_number();
        self.steps.push(&sequences, &step.rows, now);
        out.push(Action::Step { pipeline: self.pipeline, number, step, sequences });
    }

    pub(super) fn handle_result(
        &mut self,
        number: u64,
        outputs: Vec<RowOutput>,
        now: Instant,
        out: &mut Outbox,
    ) -> Result<(), Mismatch> {
        let rows = self.steps.finish(number, &outputs, now)?;
        for ((id, row), output) in rows.into_iter().zip(outputs) {
            // A sequence that has ended may still have had rows in flight.
            let Some(running) = self.running.get_mut(&id) else { continue };
            match running.handle_output(row, output, out) {
                Some(last) => {
                    if last == Update::Failed(Failure::NotFinite) {
                        self.cache.purge(&running.sequence, &mut self.slots);
                    }
                    self.end(id, last, out);
                }
                None if running.sequence.is_ready_to_save() && running.is_settled() => {
                    self.begin_move(id, Transfer::Snapshot, out);
                }
                None => {}
            }
        }
        Ok(())
    }

    /// Gives the sequence a slot. There must be room.
    pub(super) fn add(&mut self, sequence: Sequence, out: &mut Outbox) {
        self.cache.touch(&sequence);
        let slot = self.slots.take().or_else(|| self.cache.evict()).expect("the caller has seen room");
        let id = sequence.id();
        *self.owners.entry(sequence.owner()).or_default() += 1;
        self.running.insert(id, Running::new(sequence, slot, self.stages.len()));
        self.start(id, out);
    }

    /// Takes the sequence out of its slot. Whatever it has in flight is ignored when it comes back.
    pub(super) fn remove(&mut self, id: SequenceId) -> Option<Sequence> {
        let running = self.running.remove(&id)?;
        self.owners.entry(running.sequence.owner()).and_modify(|count| *count -= 1);
        self.cache.forget(&running.sequence);
        self.moves.cancel(id);
        // A move that has begun keeps the slot until the workers have answered.
        if !self.moves.touches(running.slot()) {
            self.slots.release(running.slot());
        }
        Some(running.sequence)
    }

    /// Brings the best state that there is into the sequence's slot: a parked one, or else a snapshot, or else the
    /// longest prefix that is cached, or else its initial state.
    fn start(&mut self, id: SequenceId, out: &mut Outbox) {
        let Some(running) = self.running.get(&id) else { return };
        let sequence = &running.sequence;
        if let Some(adapter) = sequence.adapter().filter(|&adapter| !self.has_adapter(adapter)) {
            self.adapters.hurry(adapter);
            self.running.entry(id).and_modify(Running::await_adapter);
            return;
        }
        if let Some(transfer) = sequence.backups.newest() {
            return self.begin_move(id, transfer, out);
        }
        self.cache.cancel_pending(sequence);
        match (self.cache.plan(sequence, &self.running), sequence.initial_state()) {
            (Start::Cached { slot, position }, _) => {
                if position > 0 && !sequence.has_started() {
                    out.push(Action::Deliver(id, Update::Cached(position)));
                }
                self.slots.copy(running.slot(), slot);
                self.start_at(id, position, out);
            }
            (Start::Follow, _) => {
                self.running.entry(id).and_modify(Running::follow);
            }
            (Start::FromTheBeginning, Some(state)) => {
                self.begin_move(id, Transfer::Restore(state.tensors.clone()), out)
            }
            (Start::FromTheBeginning, None) => {
                self.slots.reset(running.slot());
                self.start_at(id, 0, out);
            }
        }
    }

    fn start_at(&mut self, id: SequenceId, position: usize, out: &mut Outbox) {
        let Some(running) = self.running.get_mut(&id) else { return };
        running.start(position, out);
        let adapter = running.sequence.adapter().and_then(|adapter| self.adapters.key_of(adapter));
        self.slots.set_adapter(running.slot(), adapter);
        self.cache.pass(running, &mut self.slots);
        if running.sequence.is_ready_to_save() {
            self.begin_move(id, Transfer::Snapshot, out);
        }
    }

    fn begin_move(&mut self, id: SequenceId, kind: Transfer, out: &mut Outbox) {
        let Some(running) = self.running.get_mut(&id) else { return };
        match kind {
            Transfer::Pull(_) | Transfer::Restore(_) => running.load(),
            Transfer::Park | Transfer::Snapshot => running.unload(),
        }
        // Commands that wait for the next step may touch the slot too.
        let after = self.steps.next_number() + u64::from(self.slots.has_commands());
        self.moves.push(Move { id: out.new_id(), sequence: id, slot: running.slot(), kind }, after);
    }

    /// Gives the sequence if it was parked, and so has left its slot.
    pub(super) fn handle_transferred(&mut self, transfer: u64, outcome: Outcome, out: &mut Outbox) -> Option<Sequence> {
        let Move { sequence: id, slot, kind, .. } = self.moves.finish(transfer)?;
        let is_done = matches!(outcome, Outcome::Done(_));
        let parked = Parked { key: transfer, stages: self.stages.clone() };
        let Some(running) = self.running.get_mut(&id) else {
            // The sequence ended during its move.
            if matches!(kind, Transfer::Park) {
                out.push(Action::Discard(parked));
            }
            self.slots.release(slot);
            return None;
        };
        let position = running.sequence.processed();
        let is_saving = running.sequence.is_ready_to_save();
        let backups = &mut running.sequence.backups;
        match (kind, outcome) {
            (Transfer::Park, _) => {
                backups.set_parked(parked, position);
                if !is_done {
                    backups.discard_parked(out);
                }
                return self.remove(id);
            }
            (Transfer::Snapshot, Outcome::Done(Some(state))) if is_saving => self.end(id, Update::Saved(state), out),
            (Transfer::Snapshot, _) if is_saving => {
                self.try_again(id, out, |replica, out| replica.begin_move(id, Transfer::Snapshot, out))
            }
            (Transfer::Snapshot, outcome) => {
                if let Outcome::Done(Some(state)) = outcome {
                    #[cfg(test)]
                    let position = position - usize::from(is_planted(Bug::SnapshotsAreOffByOne));
                    backups.set_snapshot(state, position);
                }
                running.resume();
            }
            (Transfer::Pull(_), _) => match backups.discard_parked(out) {
                Some(position) if is_done => {
                    out.totals.moved_states += 1;
                    self.start_at(id, position, out);
                }
                _ => self.start(id, out),
            },
            (Transfer::Restore(_), _) => match (backups.snapshot_position(), is_done) {
                (Some(position), true) => {
                    out.totals.restored_snapshots += 1;
                    self.start_at(id, position, out);
                }
                (Some(_), false) => {
                    backups.discard_snapshot();
                    self.start(id, out);
                }
                // Without a snapshot, it was the sequence's initial state.
                (None, true) => self.start_at(id, 0, out),
                (None, false) => self.try_again(id, out, |replica, out| replica.start(id, out)),
            },
        }
        None
    }

    pub(super) fn add_adapter(&mut self, adapter: ModelId) {
        self.adapters.add(adapter);
    }

    /// Its sequences must have ended.
    pub(super) fn remove_adapter(&mut self, adapter: ModelId) {
        self.adapters.remove(adapter, self.steps.next_number());
    }

    pub(super) fn has_adapter(&self, adapter: ModelId) -> bool {
        self.adapters.key_of(adapter).is_some()
    }

    /// Starts the sequences that waited for that load, or fails them if it has a `refusal`. Gives its adapter, if that
    /// is still wanted.
    pub(super) fn finish_adapter_load(
        &mut self,
        key: AdapterKey,
        refusal: Option<&str>,
        out: &mut Outbox,
    ) -> Option<ModelId> {
        let adapter = self.adapters.finish_load(key, refusal.is_none())?;
        let waiting = self.running.iter().filter(|(_, running)| running.awaits(adapter));
        for id in waiting.map(|(&id, _)| id).collect::<Vec<_>>() {
            match refusal {
                Some(reason) => self.end(id, Update::Failed(Failure::AdapterRefused(reason.into())), out),
                None => self.start(id, out),
            }
        }
        Some(adapter)
    }

    /// For a move that was refused, and that the sequence cannot do without.
    fn try_again(&mut self, id: SequenceId, out: &mut Outbox, again: impl FnOnce(&mut Self, &mut Outbox)) {
        let Some(sequence) = self.sequence_mut(id) else { return };
        sequence.backups.note_refusal();
        if sequence.backups.may_try_again() {
            again(self, out);
        } else {
            self.end(id, Update::Failed(Failure::StateRefused), out);
        }
    }

    fn end(&mut self, id: SequenceId, last: Update, out: &mut Outbox) {
        if let Some(sequence) = self.remove(id) {
            sequence.end(last, out);
        }
    }

    /// Gives the sequence if a move can begin for it now. Otherwise it will be ready when it is asked for again.
    fn settle(&mut self, id: SequenceId) -> Option<&mut Running> {
        let running = self.running.get_mut(&id)?;
        running.prepare_to_move();
        running.is_settled().then_some(running)
    }

    pub(super) fn snapshot(&mut self, id: SequenceId, interval: usize, out: &mut Outbox) {
        let Some(running) = self.settle(id) else { return };
        let next = running.sent().saturating_add(interval);
        running.sequence.backups.put_off_snapshot(next);
        self.begin_move(id, Transfer::Snapshot, out);
    }

    /// Parks sequences, the oldest first, until that many moves are under way.
    pub(super) fn evacuate(&mut self, moves: usize, out: &mut Outbox) {
        self.running.values_mut().for_each(Running::prepare_to_move);
        let leaving: Vec<_> = self.movable().map(Sequence::id).take(moves.saturating_sub(self.moves.len())).collect();
        for id in leaving {
            self.begin_move(id, Transfer::Park, out);
        }
    }

    /// Gives the sequences that should move and cannot, which leave their slots without their states.
    pub(super) fn handle_tick(&mut self, now: Instant) -> Vec<Sequence> {
        let mut blocking = Vec::new();
        for (&id, running) in &mut self.running {
            running.handle_tick(now);
            if running.blocks_a_move(now) {
                blocking.push(id);
            }
        }
        blocking.into_iter().filter_map(|id| self.remove(id)).collect()
    }

    /// Parks the owner's newest sequence.
    pub(super) fn preempt(&mut self, owner: Owner, out: &mut Outbox) {
        let newest = self.movable().filter(|sequence| sequence.owner() == owner).map(Sequence::id).max();
        if let Some(id) = newest
            && self.settle(id).is_some()
        {
            self.begin_move(id, Transfer::Park, out);
        }
    }

    /// For a pipeline that has ended. Gives the sequences that can go on elsewhere, and fails one that has broken it.
    pub(super) fn abandon(self, cause: &str, out: &mut Outbox) -> Vec<Sequence> {
        for key in self.moves.unfinished_parks() {
            out.push(Action::Discard(Parked { key, stages: self.stages.clone() }));
        }
        let in_flight = self.steps.sequences();
        let mut survivors = Vec::new();
        for (id, running) in self.running {
            let sent = running.sent();
            let mut sequence = running.sequence;
            if in_flight.contains(&id) {
                if in_flight.len() == 1 && sequence.is_suspect() {
                    sequence.end(Update::Failed(Failure::Crashed(cause.into())), out);
                    continue;
                }
                sequence.note_crash(sent);
            }
            survivors.push(sequence);
        }
        survivors
    }

    /// Nobody should wait for a sequence that waits for its own reader.
    pub(super) fn release_followers_if_paused(&mut self, id: SequenceId) {
        if let Some(running) = self.running.get(&id)
            && running.sequence.is_paused()
        {
            self.cache.cancel_pending(&running.sequence);
        }
    }

    /// How slowly the sequence would be served here, in no unit.
    pub(super) fn cost_of(&self, sequence: &Sequence) -> f32 {
        // Times are rounded to a power of 4, so that replicas which are nearly alike fill evenly.
        let exponent = self.steps.token_seconds().max(1e-3).log(4.).round();
        let load = (self.running.len() + 1) as f32 * 4f32.powf(exponent);
        let tokens = TYPICAL_REPLY + sequence.tokens().len() - self.cache.cached(sequence);
        load * tokens as f32
    }

    /// How many more sequences it takes.
    pub(super) fn room(&self) -> usize {
        let held = self.slots.in_use() - self.cache.slots();
        if self.is_open { self.max_running.saturating_sub(held) } else { 0 }
    }

    pub(super) fn set_open(&mut self, is_open: bool) {
        self.is_open = is_open;
    }

    pub(super) fn is_open(&self) -> bool {
        self.is_open
    }

    pub(super) fn is_empty(&self) -> bool {
        self.running.is_empty() && self.moves.len() == 0
    }

    pub(super) fn moves(&self) -> usize {
        self.moves.len()
    }

    pub(super) fn is_parking(&self) -> bool {
        self.moves.is_parking()
    }

    pub(super) fn awaited_step(&self, timeout: Duration) -> Option<AwaitedStep> {
        self.steps.awaited(timeout)
    }

    pub(super) fn owners(&self) -> impl Iterator<Item = Owner> {
        self.owners.keys().copied()
    }

    pub(super) fn running_for(&self, owner: Owner) -> usize {
        self.owners.get(&owner).copied().unwrap_or(0)
    }

    pub(super) fn sequences(&self) -> impl Iterator<Item = &Sequence> {
        self.running.values().map(|running| &running.sequence)
    }

    /// The sequences that could be chosen for a move.
    pub(super) fn movable(&self) -> impl Iterator<Item = &Sequence> {
        self.running.values().filter(|running| running.could_move()).map(|running| &running.sequence)
    }

    pub(super) fn sequence_mut(&mut self, id: SequenceId) -> Option<&mut Sequence> {
        self.running.get_mut(&id).map(|running| &mut running.sequence)
    }

    #[cfg(test)]
    pub(super) fn is_idle(&self) -> bool {
        self.is_empty()
            && self.cache.is_idle()
            && self.slots.in_use() == self.cache.slots()
            && self.owners.values().all(|&count| count == 0)
    }
}
