//! LoRAs, as RWKV-PEFT and `peft` save them: `W += alpha / rank · B · A`. Any other tensor replaces the model's own.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::layouts::{self, authors_name};
use super::listing::LORA_CONFIG;
use super::{Contents, Lazy, Stored, detect, folder};
use crate::Result;
use crate::error::{ensure, invalid};

/// Settings of `peft` that change the formula.
const UNSUPPORTED: [&str; 9] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "fan_in_fan_out",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
];
/// The named ways to start that leave the base weights alone. Others, such as PiSSA, move a part of them into the LoRA.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
/// RWKV-PEFT saves a PiSSA under a LoRA's names. Only this file beside it tells the two apart.
const PISSA_START: &str = "init_pissa.pth";

pub struct Lora {
    /// By the author's name for the matrix: A, then B.
    pairs: BTreeMap<String, [Option<Lazy>; 2]>,
    replacements: Stored,
    alpha: Option<f32>,
    /// rsLoRA divides by the rank's root.
    is_stabilised: bool,
}

impl Lora {
    /// Opens a `.pth` or safetensors file, or a folder of `peft`'s.
    pub fn open(path: &str) -> Result<Self> {
        Self::read(Path::new(path)).map_err(|cause| invalid!("cannot load the LoRA {path:?}: {cause}"))
    }

    /// The alpha that it was trained with, if that was saved.
    pub fn alpha(&self) -> Option<f32> {
        self.alpha
    }

    fn read(path: &Path) -> Result<Self> {
        let entry = folder::entry(path)?;
        let tensors = Contents::read(&entry)?.tensors;
        ensure!(!layouts::is_tuned_state(&tensors), "it is a tuned state, not a LoRA");
        // Settings that merely lie beside a file of another layout are not its own.
        let is_peft = folder::file_name(&entry).starts_with("adapter_model.")
            || tensors.keys().any(|name| name.starts_with("base_model."));
        ensure!(
            is_peft || !entry.with_file_name(PISSA_START).exists(),
            "{PISSA_START} lies beside it, so it is a PiSSA; merge it with RWKV-PEFT, or move it if it is a plain LoRA"
        );
        let config = Some(entry.with_file_name(LORA_CONFIG)).filter(|config| is_peft && config.exists());
        let config = config.map_or(Ok(Value::Null), |config| folder::read_json(&config))?;
        check_config(&config)?;

        let (mut pairs, mut replacements) = (BTreeMap::<_, [_; 2]>::new(), Stored::new());
        for (name, tensor) in tensors {
            let name = name.replace(".default.", ".").replace(".base_layer.", ".");
            match name.strip_suffix(".weight").unwrap_or(&name).rsplit_once(".lora_") {
                Some((matrix, half @ ("A" | "B"))) => {
                    let pair = pairs.entry(authors_name(&format!("{matrix}.weight"))).or_default();
                    pair[usize::from(half == "B")] = Some(tensor);
                }
                _ => layouts::insert(&mut replacements, authors_name(&name), tensor)?,
            }
        }
        ensure!(!pairs.is_empty(), "it has no lora_A and lora_B tensors, as a LoRA of peft or RWKV-PEFT has");
        let alpha = config["lora_alpha"].as_f64().map(|alpha| alpha as f32);
        Ok(Self { pairs, replacements, alpha, is_stabilised: config["use_rslora"] == true })
    }

    /// Changes a model's tensors, which are in the canonical layout.
    pub(super) fn apply(&self, tensors: &mut Stored, alpha: f32) -> Result<()> {
        ensure!(alpha.is_finite(), "its alpha is {alpha}");
        let unknown = |name: &str| invalid!("it changes tensor {name:?}, which the model does not have");
        for (name, new) in self.replacements.iter().filter(|(name, _)| !detect::is_unused(name)) {
            let old = tensors.get_mut(name).ok_or_else(|| unknown(name))?;
            *old = shaped_like(old, new)?.named(name);
        }
        for (name, pair) in &self.pairs {
            let [Some(down), Some(up)] = pair else {
                return Err(invalid!("it has only one of lora_A and lora_B for {name:?}"));
            };
            let rank = down.desc().shape.first().map_or(1., |&rank| rank as f32);
            let scale = alpha / if self.is_stabilised { rank.sqrt() } else { rank };
            let matrix = tensors.get_mut(name).ok_or_else(|| unknown(name))?;
            *matrix = matrix.clone().merged(up.whole()?, down.whole()?, scale)?;
        }
        Ok(())
    }
}

fn check_config(config: &Value) -> Result<()> {
    let kind = config["peft_type"].as_str().unwrap_or("LORA");
    ensure!(kind == "LORA", "it is an adapter of the kind {kind:?}, and Skein merges only LoRA");
    for key in UNSUPPORTED {
        let is_set =
            config[key] == true || config[key].is_array() || config[key].as_object().is_some_and(|map| !map.is_empty());
        ensure!(!is_set, "it was trained with {key}, which Skein cannot merge");
    }
    let start = config["init_lora_weights"].as_str().unwrap_or(PLAIN_STARTS[0]);
    ensure!(
        PLAIN_STARTS.contains(&start.to_lowercase().as_str()),
        "it was started with {start:?}, so it needs other base weights; let peft convert it to a plain LoRA"
    );
    Ok(())
}

fn shaped_like(old: &Lazy, new: &Lazy) -> Result<Lazy> {
    let shape = &old.desc().shape;
    let transposed = detect::is_low_rank(&old.desc().name).then(|| new.transposed().ok()).flatten();
    match transposed.into_iter().chain([new.clone()]).find(|candidate| candidate.desc().shape == *shape) {
        Some(matching) => Ok(matching),
        None if shape.len() == 1 && new.values() == old.values() => new.clone().reshape(shape),
        None => Err(invalid!("tensor {} does not fit the model's {}", new.desc(), old.desc())),
    }
}
