//! Gives the tensors of each layout the author's names. Values stay as they are, and low-rank matrices may still lie
//! either way.

use super::{Lazy, Stored, tuned_state};
use crate::Result;
use crate::error::{ensure, invalid};

/// What trainers and libraries put before a name.
const PREFIXES: [&str; 8] = ["_forward_module", "module", "base_model", "model", "rwkv", "rwkv5", "rwkv6", "rwkv7"];

/// What PyTorch puts into a name, at any depth, when it compiles, shards or checkpoints a module, and the
/// module that ARWKV has inside each attention.
const WRAPPERS: [&str; 4] = ["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "time_mixer"];

/// One part of a name, in `transformers`, `transformers-rwkv`, `fla` and Qwen, and then as the author has it.
const PARTS: [(&str, &str); 31] = [
    ("embed_tokens", "emb"),
    ("embedding_norm", "blocks.0.ln0"),
    ("input_layernorm", "ln1"),
    ("post_attention_layernorm", "ln2"),
    ("linear_attn", "att"),
    ("mlp", "ffn"),
    ("embeddings", "emb"),
    ("layers", "blocks"),
    ("norm", "ln_out"),
    ("lm_head", "head"),
    ("pre_ln", "ln0"),
    ("pre_norm", "ln0"),
    ("attn_norm", "ln1"),
    ("ffn_norm", "ln2"),
    ("g_norm", "ln_x"),
    ("attention", "att"),
    ("attn", "att"),
    ("feed_forward", "ffn"),
    ("self_attn", "att"),
    ("gate_proj", "gate"),
    ("up_proj", "key"),
    ("down_proj", "value"),
    ("q_proj", "receptance"),
    ("r_proj", "receptance"),
    ("k_proj", "key"),
    ("v_proj", "value"),
    ("o_proj", "output"),
    ("time_mix_receptance", "time_mix_r"),
    ("time_mix_key", "time_mix_k"),
    ("time_mix_value", "time_mix_v"),
    ("time_mix_gate", "time_mix_g"),
];

/// `fla` makes each low-rank pair a module: its `w_lora.lora.0.weight` is `w1`.
const LOW_RANK: [(&str, &str); 3] =
    [("_lora.lora.0.weight", "1"), ("_lora.lora.2.weight", "2"), ("_lora.lora.2.bias", "0")];

/// web-rwkv gives RWKV-6's mixes the names of RWKV-5's, and the bonus of both the name of its logarithm in 5.0.
pub(super) const WEB_RWKV_NAMES: [(&str, &str); 2] = [(".time_mix_", ".time_maa_"), (".time_first", ".time_faaaa")];

pub(super) fn to_authors(stored: Stored) -> Result<Stored> {
    refuse_other_kinds(&stored)?;
    let length = |part: &str| stored.get(&format!("blocks.0.att.{part}")).map(Lazy::values);
    let [mixes, bonus] = WEB_RWKV_NAMES;
    let mut renamed = Vec::new();
    if length("time_mix_x").is_some() {
        renamed.push(mixes);
    }
    if length("time_first").is_some() && length("time_first") == length("ln_x.weight") {
        renamed.push(bonus);
    }

    let mut tensors = Stored::new();
    for (name, tensor) in stored {
        let name = renamed.iter().fold(authors_name(&name), |name, (theirs, ours)| name.replace(theirs, ours));
        match name.strip_suffix("att.x_x") {
            Some(layer) => split_stack(&mut tensors, &format!("{layer}att.x_"), "rwkvag", &tensor)?,
            None => insert(&mut tensors, name, tensor)?,
        }
    }
    Ok(tensors)
}

pub(super) fn is_transformers_rwkv(stored: &Stored) -> bool {
    stored.keys().any(|name| name.contains(".linear_attn."))
}

pub(super) fn authors_name(name: &str) -> String {
    let translate = |part| PARTS.into_iter().find(|&(theirs, _)| theirs == part).map_or(part, |(_, ours)| ours);
    let parts = name.split('.').filter(|part| !WRAPPERS.contains(part));
    let parts: Vec<_> = parts.skip_while(|part| PREFIXES.contains(part)).map(translate).collect();
    LOW_RANK.iter().fold(parts.join("."), |name, (theirs, ours)| name.replace(theirs, ours))
}

/// Adds each vector of a stack, named by its letter.
pub(super) fn split_stack(tensors: &mut Stored, prefix: &str, letters: &str, stack: &Lazy) -> Result<()> {
    let desc = stack.desc();
    ensure!(desc.shape.first() == Some(&letters.len()), "tensor {desc} should stack {} vectors", letters.len());
    for (index, letter) in letters.chars().enumerate() {
        insert(tensors, format!("{prefix}{letter}"), stack.rows(index..index + 1)?.into())?;
    }
    Ok(())
}

/// The tensor keeps the name that it has in its file, for messages.
pub(super) fn insert(tensors: &mut Stored, name: String, tensor: Lazy) -> Result<()> {
    let second = tensor.desc().name.clone();
    match tensors.insert(name, tensor) {
        Some(first) => Err(invalid!("tensors {:?} and {second:?} stand for the same weights", first.desc().name)),
        None => Ok(()),
    }
}

fn refuse_other_kinds(tensors: &Stored) -> Result<()> {
    let any = |part| tensors.keys().any(|name| name.contains(part));
    let is_lora = any(".lora_A") || tensors.keys().any(|name| name.ends_with(".lora.0"));
    ensure!(!is_lora, "it is a LoRA; pass it to --lora, with its base model as --model");
    ensure!(!tuned_state::is_alone(tensors), "it is a tuned state, not a model");
    ensure!(!any(".attn.x_proj."), "it is RWKV-6 as `fla` lays it out; use the author's .pth");
    ensure!(!any(".qkv.k_emb."), "it is RWKV-7b, with DeepEmbed attention, which Skein does not run");
    ensure!(!any("rosa"), "it is RWKV-8, with ROSA, which Skein does not run");
    Ok(())
}
