//! How long a step should take, from which the watchdogs of worker and coordinator get their deadlines.

use std::time::Duration;

/// A step counts as stuck once it has taken this many times as long as was expected.
const PATIENCE: f32 = 10.;
/// How far one step moves the estimate towards its own time.
const LEARNING_RATE: f32 = 0.1;

/// It is measured when a stage loads, and then follows the steps that really run.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct StepTime {
    /// A step of one token.
    pub one_token: f32,
    /// Each token of a large step. On a GPU this is a hundred times less.
    pub per_token: f32,
    /// How much slower than that recent steps were.
    slowdown: f32,
}

impl StepTime {
    /// Both times are in seconds.
    pub fn new(one_token: f32, per_token: f32) -> Self {
        Self { one_token, per_token, slowdown: 1. }
    }

    /// The time of a step through all of these stages.
    pub fn sum(stages: impl IntoIterator<Item = Self>) -> Self {
        let add = |sum: Self, stage: Self| Self::new(sum.one_token + stage.one_token, sum.per_token + stage.per_token);
        stages.into_iter().fold(Self::new(0., 0.), add)
    }

    pub fn observe(&mut self, tokens: usize, took: Duration) {
        let slowdown = took.as_secs_f32() / self.measured(tokens).max(1e-6);
        self.slowdown += LEARNING_RATE * (slowdown.clamp(1., PATIENCE) - self.slowdown);
    }

    /// How long to wait for a step of that size. That is never less than the operator's `timeout`.
    pub fn limit(&self, tokens: usize, timeout: Duration) -> Duration {
        let seconds = PATIENCE * self.slowdown * self.measured(tokens);
        timeout.max(Duration::try_from_secs_f32(seconds).unwrap_or_default())
    }

    fn measured(&self, tokens: usize) -> f32 {
        self.one_token + self.per_token * tokens as f32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(2);

    #[test]
    fn a_large_step_on_a_fast_card_gets_only_the_timeout() {
        assert_eq!(StepTime::new(0.0036, 0.000_024).limit(4096, TIMEOUT), TIMEOUT);
        assert_eq!(StepTime::new(f32::NAN, -1.).limit(4096, TIMEOUT), TIMEOUT);
    }

    #[test]
    fn a_slow_device_gets_more_time_and_more_still_when_it_slows_down() {
        let mut time = StepTime::new(0.5, 0.125);
        assert_eq!(time.limit(4, TIMEOUT), Duration::from_secs(10));
        (0..100).for_each(|_| time.observe(4, Duration::from_secs(3)));
        assert_eq!(time.limit(4, TIMEOUT).as_secs_f32().round(), 30.);
    }
}
