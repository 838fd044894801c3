//! Finds the cache checkpoint that has the most in common with a prompt, and the one that was used longest ago.
//!
//! Prefixes are kept in order, so those that have the most in common with a prompt are its two neighbours.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::Arc;

use crate::{ModelId, Owner, SequenceId};

/// Nothing is shared between scopes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Scope {
    pub(super) owner: Owner,
    pub(super) adapter: Option<ModelId>,
    /// The id of the state that the prefixes follow.
    pub(super) initial_state: Option<u128>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Checkpoint {
    /// That slot holds the state after the prefix.
    Kept { slot: u32, last_use: u64 },
    /// That sequence is on its way there, so another had better wait for it than prefill the same tokens.
    Pending(SequenceId),
}

#[derive(Default)]
pub(super) struct PrefixIndex {
    scopes: BTreeMap<Scope, BTreeMap<Arc<[u32]>, Checkpoint>>,
    /// The checkpoints that are kept, by their last use.
    uses: BTreeMap<u64, (Scope, Arc<[u32]>)>,
    clock: u64,
}

impl PrefixIndex {
    /// The longest prefix of `tokens` that has a checkpoint.
    pub(super) fn longest(&self, scope: Scope, mut tokens: &[u32]) -> Option<(usize, Checkpoint)> {
        let checkpoints = self.scopes.get(&scope)?;
        loop {
            let (prefix, checkpoint) = checkpoints.range::<[u32], _>((Unbounded, Included(tokens))).next_back()?;
            tokens = &tokens[..common(prefix, tokens)];
            if tokens.len() == prefix.len() {
                return Some((prefix.len(), *checkpoint));
            }
        }
    }

    /// The checkpoint that has the most in common with `tokens`, and how much that is.
    pub(super) fn nearest(&self, scope: Scope, tokens: &[u32]) -> Option<(usize, Checkpoint)> {
        let checkpoints = self.scopes.get(&scope)?;
        let before = checkpoints.range::<[u32], _>((Unbounded, Included(tokens))).next_back();
        let after = checkpoints.range::<[u32], _>((Excluded(tokens), Unbounded)).next();
        let shared = before.into_iter().chain(after).map(|(prefix, checkpoint)| (common(prefix, tokens), *checkpoint));
        shared.max_by_key(|(len, _)| *len)
    }

    pub(super) fn contains(&self, scope: Scope, prefix: &[u32]) -> bool {
        self.scopes.get(&scope).is_some_and(|checkpoints| checkpoints.contains_key(prefix))
    }

    /// The prefix must have no checkpoint yet.
    pub(super) fn expect(&mut self, scope: Scope, prefix: &[u32], sequence: SequenceId) {
        self.scopes.entry(scope).or_default().insert(prefix.into(), Checkpoint::Pending(sequence));
    }

    /// Notes that the slot holds the state after that prefix, or that it was just used.
    pub(super) fn keep(&mut self, scope: Scope, prefix: &[u32], slot: u32) {
        let prefix = self.remove(scope, prefix).map_or_else(|| prefix.into(), |(known, _)| known);
        self.clock += 1;
        self.uses.insert(self.clock, (scope, prefix.clone()));
        self.scopes.entry(scope).or_default().insert(prefix, Checkpoint::Kept { slot, last_use: self.clock });
    }

    pub(super) fn remove(&mut self, scope: Scope, prefix: &[u32]) -> Option<(Arc<[u32]>, Checkpoint)> {
        let checkpoints = self.scopes.get_mut(&scope)?;
        let (prefix, checkpoint) = checkpoints.remove_entry(prefix)?;
        if checkpoints.is_empty() {
            self.scopes.remove(&scope);
        }
        if let Checkpoint::Kept { last_use, .. } = checkpoint {
            self.uses.remove(&last_use);
        }
        Some((prefix, checkpoint))
    }

    /// Gives up the slot that was used longest ago.
    pub(super) fn evict(&mut self) -> Option<u32> {
        let (scope, prefix) = self.uses.values().next()?.clone();
        match self.remove(scope, &prefix)? {
            (_, Checkpoint::Kept { slot, .. }) => Some(slot),
            (_, Checkpoint::Pending(_)) => None,
        }
    }

    pub(super) fn slots(&self) -> usize {
        self.uses.len()
    }

    #[cfg(test)]
    pub(super) fn has_pending(&self) -> bool {
        self.scopes.values().map(BTreeMap::len).sum::<usize>() > self.slots()
    }
}

fn common(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCOPE: Scope = Scope { owner: Owner(0), adapter: None, initial_state: None };

    #[test]
    fn finds_what_a_search_of_all_checkpoints_finds() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut tokens = || (0..rng.usize(..8)).map(|_| rng.u32(..3)).collect::<Vec<_>>();
        for _ in 0..200 {
            let mut index = PrefixIndex::default();
            let kept = [(); 12].map(|()| tokens());
            kept.iter().for_each(|prefix| index.keep(SCOPE, prefix, 0));
            let asked = tokens();
            let longest = kept.iter().filter(|prefix| asked.starts_with(prefix)).map(Vec::len).max();
            assert_eq!(index.longest(SCOPE, &asked).map(|hit| hit.0), longest);
            let nearest = kept.iter().map(|prefix| common(prefix, &asked)).max();
            assert_eq!(index.nearest(SCOPE, &asked).map(|hit| hit.0), nearest);
            assert_eq!(index.longest(Scope { owner: Owner(1), ..SCOPE }, &asked), None);
            assert_eq!(index.longest(Scope { adapter: Some(1), ..SCOPE }, &asked), None);
            assert_eq!(index.longest(Scope { initial_state: Some(1), ..SCOPE }, &asked), None);
        }
    }

    #[test]
    fn evicts_the_least_recently_used() {
        let mut index = PrefixIndex::default();
        [1, 2, 3, 1].into_iter().for_each(|slot| index.keep(SCOPE, &[slot], slot));
        assert_eq!(std::iter::from_fn(|| index.evict()).collect::<Vec<_>>(), [2, 3, 1]);
    }
}
