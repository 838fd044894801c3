//! What has been loaded and unloaded since the coordinators started from their options:
//!
//! ```text
//! models-v1/pool-NAME/NUMBER.json    for a pool of coordinators
//! models-v1/lone-HASH/NUMBER.json    for one that is alone, by a hash of its options' models
//! ```

use std::sync::Arc;

use object_store::path::Path;
use serde::{Deserialize, Serialize};
use tonic::Status;

use super::{ModelSpec, ServedModel};
use crate::Config;
use crate::control::ModelId;
use crate::states::{Series, Store};

const FOLDER: &str = "models-v1";
const VERSION: u32 = 1;

pub(super) struct ModelList(Series);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Changes {
    version: u32,
    #[serde(skip)]
    number: u64,
    pub(super) loaded: Vec<Listed>,
    pub(super) unloaded: Vec<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Listed {
    pub(super) name: String,
    pub(super) id: ModelId,
    pub(super) spec: ModelSpec,
}

impl ModelList {
    pub(super) fn new(store: Arc<Store>, config: &Config, from_options: &[Arc<ServedModel>]) -> Self {
        let key = match &config.pool {
            Some(pool) => format!("pool-{}", pool.name),
            None => {
                let mut hasher = blake3::Hasher::new();
                for model in from_options {
                    hasher.update(model.name().as_bytes()).update(&model.weights_key);
                }
                format!("lone-{}", &hasher.finalize().to_hex()[..16])
            }
        };
        Self(Series::new(store, Path::from_iter([FOLDER, &key])))
    }

    pub(super) async fn read(&self) -> Result<Changes, Status> {
        match self.0.latest::<Changes>().await? {
            (0, _) => Ok(Changes::default()),
            (number, Some(changes)) if changes.version == VERSION => Ok(Changes { number, ..changes }),
            (number, _) => Err(Status::data_loss(format!(
                "{} in the state store is damaged; delete it to go back to the list before",
                self.0.path(number)
            ))),
        }
    }

    /// Fails if the list has changed since `changes` was read.
    pub(super) async fn write(&self, changes: &Changes) -> Result<(), Status> {
        let next = Changes { version: VERSION, number: changes.number + 1, ..changes.clone() };
        self.0.try_to_write(next.number, &next).await?;
        if self.read().await? != next {
            return Err(Status::unavailable("another coordinator has changed the list of models; try again"));
        }
        Ok(())
    }
}

impl Listed {
    pub(super) fn of(model: &ServedModel) -> Self {
        Self { name: model.name().to_owned(), id: model.id, spec: model.spec.clone() }
    }
}

impl Changes {
    /// A model that is replaced keeps its place.
    pub(super) fn load(&mut self, listed: Listed) {
        self.unloaded.retain(|name| *name != listed.name);
        match self.loaded.iter_mut().find(|other| other.name == listed.name) {
            Some(other) => *other = listed,
            None => self.loaded.push(listed),
        }
    }

    pub(super) fn unload(&mut self, name: &str, is_in_options: bool) {
        self.loaded.retain(|listed| listed.name != name);
        if is_in_options {
            self.unloaded.push(name.to_owned());
        }
    }

    /// What is to be served, the default first.
    pub(super) fn applied_to(&self, from_options: &[Arc<ServedModel>]) -> Vec<Listed> {
        let mut all = Self::default();
        for model in from_options.iter().filter(|model| !self.unloaded.iter().any(|name| name == model.name())) {
            all.load(Listed::of(model));
        }
        for listed in &self.loaded {
            all.load(listed.clone());
        }
        all.loaded
    }

    pub(super) fn names(&self) -> impl Iterator<Item = String> {
        self.loaded.iter().map(|listed| listed.name.clone()).chain(self.unloaded.iter().cloned())
    }
}
