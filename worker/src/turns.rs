//! The models on one device take turns, a step each, in the order in which they asked.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::{Mutex, MutexGuard};

/// tokio's mutex is fair, and the standard one is not.
#[derive(Default)]
pub(crate) struct Turns {
    device: Mutex<()>,
    waiting: AtomicUsize,
}

pub(crate) type Turn<'a> = MutexGuard<'a, ()>;

impl Turns {
    /// Blocks until the others have had theirs.
    pub(crate) fn take(&self) -> Turn<'_> {
        self.waiting.fetch_add(1, Relaxed);
        let turn = self.device.blocking_lock();
        self.waiting.fetch_sub(1, Relaxed);
        turn
    }

    /// While nobody else wants one, a model may queue step after step within its turn.
    pub(crate) fn is_wanted(&self) -> bool {
        self.waiting.load(Relaxed) > 0
    }
}
