//! Which of a folder's files make up a model. These rules go by names alone, so they also serve for a repository that
//! has not been downloaded.

use crate::Result;
use crate::error::{ensure, invalid};

pub(super) const INDEX_SUFFIX: &str = ".index.json";
pub(super) const MODEL_CONFIG: &str = "config.json";
pub(super) const LORA_CONFIG: &str = "adapter_config.json";
pub(super) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(super) const GENERATION_CONFIG: &str = "generation_config.json";
pub(super) const CHAT_TEMPLATE: &str = "chat_template.jinja";

const SETTINGS: [&str; 5] = [MODEL_CONFIG, LORA_CONFIG, TOKENIZER_CONFIG, GENERATION_CONFIG, CHAT_TEMPLATE];

/// What `transformers` and `peft` write, best first.
const STANDARD: [&str; 6] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
];

/// The file to open: the weights, the index of their shards, or the first part of a GGUF.
pub fn entry<'a>(names: &[&'a str]) -> Result<&'a str> {
    if let Some(standard) = STANDARD.into_iter().find(|standard| names.contains(standard)) {
        return Ok(standard);
    }
    let indexes: Vec<_> = names.iter().copied().filter(|name| name.ends_with(INDEX_SUFFIX)).collect();
    if let [index] = indexes[..] {
        return Ok(index);
    }
    let mut models = models(names);
    // A trainer leaves its own checkpoints beside the weights that it exports.
    if models.iter().any(|name| !name.ends_with(".ckpt")) {
        models.retain(|name| !name.ends_with(".ckpt"));
    }
    match models[..] {
        [model] => Ok(model),
        [] => Err(invalid!("it holds no .pth, .safetensors, .st, .gguf or .bin file")),
        _ if models.iter().all(|name| is_shard(name) && gguf_parts(name).is_none()) => {
            Err(invalid!("it holds shards, but their index, such as {}, is missing", STANDARD[1]))
        }
        _ => Err(invalid!("it holds several models; add one to the name: {}", few(&models))),
    }
}

/// One file to open for each model among these.
pub fn models<'a>(names: &[&'a str]) -> Vec<&'a str> {
    let weights = names.iter().copied().filter(|name| is_weights(name));
    let mut models: Vec<_> = weights.map(|name| index_of(name, names).unwrap_or(name)).collect();
    models.sort_unstable();
    models.dedup_by_key(|name| gguf_parts(name).unwrap_or_else(|| vec![name.to_owned()]));
    models
}

/// A file with all that is read when it is opened: shards, settings and tokenizers.
pub fn needed_with<'a>(file: &'a str, names: &[&'a str]) -> Vec<&'a str> {
    let file = index_of(file, names).unwrap_or(file);
    let parts = gguf_parts(file).unwrap_or_default();
    let is_needed = |&name: &&str| {
        let is_piece = index_of(name, &[file]).is_some() || parts.iter().any(|part| part == name);
        is_piece || name == file || SETTINGS.contains(&name) || is_tokenizer(name)
    };
    names.iter().copied().filter(is_needed).collect()
}

/// Whether files from [`needed_with`] lack no shard. A shard's name says how many there are.
pub fn is_whole(needed: &[impl AsRef<str>]) -> bool {
    let total = |name: &str| name.rsplit_once("-of-")?.1.split('.').next()?.parse::<usize>().ok();
    let totals: Vec<_> = needed.iter().map(AsRef::as_ref).filter(|name| is_shard(name)).filter_map(total).collect();
    let has_index = needed.iter().any(|name| name.as_ref().ends_with(INDEX_SUFFIX));
    totals.first().map_or(!has_index, |&total| totals.len() >= total)
}

/// Whether the settings beside a file of this name are its own.
pub fn is_standard(name: &str) -> bool {
    STANDARD.contains(&name)
}

/// `model.safetensors.index.json`, for `model-00001-of-00003.safetensors`.
pub(super) fn index_of<'a>(shard: &str, names: &[&'a str]) -> Option<&'a str> {
    names.iter().copied().find(|name| {
        let whole = name.strip_suffix(INDEX_SUFFIX).and_then(|whole| whole.rsplit_once('.'));
        whole.is_some_and(|(stem, extension)| is_shard(shard) && shard.starts_with(stem) && shard.ends_with(extension))
    })
}

/// The names of all parts, for a name like `model-00002-of-00003.gguf`.
pub(super) fn gguf_parts(name: &str) -> Option<Vec<String>> {
    let (numbered, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, number) = numbered.rsplit_once('-')?;
    let count: u8 = count.parse().ok().filter(|_| number.len() == 5)?;
    Some((1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}.gguf")).collect())
}

fn is_shard(name: &str) -> bool {
    name.contains("-of-0")
}

pub fn is_weights(name: &str) -> bool {
    let name = name.to_lowercase();
    let extensions = [".pth", ".pt", ".ckpt", ".safetensors", ".st", ".gguf", ".bin"];
    extensions.iter().any(|extension| name.ends_with(extension)) && name != "training_args.bin"
}

/// Whether a file is worth trying as a tokenizer.
pub fn is_tokenizer(name: &str) -> bool {
    let name = name.to_lowercase();
    let is_ai00s = name.starts_with("rwkv_vocab") && name.ends_with(".json");
    is_ai00s || name.ends_with("tokenizer.json") || (name.contains("vocab") && name.ends_with(".txt"))
}

/// Checks the `model_type` of a `config.json`.
pub fn check_architecture(kind: &str) -> Result<()> {
    ensure!(kind.to_lowercase().contains("rwkv"), "its architecture is {kind:?}, and Skein runs RWKV");
    Ok(())
}

/// Names for a message.
pub fn few(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 12;
    let shown: Vec<_> = names.iter().take(SHOWN).map(|name| format!("{:?}", name.as_ref())).collect();
    match names.len() - shown.len() {
        0 if shown.is_empty() => "no files".into(),
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
