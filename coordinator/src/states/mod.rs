//! Stored states. They never change, so a request that has loaded one needs nothing more from the store.

mod ledger;
mod memory;
mod owned;
mod record;
mod store;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use skein_model::{Checkpoint, Context, StateFile};
use skein_proto::security::{Owner, Secret};
use tonic::Status;

use crate::blocking::off_thread;
use crate::control::InitialState;
use crate::errors::task_failed;
use crate::{Config, Error};
use memory::{Budget, LoadedStates, Reservation};
pub(crate) use owned::OwnedStates;
pub(crate) use record::{Record, check_name, expiry, now};
pub(crate) use store::Store;

const SWEEP_INTERVAL: Duration = Duration::from_secs(600);
/// How the id of a state begins that was given no name.
pub(crate) const UNNAMED: &str = "st-";
/// The owner of all states on a server that has no API keys.
const ANYONE: &str = "anyone";

pub(crate) struct States {
    config: Arc<Config>,
    store: Arc<Store>,
    by_owner: Vec<Arc<OwnedStates>>,
    loaded: LoadedStates,
    saving: Budget,
    initial: Option<Arc<Loaded>>,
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
        let limits = &config.limits;
        let place = config.state_store.as_deref();
        let store = Store::open(place, limits.store_timeout)
            .map_err(|error| Error::StateStore(place.unwrap_or_default().into(), error.to_string()))?;
        let store = Arc::new(store);
        let owners = match config.client_keys() {
            Some(keys) if config.is_private => vec![ANYONE.to_owned(); keys.len()],
            Some(keys) => keys.iter().map(owner_of).collect(),
            None => vec![ANYONE.to_owned()],
        };
        let quota = limits.state_quota_bytes as u64;
        Ok(Self {
            loaded: LoadedStates::new(limits, owners.len()),
            saving: Budget::new(limits, owners.len()),
            by_owner: owners.into_iter().map(|owner| Arc::new(OwnedStates::new(store.clone(), owner, quota))).collect(),
            initial: initial_state(&config.model).map(Arc::new),
            store,
            config,
        })
    }

    pub(crate) fn store(&self) -> &Store {
        &self.store
    }

    pub(crate) fn of(&self, owner: Owner) -> &Arc<OwnedStates> {
        &self.by_owner[owner.0]
    }

    /// What a request that names no state starts from, if the model's file has a tuned state in it.
    pub(crate) fn initial(&self) -> Option<Arc<Loaded>> {
        self.initial.clone()
    }

    pub(crate) async fn load(&self, owner: Owner, name: &str) -> Result<Arc<Loaded>, Status> {
        let record = self.of(owner).get(name).await?;
        if record.bytes > self.max_file_bytes() as u64 {
            return Err(Status::failed_precondition(format!("state {name:?} belongs to the model {:?}", record.model)));
        }
        let hash = record.hash.clone();
        let size = record.bytes as usize;
        let load = |reservation| async move {
            let bytes = self.of(owner).read_unchecked(&record).await?;
            let bytes = Bytes::from_owner(ReservedBytes { bytes, _reservation: reservation });
            let config = self.config.clone();
            off_thread(move || parse(&config.model, &record, bytes)).await
        };
        self.loaded.get_or_load(owner, &hash, size, load).await.map(Arc::new)
    }

    /// Memory for a state on its way to the store: as it arrives, as tensors, and as a file.
    pub(crate) async fn reserve(&self, owner: Owner) -> Result<Reservation, Status> {
        self.saving.reserve(owner, 3 * self.max_file_bytes()).await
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
        reservation: Reservation,
    ) -> Result<Record, Status> {
        let states = self.of(owner).clone();
        let save = tokio::spawn(async move {
            let _reservation = reservation;
            let (record, file) = off_thread(move || encode(label, &state)).await?;
            states.add(record, file).await
        });
        save.await.map_err(task_failed)?
    }

    /// Runs for ever. The first round also shows in the log whether the store works.
    pub(crate) async fn sweep(&self) {
        loop {
            if let Err(status) = self.sweep_once().await {
                tracing::warn!("cannot look for expired states: {}", status.message());
            }
            tokio::time::sleep(SWEEP_INTERVAL).await;
        }
    }

    /// Sweeps for every owner in the store, also one whose key is no longer in use.
    async fn sweep_once(&self) -> Result<(), Status> {
        let mut outcome = Ok(());
        for owner in self.store.folders(&owned::FOLDER.into()).await? {
            let swept = match self.by_owner.iter().find(|states| states.owner() == owner) {
                Some(states) => states.sweep().await,
                None => OwnedStates::new(self.store.clone(), owner, 0).sweep().await,
            };
            outcome = outcome.and(swept);
        }
        outcome.and(self.store.remove_abandoned_writes(owned::FOLDER).await)
    }
}

/// A key's place in the list can change between starts, so its states are filed by its hash.
fn owner_of(key: &Secret) -> String {
    blake3::Hash::from(blake3::derive_key("skein state owner", key.expose())).to_hex()[..32].into()
}

fn initial_state(model: &Checkpoint) -> Option<Loaded> {
    let tensors = model.initial_state()?.clone();
    let mut hasher = blake3::Hasher::new();
    for tensor in tensors.iter() {
        hasher.update(&tensor.hash());
    }
    Some(Loaded { initial_state: InitialState { id: id_of(hasher.finalize()), tensors }, context: Context::default() })
}

fn encode(label: Label, state: &StateFile) -> Result<(Record, Bytes), Status> {
    let file = state.to_bytes().map_err(|error| Status::internal(error.to_string()))?;
    let record = Record {
        name: label.name,
        file: format!("{:032x}.safetensors", fastrand::u128(..)),
        bytes: file.len() as u64,
        hash: blake3::hash(&file).to_string(),
        source: label.source,
        model: state.model.clone(),
        tokens: state.context.tokens,
        created: now(),
        expires: expiry(label.ttl_seconds),
    };
    Ok((record, file.into()))
}

fn parse(model: &Checkpoint, record: &Record, file: Bytes) -> Result<Loaded, Status> {
    let hash = blake3::hash(&file);
    record.check_hash(hash)?;
    let name = &record.name;
    let state = StateFile::parse(file).map_err(|error| Status::data_loss(format!("state {name:?}: {error}")))?;
    state.check(model).map_err(|error| Status::failed_precondition(format!("state {name:?}: {error}")))?;
    Ok(Loaded {
        initial_state: InitialState { id: id_of(hash), tensors: state.tensors.into() },
        context: state.context,
    })
}

fn id_of(hash: blake3::Hash) -> u128 {
    u128::from_le_bytes(hash.as_bytes().as_chunks().0[0])
}

/// A file's bytes with their reservation, which so lasts until the last tensor has gone.
struct ReservedBytes {
    bytes: Bytes,
    _reservation: Reservation,
}

impl AsRef<[u8]> for ReservedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
