//! Which weights each name stands for now.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use skein_model::Weights;
use tokio::sync::watch;
use tonic::Status;

use super::{ModelSpec, ServedModel};
use crate::control::ModelId;
pub(crate) use skein_proto::cluster::ModelPhase as Phase;

/// Clones share it.
#[derive(Clone, Default)]
pub struct Catalog(pub(super) watch::Sender<Table>);

#[derive(Default)]
pub(super) struct Table {
    /// It grows with each change.
    pub(super) version: u64,
    pub(super) entries: Vec<Entry>,
    /// The names that calls can use: the default, the other models, and then the adapters.
    pub(super) names: Vec<String>,
    /// The names that this coordinator cannot open a model for, and why.
    pub(super) missing: BTreeMap<String, String>,
    /// The names whose models are no longer those of the options.
    pub(super) overridden: BTreeSet<String>,
    pub(super) aliases: BTreeMap<String, String>,
}

#[derive(Clone)]
pub(super) struct Entry {
    pub(super) model: Arc<ServedModel>,
    pub(super) phase: Phase,
}

/// A call's hold on a model. Its pipelines stay for as long as one of these exists.
#[derive(Clone)]
pub(crate) struct Held {
    _call: watch::Receiver<()>,
    /// An adapter needs the pipelines of its base.
    _base: Option<watch::Receiver<()>>,
}

impl Catalog {
    /// The weights that workers know by that key.
    pub fn weights(&self, key: &[u8]) -> Option<Arc<dyn Weights>> {
        Some(self.with_weights(key)?.checkpoint.clone())
    }

    /// The model of that name, or the default if the name is empty. While it is being swapped, this may wait.
    pub(crate) async fn hold(&self, name: &str) -> Result<(Arc<ServedModel>, Held), Status> {
        let mut changes = None;
        loop {
            let limit = {
                let table = self.0.borrow();
                let Entry { model, phase } = table.find(name)?;
                if *phase == Phase::Serving {
                    let _base = model.base().map(|base| base.calls.subscribe());
                    return Ok((model.clone(), Held { _call: model.calls.subscribe(), _base }));
                }
                model.limits.drain_timeout + model.limits.queue_timeout
            };
            let Some(changes) = &mut changes else {
                changes = Some(self.0.subscribe());
                continue;
            };
            if tokio::time::timeout(limit, changes.changed()).await.is_err() {
                return Err(Status::unavailable("the model is being replaced, which takes too long; try again later"));
            }
        }
    }

    /// The same without a wait, for a call that runs no job.
    pub(crate) fn get(&self, name: &str) -> Result<Arc<ServedModel>, Status> {
        self.0.borrow().find(name).map(|entry| entry.model.clone())
    }

    pub(crate) fn knows(&self, name: &str) -> bool {
        let table = self.0.borrow();
        table.names.iter().any(|known| known == table.unaliased(name))
    }

    /// What `--model` said for a model that is named after its file, without a commit. A size so stays the same from
    /// release to release.
    pub(crate) fn alias_of(&self, name: &str) -> Option<String> {
        let table = self.0.borrow();
        let (alias, _) = table.aliases.iter().find(|(alias, own)| *own == name && *alias != name)?;
        Some(alias.split_once('@').map_or(&**alias, |(unpinned, _)| unpinned).to_owned())
    }

    /// Those that calls can name, the default first.
    pub(crate) fn served(&self) -> Vec<Arc<ServedModel>> {
        let table = self.0.borrow();
        table.names.iter().filter_map(|name| Some(table.current(name)?.model.clone())).collect()
    }

    /// With those that are coming and going.
    pub(crate) fn all(&self) -> Vec<(Arc<ServedModel>, Phase)> {
        let table = self.0.borrow();
        let mut entries: Vec<_> = table.entries.iter().map(|entry| (entry.model.clone(), entry.phase)).collect();
        entries
            .sort_by_key(|(model, _)| table.names.iter().position(|name| name == model.name()).unwrap_or(usize::MAX));
        entries
    }

    pub(crate) fn by_id(&self, id: ModelId) -> Option<Arc<ServedModel>> {
        self.0.borrow().entry(id).map(|entry| entry.model.clone())
    }

    pub(crate) fn with_weights(&self, key: &[u8]) -> Option<Arc<ServedModel>> {
        self.0.borrow().entries.iter().find(|entry| entry.model.weights_key == key).map(|entry| entry.model.clone())
    }

    /// The names that have no model here, each with the reason.
    pub(crate) fn missing(&self) -> BTreeMap<String, String> {
        self.0.borrow().missing.clone()
    }

    pub(super) fn change(&self, change: impl FnOnce(&mut Table)) {
        self.0.send_modify(|table| {
            change(table);
            table.version += 1;
        });
    }
}

impl Table {
    /// The entry that new calls for the name get, at once or after a pause.
    pub(super) fn current(&self, name: &str) -> Option<&Entry> {
        let is_current = |entry: &&Entry| matches!(entry.phase, Phase::Serving | Phase::Paused);
        self.entries.iter().filter(is_current).find(|entry| entry.model.name() == name)
    }

    /// The model that the spec is an adapter for, if it is one.
    pub(super) fn base_for(&self, spec: &ModelSpec) -> Result<Option<Arc<ServedModel>>, Status> {
        let Some(name) = &spec.base else { return Ok(None) };
        let base = &self.find(name)?.model;
        if base.adapted.is_some() {
            return Err(Status::invalid_argument(format!("{name:?} is an adapter, and so cannot be the base of one")));
        }
        if spec.name.as_deref() == Some(base.name()) {
            return Err(Status::invalid_argument("an adapter cannot have the name of its base"));
        }
        Ok(Some(base.clone()))
    }

    pub(super) fn entry(&self, id: ModelId) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.model.id == id)
    }

    pub(super) fn set_phase(&mut self, id: ModelId, phase: Phase) {
        for entry in self.entries.iter_mut().filter(|entry| entry.model.id == id) {
            entry.phase = phase;
        }
    }

    pub(super) fn ids(&self, phase: Phase) -> Vec<ModelId> {
        self.entries.iter().filter(|entry| entry.phase == phase).map(|entry| entry.model.id).collect()
    }

    /// The models that take no new calls, and that calls here still use.
    pub(super) fn in_use(&self) -> Vec<ModelId> {
        let is_in_use = |entry: &&Entry| entry.phase != Phase::Serving && entry.model.calls.receiver_count() > 0;
        self.entries.iter().filter(is_in_use).map(|entry| entry.model.id).collect()
    }

    fn unaliased<'a>(&'a self, name: &'a str) -> &'a str {
        match self.aliases.get(name) {
            Some(own) if !self.names.iter().any(|known| known == name) => own,
            _ => name,
        }
    }

    fn find(&self, name: &str) -> Result<&Entry, Status> {
        let name = if name.is_empty() { self.names.first().map_or("", String::as_str) } else { self.unaliased(name) };
        if self.missing.contains_key(name) {
            let message = format!("the model {name:?} cannot be opened; the coordinator's log has the cause");
            return Err(Status::unavailable(message));
        }
        self.current(name).ok_or_else(|| {
            let name: String = name.chars().take(128).collect();
            Status::not_found(format!("there is no model {name:?}; the server has {:?}", self.names))
        })
    }
}
