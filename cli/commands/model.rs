use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use indicatif::HumanBytes;
use serde_json::{Value, json};
use skein_model::{Checkpoint, Lora, Version, Weights};
use skein_sdk::v1::{GetModelResponse, LoadModelRequest};

use crate::args::{AccessArgs, DEFAULT_ADDRESS, HoldingArgs, PartArgs, SamplingArgs};
use crate::hub::{self, Wanted};
use crate::models::{pin_path, pin_template};
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Args {
    action: Action,

    /// What the action names
    #[arg(value_name = "ARGUMENTS")]
    arguments: Vec<String>,

    /// List what has been downloaded to this machine, instead of what a coordinator serves
    #[arg(long)]
    cached: bool,

    /// The coordinator
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_ADDRESS)]
    server: String,

    /// Print one JSON object: the model, or `models`
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    settings: LoadArgs,

    #[command(flatten)]
    access: AccessArgs,
}

/// The settings of the model that is loaded. What is not given is as the coordinator's own options have it.
#[derive(clap::Args)]
pub(crate) struct LoadArgs {
    /// Load SOURCE as an adapter on this model, with no copy of its weights
    #[arg(long, value_name = "MODEL", help_heading = "Model")]
    base: Option<String>,

    #[command(flatten)]
    parts: PartArgs,

    #[command(flatten)]
    holding: HoldingArgs,

    /// How many sequences each of its pipelines runs at once, if the workers' memory allows
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..), help_heading = "Pipeline")]
    slots: Option<u16>,

    #[command(flatten)]
    sampling: SamplingArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Action {
    /// `load NAME SOURCE` adds a model, or with --base an adapter, and returns when it serves. It replaces any of
    /// that name
    Load,
    /// `unload NAME` takes one away, once its requests have finished
    Unload,
    /// `pull SOURCE` downloads a model or a LoRA from Hugging Face, and prints where it is
    Pull,
    /// `list` shows what a coordinator serves, or with --cached what has been downloaded
    List,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    match (args.action, &args.arguments[..]) {
        (Action::Load, [name, source]) => load(&args, name, source).await,
        (Action::Load, _) => bail!("`skein model load` takes a name and a model, such as: chat 1.5b"),
        (Action::Unload, [name]) => {
            args.access.admin(&args.server).await?.unload_model(name).await?;
            if args.json { output::line(json!({ "unloaded": name })) } else { Ok(()) }
        }
        (Action::Unload, _) => bail!("`skein model unload` takes the name of one model"),
        (Action::Pull, [source]) => pull(source, args.json),
        (Action::Pull, _) => bail!("`skein model pull` takes one model, such as 1.5b or OWNER/REPO"),
        (Action::List, []) if args.cached => list_cached(args.json),
        (Action::List, []) => list_served(&args).await,
        (Action::List, _) => bail!("`skein model list` takes no model"),
    }
}

async fn load(args: &Args, name: &str, source: &str) -> Result<()> {
    let LoadArgs { base, parts, holding, slots, sampling } = &args.settings;
    // The coordinator runs in another folder.
    let pinned = |source: Option<&str>| {
        let mut source = source.unwrap_or_default().to_owned();
        pin_path(&mut source);
        source
    };
    let mut chat_template = parts.chat_template.clone().unwrap_or_default();
    pin_template(&mut chat_template);
    let holding = holding.spec();
    let request = LoadModelRequest {
        name: name.to_owned(),
        source: pinned(Some(source)),
        base: base.clone().unwrap_or_default(),
        tokenizer: pinned(parts.tokenizer.as_deref()),
        chat_template,
        lora: pinned(parts.lora.as_deref()),
        lora_alpha: parts.lora_alpha,
        quant: holding.quant.unwrap_or_default(),
        state_dtype: holding.state_dtype.unwrap_or_default(),
        stages: holding.stages.map(u32::from),
        slots: slots.map(u32::from),
        cache_slots: holding.cache_slots.map(u32::from),
        default_sampling: Some(sampling.sampling()),
    };
    let model = args.access.admin(&args.server).await?.load_model(request).await;
    let model = model.with_context(|| format!("cannot load {source:?} as {name}"))?;
    if args.json { output::line(served_json(&model)) } else { output::line(served_line(&model, 0)) }
}

fn pull(source: &str, as_json: bool) -> Result<()> {
    let fetched = hub::fetch(source, Wanted::Weights)?.with_context(|| {
        format!("{source:?} is not on Hugging Face; name a size such as 1.5b, or OWNER/REPO[@REVISION][/FILE]")
    })?;
    let kind = kind_of(&fetched.path).context("it was downloaded, but Skein cannot run it")?;
    if as_json {
        return output::line(json!({ "name": fetched.name, "kind": kind, "path": fetched.path }));
    }
    output::line(&fetched.path)
}

fn list_cached(as_json: bool) -> Result<()> {
    let mut models = Vec::new();
    // Other programs keep their models in the same cache.
    for cached in hub::list_cached()? {
        if let Ok(kind) = kind_of(&cached.path) {
            models.push((cached, kind));
        }
    }
    if as_json {
        let describe = |(model, kind): &(hub::Cached, String)| json!({ "source": model.source, "kind": kind, "bytes": model.bytes, "path": model.path });
        return output::line(json!({ "models": models.iter().map(describe).collect::<Value>() }));
    }
    if models.is_empty() {
        output::note("No model has been downloaded yet. `skein model pull 1.5b` gets one.");
    }
    let width = models.iter().map(|(model, _)| model.source.chars().count()).max().unwrap_or(0);
    for (model, kind) in &models {
        output::line(format_args!("{:<width$}  {kind:<8}  {}", model.source, HumanBytes(model.bytes)))?;
    }
    Ok(())
}

async fn list_served(args: &Args) -> Result<()> {
    let client = args.access.client(&args.server).await;
    let models = client.context("cannot list a server's models (--cached lists this machine's)")?.models().await?;
    if args.json {
        return output::line(json!({ "models": models.iter().map(served_json).collect::<Value>() }));
    }
    let width = models.iter().map(|model| model.name.chars().count()).max().unwrap_or(0);
    models.iter().try_for_each(|model| output::line(served_line(model, width)))
}

fn served_json(model: &GetModelResponse) -> Value {
    let mut entry = json!({
        "name": model.name, "kind": family(model), "parameters": model.parameters, "fingerprint": model.fingerprint,
    });
    if !model.base.is_empty() {
        entry["base"] = json!(model.base);
    }
    entry
}

fn served_line(model: &GetModelResponse, width: usize) -> String {
    let GetModelResponse { name, parameters, fingerprint, base, .. } = model;
    if !base.is_empty() {
        return format!("{name:<width$}  adapter on {base}  {fingerprint}");
    }
    format!("{name:<width$}  {}  {} parameters  {fingerprint}", family(model), indicatif::HumanCount(*parameters))
}

fn family(model: &GetModelResponse) -> String {
    let version = Version::ALL.into_iter().find(|version| version.to_string() == model.version);
    version.map_or_else(|| model.version.clone(), Version::family)
}

/// This reads only the file's index.
fn kind_of(path: &str) -> Result<String> {
    match Checkpoint::open(path) {
        Ok(model) => Ok(model.shape().version.family()),
        Err(_) if Lora::open(path).is_ok() => Ok("LoRA".into()),
        Err(error) => Err(error.into()),
    }
}
