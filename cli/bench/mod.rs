//! `skein bench`: tokens a second through the public API, with the engine's own speed beside it, and a check of each
//! path that was timed. `docs/performance.md` gives the method.

mod adapters;
mod api;
mod client;
mod engine;
mod jobs;
mod memory;
mod probes;
mod processes;
mod report;
mod runs;
mod verify;

use std::fmt;

use anyhow::{Context, Result, ensure};
use skein_coordinator::Config;
use skein_model::Checkpoint;
use skein_model::sampling::{Sampling, mix};
use skein_proto::security::Secret;

use crate::args::{AccessArgs, PipelineArgs, count};
use crate::local::{Cluster, Workers, listen};
use crate::output;
use client::Load;
pub(crate) use engine::Rig;
use jobs::Job;
use memory::Watch;
use processes::{Disruption, Processes};
use report::{JobMeasurement, Measurement, Report};
use runs::Runs;

const SAMPLING: Sampling = Sampling { top_p: 0.5, ..Sampling::PRESET };

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Numbers of streams that decode at once [default, if nothing is named: 1,32,128,1024 on a GPU, 1,8 on the CPU]
    #[arg(long, value_name = "STREAMS", value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..))]
    decode: Vec<u16>,

    /// Lengths of a prompt to read [default, if nothing is named: 4096 on a GPU, 256 on the CPU]
    #[arg(long, value_name = "TOKENS", value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..))]
    prefill: Vec<u16>,

    /// The length of the prompt of each stream that decodes
    #[arg(long, value_name = "TOKENS", default_value_t = client::SHORT_CONTEXT as u16)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    context: u16,

    /// Jobs to time, in which requests keep arriving
    #[arg(long, value_enum, value_name = "JOBS", value_delimiter = ',', conflicts_with = "engine_only")]
    jobs: Vec<Job>,

    /// Measure the time between tokens of 64 streams, while prompts of 4,096 tokens keep arriving
    #[arg(long)]
    mixed: bool,

    /// Measure only the API: a question on a stored document, and 128 streams by gRPC, by HTTP and with a JSON schema
    #[arg(long, conflicts_with_all = ["decode", "prefill", "jobs", "mixed", "disrupt", "engine_only"])]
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

    /// Time a pool that is running, through this coordinator, in place of one inside this process
    #[arg(long, value_name = "HOST:PORT")]
    #[arg(conflicts_with_all = ["api", "disrupt", "adapters", "processes", "engine_only"])]
    against: Option<String>,

    #[command(flatten)]
    runs: Runs,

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

    #[command(flatten)]
    access: AccessArgs,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Case {
    /// This many streams.
    Decode(usize),
    /// One prompt of this many tokens.
    Prefill(usize),
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let report = match &args.against {
        Some(address) => args.time_running_pool(address).await?,
        None => args.time_own_pool().await?,
    };
    if args.json { output::line(report.to_json()) } else { output::write(report) }
}

impl Args {
    async fn time_running_pool(&self, address: &str) -> Result<Report> {
        let name = self.pipeline.name_on_server()?;
        let connect = async || Ok(self.access.client(address).await?.with_model(name));
        let client = connect().await?;
        let on_cpu = client.status().await?.workers.iter().any(|worker| worker.backend == "cpu");
        let cases = self.cases(on_cpu);
        let mut report = Report::new(client.model().await?.name, address.to_owned(), &cases);
        self.time_load(&Load::connect(connect, self.streams(&cases)).await?, &mut report).await?;
        Ok(report)
    }

    async fn time_own_pool(&self) -> Result<Report> {
        let (mut config, workers) = self.pipeline.open_local(self.workers, 1)?;
        let cases = self.cases(workers.device.backend() == "cpu");
        let model = &mut config.models[0];
        model.slots = self.streams(&cases);
        // Only a stored document, and the replies that share a rollout's prompt, have any use for the prefix cache.
        if !self.api && self.jobs.is_empty() {
            model.cache_slots = 0;
        }
        let rig = Rig {
            device: workers.device.clone(),
            model: Checkpoint::clone(&model.checkpoint),
            quant: model.quant,
            state_dtype: model.state_dtype,
            slots: model.slots,
        };
        let mut report = Report::new(rig.model.name().to_owned(), rig.device.name(), &cases);

        // One engine says nothing about a simulated device, or about replicas.
        let is_real = rig.device.backend() != "simulated";
        let can_time_engine = is_real && model.stages == Some(workers.count) && !cases.is_empty();
        ensure!(
            self.adapters.is_none() || can_time_engine,
            "--adapters times the engine alone, so it needs --decode or --prefill, a real device and no replicas"
        );
        if !self.engine_only {
            self.time_served(config, workers, &rig, &mut report).await?;
        }
        if can_time_engine {
            self.time_engine(&rig, &mut report)?;
        }
        if is_real && !self.no_verify {
            verify(&rig, &mut report)?;
        }
        Ok(report)
    }

    async fn time_served(&self, config: Config, workers: Workers, rig: &Rig, report: &mut Report) -> Result<()> {
        let watch = Watch::start(rig)?;
        let (cluster, mut processes) = self.start(config, workers).await?;
        report.loading = Some(watch.loaded());
        let load = Load::connect(async || cluster.client().await, rig.slots).await?;
        self.time_load(&load, report).await?;
        if self.api {
            report.api = Some(load.api_costs(&cluster, self.runs, rig.device.backend() != "simulated").await?);
        }
        report.device_memory = watch.device_memory()?;
        report.host_peak = watch.host_peak();
        if let Some((disruption, processes)) = self.disrupt.zip(processes.as_mut()) {
            report.longest_pause =
                Some(load.longest_pause(processes.disrupt(disruption, &cluster.client().await?)).await?);
        }
        cluster.stop().await;
        drop(processes);
        watch.released().await
    }

    /// Times what any client could.
    async fn time_load(&self, load: &Load, report: &mut Report) -> Result<()> {
        for Measurement { case, served, .. } in &mut report.cases {
            output::note(format_args!("Timing {case} through gRPC"));
            *served = Some(load.time(*case, self.context.into(), self.runs).await?);
        }
        for &job in &self.jobs {
            output::note(format_args!("Timing {job} through gRPC"));
            report.jobs.push(JobMeasurement { job, rate: load.time_job(job, self.runs).await?, errors: None });
        }
        if self.mixed {
            report.mixed = Some(load.mixed().await?);
        }
        Ok(())
    }

    fn time_engine(&self, rig: &Rig, report: &mut Report) -> Result<()> {
        output::note("Timing the engine alone");
        let mut engine = rig.load(&rig.model)?;
        let mut rates = Vec::new();
        for Measurement { case, alone, .. } in &mut report.cases {
            let figure = rig.time(&mut *engine, *case, self.runs)?;
            *alone = Some(figure);
            rates.push((*case, figure.median));
        }
        if let Some(count) = self.adapters {
            output::note("Timing the engine with adapters");
            let adapters = (count.into(), self.adapter_rank.into());
            report.adapters = Some(rig.time_adapters(&mut *engine, adapters, &rates, self.runs)?);
        }
        Ok(())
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
        let has_other_work = self.api || self.mixed || self.disrupt.is_some() || !self.jobs.is_empty();
        let (decode, prefill): (&[u16], &[u16]) = match (&self.decode[..], &self.prefill[..], has_other_work) {
            ([], [], false) if on_cpu => (&[1, 8], &[256]),
            ([], [], false) => (&[1, 32, 128, 1024], &[4096]),
            (decode, prefill, _) => (decode, prefill),
        };
        let decode = decode.iter().map(|&streams| Case::Decode(streams.into()));
        decode.chain(prefill.iter().map(|&tokens| Case::Prefill(tokens.into()))).collect()
    }

    /// The most that run at once.
    fn streams(&self, cases: &[Case]) -> usize {
        let of_cases = cases.iter().map(|case| if let Case::Decode(streams) = case { *streams } else { 1 });
        of_cases
            .chain(self.jobs.iter().map(|job| job.streams()))
            .chain(self.api.then_some(api::STREAMS))
            .chain((self.mixed || self.disrupt.is_some()).then_some(client::MIXED_STREAMS + 1))
            .max()
            .unwrap_or(1)
    }
}

fn verify(rig: &Rig, report: &mut Report) -> Result<()> {
    let of_jobs = report.jobs.iter().flat_map(|timed| timed.job.cases());
    let cases: Vec<Case> = report.cases.iter().map(|timed| timed.case).chain(of_jobs).collect();
    if cases.is_empty() {
        return Ok(());
    }
    output::note("Checking against the reference");
    let verdict = rig.verify(&cases)?;
    report.zero_share = Some(verdict.zero_share);
    let mut errors = verdict.errors.into_iter();
    for timed in &mut report.cases {
        timed.errors = errors.next();
    }
    for timed in &mut report.jobs {
        timed.errors = errors.by_ref().take(timed.job.cases().len()).reduce(verify::Errors::worst);
    }
    Ok(())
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
    (0..len as u32).map(|index| mix(mix((seed as u32).wrapping_add(1)) ^ index) % vocab as u32).collect()
}
