//! How much work one submission may hold. A driver resets a card that spends too long on one: AMD's does after 2 s.
//!
//! Work is counted in the multiply-adds of matmuls, which take nearly all of a step's time. The limit starts low enough
//! for any GPU, and grows to what the adapter has been seen to do in [`TARGET`].

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// This leaves room for a step that is eight times slower for its work than the best so far.
const TARGET: Duration = Duration::from_millis(250);
const FIRST_LIMIT: usize = 1 << 30;

pub(crate) struct Pace {
    limit: AtomicUsize,
    target: Duration,
    /// The most work that a submission has held.
    #[cfg(test)]
    pub(crate) largest: AtomicUsize,
}

impl Pace {
    pub(crate) fn new(first_limit: usize, target: Duration) -> Self {
        Self {
            limit: first_limit.into(),
            target,
            #[cfg(test)]
            largest: 0.into(),
        }
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    /// `took` may include waiting, which only makes the limit safer. Limits are powers of two, so that matmuls are cut
    /// in few different ways.
    pub(crate) fn observe(&self, work: usize, took: Duration) {
        let in_target = work as f64 * self.target.div_duration_f64(took.max(Duration::from_micros(1)));
        self.limit.fetch_max(1 << (in_target as usize).max(1).ilog2(), Relaxed);
    }
}

impl Default for Pace {
    fn default() -> Self {
        Self::new(FIRST_LIMIT, TARGET)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_grows_to_what_was_done_in_the_target_time() {
        let pace = Pace::default();
        pace.observe(1 << 20, Duration::from_secs(1));
        assert_eq!(pace.limit(), FIRST_LIMIT);
        pace.observe(3 << 40, Duration::from_secs(8));
        assert_eq!(pace.limit(), 1 << 36);
        pace.observe(1 << 30, Duration::from_secs(1));
        assert_eq!(pace.limit(), 1 << 36);
    }
}
