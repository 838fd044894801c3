//! The sequences that wait for a slot. The owner that has the fewest running goes first, and then its oldest.

use std::collections::{BTreeMap, BTreeSet};

use skein_proto::security::Owner;

use super::{Sequence, SequenceId, Sequences};

#[derive(Default)]
pub(super) struct Queue(BTreeMap<Owner, Share>);

#[derive(Default)]
struct Share {
    waiting: BTreeSet<SequenceId>,
    tokens: usize,
    running: usize,
}

impl Queue {
    pub(super) fn push(&mut self, id: SequenceId, sequence: &Sequence) {
        let share = self.0.entry(sequence.owner).or_default();
        share.waiting.insert(id);
        share.tokens += sequence.len();
    }

    /// Takes back a sequence that was running. It keeps its age, and so goes ahead of newer ones.
    pub(super) fn push_again(&mut self, id: SequenceId, sequence: &Sequence) {
        self.0.entry(sequence.owner).or_default().running -= 1;
        self.push(id, sequence);
    }

    /// The next sequence, which from now on counts as running.
    pub(super) fn pop(&mut self, sequences: &Sequences) -> Option<SequenceId> {
        let shares = self.0.values_mut().filter(|share| !share.waiting.is_empty());
        let share = shares.min_by_key(|share| (share.running, share.waiting.first().copied()))?;
        let id = share.waiting.pop_first()?;
        share.tokens -= sequences[&id].len();
        share.running += 1;
        Some(id)
    }

    pub(super) fn remove(&mut self, id: SequenceId, sequence: &Sequence) {
        if let Some(share) = self.0.get_mut(&sequence.owner)
            && share.waiting.remove(&id)
        {
            share.tokens -= sequence.len();
        }
    }

    pub(super) fn len(&self) -> usize {
        self.0.values().map(|share| share.waiting.len()).sum()
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = SequenceId> {
        self.0.values().flat_map(|share| share.waiting.iter().copied())
    }

    /// An owner's sequences, and their tokens.
    pub(super) fn waiting(&self, owner: Owner) -> (usize, usize) {
        self.0.get(&owner).map_or((0, 0), |share| (share.waiting.len(), share.tokens))
    }

    #[cfg(test)]
    pub(super) fn is_idle(&self) -> bool {
        self.0.values().all(|share| share.waiting.len() + share.tokens + share.running == 0)
    }
}
