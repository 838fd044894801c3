//! The families of model, each described by what its layers are made of.

use std::fmt;

use crate::engine::NormKind;

/// Shown as the author numbers them, from `4` to `7a`. The conversions of Qwen are `rwkv6qwen2` and `arwkv`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    V4,
    /// No gate, and one decay for each head.
    V5_0,
    /// A gate, and one decay for each head.
    V5_1,
    V5_2,
    V6,
    V7,
    /// RWKV-7 with DeepEmbed.
    V7a,
    /// Also known as QRWKV6 and Qwerky.
    Rwkv6Qwen2,
    Arwkv,
}

/// A layer is `x += mixer(norm(x))`, and then `x += feed_forward(norm(x))`. Its tensors, its state and its buffers
/// follow from these three choices. All layers of a model make the same ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LayerSpec {
    /// An RMS norm has no bias.
    pub norm: NormKind,
    pub mixer: Mixer,
    pub feed_forward: FeedForward,
}

/// What mixes a token with those before it. RWKV calls this the time mix.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mixer {
    Rwkv4,
    Rwkv5,
    Rwkv6,
    /// Gated linear attention, with RWKV-6's token shift and decay, and Qwen's biases and grouped keys.
    Gla,
    Rwkv7,
}

/// RWKV calls this the channel mix. Its `key` matrix goes up to the hidden width, and its `value` comes down again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FeedForward {
    /// `value(relu(key(x))²)`, after a token shift.
    ReluSquared,
    /// The same, times `σ(receptance(x))`.
    GatedReluSquared,
    /// `ReluSquared`, with hidden activations that are scaled by way of a small matrix for each token id.
    DeepEmbed,
    /// `value(silu(gate(x)) · key(x))`, with no token shift.
    SwiGlu,
}

impl Version {
    pub const ALL: [Self; 9] =
        [Self::V4, Self::V5_0, Self::V5_1, Self::V5_2, Self::V6, Self::V7, Self::V7a, Self::Rwkv6Qwen2, Self::Arwkv];

    pub fn layer(self) -> LayerSpec {
        let (norm, mixer, feed_forward) = match self {
            Self::V4 => (NormKind::Layer, Mixer::Rwkv4, FeedForward::GatedReluSquared),
            Self::V5_0 | Self::V5_1 | Self::V5_2 => (NormKind::Layer, Mixer::Rwkv5, FeedForward::GatedReluSquared),
            Self::V6 => (NormKind::Layer, Mixer::Rwkv6, FeedForward::GatedReluSquared),
            Self::V7 => (NormKind::Layer, Mixer::Rwkv7, FeedForward::ReluSquared),
            Self::V7a => (NormKind::Layer, Mixer::Rwkv7, FeedForward::DeepEmbed),
            Self::Rwkv6Qwen2 => (NormKind::Rms, Mixer::Gla, FeedForward::SwiGlu),
            Self::Arwkv => (NormKind::Rms, Mixer::Rwkv7, FeedForward::SwiGlu),
        };
        LayerSpec { norm, mixer, feed_forward }
    }

    /// What people call it, such as `RWKV-7` or `ARWKV`.
    pub fn family(self) -> String {
        match self {
            Self::Rwkv6Qwen2 => "RWKV6Qwen2".into(),
            Self::Arwkv => "ARWKV".into(),
            _ => format!("RWKV-{self}"),
        }
    }

    /// Whether it is a Qwen whose attention was swapped for a recurrence. Such a model does not norm its embedding.
    pub fn is_qwen(self) -> bool {
        matches!(self, Self::Rwkv6Qwen2 | Self::Arwkv)
    }

    pub(crate) fn has_gate_matrix(self) -> bool {
        matches!(self, Self::V5_1 | Self::V5_2 | Self::V6 | Self::Rwkv6Qwen2)
    }
}

impl Mixer {
    /// What the names of the token shift's vectors begin with.
    pub(crate) fn mix_prefix(self) -> &'static str {
        match self {
            Self::Rwkv4 | Self::Rwkv5 => "time_mix",
            Self::Rwkv6 | Self::Gla => "time_maa",
            Self::Rwkv7 => "x",
        }
    }
}

impl FeedForward {
    /// The rows and the columns of the matrix that DeepEmbed has for each token id.
    pub const DEEP_EMBED_RANK: usize = 32;
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::V4 => "4",
            Self::V5_0 => "5.0",
            Self::V5_1 => "5.1",
            Self::V5_2 => "5.2",
            Self::V6 => "6",
            Self::V7 => "7",
            Self::V7a => "7a",
            Self::Rwkv6Qwen2 => "rwkv6qwen2",
            Self::Arwkv => "arwkv",
        })
    }
}
