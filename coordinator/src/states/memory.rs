//! The coordinator's memory for states: a budget that requests wait for, and the states that are loaded within it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use skein_proto::security::Owner;
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore};
use tonic::Status;

use super::Loaded;
use crate::Limits;

const UNIT: usize = 4096;
const SWEEP_INTERVAL: Duration = Duration::from_millis(10);

/// Bytes of a [`Budget`], which return to it when this is dropped.
pub(crate) type Share = OwnedSemaphorePermit;

pub(super) struct Budget {
    room: Arc<Semaphore>,
    units: usize,
    waiters: Semaphore,
    /// Each owner has one request in the line for room, so owners take turns however many each has waiting.
    turnstiles: Vec<tokio::sync::Mutex<()>>,
    patience: Duration,
}

impl Budget {
    /// Half of the setting. Loading and saving each have one, so a request that holds a state can always save another.
    pub(super) fn new(limits: &Limits, owners: usize) -> Self {
        let units = (limits.state_memory_bytes / 2 / UNIT).clamp(1, u32::MAX as usize);
        let (room, waiters) = (Arc::new(Semaphore::new(units)), Semaphore::new(limits.max_queued_requests));
        let turnstiles = (0..owners).map(|_| Default::default()).collect();
        Self { room, units, waiters, turnstiles, patience: limits.pipeline_timeout }
    }

    /// Waits in line, and meanwhile asks `free_some` for room. What is larger than the budget gets all of it.
    pub(super) async fn take(&self, owner: Owner, bytes: usize, free_some: impl Fn()) -> Result<Share, Status> {
        let busy = || Status::resource_exhausted("too many states are in use (--state-memory-bytes); try again later");
        let _waiting = self.waiters.try_acquire().map_err(|_| busy())?;
        let share = async {
            let _turn = self.turnstiles[owner.0].lock().await;
            self.room.clone().acquire_many_owned(bytes.div_ceil(UNIT).min(self.units) as u32).await
        };
        let make_room = async {
            loop {
                free_some();
                tokio::time::sleep(SWEEP_INTERVAL).await;
            }
        };
        tokio::select! {
            biased;
            share = tokio::time::timeout(self.patience, share) => share.ok().and_then(Result::ok).ok_or_else(busy),
            () = make_room => Err(busy()),
        }
    }
}

type Cell = Arc<OnceCell<Arc<Loaded>>>;

/// States by the hash of their files. Requests share one copy, which stays until its memory is wanted.
pub(super) struct Resident {
    budget: Budget,
    states: Mutex<HashMap<String, (Cell, Instant)>>,
}

impl Resident {
    pub(super) fn new(limits: &Limits, owners: usize) -> Self {
        Self { budget: Budget::new(limits, owners), states: Mutex::default() }
    }

    /// `load` must keep the share for as long as its tensors live.
    pub(super) async fn get<F: Future<Output = Result<Loaded, Status>>>(
        &self,
        owner: Owner,
        hash: &str,
        bytes: usize,
        load: impl FnOnce(Share) -> F,
    ) -> Result<Arc<Loaded>, Status> {
        let cell = {
            let mut states = self.states();
            let (cell, used) = states.entry(hash.to_owned()).or_insert_with(|| (Cell::default(), Instant::now()));
            *used = Instant::now();
            cell.clone()
        };
        let load = async || load(self.budget.take(owner, bytes, || self.drop_one()).await?).await.map(Arc::new);
        let loaded = cell.get_or_try_init(load).await.cloned();
        if loaded.is_err() {
            self.states().remove(hash);
        }
        loaded
    }

    /// Drops the state that has been idle for longest.
    fn drop_one(&self) {
        let is_idle = |cell: &Cell| {
            let is_unused =
                |state: &Arc<Loaded>| Arc::strong_count(state) + Arc::strong_count(&state.initial_state.tensors) == 2;
            Arc::strong_count(cell) == 1 && cell.get().is_none_or(is_unused)
        };
        let mut states = self.states();
        let oldest = states.iter().filter(|(_, (cell, _))| is_idle(cell)).min_by_key(|(_, (_, used))| *used);
        if let Some(hash) = oldest.map(|(hash, _)| hash.clone()) {
            states.remove(&hash);
        }
    }

    fn states(&self) -> MutexGuard<'_, HashMap<String, (Cell, Instant)>> {
        self.states.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
