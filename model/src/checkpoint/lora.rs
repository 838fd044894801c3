//! LoRAs, as RWKV-PEFT, `peft` and web-rwkv save them: `W += alpha / rank · B · A`. Any other tensor replaces the
//! model's own.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::layouts::{self, authors_name};
use super::listing::LORA_CONFIG;
use super::{Contents, Lazy, Stored, detect, folder, settings, tuned_state};
use crate::error::{ensure, invalid};
use crate::{Adapter, Result, Shape, Tensor};

/// RWKV-PEFT saves a PiSSA under a LoRA's names. Only this file beside it tells the two apart.
const PISSA_START: &str = "init_pissa.pth";
/// NoRA adds this to each column's length, which may be zero.
const NORA_EPSILON: f32 = 1e-6;

pub struct Lora {
    /// By the author's name for the matrix that they change.
    factors: BTreeMap<String, Factors>,
    replacements: Stored,
    alpha: Option<f32>,
    /// rsLoRA divides by the rank's root.
    use_rslora: bool,
    /// NoRA divides each column of A by its length.
    use_nora: bool,
}

#[derive(Default)]
struct Factors {
    /// `[rank, inputs]`
    a: Option<Lazy>,
    /// `[outputs, rank]`
    b: Option<Lazy>,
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

    /// Whether it replaces a whole tensor of such a name.
    pub(super) fn replaces(&self, is_wanted: fn(&str) -> bool) -> bool {
        self.replacements.keys().any(|name| is_wanted(name))
    }

    fn read(path: &Path) -> Result<Self> {
        let entry = folder::entry(path)?;
        let tensors = Contents::read(&entry)?.tensors;
        ensure!(!tuned_state::is_alone(&tensors), "it is a tuned state, not a LoRA");
        let config = read_config(&entry, &tensors)?;
        settings::check_adapter(&config)?;

        let mut lora = Self {
            factors: BTreeMap::new(),
            replacements: Stored::new(),
            alpha: config["lora_alpha"].as_f64().map(|alpha| alpha as f32),
            use_rslora: config["use_rslora"] == true,
            use_nora: config["use_nora"] == true,
        };
        for (name, tensor) in tensors {
            lora.add(&name, tensor)?;
        }
        ensure!(!lora.factors.is_empty(), "it has no lora_A and lora_B tensors, as a LoRA of peft or RWKV-PEFT has");
        Ok(lora)
    }

    fn add(&mut self, name: &str, tensor: Lazy) -> Result<()> {
        let name = name.replace(".default.", ".").replace(".base_layer.", ".");
        // In an `fla` model, `w_lora.lora.0.weight` is half of the model's own low-rank pair.
        let is_web_rwkvs = !name.ends_with(".weight");
        match name.strip_suffix(".weight").unwrap_or(&name).rsplit_once(".lora") {
            Some((module, "_A")) => self.factors_of(module).a = Some(tensor),
            // web-rwkv keeps A transposed.
            Some((module, ".0")) if is_web_rwkvs => self.factors_of(module).a = Some(tensor.transposed()?),
            Some((module, "_B")) => self.factors_of(module).b = Some(tensor),
            Some((module, ".1")) if is_web_rwkvs => self.factors_of(module).b = Some(tensor),
            _ => layouts::insert(&mut self.replacements, authors_name(&name), tensor)?,
        }
        Ok(())
    }

    fn factors_of(&mut self, module: &str) -> &mut Factors {
        self.factors.entry(authors_name(&format!("{module}.weight"))).or_default()
    }

    /// Changes a model's tensors, which are in the canonical layout.
    pub(super) fn apply(&self, tensors: &mut Stored, alpha: f32) -> Result<()> {
        ensure!(alpha.is_finite(), "its alpha is {alpha}");
        let unknown = |name: &str| invalid!("it changes tensor {name:?}, which the model does not have");
        for (name, new) in self.replacements.iter().filter(|(name, _)| !detect::is_unused(name)) {
            let name = canonical_name(name, tensors);
            let old = tensors.get_mut(&name).ok_or_else(|| unknown(&name))?;
            *old = shaped_like(old, new)?.named(&name);
        }
        for (name, factors) in &self.factors {
            let (b, a, scale) = self.change(name, factors, alpha)?;
            let matrix = tensors.get_mut(name).ok_or_else(|| unknown(name))?;
            *matrix = matrix.clone().merged(b, a, scale)?;
        }
        Ok(())
    }

    /// This LoRA as an adapter for models of that shape. One that can only be merged is refused.
    pub fn adapter(&self, shape: &Shape, alpha: f32) -> Result<Adapter> {
        ensure!(alpha.is_finite(), "its alpha is {alpha}");
        let needs_merging = |why: String| invalid!("{why}, which an adapter cannot; merge it into a model with --lora");
        if let Some(name) = self.replacements.keys().find(|name| !detect::is_unused(name)) {
            return Err(needs_merging(format!("it replaces the whole tensor {name:?}")));
        }
        let targets = BTreeMap::from_iter(Adapter::targets(shape, 0..shape.layers));
        let mut tensors = Vec::new();
        for (name, factors) in &self.factors {
            let Some(&[outputs, inputs]) = targets.get(name) else {
                ensure!(shape.tensor(name).is_ok(), "it changes tensor {name:?}, which the model does not have");
                return Err(needs_merging(format!("it changes tensor {name:?}")));
            };
            let (b, a, scale) = self.change(name, factors, alpha)?;
            let rank = a.desc().shape.first().copied().unwrap_or(0);
            let fits = rank > 0 && a.desc().shape == [rank, inputs] && b.desc().shape == [outputs, rank];
            ensure!(fits, "tensors {} and {} do not fit the model's {name} [{outputs}, {inputs}]", b.desc(), a.desc());
            if rank > Adapter::MAX_RANK {
                return Err(needs_merging(format!("its rank of {rank} goes beyond {}", Adapter::MAX_RANK)));
            }
            let up = b.transpose()?.to_f32().into_iter().map(|value| scale * value).collect();
            tensors.push(Tensor::from_f32(format!("{name}.down"), &[rank, inputs], a.to_f32())?);
            tensors.push(Tensor::from_f32(format!("{name}.up"), &[rank, outputs], up)?);
        }
        Adapter::from_tensors(shape, 0..shape.layers, tensors)
    }

    /// The `B`, the `A` and the scale of `W += scale · B · A`.
    fn change(&self, name: &str, factors: &Factors, alpha: f32) -> Result<(Tensor, Tensor, f32)> {
        let Factors { a: Some(a), b: Some(b) } = factors else {
            return Err(invalid!("it has only one of lora_A and lora_B for {name:?}"));
        };
        let rank = a.desc().shape.first().map_or(1., |&rank| rank as f32);
        let scale = if self.use_rslora { alpha / rank.sqrt() } else { alpha / rank };
        let a = if self.use_nora { with_unit_columns(a.whole()?)? } else { a.whole()? };
        Ok((b.whole()?, a, scale))
    }
}

/// The settings of `peft`, or null. Those that merely lie beside a file of another layout are not its own.
fn read_config(entry: &Path, tensors: &Stored) -> Result<Value> {
    let is_peft = folder::file_name(entry).starts_with("adapter_model.")
        || tensors.keys().any(|name| name.starts_with("base_model."));
    ensure!(
        is_peft || !entry.with_file_name(PISSA_START).exists(),
        "{PISSA_START} lies beside it, so it is a PiSSA; merge it with RWKV-PEFT, or move it if it is a plain LoRA"
    );
    let config = entry.with_file_name(LORA_CONFIG);
    if is_peft && config.exists() { folder::read_json(&config) } else { Ok(Value::Null) }
}

fn with_unit_columns(a: Tensor) -> Result<Tensor> {
    // Any other shape is refused when it is merged.
    let [_, columns] = a.desc().shape[..] else { return Ok(a) };
    let mut values = a.to_f32();
    for column in 0..columns.min(values.len()) {
        let length = values[column..].iter().step_by(columns).map(|value| value * value).sum::<f32>().sqrt();
        for value in values[column..].iter_mut().step_by(columns) {
            *value /= length + NORA_EPSILON;
        }
    }
    Tensor::from_f32(&a.desc().name, &a.desc().shape, values)
}

/// web-rwkv has other names for some of RWKV-5's and RWKV-6's vectors.
fn canonical_name(name: &str, model: &Stored) -> String {
    let mut spellings = layouts::WEB_RWKV_NAMES.iter().map(|(theirs, ours)| name.replace(theirs, ours));
    spellings.find(|spelling| model.contains_key(spelling)).unwrap_or(name.to_owned())
}

fn shaped_like(old: &Lazy, new: &Lazy) -> Result<Lazy> {
    let shape = &old.desc().shape;
    if detect::is_low_rank(&old.desc().name)
        && let Ok(transposed) = new.transposed()
        && transposed.desc().shape == *shape
    {
        return Ok(transposed);
    }
    let fits = match (&shape[..], &new.desc().shape[..]) {
        ([length], _) => new.values() == *length,
        // RWKV-6's stack of five matrices lies as one.
        ([rows, columns], [count, part_rows, part_columns]) => {
            count.saturating_mul(*part_rows) == *rows && part_columns == columns
        }
        (old, new) => old == new,
    };
    ensure!(fits, "tensor {} does not fit the model's {}", new.desc(), old.desc());
    new.clone().reshape(shape)
}
