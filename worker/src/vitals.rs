//! What others may know of a stage's thread while it is busy, or stuck.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

#[derive(Default)]
pub(crate) struct Vitals(Mutex<Signs>);

#[derive(Default)]
struct Signs {
    /// Whether it has an assignment.
    is_busy: bool,
    has_weights: bool,
    adapter_bytes: u64,
    /// When the work that the device is doing must have finished, and the deadline that the last check found missed.
    deadline: Option<Instant>,
    missed: Option<Instant>,
    failure: Option<String>,
}

impl Vitals {
    /// A process that was only stopped for a while misses a deadline too. So two checks must find the same one missed.
    pub(crate) fn failure(&self) -> Option<String> {
        let mut signs = self.signs();
        let late = signs.deadline.filter(|deadline| *deadline < Instant::now());
        if late.is_some() && late == signs.missed {
            return Some("a step did not finish in time (--hang-timeout)".into());
        }
        signs.missed = late;
        signs.failure.clone()
    }

    pub(crate) fn set_deadline(&self, limit: Option<Duration>) {
        self.signs().deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
    }

    pub(crate) fn note_failure(&self, cause: String) {
        self.signs().failure = Some(cause);
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.signs().is_busy
    }

    pub(crate) fn set_busy(&self, is_busy: bool) {
        self.signs().is_busy = is_busy;
    }

    pub(crate) fn has_weights(&self) -> bool {
        self.signs().has_weights
    }

    pub(crate) fn set_has_weights(&self, has_weights: bool) {
        self.signs().has_weights = has_weights;
    }

    pub(crate) fn adapter_bytes(&self) -> u64 {
        self.signs().adapter_bytes
    }

    pub(crate) fn set_adapter_bytes(&self, bytes: u64) {
        self.signs().adapter_bytes = bytes;
    }

    fn signs(&self) -> MutexGuard<'_, Signs> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
