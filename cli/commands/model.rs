use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use indicatif::HumanBytes;
use serde_json::{Value, json};
use skein_model::{Checkpoint, Lora, Weights};

use crate::args::{AccessArgs, DEFAULT_ADDRESS};
use crate::hub::{self, Wanted};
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
    access: AccessArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Action {
    /// `pull SOURCE` downloads a model or a LoRA from Hugging Face, and prints where it is
    Pull,
    /// `list` shows what a coordinator serves, or with --cached what has been downloaded
    List,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    match (args.action, &args.arguments[..]) {
        (Action::Pull, [source]) => pull(source, args.json),
        (Action::Pull, _) => bail!("`skein model pull` takes one model, such as 1.5b or OWNER/REPO"),
        (Action::List, []) if args.cached => list_cached(args.json),
        (Action::List, []) => list_served(&args).await,
        (Action::List, _) => bail!("`skein model list` takes no model"),
    }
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
    let model = client.context("cannot list a server's models (--cached lists this machine's)")?.model().await?;
    let kind = format!("RWKV-{}", model.version);
    if args.json {
        return output::line(
            json!({ "models": [{ "name": model.name, "kind": kind, "parameters": model.parameters }] }),
        );
    }
    output::line(format_args!("{}  {kind}  {} parameters", model.name, indicatif::HumanCount(model.parameters)))
}

/// This reads only the file's index.
fn kind_of(path: &str) -> Result<String> {
    match Checkpoint::open(path) {
        Ok(model) => Ok(format!("RWKV-{}", model.shape().version)),
        Err(_) if Lora::open(path).is_ok() => Ok("LoRA".into()),
        Err(error) => Err(error.into()),
    }
}
