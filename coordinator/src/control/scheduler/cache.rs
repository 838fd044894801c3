//! The prefix cache: which of a pipeline's spare slots hold the state after which tokens.
//!
//! Prefixes are kept in order, so those that have the most in common with a prompt are its two neighbours.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::Arc;

use skein_proto::security::Owner;

use super::SequenceId;

/// Whose prefixes these are, and the starting state that they follow. Nothing is shared between scopes.
pub(super) type Scope = (Owner, Option<u128>);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Entry {
    Kept {
        slot: u32,
        used: u64,
    },
    /// That sequence is on its way there, so another had better wait than read the same tokens.
    Promised(SequenceId),
}

#[derive(Default)]
pub(super) struct Cache {
    scopes: BTreeMap<Scope, BTreeMap<Arc<[u32]>, Entry>>,
    /// The entries that are kept, by their last use.
    uses: BTreeMap<u64, (Scope, Arc<[u32]>)>,
    clock: u64,
}

impl Cache {
    /// The longest prefix of `tokens` that has an entry.
    pub(super) fn longest(&self, scope: Scope, mut tokens: &[u32]) -> Option<(usize, Entry)> {
        let entries = self.scopes.get(&scope)?;
        loop {
            let (prefix, entry) = entries.range::<[u32], _>((Unbounded, Included(tokens))).next_back()?;
            tokens = &tokens[..common(prefix, tokens)];
            if tokens.len() == prefix.len() {
                return Some((prefix.len(), *entry));
            }
        }
    }

    /// The entry that has the most in common with `tokens`, and how much that is.
    pub(super) fn nearest(&self, scope: Scope, tokens: &[u32]) -> Option<(usize, Entry)> {
        let entries = self.scopes.get(&scope)?;
        let before = entries.range::<[u32], _>((Unbounded, Included(tokens))).next_back();
        let after = entries.range::<[u32], _>((Excluded(tokens), Unbounded)).next();
        let shared = before.into_iter().chain(after).map(|(prefix, entry)| (common(prefix, tokens), *entry));
        shared.max_by_key(|(len, _)| *len)
    }

    /// Says whether the prefix had no entry yet.
    pub(super) fn promise(&mut self, scope: Scope, prefix: &[u32], sequence: SequenceId) -> bool {
        let entries = self.scopes.entry(scope).or_default();
        !entries.contains_key(prefix) && entries.insert(prefix.into(), Entry::Promised(sequence)).is_none()
    }

    /// Notes that the slot holds that prefix, or that it was just used.
    pub(super) fn keep(&mut self, scope: Scope, prefix: &[u32], slot: u32) {
        let prefix = self.remove(scope, prefix).map_or_else(|| prefix.into(), |(known, _)| known);
        self.clock += 1;
        self.uses.insert(self.clock, (scope, prefix.clone()));
        self.scopes.entry(scope).or_default().insert(prefix, Entry::Kept { slot, used: self.clock });
    }

    pub(super) fn remove(&mut self, scope: Scope, prefix: &[u32]) -> Option<(Arc<[u32]>, Entry)> {
        let entries = self.scopes.get_mut(&scope)?;
        let removed = entries.remove_entry(prefix)?;
        if entries.is_empty() {
            self.scopes.remove(&scope);
        }
        if let Entry::Kept { used, .. } = removed.1 {
            self.uses.remove(&used);
        }
        Some(removed)
    }

    /// Gives up the slot that was used longest ago.
    pub(super) fn evict(&mut self) -> Option<u32> {
        let (scope, prefix) = self.uses.first_key_value()?.1.clone();
        self.remove(scope, &prefix)?.1.slot()
    }

    pub(super) fn slots(&self) -> usize {
        self.uses.len()
    }

    #[cfg(test)]
    pub(super) fn has_promises(&self) -> bool {
        self.scopes.values().map(BTreeMap::len).sum::<usize>() > self.slots()
    }
}

impl Entry {
    pub(super) fn slot(self) -> Option<u32> {
        if let Self::Kept { slot, .. } = self { Some(slot) } else { None }
    }
}

fn common(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCOPE: Scope = (Owner(0), None);

    #[test]
    fn finds_what_a_search_of_all_entries_finds() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut tokens = || (0..rng.usize(..8)).map(|_| rng.u32(..3)).collect::<Vec<_>>();
        for _ in 0..200 {
            let (mut cache, kept, asked) = (Cache::default(), [(); 12].map(|()| tokens()), tokens());
            kept.iter().for_each(|prefix| cache.keep(SCOPE, prefix, 0));
            let longest = kept.iter().filter(|prefix| asked.starts_with(prefix)).map(Vec::len).max();
            assert_eq!(cache.longest(SCOPE, &asked).map(|hit| hit.0), longest);
            assert_eq!(
                cache.nearest(SCOPE, &asked).map(|hit| hit.0),
                kept.iter().map(|prefix| common(prefix, &asked)).max()
            );
            assert_eq!(cache.longest((Owner(1), None), &asked).or(cache.longest((Owner(0), Some(1)), &asked)), None);
        }
    }

    #[test]
    fn evicts_the_least_recently_used() {
        let mut cache = Cache::default();
        [1, 2, 3, 1].into_iter().for_each(|slot| cache.keep(SCOPE, &[slot], slot));
        assert_eq!(std::iter::from_fn(|| cache.evict()).collect::<Vec<_>>(), [2, 3, 1]);
    }
}
