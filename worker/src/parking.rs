//! States on their way to another pipeline. They wait in host memory until the coordinator discards them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use skein_model::Tensor;
use tonic::Status;

/// A state that is this old was left by a coordinator that has gone.
const LIFETIME: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct Parking(Mutex<HashMap<u64, Parked>>);

struct Parked {
    since: Instant,
    layers: Range<usize>,
    state: Vec<Tensor>,
}

impl Parking {
    /// Keeps a stage's state, unless `limit` are kept already.
    pub(crate) fn park(&self, key: u64, layers: Range<usize>, state: Vec<Tensor>, limit: usize) -> Result<(), Status> {
        let mut states = self.states();
        if states.len() >= limit {
            return Err(Status::resource_exhausted(format!("{limit} states are parked already")));
        }
        states.insert(key, Parked { since: Instant::now(), layers, state });
        Ok(())
    }

    pub(crate) fn read(&self, key: u64, wanted: Range<usize>) -> Result<Vec<Tensor>, Status> {
        let part = self.states().get(&key).and_then(|Parked { layers, state, .. }| {
            let index = |layer: usize| Some(layer.checked_sub(layers.start)? * (state.len() / layers.len()));
            state.get(index(wanted.start)?..index(wanted.end)?).map(<[Tensor]>::to_vec)
        });
        part.ok_or_else(|| Status::not_found(format!("layers {wanted:?} of state {key:x} are not parked here")))
    }

    pub(crate) fn discard(&self, key: u64) {
        self.states().remove(&key);
    }

    pub(crate) fn clear(&self) {
        self.states().clear();
    }

    fn states(&self) -> MutexGuard<'_, HashMap<u64, Parked>> {
        let mut states = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        states.retain(|_, parked| parked.since.elapsed() < LIFETIME);
        states
    }
}
