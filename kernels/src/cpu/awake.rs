//! Keeps the pool's threads awake through a pass. They would fall asleep between two operations, and waking one takes
//! as long as a small matmul.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

/// A thread that finds no work for this long may sleep after all.
const PATIENCE: Duration = Duration::from_micros(500);

/// While several engines run passes, the threads have enough to do.
static PASSES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// Whether this thread leads a pass or helps with one, further up its stack.
    static IS_OCCUPIED: Cell<bool> = const { Cell::new(false) };
}

/// The pass runs on one of the pool's own threads, where an operation is shared out without putting it to sleep.
pub(super) fn during<T: Send>(pass: impl FnOnce() -> T + Send) -> T {
    rayon::scope(|_| {
        if PASSES.fetch_add(1, Relaxed) == 0 {
            rayon::spawn_broadcast(|_| help());
        }
        let was_occupied = IS_OCCUPIED.replace(true);
        let result = pass();
        IS_OCCUPIED.set(was_occupied);
        PASSES.fetch_sub(1, Relaxed);
        result
    })
}

fn help() {
    if IS_OCCUPIED.replace(true) {
        return;
    }
    let mut last_work = Instant::now();
    while PASSES.load(Relaxed) == 1 && last_work.elapsed() < PATIENCE {
        match rayon::yield_now() {
            Some(rayon::Yield::Executed) => last_work = Instant::now(),
            _ => thread::yield_now(),
        }
    }
    IS_OCCUPIED.set(false);
}
