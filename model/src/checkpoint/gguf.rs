//! llama.cpp's files, given the author's names and with what its converter folded in taken out again.

use std::collections::HashMap;
use std::path::Path;

use anamnesis::{GgufFrontMatter, GgufMetadataValue as Value, GgufTensorInfo, GgufType, ParseLimits};
use serde_json::json;

use super::file::{cut_off, memory_budget, not_float};
use super::layouts::{insert, split_stack};
use super::{Contents, Lazy, Span, Stored, folder, gguf_text, listing, qwen, settings};
use crate::error::{ensure, invalid};
use crate::{DType, Mixer, Result, TensorDesc, Version};

const ARCHITECTURES: [(&str, Version); 4] =
    [("rwkv6", Version::V6), ("rwkv7", Version::V7), ("rwkv6qwen2", Version::Rwkv6Qwen2), ("arwkv7", Version::Arwkv)];

const ENDS: [(&str, &str); 4] =
    [("token_embd", "emb"), ("token_embd_norm", "blocks.0.ln0"), ("output_norm", "ln_out"), ("output", "head")];

pub(super) type Metadata = HashMap<String, Value>;

/// One file. A model that `llama-gguf-split` has split has several, of which the first has the metadata.
struct Part {
    file: Span,
    header: GgufFrontMatter,
}

/// Reads the model that this file is, or is a part of.
pub(super) fn read(path: &Path, file: &Span) -> Result<Contents> {
    let given = Part::parse(file.clone())?;
    // Joining leaves a count of 0 behind.
    let count = given.number("split.count");
    if count <= 1 {
        return assemble(&[given]);
    }
    let names = listing::gguf_parts(&folder::file_name(path)).filter(|names| names.len() == count);
    let names = names.ok_or_else(|| {
        invalid!("the file is one of {count} parts, whose names must end like -00001-of-{count:05}.gguf")
    })?;
    let mut parts = Vec::new();
    for (index, name) in names.iter().enumerate() {
        let path = path.with_file_name(name);
        ensure!(path.exists(), "the part {name:?} is missing; the model has {count}");
        let part = Span::open(&path).and_then(Part::parse).map_err(|cause| invalid!("part {name:?}: {cause}"))?;
        let is_in_place = part.number("split.no") == index && part.number("split.count") == count;
        ensure!(is_in_place, "the file {name:?} is not the part that its name says");
        parts.push(part);
    }
    assemble(&parts)
}

impl Part {
    fn parse(file: Span) -> Result<Self> {
        let budget = memory_budget(&file) as u64;
        let limits = ParseLimits::unbounded().with_max_single_alloc(budget).with_max_total_bytes(budget);
        match anamnesis::parse_gguf_front_matter_from_reader_with_limits(file.reader(), &limits) {
            Ok(header) => Ok(Self { file, header }),
            Err(error) => {
                let cause = format!("{:?}", error.to_string());
                if cause.contains("exceeds file size") || cause.contains("EOF") {
                    return Err(cut_off(&file, Some(cause)));
                }
                Err(invalid!("the GGUF header is damaged: {cause}"))
            }
        }
    }

    /// A count that is absent is 0.
    fn number(&self, key: &str) -> usize {
        match self.header.metadata.get(key) {
            Some(&Value::U16(number)) => number.into(),
            Some(&Value::U32(number)) => number as usize,
            _ => 0,
        }
    }
}

fn assemble(parts: &[Part]) -> Result<Contents> {
    let metadata = &parts[0].header.metadata;
    let architecture = text(metadata, "general.architecture").unwrap_or_default();
    let Some((_, version)) = ARCHITECTURES.into_iter().find(|&(name, _)| name == architecture) else {
        let known = ARCHITECTURES.map(|(name, _)| name).join(", ");
        return Err(invalid!("its architecture is {architecture:?}, and Skein runs {known}"));
    };
    let is_v6 = version.layer().mixer != Mixer::Rwkv7;
    let setting = |key| metadata.get(&format!("{architecture}.{key}"));
    if let Some(&Value::F32(epsilon)) = setting("attention.layer_norm_epsilon") {
        settings::check("layer_norm_epsilon", &json!(epsilon), &json!(1e-5))?;
    }
    let shifts = setting("token_shift_count").and_then(Value::as_u32);
    settings::check("token_shift_count", &json!(shifts), &json!(if version.is_qwen() { 1 } else { 2 }))?;
    let head_size = setting("wkv.head_size").and_then(Value::as_u32).filter(|&size| size > 0);
    let head_size = head_size.ok_or_else(|| invalid!("it has no {architecture}.wkv.head_size"))? as usize;
    let halved_every = setting("rescale_every_n_layers").and_then(Value::as_u32).filter(|_| version == Version::V6);
    let halved_every = halved_every.unwrap_or(0);
    let mut qwen = None;
    if version.is_qwen() {
        let Some(&Value::F32(epsilon)) = setting("attention.layer_norm_rms_epsilon") else {
            return Err(invalid!("it has no {architecture}.attention.layer_norm_rms_epsilon"));
        };
        let key_heads = setting("attention.head_count_kv").and_then(Value::as_u32).map(|heads| heads as usize);
        qwen = Some(qwen::Settings::from_gguf(version, epsilon, head_size, key_heads));
    }

    let mut tensors = Stored::new();
    let infos = parts.iter().flat_map(|part| part.header.tensor_infos.iter().map(|info| (&part.file, info)));
    for (file, info) in infos {
        let unknown = || invalid!("RWKV has no tensor {:?}, so this is a variant that Skein cannot run", info.name);
        let name = authors_name(&info.name, is_v6).ok_or_else(unknown)?;
        let mut tensor = tensor(file, info)?;
        if let Some(prefix) = name.strip_suffix("fused") {
            let letters = match version {
                _ if is_v6 => "wkvrg",
                Version::Arwkv if tensor.desc().shape.first() == Some(&5) => "rwkva",
                _ => "rwkvag",
            };
            split_stack(&mut tensors, prefix, letters, &tensor)?;
            continue;
        }
        if name.ends_with(".r_k") {
            let heads = tensor.values() / head_size;
            tensor = tensor.reshape(&[heads, head_size])?;
        }
        // llama.cpp halves the residual stream every few layers, and has scaled what is added to it to match.
        if (name.ends_with("att.output.weight") || name.ends_with("ffn.value.weight"))
            && let Some(halvings @ 1..) = crate::shape::layer_of(&name).and_then(|at| at.checked_div(halved_every as _))
        {
            tensor = tensor.scaled(2f32.powi(halvings.min(127) as i32));
        }
        insert(&mut tensors, name, tensor)?;
    }
    let chat = Some(gguf_text::chat_config(metadata));
    Ok(Contents { vocabulary: gguf_text::vocabulary(metadata), chat, qwen, ..tensors.into() })
}

fn authors_name(name: &str, is_v6: bool) -> Option<String> {
    let (module, kind) = name.rsplit_once('.')?;
    let Some((layer, module)) = module.strip_prefix("blk.").and_then(|rest| rest.split_once('.')) else {
        return ENDS.iter().find(|(theirs, _)| *theirs == module).map(|(_, ours)| format!("{ours}.{kind}"));
    };
    let (block, part) = match module {
        "attn_norm" => return Some(format!("blocks.{layer}.ln1.{kind}")),
        "attn_norm_2" | "ffn_norm" => return Some(format!("blocks.{layer}.ln2.{kind}")),
        "ffn_gate" => ("ffn", "gate"),
        "ffn_up" => ("ffn", "key"),
        "ffn_down" => ("ffn", "value"),
        _ => match module.split_once("_mix_")? {
            ("time", part) => ("att", part),
            ("channel", part) => ("ffn", part),
            _ => return None,
        },
    };
    let part = match (part, part.strip_prefix("lerp_")) {
        ("ln", _) => format!("ln_x.{kind}"),
        ("receptance" | "key" | "value" | "output" | "gate", _) => format!("{part}.{kind}"),
        _ if kind != "weight" => return None,
        (_, Some(letter)) if is_v6 => format!("time_maa_{letter}"),
        (_, Some(letter)) => format!("x_{letter}"),
        ("w1" | "w2", _) if is_v6 => format!("time_maa_{part}"),
        ("first", _) => "time_faaaa".into(),
        _ if is_v6 => format!("time_{part}"),
        _ => part.into(),
    };
    Some(format!("blocks.{layer}.{block}.{part}"))
}

fn tensor(file: &Span, info: &GgufTensorInfo) -> Result<Lazy> {
    let shape: Vec<_> = info.shape.iter().rev().copied().collect();
    let data = info.byte_len.and_then(|length| file.slice(info.data_offset as usize, length as usize));
    let data = data.ok_or_else(|| invalid!("tensor {:?} has no whole blocks", info.name))?;
    let dtype = match info.dtype {
        GgufType::F32 => DType::F32,
        GgufType::F16 => DType::F16,
        GgufType::BF16 => DType::Bf16,
        kind if kind.is_quantized() => return Ok(Lazy::blocks(&info.name, &shape, kind, data)),
        other => return Err(not_float(&info.name, other)),
    };
    Lazy::stored(TensorDesc::new(&info.name, dtype, &shape), data)
}

pub(super) fn text<'a>(metadata: &'a Metadata, key: &str) -> Option<&'a str> {
    metadata.get(key)?.as_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each layer's key is random blocks of one type, and its value is what llama.cpp's `gguf` package makes of them.
    #[test]
    fn every_common_type_gives_the_reference_values() {
        let tensors = Contents::read(Path::new("../tests/fixtures/formats/blocks.gguf")).unwrap().tensors;
        assert_eq!(tensors.len(), 2 * 13);
        for (layer, rows) in (0..13).flat_map(|layer| [(layer, 0..2), (layer, 1..2)]) {
            let read =
                |part| tensors[&format!("blocks.{layer}.att.{part}.weight")].rows(rows.clone()).unwrap().to_f32();
            assert_eq!(read("key"), read("value"), "layer {layer}");
        }
    }
}
