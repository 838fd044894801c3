//! The coordinator's memory for states: a budget that requests wait for, and the states that are loaded within it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use skein_model::{Context, Tensor};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;

use super::Loaded;
use super::history::MaybeHistory;
use crate::Limits;
use crate::control::{InitialState, Owner};
use crate::keys::PerOwner;

/// The budget's semaphore counts units of this many bytes.
const UNIT: usize = 4096;
const EVICTION_INTERVAL: Duration = Duration::from_millis(10);

/// Bytes of a [`Budget`], which return to it when this is dropped.
pub(crate) type Reservation = OwnedSemaphorePermit;

pub(super) struct Budget {
    room: Arc<Semaphore>,
    units: usize,
    waiters: Semaphore,
    /// Each owner has one request in the line for room, so owners take turns however many each has waiting.
    turns: PerOwner<tokio::sync::Mutex<()>>,
    timeout: Duration,
}

impl Budget {
    /// Half of the setting. Loading and saving each have one, so a request that holds a state can always save another.
    pub(super) fn new(limits: &Limits) -> Self {
        let units = (limits.state_memory_bytes / 2 / UNIT).clamp(1, u32::MAX as usize);
        Self {
            room: Arc::new(Semaphore::new(units)),
            units,
            waiters: Semaphore::new(limits.max_queued_requests),
            turns: PerOwner::new(),
            timeout: limits.pipeline_timeout,
        }
    }

    /// Waits in line for room. What is larger than the budget gets all of it.
    pub(super) async fn reserve(&self, owner: Owner, bytes: usize) -> Result<Reservation, Status> {
        let busy = || Status::resource_exhausted("too many states are in use (--state-memory-bytes); try again later");
        let _waiting = self.waiters.try_acquire().map_err(|_| busy())?;
        let units = bytes.div_ceil(UNIT).min(self.units) as u32;
        let in_turn = async {
            let turn = self.turns.get(owner, Default::default);
            let _turn = turn.lock().await;
            self.room.clone().acquire_many_owned(units).await
        };
        match tokio::time::timeout(self.timeout, in_turn).await {
            Ok(Ok(reservation)) => Ok(reservation),
            _ => Err(busy()),
        }
    }
}

/// States by the names and hashes of their files. Requests share one copy, which stays until its memory is wanted.
pub(super) struct LoadedStates {
    budget: Budget,
    entries: Mutex<HashMap<String, Entry>>,
    /// A lock for each state that is being loaded, on which other requests for it wait.
    loading: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

struct Entry {
    id: u128,
    context: Context,
    history: MaybeHistory,
    /// The tensors live for as long as a request uses them, or `kept` does.
    tensors: Weak<[Tensor]>,
    kept: Option<Arc<[Tensor]>>,
    last_used: Instant,
}

impl LoadedStates {
    pub(super) fn new(limits: &Limits) -> Self {
        Self { budget: Budget::new(limits), entries: Mutex::default(), loading: Mutex::default() }
    }

    /// `load` must keep the reservation for as long as its tensors live.
    pub(super) async fn get_or_load<F: Future<Output = Result<Loaded, Status>>>(
        &self,
        owner: Owner,
        hash: &str,
        bytes: usize,
        load: impl FnOnce(Reservation) -> F,
    ) -> Result<Loaded, Status> {
        let loading = self.loading_lock(hash);
        let _loading = loading.lock().await;
        if let Some(state) = self.get(hash) {
            return Ok(state);
        }
        let reservation = tokio::select! {
            biased;
            reservation = self.budget.reserve(owner, bytes) => reservation?,
            never = self.keep_evicting() => match never {},
        };
        let state = load(reservation).await?;
        let entry = Entry {
            id: state.initial_state.id,
            context: state.context.clone(),
            history: state.history.clone(),
            tensors: Arc::downgrade(&state.initial_state.tensors),
            kept: Some(state.initial_state.tensors.clone()),
            last_used: Instant::now(),
        };
        lock(&self.entries).insert(hash.to_owned(), entry);
        Ok(state)
    }

    fn get(&self, hash: &str) -> Option<Loaded> {
        let mut entries = lock(&self.entries);
        let entry = entries.get_mut(hash)?;
        let tensors = entry.tensors.upgrade()?;
        entry.kept = Some(tensors.clone());
        entry.last_used = Instant::now();
        Some(Loaded {
            initial_state: InitialState { id: entry.id, tensors },
            context: entry.context.clone(),
            history: entry.history.clone(),
        })
    }

    fn loading_lock(&self, hash: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = lock(&self.loading);
        if let Some(existing) = locks.get(hash).and_then(Weak::upgrade) {
            return existing;
        }
        locks.retain(|_, lock| lock.upgrade().is_some());
        let new = Arc::default();
        locks.insert(hash.to_owned(), Arc::downgrade(&new));
        new
    }

    async fn keep_evicting(&self) -> std::convert::Infallible {
        loop {
            self.evict_one();
            tokio::time::sleep(EVICTION_INTERVAL).await;
        }
    }

    /// Lets go of the states that were used longest ago, until one is freed. One that is in use is freed by its last user.
    fn evict_one(&self) {
        let mut entries = lock(&self.entries);
        let mut kept: Vec<_> = entries.values_mut().filter(|entry| entry.kept.is_some()).collect();
        kept.sort_by_key(|entry| entry.last_used);
        for entry in kept {
            entry.kept = None;
            if entry.tensors.upgrade().is_none() {
                break;
            }
        }
        entries.retain(|_, entry| entry.tensors.upgrade().is_some());
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
