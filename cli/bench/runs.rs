//! How often and how long a case is timed, and the figure that its runs make.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::HumanCount;

use crate::args::{count, seconds};

#[derive(clap::Args, Clone, Copy)]
pub(super) struct Runs {
    /// How many runs each figure is the median of
    #[arg(long = "runs", id = "runs", value_name = "N", default_value_t = 3, value_parser = count)]
    pub(super) count: usize,

    /// The least time that a run lasts. Shorter work is repeated
    #[arg(long = "run-time", id = "run_time", value_name = "SECONDS", default_value = "1", value_parser = seconds)]
    pub(super) time: Duration,
}

/// The median of some runs' rates.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Figure {
    pub(super) median: f64,
    /// How far the furthest run was from the median, as a share of it.
    pub(super) spread: f64,
}

/// Divides the time into a run to warm up, and then the runs that count. A run ends only when work is counted, so no
/// step or request is counted in part.
pub(super) struct Meter {
    runs: Runs,
    began: Instant,
    count: usize,
    rates: Vec<f64>,
}

impl Runs {
    /// For streams that only keep the pool busy.
    pub(super) const NONE: Self = Self { count: 0, time: Duration::ZERO };

    /// Repeats `work`, which says what it counts for, and gives that count a second.
    pub(super) async fn repeat<F: Future<Output = Result<usize>>>(self, work: impl Fn() -> F) -> Result<Figure> {
        let mut meter = Meter::start(self);
        while !meter.is_done() {
            meter.count(work().await?);
        }
        Ok(Figure::of(meter.rates()))
    }
}

impl Meter {
    pub(super) fn start(runs: Runs) -> Self {
        Self { runs, began: Instant::now(), count: 0, rates: Vec::new() }
    }

    pub(super) fn count(&mut self, count: usize) {
        self.count += count;
        let elapsed = self.began.elapsed();
        if elapsed >= self.runs.time && !self.is_done() {
            self.rates.push(self.count as f64 / elapsed.as_secs_f64());
            self.began += elapsed;
            self.count = 0;
        }
    }

    pub(super) fn is_done(&self) -> bool {
        self.rates.len() > self.runs.count
    }

    /// The count a second of each run after the warm-up.
    pub(super) fn rates(&self) -> &[f64] {
        self.rates.get(1..).unwrap_or_default()
    }
}

impl Figure {
    pub(super) fn of(rates: &[f64]) -> Self {
        let median = median(rates.to_vec());
        Self { median, spread: rates.iter().map(|rate| (rate / median - 1.).abs()).fold(0., f64::max) }
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{} ±{:.1}%", HumanCount(self.median.round() as u64), 100. * self.spread))
    }
}

pub(super) fn median(values: Vec<f64>) -> f64 {
    quantile(values, 0.5)
}

/// Where the share falls between two values, so does the result.
pub(super) fn quantile(mut values: Vec<f64>, share: f64) -> f64 {
    let Some(last) = values.len().checked_sub(1) else { return f64::NAN };
    values.sort_by(f64::total_cmp);
    let position = last as f64 * share;
    let (below, above) = (values[position.floor() as usize], values[position.ceil() as usize]);
    below + (above - below) * position.fract()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_of_an_even_number_of_runs_lies_between_the_middle_two() {
        assert_eq!(Figure::of(&[12., 7., 9., 4.]), Figure { median: 8., spread: 0.5 });
        assert_eq!(Figure::of(&[5.]), Figure { median: 5., spread: 0. });
    }
}
