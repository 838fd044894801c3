//! Reads a model's version and dimensions from its tensors, and holds every tensor against them.

use super::{Lazy, Stored, qwen};
use crate::error::{ensure, invalid};
use crate::shape::layer_of;
use crate::{Mixer, Ranks, Result, Shape, Switches, Tensor, Version};

/// The shape of a model that has the author's names, and whether its low-rank matrices are stored `[inputs, outputs]`,
/// as his trainer does. An early RWKV-5 gets the tensors of 5.2.
pub(super) fn shape(tensors: &mut Stored, qwen: Option<&qwen::Settings>) -> Result<(Shape, bool)> {
    refuse_attention(tensors)?;
    let version = version(tensors)?;
    let family = version.family();
    match qwen.map(qwen::Settings::version) {
        Some(said) => {
            ensure!(said == version, "its settings are those of {}, but its tensors of {family}", said.family());
        }
        None => {
            ensure!(!version.is_qwen(), "{family} needs its config.json; name the folder that holds both");
        }
    }
    let [vocab, width] = axes(tensors, "emb.weight")?;
    let [hidden, _] = axes(tensors, "blocks.0.ffn.key.weight")?;
    let layers = tensors.keys().filter_map(|name| layer_of(name)).max().unwrap_or(0).saturating_add(1);
    let heads = match (version, qwen) {
        (Version::Rwkv6Qwen2, Some(qwen)) => qwen.heads(width)?,
        (Version::V4, _) => width,
        (Version::V5_0 | Version::V5_1, _) => get(tensors, "blocks.0.att.time_decay")?.values(),
        (Version::V5_2 | Version::V6, _) => heads(tensors, "blocks.0.att.time_faaaa")?,
        _ => heads(tensors, "blocks.0.att.r_k")?,
    };
    ensure!(heads > 0 && width.is_multiple_of(heads), "the width {width} cannot be shared by {heads} heads");

    let (ranks, transposed) = ranks(tensors, version, width, layers)?;
    let switches = match qwen {
        Some(qwen) => qwen.switches(tensors, width, axes(tensors, "blocks.0.att.key.weight")?[0])?,
        None => Switches::RWKV,
    };
    let shape = Shape { version, layers, width, hidden, vocab, head_size: width / heads, ranks, switches };
    shape.validate()?;
    if matches!(version, Version::V5_0 | Version::V5_1) {
        (0..layers).try_for_each(|layer| spread_over_channels(tensors, &shape, layer))?;
    }
    check_tensors(tensors, &shape, transposed)?;
    Ok((shape, transposed))
}

pub(super) fn is_low_rank(name: &str) -> bool {
    name.ends_with(['1', '2']) && (name.contains(".att.") || name.contains(".ffn.s"))
}

/// The author's code saves a value residual for the first layer, and some of it an input norm for the others.
pub(super) fn is_unused(name: &str) -> bool {
    let endings: &[_] =
        if layer_of(name) == Some(0) { &[".att.v0", ".att.v1", ".att.v2"] } else { &[".ln0.weight", ".ln0.bias"] };
    layer_of(name).is_some() && endings.iter().any(|ending| name.ends_with(ending))
}

/// A hybrid keeps Qwen's attention in some layers, which then have no decay.
fn refuse_attention(tensors: &Stored) -> Result<()> {
    for layer in tensors.keys().filter(|name| name.ends_with(".ffn.gate.weight")).filter_map(|name| layer_of(name)) {
        let has = |part: &str| tensors.contains_key(&format!("blocks.{layer}.att.{part}"));
        let is_attention =
            has("receptance.weight") && !["time_decay", "time_decay_w1", "w0", "w1"].into_iter().any(has);
        ensure!(!is_attention, "its layer {layer} has softmax attention, and Skein runs no transformers or hybrids");
    }
    Ok(())
}

fn version(tensors: &Stored) -> Result<Version> {
    let find = |part: &str| tensors.get(&format!("blocks.0.att.{part}"));
    let decays_by_channel = || find("time_decay").map(Lazy::values) == find("ln_x.weight").map(Lazy::values);
    let marks = [
        ("r_k", Version::V7),
        ("time_maa_x", Version::V6),
        ("ln_x.weight", Version::V5_2),
        ("time_first", Version::V4),
    ];
    let has_in_channel_mix = |part: &str| tensors.contains_key(&format!("blocks.0.ffn.{part}"));
    match marks.into_iter().find(|(mark, _)| find(mark).is_some()) {
        Some((_, Version::V7)) if has_in_channel_mix("gate.weight") => Ok(Version::Arwkv),
        Some((_, Version::V6)) if has_in_channel_mix("gate.weight") => Ok(Version::Rwkv6Qwen2),
        Some((_, Version::V7)) if has_in_channel_mix("s_emb.weight") => Ok(Version::V7a),
        Some((_, Version::V5_2)) if !decays_by_channel() => {
            Ok(if find("gate.weight").is_some() { Version::V5_1 } else { Version::V5_0 })
        }
        Some((_, version)) => Ok(version),
        None => Err(invalid!("its tensors do not have the names of an RWKV checkpoint, such as \"blocks.0.att.r_k\"")),
    }
}

fn ranks(tensors: &Stored, version: Version, width: usize, layers: usize) -> Result<(Ranks, bool)> {
    let mixer = version.layer().mixer;
    let inward: &[&str] = match mixer {
        Mixer::Rwkv7 => &["w1", "a1", "g1"],
        Mixer::Rwkv6 | Mixer::Gla => &["time_decay_w1", "time_maa_w1"],
        Mixer::Rwkv4 | Mixer::Rwkv5 => return Ok((Ranks::default(), false)),
    };
    let axes = |layer: usize, name: &str| axes(tensors, &format!("blocks.{layer}.att.{name}"));
    // A square matrix does not show which way it lies, so the others decide.
    let transposed = inward.iter().flat_map(|name| axes(0, name)).all(|[first, _]| first == width);
    let rank = |layer, name| axes(layer, name).map(|axes| axes[usize::from(transposed)]);
    let ranks = if mixer == Mixer::Rwkv7 {
        let v = if layers > 1 { rank(1, "v1")? } else { 8 };
        let has_gate = version != Version::Arwkv || tensors.contains_key("blocks.0.att.g1");
        let g = if has_gate { rank(0, "g1")? } else { 0 };
        Ranks { w: rank(0, "w1")?, a: rank(0, "a1")?, v, g, mix: 0 }
    } else {
        Ranks { w: rank(0, "time_decay_w1")?, mix: rank(0, "time_maa_w1")? / 5, ..Ranks::default() }
    };
    Ok((ranks, transposed))
}

/// Gives each channel its head's decay and bonus. The oldest files hold the bonus's logarithm, as `time_first`.
fn spread_over_channels(tensors: &mut Stored, shape: &Shape, layer: usize) -> Result<()> {
    let [decay, bonus, logarithm] =
        ["time_decay", "time_faaaa", "time_first"].map(|part| format!("blocks.{layer}.att.{part}"));
    let stored_bonus = if tensors.contains_key(&bonus) { &bonus } else { &logarithm };
    for (stored, name) in [(&decay, &decay), (stored_bonus, &bonus)] {
        let tensor = get(tensors, stored)?;
        check_length(tensor, shape.heads())?;
        let heads = tensor.whole()?.to_f32().into_iter().map(|value| if stored == name { value } else { value.exp() });
        let channels = heads.flat_map(|value| std::iter::repeat_n(value, shape.head_size)).collect();
        tensors.remove(stored);
        tensors.insert(name.clone(), Tensor::from_f32(name, &[shape.width], channels)?.into());
    }
    Ok(())
}

fn check_tensors(tensors: &Stored, shape: &Shape, transposed: bool) -> Result<()> {
    for name in tensors.keys().filter(|name| !is_unused(name)) {
        shape.tensor(name).map_err(|unknown| invalid!("{unknown}, so this is a variant that Skein cannot run"))?;
    }
    for (name, mut expected) in shape.tensors(0..shape.layers) {
        let tensor = get(tensors, &name)?;
        if name.ends_with("time_maa_w2") {
            expected = vec![5, shape.width, shape.ranks.mix];
        }
        match &mut expected[..] {
            [length] => check_length(tensor, *length)?,
            [.., outputs, inputs] if transposed && is_low_rank(&name) => {
                std::mem::swap(outputs, inputs);
                tensor.desc().expect_shape(&expected)?;
            }
            _ => tensor.desc().expect_shape(&expected)?,
        }
    }
    Ok(())
}

fn check_length(tensor: &Lazy, length: usize) -> Result<()> {
    ensure!(tensor.values() == length, "tensor {} should have {length} values", tensor.desc());
    Ok(())
}

/// The first axis of a tensor that is `[heads, head size]`, perhaps with more axes of one.
fn heads(tensors: &Stored, name: &str) -> Result<usize> {
    let desc = get(tensors, name)?.desc();
    match desc.shape[..] {
        [heads, _] | [heads, _, 1] => Ok(heads),
        _ => Err(invalid!("tensor {desc} should have two axes")),
    }
}

fn get<'a>(tensors: &'a Stored, name: &str) -> Result<&'a Lazy> {
    tensors.get(name).ok_or_else(|| invalid!("tensor {name:?} is missing"))
}

fn axes(tensors: &Stored, name: &str) -> Result<[usize; 2]> {
    let desc = get(tensors, name)?.desc();
    desc.shape[..].try_into().map_err(|_| invalid!("tensor {desc} should have two axes"))
}
