//! Reads a model's version and dimensions from its tensors, and holds every tensor against them.

use super::Stored;
use crate::error::{ensure, invalid};
use crate::shape::layer_of;
use crate::{Ranks, Result, Shape, Tensor};

/// The author's trainer saves these, though the first layer does not use them.
const UNUSED: [&str; 3] = ["blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2"];

/// The shape, and whether low-rank matrices are stored `[inputs, outputs]`, as the author's trainer does.
pub(super) fn shape(tensors: &Stored) -> Result<(Shape, bool)> {
    check_version(tensors)?;
    let [vocab, width] = axes(tensors, "emb.weight")?;
    let [_, head_size] = axes(tensors, "blocks.0.att.r_k")?;
    let [hidden, _] = axes(tensors, "blocks.0.ffn.key.weight")?;
    let layers = tensors.keys().filter_map(|name| layer_of(name)).max().unwrap_or(0).saturating_add(1);

    // A square matrix does not show which way it lies, so the others decide.
    let inward = ["w1", "a1", "g1"].map(|name| axes(tensors, &format!("blocks.0.att.{name}")));
    let transposed = inward.iter().flatten().all(|[first, _]| *first == width);
    let rank = |name| axes(tensors, name).map(|axes| axes[usize::from(transposed)]);
    let ranks = Ranks {
        w: rank("blocks.0.att.w1")?,
        a: rank("blocks.0.att.a1")?,
        v: if layers > 1 { rank("blocks.1.att.v1")? } else { 8 },
        g: rank("blocks.0.att.g1")?,
    };

    let shape = Shape { layers, width, hidden, vocab, head_size, ranks };
    shape.validate()?;
    check_tensors(tensors, &shape, transposed)?;
    Ok((shape, transposed))
}

pub(super) fn is_low_rank(name: &str) -> bool {
    name.rsplit_once(".att.").is_some_and(|(_, last)| last.len() == 2 && last.ends_with(['1', '2']))
}

fn check_version(tensors: &Stored) -> Result<()> {
    let marks = [("r_k", 7), ("time_maa_x", 6), ("ln_x.weight", 5), ("time_first", 4)];
    match marks.iter().find(|(mark, _)| tensors.contains_key(&format!("blocks.0.att.{mark}"))) {
        Some((_, 7)) => Ok(()),
        Some((_, version)) => Err(invalid!("it is an RWKV-{version} model, and Skein runs RWKV-7")),
        None => Err(invalid!("its tensors do not have the names of an RWKV checkpoint, such as \"blocks.0.att.r_k\"")),
    }
}

fn check_tensors(tensors: &Stored, shape: &Shape, transposed: bool) -> Result<()> {
    for name in tensors.keys().filter(|name| !UNUSED.contains(&name.as_str())) {
        shape.tensor(name).map_err(|unknown| invalid!("{unknown}, so this is a variant that Skein cannot run"))?;
    }
    for (name, mut expected) in shape.tensors(0..shape.layers) {
        let tensor = get(tensors, &name)?;
        if transposed && is_low_rank(&name) {
            expected.reverse();
        }
        if let [length] = expected[..] {
            let values = tensor.bytes().len() / tensor.desc().dtype.size();
            ensure!(values == length, "tensor {} should have {length} values", tensor.desc());
        } else {
            tensor.expect_shape(&expected)?;
        }
    }
    Ok(())
}

fn get<'a>(tensors: &'a Stored, name: &str) -> Result<&'a Tensor> {
    tensors.get(name).ok_or_else(|| invalid!("tensor {name:?} is missing"))
}

fn axes(tensors: &Stored, name: &str) -> Result<[usize; 2]> {
    let desc = get(tensors, name)?.desc();
    desc.shape[..].try_into().map_err(|_| invalid!("tensor {desc} should have two axes"))
}
