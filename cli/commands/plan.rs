use anyhow::{Result, ensure};
use indicatif::HumanBytes;
use serde_json::json;
use skein_coordinator::report;
use skein_model::Weights;
use skein_sdk::v1::{LayerRange, Pipeline, Stage};
use skein_worker::Device;

use crate::args::{AccessArgs, DEFAULT_ADDRESS, DEFAULT_SLOTS, PipelineArgs, count, size};
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The free memory of equally fast NVIDIA cards, such as 2x24GiB,8GiB. Without it, a coordinator's workers are used
    #[arg(long, value_name = "SIZES", value_delimiter = ',', value_parser = cards)]
    gpus: Vec<(usize, usize)>,

    /// The coordinator
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_ADDRESS)]
    server: String,

    /// How many sequences each pipeline should run at once
    #[arg(long, value_name = "N", default_value_t = DEFAULT_SLOTS, value_parser = clap::value_parser!(u16).range(1..))]
    slots: u16,

    /// Print one JSON object: pipelines
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    pipeline: PipelineArgs,

    #[command(flatten)]
    access: AccessArgs,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let pipelines = if args.gpus.is_empty() {
        args.access.admin(&args.server).await?.plan().await?
    } else {
        ensure!(args.gpus.iter().map(|(count, _)| count).sum::<usize>() <= 1024, "a pool has at most 1,024 workers");
        let (config, _) = args.pipeline.open(0, args.slots)?;
        let memories: Vec<_> = args.gpus.iter().flat_map(|&(count, bytes)| vec![bytes as u64; count]).collect();
        let mut models = Vec::new();
        for model in &config.models {
            let own = config.adapters.iter().filter(|opened| opened.spec.base == model.spec.name);
            let footprint = Device::card_footprint(*model.checkpoint.shape(), model.quant, model.state_dtype)?;
            models.push((model, footprint.with_adapters(own.map(|opened| opened.adapter.size()).sum())));
        }
        skein_coordinator::plan(&models, &memories)?
    };
    if args.json { output::line(json!({ "pipelines": report::pipelines(&pipelines) })) } else { print(&pipelines) }
}

pub(super) fn print(pipelines: &[Pipeline]) -> Result<()> {
    let has_several_models = pipelines.iter().any(|pipeline| pipeline.model != pipelines[0].model);
    for (Pipeline { stages, slots, state, reason, model }, number) in pipelines.iter().zip(1..) {
        let of_model = if has_several_models { format!(" of {model}") } else { String::new() };
        output::line(format_args!("Pipeline {number}{of_model}, {state}, with {slots} slots: {reason}"))?;
        let bottleneck = report::bottleneck(stages);
        let arrow = if report::is_idle(stages) { "  <- expected bottleneck" } else { "  <- bottleneck" };
        for (index, Stage { worker_id, layers, bytes, time_share, busy }) in stages.iter().enumerate() {
            let layers = layers.map(describe_layers).unwrap_or_default();
            let busy = if state == "planned" { String::new() } else { format!(", {:.0}% busy", 100. * busy) };
            let mark = if bottleneck == Some(index) { arrow } else { "" };
            let (bytes, share) = (HumanBytes(*bytes), 100. * time_share);
            output::line(format_args!(
                "  worker {worker_id}  {layers:<12}  {bytes}, {share:.0}% of a token's time{busy}{mark}"
            ))?;
        }
    }
    Ok(())
}

/// The protocol gives a range without its end, and people read one with both.
pub(super) fn describe_layers(LayerRange { first, end }: LayerRange) -> String {
    let last = end.saturating_sub(1);
    if first == last { format!("layer {first}") } else { format!("layers {first}-{last}") }
}

/// `24GiB` or `2x24GiB`.
fn cards(text: &str) -> Result<(usize, usize), String> {
    let (cards, memory) = text.split_once('x').unwrap_or(("1", text));
    Ok((count(cards)?, size(memory)?))
}
