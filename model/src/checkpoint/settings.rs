//! Checks the settings that come with a model or an adapter, so that none which changes the maths is ignored.

use serde_json::{Value, json};

use super::{listing, qwen};
use crate::Result;
use crate::error::{ensure, invalid};

/// The keys of `adapter_config.json` that Skein applies, or that leave a trained LoRA's formula as it is. `peft` and
/// its forks keep adding variants behind new keys, so any other key must be unset.
const KNOWN_ADAPTER_KEYS: &[&str] = &[
    // These are applied or checked.
    "peft_type",
    "lora_alpha",
    "use_rslora",
    "use_nora",
    "init_lora_weights",
    // These say which tensors the file has, and of which rank, as the tensors do themselves.
    "r",
    "rank_pattern",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "modules_to_save",
    "bias",
    // These matter only to training, or only with a variant that has a key of its own.
    "lora_dropout",
    "eva_config",
    "velora_config",
    "runtime_config",
    "qalora_group_size",
    "megatron_core",
    "merge_weights",
    // These describe the adapter.
    "auto_mapping",
    "base_model_name_or_path",
    "inference_mode",
    "peft_version",
    "revision",
    "task_type",
];

/// The named ways to start that leave the base weights alone. Others, such as PiSSA, move a part of them into the LoRA.
const PLAIN_STARTS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

/// Checks an `adapter_config.json`.
pub(super) fn check_adapter(config: &Value) -> Result<()> {
    let kind = config["peft_type"].as_str().unwrap_or("LORA");
    ensure!(kind == "LORA", "it is an adapter of the kind {kind:?}, and Skein merges only LoRA");
    if let Some(start) = config["init_lora_weights"].as_str() {
        ensure!(
            PLAIN_STARTS.contains(&start.to_lowercase().as_str()),
            "it was started with {start:?}, so it needs other base weights; let peft convert it to a plain LoRA"
        );
    }
    for (key, value) in config.as_object().into_iter().flatten() {
        let is_known = KNOWN_ADAPTER_KEYS.contains(&key.as_str());
        ensure!(is_known || is_unset(value), "it was trained with {key:?}, which Skein cannot merge");
    }
    for key in ["use_rslora", "use_nora"] {
        ensure!(config[key].is_null() || config[key].is_boolean(), "its {key} is neither true nor false");
    }
    ensure!(config["lora_alpha"].is_null() || config["lora_alpha"].is_number(), "its lora_alpha is not a number");
    Ok(())
}

/// Checks a `config.json` for what no tensor shows. Dimensions are left alone, since converters leave stale ones there.
/// Only a conversion of Qwen has settings to keep.
pub(super) fn read_model(config: &Value) -> Result<Option<qwen::Settings>> {
    if let Some(kind) = config["model_type"].as_str() {
        listing::check_architecture(kind)?;
    }
    if let Some(settings) = qwen::Settings::from_config(config)? {
        return Ok(Some(settings));
    }
    // These are the settings of `transformers`, `transformers-rwkv`, `fla` and the RWKV organisation's own code.
    let implemented = [
        ("hidden_act", json!("sqrelu")),
        ("norm_eps", json!(1e-5)),
        ("layer_norm_epsilon", json!(1e-5)),
        ("group_norm_epsilon", json!(64e-5)),
        // Its square multiplies the epsilon of the heads' norm.
        ("head_size_divisor", json!(8)),
        ("norm_first", json!(true)),
        ("norm_bias", json!(true)),
        ("embedding_layer_norm_fused", json!(false)),
        ("use_rope", json!(false)),
        ("rms_norm_eps", Value::Null),
        ("attn", Value::Null),
        ("quantization_config", Value::Null),
    ];
    implemented.iter().try_for_each(|(key, expected)| check(key, &config[key], expected))?;
    Ok(None)
}

/// Fails unless a model's setting is absent, or has the one value that Skein implements.
pub(super) fn check(key: &str, value: &Value, expected: &Value) -> Result<()> {
    let is_expected = match (value.as_f64(), expected.as_f64()) {
        // A file may hold the number in f32.
        (Some(value), Some(expected)) => (value - expected).abs() <= 1e-4 * expected,
        _ => value.is_null() || value == expected,
    };
    if is_expected {
        Ok(())
    } else if expected.is_null() {
        Err(invalid!("it sets {key}, which Skein does not implement"))
    } else {
        Err(invalid!("its {key} is {value}, and Skein runs only {expected}"))
    }
}

fn is_unset(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
        Value::Bool(true) | Value::Number(_) | Value::String(_) => false,
    }
}
