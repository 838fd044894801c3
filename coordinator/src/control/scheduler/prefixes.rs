//! Reads each prefix once. A sequence leaves a copy of its state in a spare slot at each of its marks, and others start
//! from there. Copies are commands in the stream of steps, so nobody waits for one to be made.

use skein_model::engine::Command;

use super::cache::Entry;
use super::{Lane, Sequence, SequenceId, Sequences};

/// A shorter stretch costs less to read again than the step that a mark adds.
const WORTH_SHARING: usize = 32;

/// How a sequence that has no state of its own begins.
pub(super) enum Beginning {
    /// Its slot will have read this many tokens when its first row comes.
    At(usize),
    /// Its starting state must be written into its slot.
    Restore,
    /// It stands still until another has read what they share.
    Follow,
}

impl Lane {
    pub(super) fn begin(&mut self, id: SequenceId, slot: u32, sequences: &mut Sequences) -> Beginning {
        let sequence = &sequences[&id];
        let (scope, tokens) = (sequence.scope(), sequence.reusable());
        let hit = self.cache.longest(scope, tokens);
        let known = hit.map_or(0, |(len, _)| len);
        let fork = self.cache.nearest(scope, tokens).filter(|(len, _)| *len >= known + WORTH_SHARING);

        if let Some((len, Entry::Promised(leader))) = fork
            && let Some(leading) = sequences.get_mut(&leader).filter(|leading| leading.is_before(len))
        {
            self.promise(leader, leading, len);
            self.followers.insert(id, leader);
            return Beginning::Follow;
        } else if let Some((_, Entry::Promised(leader))) = hit {
            self.followers.insert(id, leader);
            return Beginning::Follow;
        }

        let sequence = sequences.get_mut(&id).expect("it was just read");
        let must_restore = hit.is_none() && sequence.initial_state().is_some();
        let marks =
            [fork.map(|(len, _)| len), sequence.checkpoint()].into_iter().flatten().filter(|&mark| mark > known);
        for mark in marks.chain(must_restore.then_some(0)).filter(|_| self.has_cache).collect::<Vec<_>>() {
            self.promise(id, sequence, mark);
        }
        match hit.and_then(|(_, entry)| entry.slot()) {
            Some(from) => self.commands.push(Command::Copy { slot, from }),
            None if must_restore => return Beginning::Restore,
            None => self.commands.push(Command::Reset { slot }),
        }
        self.touch(sequence);
        Beginning::At(known)
    }

    /// How many of the sequence's tokens it would not have to read here.
    pub(super) fn cached(&self, sequence: &Sequence) -> usize {
        self.cache.longest(sequence.scope(), sequence.reusable()).map_or(0, |(len, _)| len)
    }

    /// Makes the prefix that the sequence can use the last to be evicted.
    pub(super) fn touch(&mut self, sequence: &Sequence) {
        if let Some((len, Entry::Kept { slot, .. })) = self.cache.longest(sequence.scope(), sequence.reusable()) {
            self.cache.keep(sequence.scope(), &sequence.reusable()[..len], slot);
        }
    }

    /// Keeps a copy of the sequence's state, if what it has been sent ends at a mark.
    pub(super) fn pass_mark(&mut self, id: SequenceId, sequence: &mut Sequence) {
        let (Some(mark), Some((_, from))) = (sequence.reach_mark(), sequence.place) else { return };
        let (scope, prefix) = (sequence.scope(), &sequence.reusable()[..mark]);
        match self.take_slot() {
            Some(slot) => {
                self.commands.push(Command::Copy { slot, from });
                self.cache.keep(scope, prefix, slot);
            }
            None => drop(self.cache.remove(scope, prefix)),
        }
        self.release_followers(id);
    }

    pub(super) fn break_promises(&mut self, id: SequenceId, sequence: &mut Sequence) {
        for mark in std::mem::take(&mut sequence.marks) {
            self.cache.remove(sequence.scope(), &sequence.reusable()[..mark]);
            self.release_followers(id);
        }
    }

    /// For a sequence whose logits were not finite: the fault may lie in any state that it used or left.
    pub(super) fn forget(&mut self, id: SequenceId, sequence: &mut Sequence) {
        self.break_promises(id, sequence);
        let (scope, mut tokens) = (sequence.scope(), Some(sequence.reusable()));
        while let Some(known) = tokens
            && let Some((len, entry)) = self.cache.longest(scope, known)
        {
            if let Some(slot) = entry.slot() {
                self.cache.remove(scope, &known[..len]);
                self.free_slots.push_back(slot);
            }
            tokens = known[..len].split_last().map(|(_, shorter)| shorter);
        }
    }

    fn promise(&mut self, id: SequenceId, sequence: &mut Sequence, mark: usize) {
        if !sequence.paused && self.cache.promise(sequence.scope(), &sequence.reusable()[..mark], id) {
            sequence.marks.insert(mark);
        }
    }

    fn release_followers(&mut self, leader: SequenceId) {
        self.released.extend(self.followers.extract_if(.., |_, followed| *followed == leader).map(|(id, _)| id));
    }
}
