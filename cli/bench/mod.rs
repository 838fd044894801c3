//! `skein bench`: tokens a second through the public API, with the engine's own speed beside it, and a check of each
//! path that was timed. `docs/performance.md` gives the method.

mod adapters;
mod api;
mod client;
mod engine;
mod memory;
mod processes;
mod report;
mod verify;

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use skein_coordinator::Config;
use skein_model::sampling::{Sampling, mix};
use skein_model::{Checkpoint, Weights};
use skein_proto::security::Secret;

use crate::args::{PipelineArgs, count};
use crate::local::{Cluster, Workers, listen};
use crate::output;
use client::Load;
pub(crate) use engine::Rig;
use memory::Watch;
use processes::{Disruption, Processes};
use report::{Measurement, Report};

/// One run of a decode case lasts at least this long.
const RUN_TIME: Duration = Duration::from_millis(400);
const SAMPLING: Sampling = Sampling { top_p: 0.5, ..Sampling::PRESET };

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Numbers of streams that decode at once [default, if nothing is named: 1,32,128,1024 on a GPU, 1,8 on the CPU]
    #[arg(long, value_name = "STREAMS", value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..))]
    decode: Vec<u16>,

    /// Lengths of a prompt to read [default, if nothing is named: 4096 on a GPU, 256 on the CPU]
    #[arg(long, value_name = "TOKENS", value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..))]
    prefill: Vec<u16>,

    /// Measure the time between tokens of 64 streams, while prompts of 4,096 tokens keep arriving
    #[arg(long)]
    mixed: bool,

    /// Measure only the API: a question on a stored document, and 128 streams by gRPC, by HTTP and with a JSON schema
    #[arg(long, conflicts_with_all = ["decode", "prefill", "mixed", "disrupt", "engine_only"])]
    api: bool,

    /// Measure the longest pause of 64 streams with 2,000 tokens of context, when one worker is taken away
    #[arg(long, value_enum, value_name = "HOW")]
    disrupt: Option<Disruption>,

    /// Also time the engine with this many random adapters: loaded and unused, and then spread over the streams
    #[arg(long, value_name = "N", conflicts_with = "api", value_parser = clap::value_parser!(u16).range(1..=256))]
    adapters: Option<u16>,

    /// The rank of those adapters
    #[arg(long, value_name = "RANK", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=256))]
    adapter_rank: u16,

    /// Run the workers as processes of their own, as --disrupt does
    #[arg(long)]
    processes: bool,

    /// How many runs each figure is the median of
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = count)]
    runs: usize,

    /// Time only the engine, without the coordinator and gRPC
    #[arg(long)]
    engine_only: bool,

    /// Skip the check against the reference
    #[arg(long)]
    no_verify: bool,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    /// How many workers to start inside this process [default: 1]
    #[arg(long, value_name = "N", value_parser = count, help_heading = "Pipeline")]
    workers: Option<usize>,

    #[command(flatten)]
    pipeline: PipelineArgs,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Case {
    /// This many streams.
    Decode(usize),
    /// One prompt of this many tokens.
    Prefill(usize),
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let (mut config, workers) = args.pipeline.open_local(args.workers, 1)?;
    let model = &mut config.models[0];
    // A prompt that is timed must be read.
    model.cache_slots *= usize::from(args.api);
    let cases = args.cases(workers.device.backend() == "cpu");
    let streams = cases.iter().map(|case| if let Case::Decode(streams) = case { *streams } else { 1 });
    model.slots = streams
        .chain(args.api.then_some(api::STREAMS))
        .chain((args.mixed || args.disrupt.is_some()).then_some(client::MIXED_STREAMS + 1))
        .max()
        .unwrap_or(1);
    let rig = Rig {
        device: workers.device.clone(),
        model: Checkpoint::clone(&model.checkpoint),
        quant: model.quant,
        state_dtype: model.state_dtype,
        slots: model.slots,
    };
    let mut report = Report::new(&rig, &cases);

    // One engine says nothing about a simulated device, or about replicas.
    let has_one_engine = workers.device.backend() != "simulated" && model.stages == Some(workers.count);
    ensure!(
        args.adapters.is_none() || (has_one_engine && !cases.is_empty()),
        "--adapters times the engine alone, so it needs --decode or --prefill, a real device and no replicas"
    );
    if !args.engine_only {
        args.time_served(config, workers, &rig, &mut report).await?;
    }
    if has_one_engine && !cases.is_empty() {
        output::note("Timing the engine alone");
        let mut engine = rig.load()?;
        for Measurement { case, alone, .. } in &mut report.cases {
            *alone = Some(median(rig.time(&mut *engine, *case, args.runs)?));
        }
        if let Some(count) = args.adapters {
            output::note("Timing the engine with adapters");
            let without: Vec<_> = report.cases.iter().filter_map(|timed| Some((timed.case, timed.alone?))).collect();
            let adapters = (count.into(), args.adapter_rank.into());
            report.adapters = Some(rig.time_adapters(&mut *engine, adapters, &without, args.runs)?);
        }
    }
    if rig.device.backend() != "simulated" && !args.no_verify && !cases.is_empty() {
        output::note("Checking against the reference");
        let verdict = rig.verify(&cases)?;
        report.zero_share = Some(verdict.zero_share);
        report.cases.iter_mut().zip(verdict.errors).for_each(|(measurement, error)| measurement.error = Some(error));
    }
    if args.json { output::line(report.to_json()) } else { output::write(report) }
}

impl Args {
    async fn time_served(&self, config: Config, workers: Workers, rig: &Rig, report: &mut Report) -> Result<()> {
        let watch = Watch::start(rig)?;
        let (cluster, mut processes) = self.start(config, workers).await?;
        report.loading = Some(watch.loaded());
        let load = Load::connect(&cluster, rig.model.shape().vocab, rig.slots).await?;
        for Measurement { case, served, least_busy, .. } in &mut report.cases {
            output::note(format_args!("Timing {case} through gRPC"));
            let (rates, busy) = load.time(*case, self.runs).await?;
            (*served, *least_busy) = (Some(median(rates)), busy);
        }
        if self.api {
            report.api = Some(load.api_costs(&cluster, self.runs, rig.device.backend() != "simulated").await?);
        }
        if self.mixed {
            report.mixed = Some(load.mixed().await?);
        }
        (report.device_memory, report.host_peak) = (watch.device_memory()?, watch.host_peak());
        if let Some((disruption, processes)) = self.disrupt.zip(processes.as_mut()) {
            report.longest_pause =
                Some(load.longest_pause(processes.disrupt(disruption, &cluster.client().await?)).await?);
        }
        cluster.stop().await;
        drop(processes);
        watch.released().await
    }

    async fn start(&self, mut config: Config, workers: Workers) -> Result<(Cluster, Option<Processes>)> {
        if !self.processes && self.disrupt.is_none() {
            return Ok((Cluster::start(config, workers).await?, None));
        }
        ensure!(
            self.disrupt.is_none() || config.models[0].stages < Some(workers.count),
            "--disrupt needs more --workers than --stages"
        );
        let token = getrandom::u64().ok().context("cannot make a key")?.to_string();
        config.link.key = Secret::new(&token);
        let mut cluster = Cluster::spawn(config, listen("127.0.0.1:0").await?, None).await?;
        let processes =
            Processes::start(&cluster, &workers, &token, &self.pipeline.device_flags(&workers.device)).await?;
        cluster.ready().await?;
        Ok((cluster, Some(processes)))
    }

    fn cases(&self, on_cpu: bool) -> Vec<Case> {
        let (decode, prefill): (&[u16], &[u16]) =
            match (&self.decode[..], &self.prefill[..], self.api || self.mixed || self.disrupt.is_some()) {
                ([], [], false) if on_cpu => (&[1, 8], &[256]),
                ([], [], false) => (&[1, 32, 128, 1024], &[4096]),
                (decode, prefill, _) => (decode, prefill),
            };
        let decode = decode.iter().map(|&streams| Case::Decode(streams.into()));
        decode.chain(prefill.iter().map(|&tokens| Case::Prefill(tokens.into()))).collect()
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self {
            Self::Decode(streams) => format!("decode ×{streams}"),
            Self::Prefill(tokens) => format!("prefill {tokens}"),
        })
    }
}

/// Ids that differ for each seed.
fn prompt(seed: usize, len: usize, vocab: usize) -> Vec<u32> {
    (0..len as u32).map(|index| mix(mix(seed as u32 + 1) ^ index) % vocab as u32).collect()
}

fn median(values: Vec<f64>) -> f64 {
    quantile(values, 0.5)
}

fn quantile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get((values.len() as f64 * share) as usize).copied().unwrap_or(f64::NAN)
}
