//! Which of a model's adapters one pipeline has loaded.
//!
//! They load one at a time, beside the stream of steps. Each load has a new key, so the unloading of an earlier one can
//! never be mistaken for it. An adapter is freed only when every step that could use it has finished.

use std::collections::{BTreeMap, VecDeque};

use skein_model::engine::AdapterKey;

use crate::ModelId;
use crate::action::Outbox;

#[derive(Default)]
pub(super) struct Adapters {
    loaded: BTreeMap<ModelId, AdapterKey>,
    /// The next to load comes first.
    due: VecDeque<ModelId>,
    /// The load that is under way, and its adapter unless that has been removed since.
    loading: Option<(AdapterKey, Option<ModelId>)>,
    /// Each is to be unloaded once that many of the pipeline's steps have finished.
    leaving: Vec<(AdapterKey, u64)>,
}

impl Adapters {
    pub(super) fn add(&mut self, id: ModelId) {
        self.due.push_back(id);
    }

    /// For one that a sequence waits for. If its last load was refused, it is tried again.
    pub(super) fn hurry(&mut self, id: ModelId) {
        if self.loading.is_none_or(|(_, loading)| loading != Some(id)) {
            self.due.retain(|&other| other != id);
            self.due.push_front(id);
        }
    }

    /// No step from `next_step` on uses it.
    pub(super) fn remove(&mut self, id: ModelId, next_step: u64) {
        self.due.retain(|&other| other != id);
        if let Some(key) = self.loaded.remove(&id) {
            self.leaving.push((key, next_step));
        }
        if let Some((_, loading)) = &mut self.loading
            && *loading == Some(id)
        {
            *loading = None;
        }
    }

    pub(super) fn key_of(&self, id: ModelId) -> Option<AdapterKey> {
        self.loaded.get(&id).copied()
    }

    pub(super) fn begin_load(&mut self, out: &mut Outbox) -> Option<(ModelId, AdapterKey)> {
        if self.loading.is_some() {
            return None;
        }
        let id = self.due.pop_front()?;
        let key = out.new_id();
        self.loading = Some((key, Some(id)));
        Some((id, key))
    }

    /// Gives the adapter of that load, if it is still wanted.
    pub(super) fn finish_load(&mut self, key: AdapterKey, has_loaded: bool) -> Option<ModelId> {
        let (_, id) = self.loading.filter(|(loading, _)| *loading == key)?;
        self.loading = None;
        match id {
            Some(id) if has_loaded => _ = self.loaded.insert(id, key),
            _ => self.leaving.push((key, 0)),
        }
        id
    }

    /// Those that can be unloaded now that so many steps have finished.
    pub(super) fn take_unused(&mut self, finished: u64) -> Vec<AdapterKey> {
        self.leaving.extract_if(.., |(_, after)| *after <= finished).map(|(key, _)| key).collect()
    }
}
