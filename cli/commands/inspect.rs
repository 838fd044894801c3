use anyhow::Result;
use indicatif::{HumanBytes, HumanCount};
use serde_json::{Value, json};
use skein_model::{Shape, TensorDesc, Tokenizer, Weights};

use crate::args::ModelArgs;
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The checkpoint, as with --model
    #[arg(value_name = "MODEL")]
    file: Option<String>,

    /// List every tensor, in the layout in which workers get it
    #[arg(long)]
    tensors: bool,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    model: ModelArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let (model, tokenizer) = match args.file {
        Some(file) => args.model.only(file).open()?,
        None => args.model.open()?,
    };
    let shape @ Shape { version, layers, width, hidden, vocab, head_size, .. } = *model.shape();
    let (tensors, tokenizer) = (model.describe(), tokenizer.as_deref().map(Tokenizer::name));
    let weight_bytes = tensors.iter().map(TensorDesc::byte_len).sum::<Result<usize, _>>()? as u64;
    let state_bytes = shape.state_bytes() as u64;
    let key_heads = shape.key_width() / head_size;

    if args.json {
        let mut object = json!({
            "name": model.name(), "version": version.to_string(), "layers": layers, "width": width, "hidden": hidden,
            "heads": shape.heads(), "kv_heads": key_heads, "head_size": head_size, "vocab_size": vocab,
            "ranks": Value::from_iter(shape.named_ranks()), "parameters": shape.parameters(),
            "dtype": model.matrix_dtype().to_string(), "weight_bytes": weight_bytes, "state_bytes": state_bytes,
            "tokenizer": tokenizer,
        });
        if args.tensors {
            let describe =
                |desc: &TensorDesc| json!({ "name": desc.name, "dtype": desc.dtype.to_string(), "shape": desc.shape });
            object["tensors"] = tensors.iter().map(describe).collect::<Value>();
        }
        return output::line(object);
    }

    let ranks: Vec<_> = shape.named_ranks().iter().map(|(name, rank)| format!("{name} {rank}")).collect();
    let sharing = if key_heads < shape.heads() { format!(", with keys for {key_heads}") } else { String::new() };
    let facts = [
        ("model", format!("{}, {}", model.name(), version.family())),
        ("layers", layers.to_string()),
        ("width", format!("{width}, in {} heads of {head_size}{sharing}; channel mix {hidden}", shape.heads())),
        ("ranks", ranks.join(", ")),
        ("vocabulary", format!("{vocab}, tokenizer {}", tokenizer.unwrap_or("unknown"))),
        (
            "parameters",
            format!("{}, {} in {}", HumanCount(shape.parameters()), HumanBytes(weight_bytes), model.matrix_dtype()),
        ),
        ("state", format!("{} for each sequence, in f32", HumanBytes(state_bytes))),
    ];
    for (name, value) in facts.into_iter().filter(|(_, value)| !value.is_empty()) {
        output::line(format_args!("{name:<12}{value}"))?;
    }
    for TensorDesc { name, dtype, shape } in tensors.iter().filter(|_| args.tensors) {
        output::line(format_args!("{name:<34}{dtype:<6}{shape:?}"))?;
    }
    Ok(())
}
