//! The copies of a sequence's state that lie outside any slot. With one, it need not begin again from its first token.

use crate::action::Outbox;
use crate::{Action, Parked, State, Transfer, WorkerId};

/// How often the workers may refuse a move that the sequence cannot do without.
const MAX_REFUSALS: u32 = 4;

/// Each copy comes with the number of tokens that it has taken in.
pub(super) struct Backups {
    parked: Option<(Parked, usize)>,
    snapshot: Option<(State, usize)>,
    next_snapshot: usize,
    refusals: u32,
}

impl Backups {
    pub(super) fn new(first_snapshot: usize) -> Self {
        Self { parked: None, snapshot: None, next_snapshot: first_snapshot, refusals: 0 }
    }

    /// The move that brings the newest copy into a slot.
    pub(super) fn newest(&self) -> Option<Transfer> {
        match (&self.parked, &self.snapshot) {
            (Some((parked, _)), _) => Some(Transfer::Pull(parked.clone())),
            (None, Some((state, _))) => Some(Transfer::Restore(state.clone())),
            (None, None) => None,
        }
    }

    pub(super) fn set_parked(&mut self, parked: Parked, position: usize) {
        self.parked = Some((parked, position));
    }

    /// Has the workers drop the parked state, if there is one, and gives its position.
    pub(super) fn discard_parked(&mut self, out: &mut Outbox) -> Option<usize> {
        let (parked, position) = self.parked.take()?;
        out.push(Action::Discard(parked));
        Some(position)
    }

    pub(super) fn is_parked_on(&self, worker: WorkerId) -> bool {
        self.parked.as_ref().is_some_and(|(parked, _)| parked.stages.iter().any(|(holder, _)| *holder == worker))
    }

    pub(super) fn set_snapshot(&mut self, state: State, position: usize) {
        self.snapshot = Some((state, position));
    }

    pub(super) fn discard_snapshot(&mut self) {
        self.snapshot = None;
    }

    pub(super) fn snapshot_position(&self) -> Option<usize> {
        self.snapshot.as_ref().map(|(_, position)| *position)
    }

    pub(super) fn has_snapshot(&self) -> bool {
        self.snapshot.is_some()
    }

    pub(super) fn is_snapshot_due(&self, position: usize) -> bool {
        position >= self.next_snapshot
    }

    pub(super) fn put_off_snapshot(&mut self, until: usize) {
        self.next_snapshot = until;
    }

    pub(super) fn note_refusal(&mut self) {
        self.refusals += 1;
    }

    pub(super) fn may_try_again(&self) -> bool {
        self.refusals < MAX_REFUSALS
    }
}
