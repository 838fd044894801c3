//! Tuned states: what a trainer has learnt for a sequence to start from, in a file of its own or inside a model's.
//!
//! Each layer has its WKV matrices as `att.time_state`. RWKV-PEFT's full states also have the two token shifts, as
//! `att.ts_state` and `ffn.ts_state`. A shift that is not given is zero.

use bytes::Bytes;

use super::layouts::{authors_name, insert};
use super::{Contents, Span, Stored, file};
use crate::error::{ensure, invalid};
use crate::{Result, Shape, Tensor, Version};

/// How a head's WKV matrix lies in a file.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layout {
    /// `[value, key]`, as trainers and Skein have it.
    Trainer,
    /// `[key, value]`
    WebRwkv,
}

/// The state in a `.pth`, or in web-rwkv's `.st`.
pub(crate) fn read(bytes: Bytes, shape: &Shape) -> Result<Vec<Tensor>> {
    let Contents { tensors, is_pth, .. } = file::parse(&Span::Memory(bytes))?;
    let mut renamed = Stored::new();
    for (name, tensor) in tensors {
        insert(&mut renamed, authors_name(&name), tensor)?;
    }
    assemble(renamed, if is_pth { Layout::Trainer } else { Layout::WebRwkv }, shape)
}

pub(super) fn is_part(name: &str) -> bool {
    name.ends_with(".time_state") || name.ends_with(".ts_state")
}

/// Whether a file holds a tuned state and nothing else.
pub(super) fn is_alone(tensors: &Stored) -> bool {
    !tensors.is_empty() && tensors.keys().all(|name| is_part(name))
}

/// Makes the tensors of [`Shape::state_tensors`] from parts that have the author's names.
pub(super) fn assemble(mut parts: Stored, layout: Layout, shape: &Shape) -> Result<Vec<Tensor>> {
    ensure!(shape.version != Version::V4, "RWKV-4 has no tuned states");
    let mut tensors = Vec::new();
    for layer in 0..shape.layers {
        for (name, axes) in shape.state_tensors(layer) {
            let values = if let [heads, size, _] = axes[..] {
                let source = format!("blocks.{layer}.att.time_state");
                let mut matrices = parts.remove(&source).ok_or_else(|| invalid!("it has no tensor {source:?}"))?;
                matrices.desc().expect_shape(&[heads, size, size])?;
                if layout == Layout::WebRwkv {
                    matrices = matrices.transposed()?;
                }
                matrices.whole()?.to_f32()
            } else {
                let block = if name.ends_with("att_shift") { "att" } else { "ffn" };
                match parts.remove(&format!("blocks.{layer}.{block}.ts_state")) {
                    Some(shift) => shift.reshape(&axes)?.whole()?.to_f32(),
                    None => vec![0.; shape.width],
                }
            };
            ensure!(values.iter().all(|value| value.is_finite()), "its tuned state is not finite in layer {layer}");
            tensors.push(Tensor::from_f32(name, &axes, values)?);
        }
    }
    match parts.keys().next() {
        Some(name) => Err(invalid!("it has the unknown tensor {name:?}")),
        None => Ok(tensors),
    }
}
