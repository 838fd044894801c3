//! Runs the template engine on threads of its own, and stops waiting for one that takes too long.
//!
//! Fuel ends nearly every runaway template. It does not count the work inside one step, such as comparing two lists
//! that hold the same lists many times over.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// The engine follows nested values by recursion. Only the part of this that it touches takes memory.
const STACK_BYTES: usize = 512 << 20;

pub(super) struct Runner {
    patience: Duration,
    /// A thread cannot be stopped, so no other starts while one of these runs.
    overdue: Mutex<Vec<JoinHandle<()>>>,
}

impl Runner {
    pub(super) fn new(patience: Duration) -> Self {
        Self { patience, overdue: Mutex::default() }
    }

    pub(super) fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, String> + Send + 'static,
    ) -> Result<T, String> {
        let overdue = || self.overdue.lock().unwrap_or_else(PoisonError::into_inner);
        overdue().retain(|thread| !thread.is_finished());
        if !overdue().is_empty() {
            return Err("it is still stuck on an earlier chat".into());
        }
        let (sender, outcome) = mpsc::channel();
        let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn(move || drop(sender.send(work())));
        let thread = thread.map_err(|error| error.to_string())?;
        match outcome.recv_timeout(self.patience) {
            Ok(outcome) => outcome,
            Err(RecvTimeoutError::Disconnected) => Err("its engine failed".into()),
            Err(RecvTimeoutError::Timeout) => {
                overdue().push(thread);
                Err(format!("it takes longer than {:?}", self.patience))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_starts_until_an_overdue_run_has_ended() {
        let mut runner = Runner::new(Duration::ZERO);
        let (release, released) = mpsc::channel::<()>();
        assert!(runner.run(move || Ok(released.recv())).unwrap_err().contains("takes longer"));
        runner.patience = Duration::from_secs(600);
        assert!(runner.run(|| Ok(())).unwrap_err().contains("stuck"));
        drop(release);
        while runner.run(|| Ok(())).is_err() {
            thread::yield_now();
        }
    }
}
