//! Has each prefix prefilled once. At a cache checkpoint, a sequence leaves a copy of its state in a spare slot, and
//! others start from there. The copies are commands in the stream of steps, so nobody waits for one to be made.

use std::collections::{BTreeMap, BTreeSet};

use super::Sequence;
use super::prefix_index::{Checkpoint, PrefixIndex};
use super::running::Running;
use super::slots::SlotTable;
use crate::SequenceId;

/// A shorter stretch costs less to prefill again than the step that a checkpoint adds.
const WORTH_SHARING: usize = 32;

pub(super) struct PrefixCache {
    is_enabled: bool,
    index: PrefixIndex,
    /// The positions at which each sequence is still to leave a checkpoint.
    pending: BTreeMap<SequenceId, BTreeSet<usize>>,
    /// The sequences that wait for a checkpoint, each with the leader that is on its way there.
    followers: BTreeMap<SequenceId, SequenceId>,
    /// Followers whose wait has ended.
    released: BTreeSet<SequenceId>,
}

/// Where a sequence that has no state of its own can start.
pub(super) enum Start {
    /// That slot holds the state after its first `position` tokens.
    Cached {
        slot: u32,
        position: usize,
    },
    /// Another sequence will soon have prefilled what they share.
    Follow,
    FromTheBeginning,
}

impl PrefixCache {
    pub(super) fn new(is_enabled: bool) -> Self {
        Self {
            is_enabled,
            index: PrefixIndex::default(),
            pending: BTreeMap::new(),
            followers: BTreeMap::new(),
            released: BTreeSet::new(),
        }
    }

    /// Finds the sequence's start, and notes the checkpoints that it is to leave on its way from there.
    pub(super) fn plan(&mut self, sequence: &Sequence, running: &BTreeMap<SequenceId, Running>) -> Start {
        let hit = self.index.longest(sequence.scope(), sequence.skippable());
        let known = hit.map_or(0, |(len, _)| len);
        // Where the prompt parts from a longer one that was seen before, a third is likely to part too.
        let fork =
            self.index.nearest(sequence.scope(), sequence.skippable()).filter(|(len, _)| *len >= known + WORTH_SHARING);

        if let Some((position, Checkpoint::Pending(leader))) = fork
            && let Some(leading) = running.get(&leader)
            && leading.sent() < position
        {
            self.expect(&leading.sequence, position);
            self.followers.insert(sequence.id(), leader);
            return Start::Follow;
        }
        let start = match hit {
            Some((_, Checkpoint::Pending(leader))) => {
                self.followers.insert(sequence.id(), leader);
                return Start::Follow;
            }
            Some((position, Checkpoint::Kept { slot, .. })) => Start::Cached { slot, position },
            None => Start::FromTheBeginning,
        };

        // An initial state comes over the network, so a copy of it is worth keeping.
        if hit.is_none() && sequence.initial_state().is_some() {
            self.expect(sequence, 0);
        }
        for position in [fork.map(|(len, _)| len), sequence.checkpoint()].into_iter().flatten() {
            if position > known {
                self.expect(sequence, position);
            }
        }
        self.touch(sequence);
        start
    }

    /// Keeps a copy of the sequence's state, if what it has been sent ends at one of its checkpoints.
    pub(super) fn pass(&mut self, running: &Running, slots: &mut SlotTable) {
        let sequence = &running.sequence;
        let Some(positions) = self.pending.get_mut(&sequence.id()) else { return };
        if !positions.remove(&running.sent()) {
            return;
        }
        let prefix = &sequence.cacheable()[..running.sent()];
        if let Some(slot) = slots.take().or_else(|| self.index.evict()) {
            slots.copy(slot, running.slot());
            self.index.keep(sequence.scope(), prefix, slot);
        } else {
            self.index.remove(sequence.scope(), prefix);
        }
        self.release_followers(sequence.id());
    }

    /// Gives up the checkpoints that the sequence has not reached, so that nobody waits for them.
    pub(super) fn cancel_pending(&mut self, sequence: &Sequence) {
        let Some(positions) = self.pending.remove(&sequence.id()) else { return };
        for position in positions {
            self.index.remove(sequence.scope(), &sequence.cacheable()[..position]);
        }
        self.release_followers(sequence.id());
    }

    /// For a sequence that leaves its slot.
    pub(super) fn forget(&mut self, sequence: &Sequence) {
        self.cancel_pending(sequence);
        self.followers.remove(&sequence.id());
        self.released.remove(&sequence.id());
    }

    /// Drops every kept prefix of a sequence whose logits were not finite. The fault may lie in any of those states.
    pub(super) fn purge(&mut self, sequence: &Sequence, slots: &mut SlotTable) {
        let mut tokens = sequence.cacheable();
        while let Some((len, checkpoint)) = self.index.longest(sequence.scope(), tokens) {
            if let Checkpoint::Kept { slot, .. } = checkpoint {
                self.index.remove(sequence.scope(), &tokens[..len]);
                slots.release(slot);
            }
            let Some(shorter) = len.checked_sub(1) else { return };
            tokens = &tokens[..shorter];
        }
    }

    /// Makes the checkpoint that the sequence can use the last to be evicted.
    pub(super) fn touch(&mut self, sequence: &Sequence) {
        if let Some((len, Checkpoint::Kept { slot, .. })) = self.index.longest(sequence.scope(), sequence.skippable()) {
            self.index.keep(sequence.scope(), &sequence.cacheable()[..len], slot);
        }
    }

    /// Gives up the slot that was used longest ago.
    pub(super) fn evict(&mut self) -> Option<u32> {
        self.index.evict()
    }

    /// A follower that can now be planned again.
    pub(super) fn pop_released(&mut self) -> Option<SequenceId> {
        self.released.pop_first()
    }

    pub(super) fn next_checkpoint(&self, id: SequenceId) -> Option<usize> {
        self.pending.get(&id)?.first().copied()
    }

    /// How many of the sequence's tokens it would not have to prefill here.
    pub(super) fn cached(&self, sequence: &Sequence) -> usize {
        self.index.longest(sequence.scope(), sequence.skippable()).map_or(0, |(len, _)| len)
    }

    pub(super) fn slots(&self) -> usize {
        self.index.slots()
    }

    #[cfg(test)]
    pub(super) fn is_idle(&self) -> bool {
        !self.index.has_pending() && self.pending.is_empty() && self.followers.is_empty() && self.released.is_empty()
    }

    /// A sequence that is paused gets no checkpoint, since others would wait for it.
    fn expect(&mut self, sequence: &Sequence, position: usize) {
        let prefix = &sequence.cacheable()[..position];
        if self.is_enabled && !sequence.is_paused() && !self.index.contains(sequence.scope(), prefix) {
            self.index.expect(sequence.scope(), prefix, sequence.id());
            self.pending.entry(sequence.id()).or_default().insert(position);
        }
    }

    fn release_followers(&mut self, leader: SequenceId) {
        let followers = self.followers.extract_if(.., |_, followed| *followed == leader);
        self.released.extend(followers.map(|(id, _)| id));
    }
}
