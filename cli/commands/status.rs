use std::io::{self, IsTerminal};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use indicatif::HumanBytes;
use serde_json::json;
use skein_coordinator::report;
use skein_sdk::Client;
use skein_sdk::v1::{Coordinator, GetStatusResponse, ModelStatus, PoolEvent, Worker};

use super::plan;
use crate::args::{AccessArgs, DEFAULT_ADDRESS};
use crate::output;

const TIMEOUT: Duration = Duration::from_secs(10);
const INTERVAL: Duration = Duration::from_secs(1);
const EVENTS_SHOWN: usize = 8;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The coordinator, or several of one pool with commas between them
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_ADDRESS)]
    server: String,

    /// Show it again every second, with the speed and recent events, until Ctrl-C
    #[arg(long)]
    watch: bool,

    /// Print one JSON object, or with --watch one on each line
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    access: AccessArgs,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let client = args.access.client(&args.server).await?;
    let status = fetch(&client).await?;
    match (args.watch, args.json) {
        (true, _) => watch(&client, args.json).await,
        (false, true) => output::line(report::status(&status)),
        (false, false) => print(&status),
    }
}

async fn fetch(client: &Client) -> Result<GetStatusResponse> {
    Ok(tokio::time::timeout(TIMEOUT, client.status()).await.context("the coordinator does not answer")??)
}

/// Outlasts a coordinator that goes away, since that is worth watching too.
async fn watch(client: &Client, json: bool) -> Result<()> {
    let between = if io::stdout().is_terminal() { CLEAR_SCREEN } else { "\n" };
    let mut previous: Option<(Instant, u64)> = None;
    loop {
        let fetched = fetch(client).await;
        output::write(if json { "" } else { between })?;
        match fetched {
            Ok(status) if json => output::line(report::status(&status))?,
            Err(error) if json => output::line(json!({ "ready": false, "detail": format!("{error:#}") }))?,
            Ok(status) => {
                let totals = status.totals.unwrap_or_default();
                let rate = previous.replace((Instant::now(), totals.generated_tokens)).map(|(then, tokens)| {
                    totals.generated_tokens.saturating_sub(tokens) as f64 / then.elapsed().as_secs_f64()
                });
                print(&status)?;
                output::line(format_args!(
                    "{:.0} tokens a second, {} failovers",
                    rate.unwrap_or(0.),
                    totals.failovers
                ))?;
                print_events(&status.events)?;
            }
            Err(error) => output::line(format_args!("{error:#}"))?,
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

fn print(status: &GetStatusResponse) -> Result<()> {
    let model = if status.models.len() > 1 { "The pool" } else { report::default_model(status) };
    let GetStatusResponse { ready, detail, workers, slots, running, waiting, loaded, pipelines, .. } = status;
    output::line(match (ready, slots) {
        (true, _) => format!("{model} is ready: {running} of {slots} slots in use, {waiting} waiting"),
        (false, 0) => format!("{model} is not ready: {detail}"),
        (false, _) => format!("{model} is not ready: {detail} ({:.0}%)", 100. * loaded),
    })?;
    for Coordinator { address, leads } in &status.coordinators {
        let role = if *leads { format!("leads, in epoch {}", status.epoch) } else { "follows".into() };
        output::line(format_args!("Coordinator {address} {role}"))?;
    }
    for ModelStatus { name, fingerprint, state, detail, running, waiting, base } in
        status.models.iter().filter(|_| status.models.len() > 1)
    {
        let detail = if detail.is_empty() { String::new() } else { format!(" ({detail})") };
        let title = if base.is_empty() { format!("Model {name}") } else { format!("Adapter {name} on {base}") };
        output::line(format_args!("{title}  {fingerprint}  {state}{detail}, {running} running, {waiting} waiting"))?;
    }
    for Worker { id, address, backend, device, memory_bytes, layers, draining, .. } in workers {
        let layers = layers.map_or("spare".into(), plan::describe_layers);
        let layers = if *draining { "draining".into() } else { layers };
        output::line(format_args!(
            "{id}  {address:<21}  {layers:<13}  {backend} ({device}), {}",
            HumanBytes(*memory_bytes)
        ))?;
    }
    plan::print(pipelines)
}

fn print_events(events: &[PoolEvent]) -> Result<()> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    events.iter().rev().take(EVENTS_SHOWN).try_for_each(|PoolEvent { time, text, .. }| {
        let age = indicatif::HumanDuration(Duration::from_secs(now.saturating_sub(*time)));
        output::line(format_args!("{:>4} ago  {text}", format!("{age:#}")))
    })
}
