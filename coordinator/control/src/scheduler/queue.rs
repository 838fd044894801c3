//! The sequences that wait for a slot. The owner that has the fewest running goes first, and then its oldest.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::Sequence;
use crate::{Owner, SequenceId};

/// Only owners that wait have a share.
#[derive(Default)]
pub(super) struct Queue(BTreeMap<Owner, Share>);

struct Share {
    waiting: BTreeMap<SequenceId, Sequence>,
    tokens: usize,
    /// When the owner last got a slot, or else began to wait.
    last_served: Instant,
}

/// What one owner has in the queue.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Queued {
    pub(crate) sequences: usize,
    pub(crate) tokens: usize,
}

impl Queue {
    /// A sequence that has lost its slot keeps its age, and so goes ahead of newer ones.
    pub(super) fn push(&mut self, sequence: Sequence, now: Instant) {
        let empty = || Share { waiting: BTreeMap::new(), tokens: 0, last_served: now };
        let share = self.0.entry(sequence.owner()).or_insert_with(empty);
        share.tokens += sequence.tokens().len();
        share.waiting.insert(sequence.id(), sequence);
    }

    /// The sequence that is next. `running` says how many slots an owner holds.
    pub(super) fn peek(&self, running: impl Fn(Owner) -> usize) -> Option<&Sequence> {
        let oldest = self.0.values().filter_map(|share| share.waiting.values().next());
        oldest.min_by_key(|sequence| (running(sequence.owner()), sequence.id()))
    }

    pub(super) fn pop(&mut self, running: impl Fn(Owner) -> usize, now: Instant) -> Option<Sequence> {
        let next = self.peek(running)?;
        let (owner, id) = (next.owner(), next.id());
        self.0.get_mut(&owner)?.last_served = now;
        self.remove(id)
    }

    pub(super) fn remove(&mut self, id: SequenceId) -> Option<Sequence> {
        let share = self.0.values_mut().find(|share| share.waiting.contains_key(&id))?;
        let sequence = share.waiting.remove(&id)?;
        share.tokens -= sequence.tokens().len();
        if share.waiting.is_empty() {
            self.0.remove(&sequence.owner());
        }
        Some(sequence)
    }

    /// The sequences that have never run, and whose owner has got no slot in all the time that they have waited. A long
    /// queue that moves fails nobody.
    pub(super) fn starved(&self, timeout: Duration, now: Instant) -> Vec<SequenceId> {
        let stuck = self.0.values().filter(|share| now - share.last_served > timeout);
        let waiting = stuck.flat_map(|share| share.waiting.values());
        waiting
            .filter(|sequence| !sequence.has_started() && now - sequence.submitted() > timeout)
            .map(Sequence::id)
            .collect()
    }

    pub(super) fn get_mut(&mut self, id: SequenceId) -> Option<&mut Sequence> {
        self.0.values_mut().find_map(|share| share.waiting.get_mut(&id))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Sequence> {
        self.0.values().flat_map(|share| share.waiting.values())
    }

    pub(super) fn of(&self, owner: Owner) -> Queued {
        self.0
            .get(&owner)
            .map_or_else(Queued::default, |share| Queued { sequences: share.waiting.len(), tokens: share.tokens })
    }
}
