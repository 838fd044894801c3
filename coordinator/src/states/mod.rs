//! Stored states. A state's files never change, so a request that has loaded one needs nothing more from the store.

mod history;
mod ledger;
mod memory;
mod owned;
mod record;
mod series;
mod store;
mod view;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use skein_model::{Checkpoint, Context, StateFile};
use skein_proto::v1::OwnerUsage;
use tokio::sync::OwnedMutexGuard;
use tonic::Status;

use crate::Config;
use crate::blocking::off_thread;
use crate::control::{InitialState, Owner};
use crate::errors::task_failed;
use crate::keys::{Identity, PUBLISHED, PerOwner, folder_of, owner_named, owner_of_folder};
use crate::models::ServedModel;
pub(crate) use history::{History, MAX_EXPORTED_BYTES, MaybeHistory};
pub(crate) use memory::Reservation;
use memory::{Budget, LoadedStates};
pub(crate) use owned::{IfTaken, OwnedStates};
pub(crate) use record::{Record, check_name, expiry, now};
pub(crate) use series::Series;
pub(crate) use store::Store;
pub(crate) use view::View;

const SWEEP_INTERVAL: Duration = Duration::from_secs(600);
/// A save that began before its key got an owner ends in the key's own folder, from which a second sweep moves it.
const SECOND_SWEEP: Duration = Duration::from_secs(30);
/// The most states in one answer.
pub(crate) const PAGE: usize = 1000;
/// How the id of a state begins that was given no name.
pub(crate) const UNNAMED: &str = "st-";

pub(crate) struct States {
    config: Arc<Config>,
    store: Arc<Store>,
    by_owner: PerOwner<OwnedStates>,
    loaded: LoadedStates,
    saving: Budget,
    /// A lock for each state that is being rebuilt, by its file.
    rebuilds: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

/// A state that a request starts from.
pub(crate) struct Loaded {
    pub(crate) initial_state: InitialState,
    pub(crate) context: Context,
    pub(crate) history: MaybeHistory,
}

/// A state on its way to the store.
pub(crate) struct NewState {
    /// Its name and all else that does not follow from the state itself.
    pub(crate) label: Record,
    pub(crate) state: StateFile,
    pub(crate) history: MaybeHistory,
    pub(crate) if_taken: IfTaken,
}

impl States {
    pub(crate) fn new(config: Arc<Config>, store: Arc<Store>) -> Self {
        let limits = &config.limits;
        Self {
            loaded: LoadedStates::new(limits),
            saving: Budget::new(limits),
            by_owner: PerOwner::new(),
            rebuilds: Mutex::default(),
            store,
            config,
        }
    }

    pub(crate) fn store(&self) -> &Store {
        &self.store
    }

    pub(crate) fn view(&self, identity: Identity) -> View {
        View {
            own: self.of(identity.owner),
            former: identity.former_owner.map(|owner| self.of(owner)),
            published: Some(self.of(PUBLISHED)),
            is_admin: identity.is_admin,
        }
    }

    /// The caller's own view if `owner` is empty. Otherwise that owner's states, which only the admin may see.
    pub(crate) fn view_of(&self, identity: Identity, owner: &str) -> Result<View, Status> {
        if owner.is_empty() {
            return Ok(self.view(identity));
        }
        if !identity.is_admin {
            return Err(Status::permission_denied("only the --admin-key can name an owner"));
        }
        let owner = owner_of_folder(owner).unwrap_or_else(|| owner_named(owner));
        Ok(View { own: self.of(owner), former: None, published: None, is_admin: true })
    }

    pub(crate) async fn load(
        &self,
        owner: Owner,
        folder: &OwnedStates,
        record: &Record,
        model: &Arc<ServedModel>,
    ) -> Result<Arc<Loaded>, Status> {
        if record.bytes > StateFile::max_bytes(&model.checkpoint) as u64 {
            return Err(Status::failed_precondition(format!(
                "state {:?} belongs to the model {:?}",
                record.name, record.model
            )));
        }
        let load = |reservation| async move {
            let (bytes, history) = tokio::try_join!(folder.read_unchecked(record), folder.read_history(record))?;
            let bytes = Bytes::from_owner(ReservedBytes { bytes, _reservation: reservation });
            let (model, record) = (model.clone(), record.clone());
            off_thread(move || parse(&model.checkpoint, &record, bytes, history)).await
        };
        // A state that is in memory has been checked against one model's weights only.
        let key = format!("{} {} {}", model.id, record.file, record.hash);
        self.loaded.get_or_load(owner, &key, record.stored_bytes() as usize, load).await.map(Arc::new)
    }

    /// Waits until no other call here rebuilds that state.
    pub(crate) async fn lock_for_rebuild(&self, record: &Record) -> OwnedMutexGuard<()> {
        let lock = {
            let mut rebuilds = self.rebuilds.lock().unwrap_or_else(PoisonError::into_inner);
            rebuilds.retain(|_, lock| lock.strong_count() > 0);
            let lock = rebuilds.get(&record.file).and_then(Weak::upgrade).unwrap_or_default();
            rebuilds.insert(record.file.clone(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }

    /// Memory for a file of that size on its way to or from the store: as it arrives, as tensors, and as it leaves.
    pub(crate) async fn reserve(&self, owner: Owner, bytes: usize) -> Result<Reservation, Status> {
        self.saving.reserve(owner, bytes.saturating_mul(3)).await
    }

    /// The save goes on if the caller leaves, so that nothing is left half done.
    pub(crate) async fn save(
        &self,
        folder: Arc<OwnedStates>,
        model: Arc<ServedModel>,
        mut new: NewState,
        reservation: Reservation,
    ) -> Result<Record, Status> {
        if !self.config.keeps_tokens {
            new.history = Err("was saved without its tokens (--forget-tokens)".into());
        }
        new.label.alias = self.config.catalog.alias_of(model.name());
        let save = tokio::spawn(async move {
            let _reservation = reservation;
            let if_taken = new.if_taken.clone();
            let (record, files) = off_thread(move || encode(new, &model)).await?;
            folder.add(record, files, if_taken).await
        });
        save.await.map_err(task_failed)?
    }

    /// The state's file in chunks, with its tokens in it.
    pub(crate) async fn export_with_tokens(
        &self,
        owner: Owner,
        folder: &OwnedStates,
        record: Record,
    ) -> Result<BoxStream<'static, Result<Bytes, Status>>, Status> {
        let history = folder.read_history(&record).await?.map_err(|why| record.without_tokens(&why))?;
        let reservation = self.reserve(owner, record.stored_bytes() as usize).await?;
        let file = folder.read_unchecked(&record).await?;
        let bytes = off_thread(move || {
            record.check_hash(blake3::hash(&file))?;
            history.add_to_file(&file)
        })
        .await?;
        let mut rest = Bytes::from_owner(ReservedBytes { bytes, _reservation: reservation });
        let next =
            move || Some(rest.split_to(rest.len().min(owned::CHUNK_BYTES as usize))).filter(|chunk| !chunk.is_empty());
        Ok(stream::iter(std::iter::from_fn(next).map(Ok)).boxed())
    }

    /// Every owner that has a state, also one whose keys are no longer in use.
    pub(crate) async fn owners(&self) -> Result<Vec<OwnerUsage>, Status> {
        let mut owners = Vec::new();
        for owner in self.stored_owners().await? {
            let folder = self.of(owner);
            folder.count_files().await?;
            let (states, bytes) = folder.usage();
            if bytes > 0 {
                owners.push(OwnerUsage { owner: self.config.keys.borrow().name_of(owner), states, bytes });
            }
        }
        owners.sort_by(|a, b| a.owner.cmp(&b.owner));
        Ok(owners)
    }

    /// The number of states and their bytes, as far as this coordinator knows without asking the store.
    pub(crate) fn usage(&self) -> (u64, u64) {
        let each = self.by_owner.all().into_iter().map(|folder| folder.usage());
        each.fold((0, 0), |(states, bytes), (more_states, more_bytes)| (states + more_states, bytes + more_bytes))
    }

    /// Runs for ever, and at once when the keys have changed. The first round also shows in the log whether the store works.
    pub(crate) async fn sweep(&self) {
        let mut keys = self.config.keys.clone();
        let mut wait = SWEEP_INTERVAL;
        loop {
            let identities: Vec<_> = keys.borrow_and_update().clients.iter().map(|key| key.identity()).collect();
            if let Err(status) = self.sweep_once(&identities).await {
                tracing::warn!("cannot look for expired states: {}", status.message());
            }
            tokio::select! {
                () = tokio::time::sleep(wait) => wait = SWEEP_INTERVAL,
                Ok(()) = keys.changed() => wait = SECOND_SWEEP,
            }
        }
    }

    /// It also moves the states of keys that have got an owner's name, so that they outlast those keys.
    async fn sweep_once(&self, identities: &[Identity]) -> Result<(), Status> {
        let mut outcome = Ok(());
        for owner in self.stored_owners().await? {
            outcome = outcome.and(self.of(owner).sweep().await);
            if let Some(heir) = identities.iter().find(|identity| identity.former_owner == Some(owner)) {
                outcome = outcome.and(self.of(heir.owner).adopt(&self.of(owner)).await);
            }
        }
        outcome.and(self.store.remove_abandoned_writes(owned::FOLDER).await)
    }

    async fn stored_owners(&self) -> Result<Vec<Owner>, Status> {
        Ok(self
            .store
            .folders(&owned::FOLDER.into())
            .await?
            .iter()
            .filter_map(|folder| owner_of_folder(folder))
            .collect())
    }

    fn of(&self, owner: Owner) -> Arc<OwnedStates> {
        let quota = self.config.limits.state_quota_bytes as u64;
        self.by_owner.get(owner, || OwnedStates::new(self.store.clone(), folder_of(owner), quota))
    }
}

impl Loaded {
    /// The tuned state in a model's file, if it has one. No token comes before it.
    pub(crate) fn initial(model: &Checkpoint) -> Option<Self> {
        let tensors = model.initial_state()?.clone();
        let mut hasher = blake3::Hasher::new();
        for tensor in tensors.iter() {
            hasher.update(&tensor.hash());
        }
        let initial_state = InitialState { id: id_of(hasher.finalize()), tensors };
        Some(Self { initial_state, context: Context::default(), history: History::new(Vec::new(), "") })
    }
}

fn encode(
    NewState { label, state, history, .. }: NewState,
    model: &ServedModel,
) -> Result<(Record, Vec<Bytes>), Status> {
    let file = state.to_bytes().map_err(|error| Status::internal(error.to_string()))?;
    let (stored, tokens) = history.as_ref().ok().map(History::encode).unzip();
    let record = Record {
        file: format!("{:032x}.safetensors", fastrand::u128(..)),
        bytes: file.len() as u64,
        hash: blake3::hash(&file).to_string(),
        model: model.name().to_owned(),
        fingerprint: Some(model.whole_fingerprint()?),
        tokens: state.context.tokens,
        tools: state.context.tools,
        history: stored,
        no_history: history.err(),
        ..label
    };
    Ok((record, [file.into()].into_iter().chain(tokens).collect()))
}

fn parse(model: &Checkpoint, record: &Record, file: Bytes, history: MaybeHistory) -> Result<Loaded, Status> {
    let hash = blake3::hash(&file);
    record.check_hash(hash)?;
    let name = &record.name;
    let state = StateFile::parse(file).map_err(|error| Status::data_loss(format!("state {name:?}: {error}")))?;
    if let Err(error) = state.check(model) {
        let why = history.err().filter(|_| record.model == model.name());
        let why = why.map(|why| format!("; it cannot be rebuilt, since it {why}")).unwrap_or_default();
        return Err(Status::failed_precondition(format!("state {name:?}: {error}{why}")));
    }
    let initial_state = InitialState { id: id_of(hash), tensors: state.tensors.into() };
    Ok(Loaded { initial_state, context: state.context, history })
}

fn id_of(hash: blake3::Hash) -> u128 {
    u128::from_le_bytes(hash.as_bytes().as_chunks().0[0])
}

/// A file's bytes with their reservation, which so lasts until the last part of them has gone.
struct ReservedBytes {
    bytes: Bytes,
    _reservation: Reservation,
}

impl AsRef<[u8]> for ReservedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
