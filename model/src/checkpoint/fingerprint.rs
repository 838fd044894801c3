//! A model's identity. Stored states name their model by it, so what goes into it can never change.

use rayon::prelude::*;

use crate::{DType, Result, Shape, Tensor, Weights};

/// Tensors are hashed in runs of whole rows, of up to this many values.
const RUN_VALUES: usize = 1 << 20;

/// Hashes the version, the head size, and each canonical tensor's name, shape and values, in the order of the names.
/// A conversion of Qwen adds its epsilon, which no tensor shows. A tuned state that was merged into the model comes
/// last.
pub(super) fn of(weights: &dyn Weights, initial_state: &[Tensor]) -> Result<[u8; 32]> {
    let shape = weights.shape();
    let mut tensors = shape.tensors(0..shape.layers);
    tensors.sort();
    let hashes: Vec<_> = tensors.par_iter().map(|(name, shape)| tensor(weights, name, shape)).collect::<Result<_>>()?;
    let mut hasher = blake3::Hasher::new();
    hasher.update(format!("RWKV-{} {}\n", shape.version, shape.head_size).as_bytes());
    hasher.update(hashes.as_flattened());
    if shape.version.is_qwen() {
        hasher.update(&shape.switches.norm_epsilon.to_le_bytes());
    }
    for tensor in initial_state {
        hasher.update(&tensor.hash());
    }
    Ok(hasher.finalize().into())
}

/// The name holds the options, which with the shape decide every value.
pub(super) fn of_random(name: &str, shape: &Shape) -> [u8; 32] {
    let Shape { version, layers, width, hidden, vocab, head_size, ranks, switches } = shape;
    let mut text = format!(
        "{name} Shape {{ version: {version:?}, layers: {layers}, width: {width}, hidden: {hidden}, vocab: {vocab}, \
         head_size: {head_size}, ranks: {ranks:?} }}"
    );
    if version.is_qwen() {
        text += &format!(" {switches:?}");
    }
    blake3::hash(text.as_bytes()).into()
}

fn tensor(weights: &dyn Weights, name: &str, shape: &[usize]) -> Result<[u8; 32]> {
    let (rows, columns) = (shape[0], shape[1..].iter().product::<usize>());
    let step = (RUN_VALUES / columns).max(1);
    let mut hasher = blake3::Hasher::new();
    hasher.update(format!("{name} {rows} {columns}\n").as_bytes());
    for first in (0..rows).step_by(step) {
        hasher.update(run(&weights.read(name, first..rows.min(first + step))?).as_bytes());
    }
    Ok(hasher.finalize().into())
}

/// Values count as bf16 if that holds them all exactly, and otherwise as f32. So the stored type does not matter, and
/// the published checkpoints need no conversion.
fn run(run: &Tensor) -> blake3::Hash {
    if run.desc().dtype == DType::Bf16 {
        return blake3::hash(run.bytes());
    }
    let values = run.to_f32();
    if values.iter().any(|value| value.to_bits() as u16 != 0) {
        return blake3::hash(bytemuck::cast_slice(&values));
    }
    let halves: Vec<_> = values.iter().map(|value| (value.to_bits() >> 16) as u16).collect();
    blake3::hash(bytemuck::cast_slice(&halves))
}
