//! llama.cpp's files of RWKV-6 and 7, given the author's names and with what its converter folded in taken out again.

use std::collections::HashMap;
use std::io::Cursor;

use anamnesis::{GgufMetadataValue as Value, GgufTensorInfo, GgufType};
use bytes::Bytes;

use super::file::{cut_off, limits, not_float};
use super::layouts::{insert, split_stack};
use super::{Contents, Lazy, Stored, folder};
use crate::error::{ensure, invalid};
use crate::{DType, Result, Tensor, TensorDesc};

const ENDS: [(&str, &str); 4] =
    [("token_embd", "emb"), ("token_embd_norm", "blocks.0.ln0"), ("output_norm", "ln_out"), ("output", "head")];

/// The marks of tokens that have no text: unknown, control and unused.
const WITHOUT_TEXT: [i32; 3] = [2, 3, 5];

type Metadata = HashMap<String, Value>;

pub(super) fn parse(bytes: Bytes) -> Result<Contents> {
    let header = anamnesis::parse_gguf_front_matter_from_reader_with_limits(Cursor::new(&bytes), &limits(&bytes));
    let header = header.map_err(|error| match format!("{:?}", error.to_string()) {
        claim if claim.contains("exceeds file size") || claim.contains("EOF") => cut_off(&bytes, Some(claim)),
        error => invalid!("the GGUF header is damaged: {error}"),
    })?;
    let metadata = &header.metadata;
    ensure!(!metadata.contains_key("split.no"), "the file is one part of a split; join them with llama-gguf-split");
    let architecture = text(metadata, "general.architecture").unwrap_or_default();
    let is_v6 = architecture == "rwkv6";
    ensure!(is_v6 || architecture == "rwkv7", "its architecture is {architecture:?}, and Skein runs rwkv6 and rwkv7");
    let setting = |key| metadata.get(&format!("{architecture}.{key}"));
    if let Some(&Value::F32(epsilon)) = setting("attention.layer_norm_epsilon") {
        folder::check_epsilon(epsilon.into())?;
    }
    let head_size = setting("wkv.head_size").and_then(Value::as_u32).filter(|&size| size > 0);
    let head_size = head_size.ok_or_else(|| invalid!("it has no {architecture}.wkv.head_size"))? as usize;
    let halved_every = setting("rescale_every_n_layers").and_then(Value::as_u32).filter(|_| is_v6).unwrap_or(0);

    let mut tensors = Stored::new();
    for info in &header.tensor_infos {
        let unknown = || invalid!("RWKV has no tensor {:?}, so this is a variant that Skein cannot run", info.name);
        let (name, mut tensor) = (authors_name(&info.name, is_v6).ok_or_else(unknown)?, tensor(&bytes, info)?);
        if let Some(prefix) = name.strip_suffix("fused") {
            split_stack(&mut tensors, prefix, if is_v6 { "wkvrg" } else { "rwkvag" }, &tensor)?;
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
    Ok(Contents { tensors, vocabulary: vocabulary(metadata) })
}

fn authors_name(name: &str, is_v6: bool) -> Option<String> {
    let (module, kind) = name.rsplit_once('.')?;
    let Some((layer, module)) = module.strip_prefix("blk.").and_then(|rest| rest.split_once('.')) else {
        return ENDS.iter().find(|(theirs, _)| *theirs == module).map(|(_, ours)| format!("{ours}.{kind}"));
    };
    let (block, part) = match module {
        "attn_norm" => return Some(format!("blocks.{layer}.ln1.{kind}")),
        "attn_norm_2" => return Some(format!("blocks.{layer}.ln2.{kind}")),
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

fn tensor(file: &Bytes, info: &GgufTensorInfo) -> Result<Lazy> {
    let (start, shape) = (info.data_offset as usize, info.shape.iter().rev().copied().collect::<Vec<_>>());
    let data = info.byte_len.and_then(|length| file.get(start..)?.get(..length as usize));
    let data = file.slice_ref(data.ok_or_else(|| invalid!("tensor {:?} has no whole blocks", info.name))?);
    let dtype = match info.dtype {
        GgufType::F32 => DType::F32,
        GgufType::F16 => DType::F16,
        GgufType::BF16 => DType::Bf16,
        kind if kind.is_quantized() => return Ok(Lazy::blocks(&info.name, &shape, kind, data)),
        other => return Err(not_float(&info.name, other)),
    };
    Ok(Tensor::new(TensorDesc::new(&info.name, dtype, &shape), data)?.into())
}

fn vocabulary(metadata: &Metadata) -> Option<Result<Vec<String>>> {
    let array = |key: &str| metadata.get(key)?.as_array();
    let tokens = array("tokenizer.ggml.tokens")?.as_string_slice()?;
    let kind = text(metadata, "tokenizer.ggml.model").unwrap_or_default();
    if kind != "rwkv" {
        return Some(Err(invalid!("the GGUF's tokenizer is of the kind {kind:?}, and Skein reads only \"rwkv\"")));
    }
    let marks = array("tokenizer.ggml.token_type").and_then(|marks| marks.as_i32_slice()).unwrap_or_default();
    let has_text = |id: usize| id > 0 && marks.get(id).is_none_or(|mark| !WITHOUT_TEXT.contains(mark));
    Some(Ok(tokens
        .iter()
        .enumerate()
        .map(|(id, token)| if has_text(id) { token.clone() } else { "".into() })
        .collect()))
}

fn text<'a>(metadata: &'a Metadata, key: &str) -> Option<&'a str> {
    metadata.get(key)?.as_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each layer's key is random blocks of one type, and its value is what llama.cpp's `gguf` package makes of them.
    #[test]
    fn every_common_type_gives_the_reference_values() {
        let tensors = parse(std::fs::read("../tests/fixtures/formats/blocks.gguf").unwrap().into()).unwrap().tensors;
        assert_eq!(tensors.len(), 2 * 13);
        for (layer, rows) in (0..13).flat_map(|layer| [(layer, 0..2), (layer, 1..2)]) {
            let read =
                |part| tensors[&format!("blocks.{layer}.att.{part}.weight")].rows(rows.clone()).unwrap().to_f32();
            assert_eq!(read("key"), read("value"), "layer {layer}");
        }
    }
}
