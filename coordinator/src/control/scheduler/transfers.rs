//! Moves of state into and out of slots. A sequence stands still for its move, which begins only when every step that
//! could touch the slot has finished. So a state always belongs to a token count that the coordinator knows.

use super::super::{Action, Failure, Outbox, Outcome, Parked, PipelineId, SequenceId, Transfer, Update, WorkerId};
use super::prefixes::Beginning;
use super::{Lane, Scheduler};

/// More at once would only make each sequence stand still for longer.
const MOVES_AT_ONCE: usize = 2;
const MAX_REFUSALS: u32 = 4;

pub(super) struct Move {
    id: u64,
    pub(super) sequence: SequenceId,
    pub(super) slot: u32,
    kind: Transfer,
    /// How many of the lane's steps must have finished.
    after: u64,
    pub(super) has_begun: bool,
}

impl Scheduler {
    /// Starts a sequence in the slot that it was given, from the newest state that there is.
    pub(super) fn resume(&mut self, id: SequenceId, out: &mut Outbox) {
        if let Some((parked, _)) = self.parked.get(&id) {
            self.begin_move(id, Transfer::Pull(parked.clone()), out);
        } else if let Some((state, _)) = self.snapshots.get(&id) {
            self.begin_move(id, Transfer::Restore(state.clone()), out);
        } else {
            self.begin(id, out);
        }
    }

    fn begin(&mut self, id: SequenceId, out: &mut Outbox) {
        let sequence = self.sequences.get_mut(&id).expect("the caller knows the sequence");
        let Some((lane, slot)) =
            sequence.place.and_then(|(pipeline, slot)| Some((self.lanes.get_mut(&pipeline)?, slot)))
        else {
            return;
        };
        lane.break_promises(id, sequence);
        sequence.is_moving = true;
        let initial_state = sequence.initial_state().cloned();
        match (lane.begin(id, slot, &mut self.sequences), initial_state) {
            (Beginning::At(position), _) => {
                if position > 0 && !self.sequence(id).has_started {
                    out.push(Action::Deliver(id, Update::Cached(position)));
                }
                self.go_on_from(id, position, out);
            }
            (Beginning::Restore, Some(initial_state)) => {
                self.begin_move(id, Transfer::Restore(initial_state.tensors), out)
            }
            _ => {}
        }
    }

    pub(in crate::control) fn handle_transferred(
        &mut self,
        pipeline: PipelineId,
        id: u64,
        outcome: Outcome,
        out: &mut Outbox,
    ) {
        let Some(lane) = self.lanes.get_mut(&pipeline) else { return };
        let Some(Move { sequence, slot, kind, .. }) = lane.moves.extract_if(.., |moving| moving.id == id).next() else {
            return;
        };
        let (parked, is_done) = (Parked { key: id, stages: lane.stages.clone() }, matches!(outcome, Outcome::Done(_)));
        let is_wanted = lane.members.contains(&sequence);
        if matches!(kind, Transfer::Park) && !(is_done && is_wanted) {
            out.push(Action::Discard(parked.clone()));
        }
        if !is_wanted {
            return lane.free_slots.push_back(slot);
        }

        let position = self.sequence(sequence).finish_move();
        match kind {
            Transfer::Park => {
                self.parked.extend(is_done.then_some((sequence, (parked, position))));
                self.requeue(sequence);
            }
            Transfer::Snapshot => match (outcome, self.sequence(sequence).is_ready_to_save()) {
                (Outcome::Done(Some(state)), true) => self.end(sequence, Update::Saved(state), out),
                (Outcome::Done(Some(state)), false) => {
                    self.snapshots.insert(sequence, (state, position));
                    self.wake(sequence, out);
                }
                (_, true) => self.try_again(sequence, Self::wake, out),
                (_, false) => self.wake(sequence, out),
            },
            Transfer::Pull(_) => match self.discard_parked(sequence, out).filter(|_| is_done) {
                Some(position) => {
                    out.totals.moved_states += 1;
                    self.go_on_from(sequence, position, out);
                }
                None => self.resume(sequence, out),
            },
            Transfer::Restore(_) if is_done => {
                // Without a snapshot, it was the state that the sequence starts from.
                let snapshot = self.snapshots.get(&sequence).map(|(_, position)| *position);
                out.totals.restored_snapshots += u64::from(snapshot.is_some());
                self.go_on_from(sequence, snapshot.unwrap_or(0), out);
            }
            Transfer::Restore(_) if self.snapshots.remove(&sequence).is_some() => self.resume(sequence, out),
            Transfer::Restore(_) => self.try_again(sequence, Self::resume, out),
        }
    }

    fn try_again(&mut self, id: SequenceId, again: fn(&mut Self, SequenceId, &mut Outbox), out: &mut Outbox) {
        self.sequence(id).refusals += 1;
        if self.sequence(id).refusals < MAX_REFUSALS {
            again(self, id, out);
        } else {
            self.end(id, Update::Failed(Failure::StateRefused), out);
        }
    }

    /// Parks a few of the lane's sequences, if they have somewhere to go or `must`. Says whether the lane is empty.
    pub(super) fn evacuate(&mut self, pipeline: PipelineId, must: bool, out: &mut Outbox) -> bool {
        let lane = &self.lanes[&pipeline];
        let is_empty = lane.members.is_empty() && lane.moves.is_empty();
        let room: usize = self.lanes.values().map(Lane::room).sum();
        let arriving: usize = self.lanes.values().filter(|lane| lane.is_open).map(|lane| lane.moves.len()).sum();
        let limit = if must {
            MOVES_AT_ONCE
        } else {
            room.min((2 * MOVES_AT_ONCE).saturating_sub(arriving)).min(MOVES_AT_ONCE)
        };
        let still = lane.members.iter().copied().filter(|id| !self.sequences[id].is_moving);
        for id in still.take(limit.saturating_sub(lane.moves.len())).collect::<Vec<_>>() {
            self.begin_move(id, Transfer::Park, out);
        }
        is_empty
    }

    /// One at a time on each lane, so that they are staggered, and no more in all than the budget holds.
    pub(super) fn take_snapshots(&mut self, out: &mut Outbox) {
        let moving: usize = self.lanes.values().map(|lane| lane.moves.len()).sum();
        let mut room = self.settings.max_snapshots.saturating_sub(self.snapshots.len() + moving);
        let mut due = Vec::new();
        for lane in self.lanes.values_mut().filter(|lane| lane.is_open && lane.moves.is_empty()) {
            // Without room, only a sequence that has a snapshot can take another in its place.
            let next = if room > 0 {
                lane.unsaved.first()
            } else {
                self.snapshots.keys().find(|id| lane.unsaved.contains(id))
            };
            if let Some(id) = next.copied().and_then(|id| lane.unsaved.take(&id)) {
                room = room.saturating_sub(1);
                due.push(id);
            }
        }
        for id in due {
            let interval = self.settings.snapshot_interval;
            self.sequence(id).note_snapshot(interval);
            self.begin_move(id, Transfer::Snapshot, out);
        }
    }

    pub(in crate::control) fn has_parked_on(&self, worker: WorkerId) -> bool {
        self.parked.values().any(|(parked, _)| parked.stages.iter().any(|(holder, _)| *holder == worker))
    }

    /// Gives the tokens that the state had read.
    pub(super) fn discard_parked(&mut self, id: SequenceId, out: &mut Outbox) -> Option<usize> {
        let (parked, position) = self.parked.remove(&id)?;
        out.push(Action::Discard(parked));
        Some(position)
    }

    fn go_on_from(&mut self, id: SequenceId, position: usize, out: &mut Outbox) {
        out.totals.replayed_tokens += self.sequence(id).start(position) as u64;
        self.sequence(id).has_started = true;
        self.wake(id, out);
    }

    pub(super) fn begin_move(&mut self, id: SequenceId, kind: Transfer, out: &mut Outbox) {
        let sequence = self.sequences.get_mut(&id).expect("the caller knows the sequence");
        if let Some((lane, slot)) =
            sequence.place.and_then(|(pipeline, slot)| Some((self.lanes.get_mut(&pipeline)?, slot)))
        {
            sequence.is_moving = true;
            lane.moves.push(Move {
                id: out.new_id(),
                sequence: id,
                slot,
                kind,
                after: lane.horizon(),
                has_begun: false,
            });
        }
    }
}

impl Lane {
    pub(super) fn start_transfers(&mut self, pipeline: PipelineId, out: &mut Outbox) {
        let first = self.moves.iter_mut().take(2 * MOVES_AT_ONCE);
        for moving in first.filter(|moving| !moving.has_begun && moving.after <= self.finished_steps) {
            moving.has_begun = true;
            let Move { id, slot, .. } = *moving;
            out.push(Action::Transfer { pipeline, stages: self.stages.clone(), id, slot, kind: moving.kind.clone() });
        }
    }

    /// For a lane that is lost: some of its stages may have parked their part of a state.
    pub(super) fn discard_unfinished(&self, out: &mut Outbox) {
        for moving in self.moves.iter().filter(|moving| moving.has_begun && matches!(moving.kind, Transfer::Park)) {
            out.push(Action::Discard(Parked { key: moving.id, stages: self.stages.clone() }));
        }
    }
}
