//! The options that name models, and say how they are held.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use skein_coordinator::{Model, ModelSpec, OpenedAdapter};
use skein_model::{Checkpoint, Tokenizer, Weights};

use crate::hub::Wanted;
use crate::models::{self, QuantFormat, StateDtype, spelling};

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub(crate) struct ModelArgs {
    /// A file or folder, OWNER/REPO[/FILE] on Hugging Face, a size such as 1.5b, random:SIZE, or the built-in `tiny`.
    /// NAME= before it gives the model that name. `serve` takes several, of which the first is the default. With
    /// --server, it is the name of one of the server's models [default: tiny]
    #[arg(long, value_name = "[NAME=]SOURCE")]
    pub(crate) model: Vec<String>,

    /// For `serve`: a LoRA that runs beside the first model, for the requests that send NAME as their model. It can be
    /// given several times
    #[arg(long, value_name = "NAME=SOURCE", value_parser = adapter)]
    adapter: Vec<ModelSpec>,

    /// The `[[models]]` of the settings file, each as JSON
    #[arg(long, hide = true, value_parser = listed)]
    models: Vec<ModelSpec>,

    #[command(flatten)]
    parts: PartArgs,
}

/// What belongs to one model's files. Among several models, it is the first's.
#[derive(Args)]
#[command(next_help_heading = "Model")]
pub(crate) struct PartArgs {
    /// A vocabulary file, a tokenizer.json, `world`, or `bytes` for id = byte [default: the model's own, if known]
    #[arg(long)]
    pub(crate) tokenizer: Option<String>,

    /// A Jinja file that renders chats, `model` for the model's own, or `rwkv` for RWKV's format [default: `model` for
    /// Qwen conversions, RWKV-7a and transformers-rwkv folders that have one, otherwise `rwkv`]
    #[arg(long, value_name = "TEMPLATE")]
    pub(crate) chat_template: Option<String>,

    /// A LoRA to merge into the model: a file, a folder, or a name on Hugging Face
    #[arg(long)]
    pub(crate) lora: Option<String>,

    /// The LoRA's strength, as alpha / rank [default: what it was saved with, or else 32]
    #[arg(long, value_name = "ALPHA", allow_negative_numbers = true)]
    pub(crate) lora_alpha: Option<f32>,
}

/// How the workers hold a model. Among several models, it is so for all that do not say otherwise.
#[derive(Args)]
pub(crate) struct HoldingArgs {
    /// Quantise the large matrices as they load, to about a half or a quarter of their f16 size [default: int8 for a
    /// quantised GGUF, otherwise none]
    #[arg(long, value_enum, help_heading = "Model")]
    quant: Option<QuantFormat>,

    /// How WKV state is stored [default: f16 on a GPU, f32 on the CPU]
    #[arg(long, value_enum, help_heading = "Model")]
    state_dtype: Option<StateDtype>,

    /// How many workers share the model's layers [default: --workers, or else the fewest that can hold it]
    #[arg(long, value_name = "N", value_parser = super::count, help_heading = "Pipeline")]
    pub(crate) stages: Option<usize>,

    /// How many more slots each pipeline keeps for the prefix cache. 0 turns it off [default: a quarter more, and 4 at least]
    #[arg(long, value_name = "N", help_heading = "Pipeline")]
    cache_slots: Option<u16>,
}

impl HoldingArgs {
    /// It names no model.
    pub(crate) fn spec(&self) -> ModelSpec {
        ModelSpec {
            quant: spelling(self.quant),
            state_dtype: spelling(self.state_dtype),
            stages: self.stages.map(|stages| stages.try_into().unwrap_or(u16::MAX)),
            cache_slots: self.cache_slots,
            ..ModelSpec::default()
        }
    }
}

impl ModelArgs {
    /// Blocks while files are downloaded.
    pub(crate) fn open_all(&self, defaults: &ModelSpec) -> Result<Vec<Model>> {
        let mut opened = Vec::<Model>::new();
        for spec in self.specs() {
            let alias = spec.name.is_none().then(|| spec.source.clone());
            let model = Model { alias, ..models::open(&spec, defaults)? };
            let name = model.checkpoint.name();
            ensure!(
                opened.iter().all(|other| other.checkpoint.name() != name),
                "two models are named {name:?}; give each its own name, as in --model NAME=SOURCE"
            );
            opened.push(model);
        }
        Ok(opened)
    }

    /// Blocks while files are downloaded.
    pub(crate) fn open_adapters(&self, bases: &[Model]) -> Result<Vec<OpenedAdapter>> {
        let mut opened = Vec::<OpenedAdapter>::new();
        for spec in self.adapter.iter().chain(self.models.iter().filter(|spec| spec.base.is_some())) {
            let name = spec.name.as_deref().context("an adapter has no `name`")?;
            let is_taken = bases.iter().any(|model| model.checkpoint.name() == name)
                || opened.iter().any(|other| other.spec.name == spec.name);
            ensure!(!is_taken, "two models or adapters are named {name:?}");
            let base = match &spec.base {
                Some(wanted) => (bases.iter().find(|model| model.checkpoint.name() == wanted)).with_context(|| {
                    format!("the base of the adapter {name} is {wanted:?}, and no model has that name")
                })?,
                None => &bases[0],
            };
            let spec = ModelSpec { base: Some(base.checkpoint.name().to_owned()), ..spec.clone() };
            opened.push(models::open_adapter(&spec, base.checkpoint.shape())?);
        }
        Ok(opened)
    }

    /// For a command that takes one model, and holds none.
    pub(crate) fn open(&self) -> Result<(Arc<Checkpoint>, Option<Arc<Tokenizer>>)> {
        self.check_one()?;
        let quiet = ModelSpec { quant: spelling(Some(QuantFormat::None)), ..ModelSpec::default() };
        let model = self.open_all(&quiet)?.remove(0);
        Ok((model.checkpoint, model.tokenizer))
    }

    /// A tokenizer that is named without a model need not fit the built-in one.
    pub(crate) fn open_tokenizer(&self) -> Result<Option<Arc<Tokenizer>>> {
        match self.specs().remove(0) {
            ModelSpec { source, tokenizer: Some(mut tokenizer), .. } if source == Checkpoint::BUILT_IN => {
                Ok(Some(Arc::new(Tokenizer::open(&models::on_this_machine(&mut tokenizer, Wanted::Tokenizer)?)?)))
            }
            _ => Ok(self.open()?.1),
        }
    }

    /// The name that is sent to a server. It is empty for the default.
    pub(crate) fn name_on_server(&self) -> Result<&str> {
        self.check_one()?;
        Ok(self.model.first().map_or("", String::as_str))
    }

    pub(crate) fn check_one(&self) -> Result<()> {
        ensure!(self.model.len() <= 1, "only `skein serve` and `skein plan` take several models");
        ensure!(self.adapter.is_empty(), "only `skein serve` and `skein plan` take --adapter; --lora merges one here");
        Ok(())
    }

    /// The model that an argument names, in place of any other.
    pub(crate) fn only(self, model: String) -> Self {
        Self { model: vec![model], models: Vec::new(), ..self }
    }

    /// There is one at least.
    fn specs(&self) -> Vec<ModelSpec> {
        let listed = self.models.iter().filter(|spec| spec.base.is_none()).cloned();
        let mut specs: Vec<_> = self.model.iter().map(|text| named(text)).chain(listed).collect();
        if specs.is_empty() {
            specs.push(named(Checkpoint::BUILT_IN));
        }
        let first = &mut specs[0];
        first.tokenizer = first.tokenizer.take().or(self.parts.tokenizer.clone());
        first.chat_template = first.chat_template.take().or(self.parts.chat_template.clone());
        first.lora = first.lora.take().or(self.parts.lora.clone());
        first.lora_alpha = first.lora_alpha.or(self.parts.lora_alpha);
        specs
    }
}

/// Splits `NAME=SOURCE`, unless all of it is a path that exists.
fn named(text: &str) -> ModelSpec {
    match text.split_once('=') {
        Some((name, source)) if ModelSpec::is_name(name) && !Path::new(text).exists() => {
            ModelSpec { name: Some(name.into()), source: source.into(), ..ModelSpec::default() }
        }
        _ => ModelSpec { source: text.into(), ..ModelSpec::default() },
    }
}

fn adapter(text: &str) -> Result<ModelSpec> {
    match named(text) {
        spec if spec.name.is_some() && !spec.source.is_empty() => Ok(spec),
        _ => bail!("expected NAME=SOURCE, where NAME has letters, digits, `.`, `_` and `-`"),
    }
}

/// Its keys are spelt as settings are, with `-` or `_`.
pub(crate) fn listed(json: &str) -> Result<ModelSpec> {
    let given: serde_json::Map<String, serde_json::Value> = serde_json::from_str(json)?;
    let known = serde_json::json!(ModelSpec::default());
    let mut fields = serde_json::Map::new();
    for (key, value) in given {
        let field = key.replace('-', "_");
        ensure!(known.get(&field).is_some(), "{key:?} is not a setting of a model");
        fields.insert(field, value);
    }
    let spec: ModelSpec = serde_json::from_value(fields.into())?;
    ensure!(!spec.source.is_empty(), "a model has no `source`");
    ensure!(
        spec.name.as_deref().is_none_or(ModelSpec::is_name),
        "a model's name has 1 to 128 letters, digits, `.`, `_` and `-`"
    );
    Ok(spec)
}
