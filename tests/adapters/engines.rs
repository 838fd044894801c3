//! Adapters on every back end, against the reference with each LoRA merged.

use std::ops::Range;

use skein_model::engine::{Capacity, Command, Engine, OutputKind, Plan, RowOutput, Step};
use skein_model::quant::Rounded;
use skein_model::reference::{self, relative_error};
use skein_model::sampling::{log_probability, mix};
use skein_model::{Adapter, Checkpoint, Lora, Quant, Result, Shape, Tensor, Version, Weights};
use skein_worker::{BackendChoice, Device, WgpuOptions, WgpuPath};

use super::{ALPHA, NORA, V7, lora};
use crate::engines::{LEAD_IN, formats, quantised_tolerance, small_shape, step, tolerance};
use crate::support::models::path;
use crate::support::{any_wgpu, assert_mentions, device, is_software};

on_every_backend!(
    mixed_batches_match_in_every_family + wgpu,
    mixed_batches_match_on_quantised_weights + wgpu,
    every_window_of_the_head_has_its_rows_adapters + wgpu,
    adapters_that_no_row_has_change_nothing + wgpu,
);

/// A base with adapters, in two stages. Slot `n` has variant `n % variants`, of which the first is the base itself.
struct Rig {
    stages: [Box<dyn Engine>; 2],
    variants: Vec<Merged>,
}

/// The base as a back end holds it, plus the exact change that a LoRA makes.
struct Merged {
    base: Checkpoint,
    adapter: Option<Adapter>,
    quant: Option<Quant>,
}

impl Weights for Merged {
    fn shape(&self) -> &Shape {
        self.base.shape()
    }

    fn read(&self, name: &str, rows: Range<usize>) -> Result<Tensor> {
        let held = Rounded(&self.base, self.quant).read(name, rows.clone())?;
        let Some(factors) = self.adapter.as_ref().and_then(|adapter| adapter.factors(name)) else { return Ok(held) };
        let (mut values, down, up) = (held.to_f32(), factors.down.to_f32(), factors.up.to_f32());
        let [inputs, outputs] = [&down, &up].map(|factor| factor.len() / factors.rank());
        for (down, up) in down.chunks(inputs).zip(up.chunks(outputs)) {
            for (row, up) in values.chunks_mut(inputs).zip(&up[rows.clone()]) {
                row.iter_mut().zip(down).for_each(|(value, down)| *value += up * down);
            }
        }
        Tensor::from_f32(name, &held.desc().shape, values)
    }
}

impl Rig {
    const SLOTS: usize = 80;

    fn new(device: &Device, source: &str, quant: Option<Quant>) -> Self {
        let nora = (source == V7).then(|| Lora::open(NORA).unwrap());
        Self::of(device, Checkpoint::open(source).unwrap(), nora, ALPHA, quant)
    }

    /// Some fixtures magnify rounding beyond the tolerances. Random weights do not, but a change to their keys alone
    /// must be stronger to show.
    fn random(device: &Device, version: Version, quant: Option<Quant>) -> Self {
        Self::of(device, Checkpoint::random(small_shape(version)).unwrap(), None, 3. * ALPHA, quant)
    }

    fn of(device: &Device, base: Checkpoint, nora: Option<Lora>, key_alpha: f32, quant: Option<Quant>) -> Self {
        let shape = *base.shape();
        let mut adapters = Vec::new();
        for (seed, rank, part, alpha) in [(1, 3, "", ALPHA), (2, 40, "", ALPHA), (3, 16, "key", key_alpha)] {
            let file = lora(&shape, seed, rank, part);
            adapters.push(Lora::open(path(&file)).unwrap().adapter(&shape, alpha).unwrap());
        }
        adapters.extend(nora.map(|nora| nora.adapter(&shape, nora.alpha().unwrap()).unwrap()));

        let mut stages = [0..1, 1..shape.layers].map(|layers| load(device, &base, layers, quant));
        let mut variants = vec![Merged { base: base.clone(), adapter: None, quant }];
        for (adapter, key) in adapters.into_iter().zip(1..) {
            for stage in &mut stages {
                stage.load_adapter(key, &adapter).unwrap();
            }
            variants.push(Merged { base: base.clone(), adapter: Some(adapter), quant });
        }
        Self { stages, variants }
    }

    /// Empties that many slots, and gives each its adapter.
    fn begin(&mut self, slots: usize) {
        let mut commands = Vec::new();
        for slot in 0..slots as u32 {
            let key = u64::from(slot) % self.variants.len() as u64;
            commands.extend([Command::Reset { slot }, Command::SetAdapter { slot, adapter: (key > 0).then_some(key) }]);
        }
        self.run(&Step { commands, ..Step::default() });
    }

    fn run(&mut self, step: &Step) -> Vec<RowOutput> {
        let activations = self.stages[0].run(step, &[]).unwrap().activations;
        self.stages[1].run(step, &activations).unwrap().rows
    }

    /// After `lead_in` tokens each, rows of those lengths run as a step, and then each decodes a token.
    fn check(&mut self, lead_in: usize, lengths: &[usize], limit: f64) {
        let vocab = self.variants[0].shape().vocab;
        let texts: Vec<_> =
            lengths.iter().enumerate().map(|(slot, len)| text(slot, lead_in + len + 1, vocab)).collect();
        self.begin(texts.len());
        let rows = || texts.iter().enumerate();
        for start in (0..lead_in).step_by(8) {
            self.run(&step(rows().map(|(slot, text)| (slot, text[start..start + 8].to_vec(), OutputKind::Nothing))));
        }
        self.run(&step(rows().map(|(slot, text)| (slot, text[lead_in..text.len() - 1].to_vec(), OutputKind::Nothing))));
        let outputs =
            self.run(&step(rows().map(|(slot, text)| (slot, vec![text[text.len() - 1]], OutputKind::Logits))));

        let unadapted = reference::forward(&self.variants[0], &texts, 1).unwrap().logits;
        for (index, variant) in self.variants.iter().enumerate().take(texts.len()) {
            let slots = (index..texts.len()).step_by(self.variants.len());
            let own: Vec<_> = slots.clone().map(|slot| texts[slot].clone()).collect();
            for (slot, expected) in slots.zip(reference::forward(variant, &own, 1).unwrap().logits) {
                let error = relative_error(outputs[slot].values(), &expected[0]);
                let case =
                    format!("{:?}, {:?}, slot {slot} of {}", variant.shape().version, variant.quant, texts.len());
                assert!(error <= limit, "{case}: {error}");
                let effect = relative_error(&unadapted[slot][0], &expected[0]);
                assert!(index == 0 || effect > 2. * limit, "{case}: the adapter hardly shows, at {effect}");
            }
        }
    }
}

fn load(device: &Device, model: &Checkpoint, layers: Range<usize>, quant: Option<Quant>) -> Box<dyn Engine> {
    let capacity = Capacity { slots: Rig::SLOTS, tokens: 1200, logit_rows: 1200 };
    device.load(Plan::new(*model.shape(), layers, capacity).unwrap().with_quant(quant), None, model).unwrap()
}

fn text(seed: usize, len: usize, vocab: usize) -> Vec<u32> {
    (0..len as u32).map(|at| mix(mix(seed as u32 + 1) ^ at) % vocab as u32).collect()
}

/// Between them, these choose each kind of matmul.
fn batches(device: &Device) -> Vec<Vec<usize>> {
    let mut batches = vec![vec![3, 1, 9, 2, 12]];
    if !is_software(device) {
        batches.extend([vec![1, 1], vec![2; Rig::SLOTS], vec![5, 300, 70]]);
    }
    batches
}

async fn mixed_batches_match_in_every_family(device: Device) {
    let mut models = vec!["shapes/v7.pth", "shapes/v6.pth", "shapes/v4.pth"];
    if !is_software(&device) {
        models.push("shapes/v5.2.pth");
    }
    models.extend(["variants/v7a.pth", "variants/rwkv6qwen2"]);
    // The CPU's f32 inputs are exact enough from the first token on, and for a fixture that magnifies rounding.
    let is_exact = device.backend() == "cpu";
    models.extend(is_exact.then_some("variants/arwkv"));
    let lead_in = if is_exact { 0 } else { LEAD_IN };
    let rigs = models.into_iter().map(|model| Rig::new(&device, &format!("tests/fixtures/{model}"), None));
    for mut rig in rigs.chain([Rig::random(&device, Version::Arwkv, None)]) {
        for lengths in batches(&device) {
            rig.check(lead_in, &lengths, tolerance(&device));
        }
    }
}

#[test]
fn an_adapter_makes_the_change_that_merging_its_lora_makes() {
    for model in [V7, "tests/fixtures/shapes/v6.pth", "tests/fixtures/variants/rwkv6qwen2"] {
        let base = Checkpoint::open(model).unwrap();
        let file = lora(base.shape(), 1, 3, "");
        let lora = Lora::open(path(&file)).unwrap();
        let merged = base.clone().merged(&lora, ALPHA).unwrap();
        let adapted = Merged { adapter: Some(lora.adapter(base.shape(), ALPHA).unwrap()), base, quant: None };
        for (name, [rows, _]) in Adapter::targets(merged.shape(), 0..merged.shape().layers) {
            let [found, expected] = [adapted.read(&name, 0..rows), merged.read(&name, 0..rows)];
            let error = relative_error(&found.unwrap().to_f32(), &expected.unwrap().to_f32());
            assert!(error <= 1e-6, "{name} of {model}: {error}");
        }
    }
}

#[test]
fn first_tokens_match_with_f32_inputs_on_the_cpu_and_wgpu() {
    let mut devices = vec![device(BackendChoice::Cpu)];
    if any_wgpu().is_some() {
        let options = WgpuOptions { allow_software: true, path: Some(WgpuPath::Portable), ..Default::default() };
        devices.push(device(BackendChoice::Wgpu(options)));
    }
    for device in devices {
        for model in [V7, "tests/fixtures/variants/arwkv"] {
            Rig::new(&device, model, None).check(0, &[3, 1, 9, 2, 12], tolerance(&device));
        }
    }
}

async fn mixed_batches_match_on_quantised_weights(device: Device) {
    for quant in formats(&device) {
        let mut rig = match quant {
            Quant::Fp8 => Rig::random(&device, Version::V7, Some(quant)),
            Quant::Int8 | Quant::Nf4 => Rig::new(&device, V7, Some(quant)),
        };
        for lengths in batches(&device) {
            rig.check(LEAD_IN, &lengths, quantised_tolerance(&device, quant));
        }
    }
}

async fn every_window_of_the_head_has_its_rows_adapters(device: Device) {
    const ROWS: usize = 55;
    const LEN: usize = 20;
    const { assert!(ROWS * LEN > Capacity::HEAD_ROWS) };
    let mut rig = Rig::new(&device, V7, None);
    let text = text(0, LEN + 1, rig.variants[0].shape().vocab);
    rig.begin(ROWS);
    let rows = (0..ROWS).map(|slot| (slot, text[..LEN].to_vec(), OutputKind::Score { top: 0 }));
    let outputs = rig.run(&Step { targets: text[1..].repeat(ROWS), ..step(rows) });
    for (index, variant) in rig.variants.iter().enumerate() {
        let logits = reference::forward(variant, &[text[..LEN].to_vec()], LEN).unwrap().logits.remove(0);
        let expected: Vec<_> = logits.iter().zip(&text[1..]).map(|(logits, &id)| log_probability(logits, id)).collect();
        for slot in (index..ROWS).step_by(rig.variants.len()) {
            let scores: Vec<_> = outputs[slot].logprobs().iter().map(|score| score.logprob).collect();
            let error = relative_error(&scores, &expected);
            assert!(scores.len() == LEN && error <= tolerance(&device), "slot {slot}: {error}");
        }
    }
}

async fn adapters_that_no_row_has_change_nothing(device: Device) {
    let model = Checkpoint::open(V7).unwrap();
    let mut engine = load(&device, &model, 0..model.shape().layers, None);
    let with = |adapter| Step {
        commands: vec![Command::Reset { slot: 0 }, Command::SetAdapter { slot: 0, adapter }],
        ..step([(0, vec![7], OutputKind::Logits)])
    };
    let bare = engine.run(&with(None), &[]).unwrap();

    let mut outputs = vec![bare.clone()];
    for seed in [1, 2] {
        engine.load_adapter(9, &Adapter::random(model.shape(), 8, seed).unwrap()).unwrap();
        assert!(engine.adapter_bytes() > 0);
        let adapted = engine.run(&with(Some(9)), &[]).unwrap();
        assert!(!outputs.contains(&adapted));
        outputs.push(adapted);
        assert_eq!(engine.run(&with(None), &[]).unwrap(), bare);
        engine.unload_adapter(9).unwrap();
        assert_eq!(engine.adapter_bytes(), 0);
        assert_mentions(&engine.run(&with(Some(9)), &[]).unwrap_err().to_string(), &["slot 0", "not loaded"]);
    }

    let other = Adapter::random(Checkpoint::open("tiny").unwrap().shape(), 8, 1).unwrap();
    assert_mentions(&engine.load_adapter(9, &other).unwrap_err().to_string(), &["[8, 192]", "[8, 128]"]);
    assert_eq!(engine.run(&with(None), &[]).unwrap(), bare);
}
