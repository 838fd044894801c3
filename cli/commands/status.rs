use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::HumanBytes;
use serde_json::{Value, json};
use skein_sdk::v1::{GetStatusResponse, Totals, Worker};

use super::plan;
use crate::args::{AccessArgs, DEFAULT_ADDRESS};
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The coordinator
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_ADDRESS)]
    server: String,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    access: AccessArgs,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let client = args.access.client(&args.server).await?;
    let model = tokio::time::timeout(Duration::from_secs(10), client.model())
        .await
        .context("the coordinator does not answer")??
        .name;
    let GetStatusResponse { ready, detail, workers, slots, running, waiting, loaded, pipelines, totals, .. } =
        client.status().await?;
    let Totals { plans, failovers, moved_states, restored_snapshots, replayed_tokens, weight_bytes } =
        totals.unwrap_or_default();
    if args.json {
        return output::line(json!({
            "model": model, "ready": ready, "detail": detail, "loaded": loaded,
            "slots": slots, "running": running, "waiting": waiting,
            "workers": workers.iter().map(worker_json).collect::<Value>(),
            "pipelines": plan::to_json(&pipelines),
            "totals": {
                "plans": plans, "failovers": failovers, "moved_states": moved_states,
                "restored_snapshots": restored_snapshots, "replayed_tokens": replayed_tokens, "weight_bytes": weight_bytes,
            },
        }));
    }

    output::line(match (ready, slots) {
        (true, _) => format!("{model} is ready: {running} of {slots} slots in use, {waiting} waiting"),
        (false, 0) => format!("{model} is not ready: {detail}"),
        (false, _) => format!("{model} is not ready: {detail} ({:.0}%)", 100. * loaded),
    })?;
    for Worker { id, address, backend, device, memory_bytes, layers, draining, .. } in workers {
        let layers = layers.map_or("spare".into(), |layers| format!("layers {}..{}", layers.first, layers.end));
        let layers = if draining { "draining".into() } else { layers };
        output::line(format_args!(
            "{id}  {address:<21}  {layers:<13}  {backend} ({device}), {}",
            HumanBytes(memory_bytes)
        ))?;
    }
    plan::print(&pipelines)
}

fn worker_json(worker: &Worker) -> Value {
    json!({
        "id": worker.id, "address": worker.address, "backend": worker.backend, "device": worker.device,
        "draining": worker.draining, "layer_seconds": worker.layer_seconds,
        "memory_bytes": worker.memory_bytes, "layers": worker.layers.map(|layers| [layers.first, layers.end]),
    })
}
