//! What adapters cost the engine: when they are only loaded, and when every stream has one.

use std::fmt;
use std::time::Instant;

use anyhow::Result;
use indicatif::HumanCount;
use serde_json::{Value, json};
use skein_model::engine::{Command, Engine, Step};
use skein_model::{Adapter, Weights};

use super::runs::{Runs, median};
use super::{Case, Rig};

pub(super) struct Costs {
    count: usize,
    rank: usize,
    /// The median time in which the engine took one in.
    load_seconds: f64,
    cases: Vec<Rates>,
}

/// In tokens a second.
struct Rates {
    case: Case,
    without: f64,
    unused: f64,
    used: f64,
}

impl Rig {
    /// The slots take that many random adapters in turn. `cases` come with their rates before any was loaded.
    pub(super) fn time_adapters(
        &self,
        engine: &mut dyn Engine,
        (count, rank): (usize, usize),
        cases: &[(Case, f64)],
        runs: Runs,
    ) -> Result<Costs> {
        let mut load_times = Vec::new();
        for key in 0..count {
            let adapter = Adapter::random(self.model.shape(), rank, key as u32)?;
            let started = Instant::now();
            engine.load_adapter(key as u64, &adapter)?;
            load_times.push(started.elapsed().as_secs_f64());
        }
        let mut rates = Vec::new();
        for &(case, without) in cases {
            rates.push(Rates { case, without, unused: self.time(engine, case, runs)?.median, used: f64::NAN });
        }
        let set = |slot: usize| Command::SetAdapter { slot: slot as u32, adapter: Some((slot % count) as u64) };
        engine.run(&Step { commands: (0..self.slots).map(set).collect(), ..Step::default() }, &[])?;
        for rates in &mut rates {
            rates.used = self.time(engine, rates.case, runs)?.median;
        }
        Ok(Costs { count, rank, load_seconds: median(load_times), cases: rates })
    }
}

impl Costs {
    pub(super) fn to_json(&self) -> Value {
        let case = |Rates { case, unused, used, .. }: &Rates| {
            json!({
                "case": case.to_string(), "unused_tokens_per_second": unused, "used_tokens_per_second": used,
            })
        };
        let cases: Value = self.cases.iter().map(case).collect();
        json!({ "count": self.count, "rank": self.rank, "load_seconds": self.load_seconds, "cases": cases })
    }
}

impl fmt::Display for Costs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { count, rank, load_seconds, .. } = self;
        writeln!(f, "The engine with {count} adapters of rank {rank}, each loaded in {load_seconds:.2} s")?;
        writeln!(f, "{:<14}{:>21}{:>21}", "", "unused", "in use")?;
        for &Rates { case, without, unused, used } in &self.cases {
            let [unused, used] = [unused, used]
                .map(|rate| format!("{} ({:.1}%)", HumanCount(rate.round() as u64), 100. * rate / without));
            writeln!(f, "{case:<14}{unused:>21}{used:>21}")?;
        }
        Ok(())
    }
}
