//! Moves of state into and out of a pipeline's slots.
//!
//! A sequence stands still for its move, which begins only when every step that could touch the slot has finished. So a
//! state always belongs to a token count that the coordinator knows.

#[cfg(test)]
use crate::simulation::{Bug, is_planted};
use crate::{SequenceId, Transfer};

/// More in one direction at once would only make each sequence stand still for longer.
pub(super) const MOVES_AT_ONCE: usize = 2;

#[derive(Default)]
pub(super) struct Moves(Vec<(Move, MovePhase)>);

#[derive(Clone)]
pub(super) struct Move {
    pub(super) id: u64,
    pub(super) sequence: SequenceId,
    pub(super) slot: u32,
    pub(super) kind: Transfer,
}

#[derive(Clone, Copy, PartialEq)]
enum MovePhase {
    /// It begins once this many of the pipeline's steps have finished.
    Waiting { after: u64 },
    /// The workers have been told, and may touch the slot until they answer.
    Begun,
}

impl Moves {
    pub(super) fn push(&mut self, planned: Move, after: u64) {
        #[cfg(test)]
        let after = if is_planted(Bug::MovesOvertakeSteps) { 0 } else { after };
        self.0.push((planned, MovePhase::Waiting { after }));
    }

    /// Gives the moves that can begin now that so many steps have finished.
    pub(super) fn begin_due(&mut self, finished: u64) -> Vec<Move> {
        let mut due = Vec::new();
        for (planned, phase) in self.0.iter_mut().take(2 * MOVES_AT_ONCE) {
            if matches!(*phase, MovePhase::Waiting { after } if after <= finished) {
                *phase = MovePhase::Begun;
                due.push(planned.clone());
            }
        }
        due
    }

    pub(super) fn finish(&mut self, id: u64) -> Option<Move> {
        let index = self.0.iter().position(|(planned, _)| planned.id == id)?;
        Some(self.0.remove(index).0)
    }

    /// Drops the sequence's move, unless it has begun.
    pub(super) fn cancel(&mut self, sequence: SequenceId) {
        self.0.retain(|(planned, phase)| planned.sequence != sequence || *phase == MovePhase::Begun);
    }

    pub(super) fn touches(&self, slot: u32) -> bool {
        self.0.iter().any(|(planned, _)| planned.slot == slot)
    }

    pub(super) fn is_parking(&self) -> bool {
        self.0.iter().any(|(planned, _)| matches!(planned.kind, Transfer::Park))
    }

    /// The keys under which some of the stages may have parked their part of a state.
    pub(super) fn unfinished_parks(&self) -> impl Iterator<Item = u64> {
        let begun = self.0.iter().filter(|(_, phase)| *phase == MovePhase::Begun);
        begun.filter(|(planned, _)| matches!(planned.kind, Transfer::Park)).map(|(planned, _)| planned.id)
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }
}
