//! The operations. Each `.rs` file lays out the parameters of the `.wgsl` files beside it, and dispatches them.

mod adapt;
mod channels;
mod multiply;
mod norm;
mod sample;
mod wkv;

use skein_model::engine::Activation;

pub(crate) use adapt::adapt;
pub(crate) use channels::{add, blend, deep_embed, embed, gate, scale};
#[cfg(test)]
pub(crate) use multiply::choose;
pub(crate) use multiply::multiply;
pub(crate) use norm::norm;
pub(crate) use sample::sample;
pub(crate) use wkv::{gla, wkv4, wkv6, wkv7};

/// The most outputs of a norm or a blend.
const MAX_MIXES: usize = 6;

/// The constants of activation.wgsl.
const ACTIVATIONS: [(&str, usize); 4] = [
    ("TANH", Activation::Tanh as usize),
    ("SIGMOID", Activation::Sigmoid as usize),
    ("RELU_SQUARED", Activation::ReluSquared as usize),
    ("SILU", Activation::Silu as usize),
];

macro_rules! sources {
    ($($name:literal)+) => { &[$(($name, include_str!(concat!($name, ".wgsl")))),+] };
}

/// Every `.wgsl` file, by name.
pub(crate) const SOURCES: &[(&str, &str)] = sources!(
    "activation" "adapt" "blend" "combine" "common" "cooperative" "deep_embed" "embed" "gla" "heads" "logprobs" "matmul"
    "matvec" "memory" "norm" "sample" "scalar" "scale" "sparse" "survey" "tiled" "wkv4" "wkv6" "wkv7"
);
