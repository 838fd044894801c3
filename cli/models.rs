//! Opens a model or an adapter: fetches its files, and settles all that its spec leaves open.

use std::path::{self, Path};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use skein_coordinator::{Model, ModelSpec, OpenedAdapter};
use skein_model::{ChatConfig, Checkpoint, DType, Lora, Quant, Shape, Tokenizer};

use crate::args::DEFAULT_SLOTS;
use crate::hub::{self, Wanted};
use crate::output;

/// What RWKV-PEFT trains with unless it is told otherwise.
const USUAL_ALPHA: f32 = 32.;

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum QuantFormat {
    None,
    Int8,
    Nf4,
    Fp8,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum StateDtype {
    F32,
    F16,
}

/// Blocks while files are downloaded. Of `defaults`, only the formats, the stages and the slots count.
pub(crate) fn open(spec: &ModelSpec, defaults: &ModelSpec) -> Result<Model> {
    ensure!(spec.lora.is_some() || spec.lora_alpha.is_none(), "--lora-alpha has no effect without --lora");
    let mut spec = ModelSpec {
        quant: spec.quant.clone().or(defaults.quant.clone()),
        state_dtype: spec.state_dtype.clone().or(defaults.state_dtype.clone()),
        stages: spec.stages.or(defaults.stages),
        slots: spec.slots.or(defaults.slots),
        cache_slots: spec.cache_slots.or(defaults.cache_slots),
        ..spec.clone()
    };
    let format = parse::<QuantFormat>(spec.quant.as_deref(), "quant")?;
    let state_dtype = parse::<StateDtype>(spec.state_dtype.as_deref(), "state-dtype")?;

    let mut checkpoint = match hub::fetch(&spec.source, Wanted::Weights)? {
        Some(fetched) => {
            spec.source = fetched.pinned;
            Checkpoint::open(&fetched.path)?.named(fetched.name)
        }
        None => Checkpoint::open(&pin_path(&mut spec.source))?,
    };
    if let Some(source) = &mut spec.lora {
        let lora = Lora::open(&on_this_machine(source, Wanted::Weights)?)?;
        let alpha = spec.lora_alpha.or(lora.alpha());
        checkpoint = checkpoint.merged(&lora, alpha.unwrap_or(USUAL_ALPHA))?;
        note_missing_alpha(alpha);
    }
    let tokenizer = spec.tokenizer.as_mut().map(|source| on_this_machine(source, Wanted::Tokenizer)).transpose()?;
    let tokenizer = Tokenizer::for_model(&checkpoint, tokenizer.as_deref())?.map(Arc::new);
    let chat = ChatConfig::for_model(&checkpoint, spec.chat_template.as_mut().map(pin_template).as_deref())?;
    let name = spec.name.get_or_insert_with(|| checkpoint.name().to_owned());

    let slots = usize::from(spec.slots.unwrap_or(DEFAULT_SLOTS));
    let model = Model {
        alias: None,
        quant: quant(format, &checkpoint),
        checkpoint: Arc::new(checkpoint.named(name.clone())),
        tokenizer,
        chat,
        state_dtype: state_dtype.map(|dtype| match dtype {
            StateDtype::F16 => DType::F16,
            StateDtype::F32 => DType::F32,
        }),
        stages: spec.stages.map(usize::from),
        slots,
        cache_slots: spec.cache_slots.map_or((slots / 4).max(4), usize::from),
        spec,
    };
    model.validate().map_err(anyhow::Error::msg)?;
    Ok(model)
}

/// Blocks while files are downloaded. `shape` is that of its base.
pub(crate) fn open_adapter(spec: &ModelSpec, shape: &Shape) -> Result<OpenedAdapter> {
    let of_its_base = [
        ("tokenizer", spec.tokenizer.is_some()),
        ("chat-template", spec.chat_template.is_some()),
        ("lora", spec.lora.is_some()),
        ("quant", spec.quant.is_some()),
        ("state-dtype", spec.state_dtype.is_some()),
        ("stages", spec.stages.is_some()),
        ("slots", spec.slots.is_some()),
        ("cache-slots", spec.cache_slots.is_some()),
    ];
    for (option, is_set) in of_its_base {
        ensure!(!is_set, "an adapter takes no --{option}, since it has that of its base");
    }
    let mut spec = spec.clone();
    let lora = Lora::open(&on_this_machine(&mut spec.source, Wanted::Weights)?)?;
    let alpha = spec.lora_alpha.or(lora.alpha());
    let adapter = lora.adapter(shape, alpha.unwrap_or(USUAL_ALPHA));
    let adapter = adapter.with_context(|| format!("{:?} cannot be an adapter", spec.source))?;
    note_missing_alpha(alpha);
    Ok(OpenedAdapter { spec, adapter: Arc::new(adapter) })
}

fn note_missing_alpha(alpha: Option<f32>) {
    if alpha.is_none() {
        output::note(format_args!("The LoRA does not store its alpha. Using {USUAL_ALPHA}; see --lora-alpha."));
    }
}

/// Gives the path to open, and turns `source` into what will mean the same file later, and from any folder.
pub(crate) fn on_this_machine(source: &mut String, wanted: Wanted) -> Result<String> {
    let Some(fetched) = hub::fetch(source, wanted)? else { return Ok(pin_path(source)) };
    *source = fetched.pinned;
    Ok(fetched.path)
}

/// Makes a path absolute if it exists, and gives it as it was. A built-in name stays as it is.
pub(crate) fn pin_path(source: &mut String) -> String {
    let given = source.clone();
    if ![Checkpoint::BUILT_IN, "world", "bytes"].contains(&&*given)
        && Path::new(&given).exists()
        && let Some(absolute) = path::absolute(&given).ok().as_deref().and_then(Path::to_str)
    {
        absolute.clone_into(source);
    }
    given
}

/// The same for a chat template, whose names come before any file.
pub(crate) fn pin_template(choice: &mut String) -> String {
    if [ChatConfig::OWN, ChatConfig::RWKV].contains(&choice.as_str()) { choice.clone() } else { pin_path(choice) }
}

/// A value as its option spells it.
pub(crate) fn spelling(value: Option<impl ValueEnum>) -> Option<String> {
    Some(value?.to_possible_value()?.get_name().to_owned())
}

fn parse<T: ValueEnum>(text: Option<&str>, option: &str) -> Result<Option<T>> {
    let known: Vec<_> = T::value_variants().iter().filter_map(|value| spelling(Some(value.clone()))).collect();
    let parse =
        |text| T::from_str(text, false).map_err(|_| anyhow!("--{option} is one of {}, not {text:?}", known.join(", ")));
    text.map(parse).transpose()
}

fn quant(format: Option<QuantFormat>, model: &Checkpoint) -> Option<Quant> {
    match format {
        Some(QuantFormat::None) => None,
        Some(QuantFormat::Int8) => Some(Quant::Int8),
        Some(QuantFormat::Nf4) => Some(Quant::Nf4),
        Some(QuantFormat::Fp8) => Some(Quant::Fp8),
        // Its blocks are read as f32, which a CPU would keep, at several times the file's size.
        None if model.is_quantised() => {
            output::note("The GGUF is quantised, so it is held in int8. --quant none keeps its exact values.");
            Some(Quant::Int8)
        }
        None => None,
    }
}
