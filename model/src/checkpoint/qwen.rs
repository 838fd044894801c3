//! The conversions of Qwen, whose tensors do not tell all of their maths. The rest is in a folder's `config.json`, or
//! in a GGUF's metadata.

use serde_json::{Value, json};

use super::settings::check;
use super::{Lazy, Stored};
use crate::error::{ensure, invalid};
use crate::{Result, Switches, Version};

/// What Qwen2's settings mean if they name no epsilon.
const USUAL_EPSILON: f32 = 1e-6;

/// RWKV6Qwen2's authors stack the five token shifts as r, k, v, w, g. These are the places of w, k, v, r, g there.
const AUTHORS_PLACES: [usize; 5] = [3, 1, 2, 0, 4];

pub(super) struct Settings {
    version: Version,
    norm_epsilon: f32,
    /// Only RWKV6Qwen2 needs these two. ARWKV's tensors show its heads.
    head_size: Option<usize>,
    key_heads: Option<usize>,
    /// What ARWKV's switches say, if they are given.
    has_gate: Option<bool>,
    has_head_norm: Option<bool>,
    /// Whether the embedding may stand in for a head that the file lacks.
    is_tied: bool,
    /// Whether the token shifts are stacked as [`AUTHORS_PLACES`] says.
    has_authors_order: bool,
}

impl Settings {
    /// Gives `None` for the settings of a model that is no conversion.
    pub(super) fn from_config(config: &Value) -> Result<Option<Self>> {
        let version = match config["model_type"].as_str().unwrap_or_default() {
            "rwkv6qwen2" => Version::Rwkv6Qwen2,
            "rwkv_hybrid" => Version::Arwkv,
            other if other.contains("qwen") => {
                return Err(invalid!(
                    "its architecture is {other:?}, and of Qwen's conversions Skein runs rwkv6qwen2 and rwkv_hybrid"
                ));
            }
            _ => return Ok(None),
        };
        check("hidden_act", &config["hidden_act"], &json!("silu"))?;
        check("quantization_config", &config["quantization_config"], &Value::Null)?;
        let head_size = if version == Version::Arwkv {
            check_arwkv(config)?;
            None
        } else {
            check_rwkv6qwen2(config)?;
            head_size(config)?
        };
        let norm_epsilon = match &config["rms_norm_eps"] {
            Value::Null => USUAL_EPSILON,
            epsilon => epsilon.as_f64().ok_or_else(|| invalid!("its rms_norm_eps is not a number"))? as f32,
        };
        Ok(Some(Self {
            version,
            norm_epsilon,
            head_size,
            key_heads: count(config, "num_key_value_heads"),
            has_gate: config["wkv_has_gate"].as_bool(),
            has_head_norm: config["wkv_has_group_norm"].as_bool(),
            is_tied: config["tie_word_embeddings"] == true,
            has_authors_order: version == Version::Rwkv6Qwen2,
        }))
    }

    /// llama.cpp's converter records no switches, and leaves out a head that is tied.
    pub(super) fn from_gguf(version: Version, norm_epsilon: f32, head_size: usize, key_heads: Option<usize>) -> Self {
        Self {
            version,
            norm_epsilon,
            head_size: Some(head_size),
            key_heads,
            has_gate: None,
            has_head_norm: None,
            is_tied: true,
            has_authors_order: false,
        }
    }

    pub(super) fn version(&self) -> Version {
        self.version
    }

    /// RWKV6Qwen2's heads.
    pub(super) fn heads(&self, width: usize) -> Result<usize> {
        let size = self.head_size.ok_or_else(|| invalid!("its settings lack hidden_size or num_attention_heads"))?;
        ensure!(size > 0 && width.is_multiple_of(size), "the width {width} is no multiple of the head size {size}");
        Ok(width / size)
    }

    /// Holds the settings against the tensors, whose time mix has keys of `key_width` channels.
    pub(super) fn switches(&self, tensors: &Stored, width: usize, key_width: usize) -> Result<Switches> {
        let norm_epsilon = self.norm_epsilon;
        if self.version == Version::Rwkv6Qwen2 {
            ensure!(
                key_width > 0 && width.is_multiple_of(key_width),
                "its keys' width {key_width} does not divide {width}"
            );
            if let (Some(heads), Some(size)) = (self.key_heads, self.head_size) {
                ensure!(
                    heads.checked_mul(size) == Some(key_width),
                    "its num_key_value_heads is {heads}, but its keys have {key_width} channels, in heads of {size}"
                );
            }
            return Ok(Switches { norm_epsilon, heads_per_key: width / key_width, has_head_norm: false });
        }

        let has = |part: &str| tensors.contains_key(&format!("blocks.0.att.{part}"));
        let optional =
            [("wkv_has_gate", self.has_gate, "g1"), ("wkv_has_group_norm", self.has_head_norm, "ln_x.weight")];
        for (key, said, part) in optional {
            let has_part = has(part);
            ensure!(
                said.is_none_or(|said| said == has_part),
                "its {key} is {}, but its tensors say otherwise",
                !has_part
            );
        }
        Ok(Switches { norm_epsilon, heads_per_key: 1, has_head_norm: has("ln_x.weight") })
    }

    /// Gives a model with tied embeddings its head.
    pub(super) fn tie_head(&self, tensors: &mut Stored) {
        if self.is_tied
            && let Some(embedding) = tensors.get("emb.weight").cloned()
        {
            tensors.entry("head.weight".into()).or_insert(embedding);
        }
    }

    /// Puts the matrices of a stack into the canonical order. The tensor has its canonical name and shape.
    pub(super) fn reorder(&self, tensor: Lazy) -> Lazy {
        if self.has_authors_order && is_stack(&tensor.desc().name) { tensor.reordered(&AUTHORS_PLACES) } else { tensor }
    }
}

/// Whether the tensor holds a matrix for each of the five token shifts.
pub(super) fn is_stack(name: &str) -> bool {
    name.ends_with(".time_maa_w1") || name.ends_with(".time_maa_w2")
}

fn check_rwkv6qwen2(config: &Value) -> Result<()> {
    let implemented = [
        ("use_tokenshift", json!(true)),
        ("gate_rank_type", json!(1)),
        ("balance_state", json!(true)),
        ("groupnorm_att", json!(false)),
        ("use_rope", json!(false)),
        ("attention_bias", json!(true)),
        ("attention_output_bias", json!(false)),
    ];
    implemented.iter().try_for_each(|(key, expected)| check(key, &config[key], expected))
}

fn check_arwkv(config: &Value) -> Result<()> {
    let implemented = [("wkv_version", json!(7)), ("wkv_use_vfirst", json!(true)), ("head_size_divisor", json!(8))];
    implemented.iter().try_for_each(|(key, expected)| check(key, &config[key], expected))?;
    let Some(recurrent) = config["wkv_layers"].as_array() else { return Ok(()) };
    // No model has more layers than this bound, which keeps the search short.
    let layers = count(config, "num_hidden_layers").unwrap_or(0).min(1024);
    match (0..layers).find(|&layer| !recurrent.contains(&json!(layer))) {
        Some(layer) => {
            Err(invalid!("its wkv_layers leaves layer {layer} with softmax attention, and Skein runs no hybrids"))
        }
        None => Ok(()),
    }
}

fn head_size(config: &Value) -> Result<Option<usize>> {
    let (Some(width), Some(heads)) = (count(config, "hidden_size"), count(config, "num_attention_heads")) else {
        return Ok(None);
    };
    ensure!(heads > 0 && width.is_multiple_of(heads), "its hidden_size {width} cannot be shared by {heads} heads");
    check("head_dim", &config["head_dim"], &json!(width / heads))?;
    Ok(Some(width / heads))
}

fn count(config: &Value, key: &str) -> Option<usize> {
    config[key].as_u64().and_then(|count| count.try_into().ok())
}
