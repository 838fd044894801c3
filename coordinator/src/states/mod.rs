//! Stored states. They never change, so a request that has loaded one needs nothing more from the store.

mod memory;
mod open;
mod shelf;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use skein_model::{Context, StateFile};
use skein_proto::security::{Owner, Secret};
use tonic::Status;

use crate::blocking::off_thread;
use crate::control::InitialState;
use crate::errors::task_failed;
use crate::{Config, Error};
pub(crate) use memory::Share;
use memory::{Budget, Resident};
pub(crate) use shelf::{Record, Shelf, check_name, now};

const SWEEP_INTERVAL: Duration = Duration::from_secs(600);
/// How the id of a state begins that was given no name.
pub(crate) const UNNAMED: &str = "st-";
/// The owner of all states on a server that has no API keys.
const ANYONE: &str = "anyone";

pub(crate) struct States {
    config: Arc<Config>,
    /// By owner.
    shelves: Vec<Arc<Shelf>>,
    resident: Resident,
    saving: Budget,
}

/// A state that a request starts from.
pub(crate) struct Loaded {
    pub(crate) initial_state: InitialState,
    pub(crate) context: Context,
}

/// How a new state is to be kept.
pub(crate) struct Label {
    pub(crate) name: String,
    pub(crate) source: String,
    pub(crate) ttl_seconds: Option<u64>,
}

impl States {
    pub(crate) fn open(config: Arc<Config>) -> Result<Self, Error> {
        let (place, limits) = (config.state_store.as_deref(), &config.limits);
        let objects = open::open(place, limits.store_timeout)
            .map_err(|error| Error::StateStore(place.unwrap_or_default().into(), error.to_string()))?;
        // A key's place in the list can change between starts, so its states are filed by its hash.
        let owner = |key: &Secret| match config.is_private {
            true => ANYONE.to_owned(),
            false => blake3::Hash::from(blake3::derive_key("skein state owner", key.expose())).to_hex()[..32].into(),
        };
        let owners = config.client_keys().map_or(vec![ANYONE.into()], |keys| keys.iter().map(owner).collect());
        let (resident, saving) = (Resident::new(limits, owners.len()), Budget::new(limits, owners.len()));
        let shelves = owners.into_iter().map(|owner| Arc::new(Shelf::new(objects.clone(), owner, limits))).collect();
        Ok(Self { shelves, resident, saving, config })
    }

    pub(crate) fn shelf(&self, owner: Owner) -> &Arc<Shelf> {
        &self.shelves[owner.0]
    }

    pub(crate) async fn load(&self, owner: Owner, name: &str) -> Result<Arc<Loaded>, Status> {
        let record = self.shelf(owner).get(name).await?;
        let (hash, size) = (record.hash.clone(), (record.bytes as usize).min(self.max_file_bytes()));
        let load = |share| async move {
            let (mut pieces, mut bytes) =
                (self.shelf(owner).clone().open(record.clone()).await?, Vec::with_capacity(size));
            while let Some(piece) = pieces.try_next().await?.filter(|piece| bytes.len() + piece.len() <= size) {
                bytes.extend_from_slice(&piece);
            }
            let config = self.config.clone();
            off_thread(move || parse(&config, &record, Bytes::from_owner(Held { bytes, _share: share }))).await
        };
        self.resident.get(owner, &hash, size, load).await
    }

    /// Memory for a state on its way to the store: as it arrives, as tensors, and as a file.
    pub(crate) async fn reserve(&self, owner: Owner) -> Result<Share, Status> {
        self.saving.take(owner, 3 * self.max_file_bytes(), || {}).await
    }

    pub(crate) fn max_file_bytes(&self) -> usize {
        StateFile::max_bytes(&self.config.model)
    }

    /// The save goes on if the caller leaves, so that nothing is left half done.
    pub(crate) async fn save(
        &self,
        owner: Owner,
        label: Label,
        state: StateFile,
        share: Share,
    ) -> Result<Record, Status> {
        let (shelf, Label { name, source, ttl_seconds }) = (self.shelf(owner).clone(), label);
        let save = tokio::spawn(async move {
            let (model, tokens, created) = (state.model.clone(), state.context.tokens, now());
            let (hash, bytes) = off_thread(move || {
                let bytes = state.to_bytes().map_err(|error| Status::internal(error.to_string()))?;
                Ok((blake3::hash(&bytes).to_string(), bytes))
            })
            .await?;
            let (file, expires) = (format!("{:032x}.safetensors", fastrand::u128(..)), expiry(ttl_seconds));
            let record =
                Record { name, file, bytes: bytes.len() as u64, hash, source, model, tokens, created, expires };
            let saved = shelf.add(record, bytes.into()).await;
            drop(share);
            saved
        });
        save.await.map_err(task_failed)?
    }

    /// Runs for ever. The first round also shows in the log whether the store works.
    pub(crate) async fn sweep(&self) {
        loop {
            for shelf in &self.shelves {
                if let Err(status) = shelf.sweep().await {
                    tracing::warn!("cannot look for expired states: {}", status.message());
                    break;
                }
            }
            tokio::time::sleep(SWEEP_INTERVAL).await;
        }
    }
}

/// Times are whole seconds, so this rounds up: a state lasts at least as long as was asked.
pub(crate) fn expiry(ttl_seconds: Option<u64>) -> Option<u64> {
    ttl_seconds.map(|seconds| now().saturating_add(seconds).saturating_add(u64::from(seconds > 0)))
}

fn parse(config: &Config, record: &Record, bytes: Bytes) -> Result<Loaded, Status> {
    let (name, hash) = (&record.name, blake3::hash(&bytes));
    if record.model != config.model.name() && bytes.len() as u64 != record.bytes {
        return Err(Status::failed_precondition(format!("state {name:?} belongs to the model {:?}", record.model)));
    } else if *hash.to_hex() != record.hash {
        return Err(Status::data_loss(format!("the file of state {name:?} is damaged; delete the state")));
    }
    let state = StateFile::parse(bytes).map_err(|error| Status::data_loss(format!("state {name:?}: {error}")))?;
    state.check(&config.model).map_err(|error| Status::failed_precondition(format!("state {name:?}: {error}")))?;
    let id = u128::from_le_bytes(hash.as_bytes().as_chunks().0[0]);
    Ok(Loaded { initial_state: InitialState { id, tensors: state.tensors.into() }, context: state.context })
}

/// A file's bytes with their share of the budget, which so lasts until the last tensor has gone.
struct Held {
    bytes: Vec<u8>,
    _share: Share,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
