//! The version and dimensions of an RWKV model, and the tensors that follow from them.

use std::fmt;
use std::ops::Range;

use crate::Result;
use crate::error::{ensure, invalid};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    pub version: Version,
    pub layers: usize,
    /// Channels of the residual stream.
    pub width: usize,
    /// Channels inside the channel mix.
    pub hidden: usize,
    pub vocab: usize,
    /// 1 in RWKV-4, whose channels each have a state of their own.
    pub head_size: usize,
    pub ranks: Ranks,
}

/// Shown as the author numbers them: `4`, `5.0`, `5.1`, `5.2`, `6` and `7`.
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
}

/// Inner sizes of the time mix's low-rank pairs. Those that a version lacks are 0.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Ranks {
    /// The decay, in RWKV-6 and 7.
    pub w: usize,
    /// RWKV-7's learning rate, value residual and gate.
    pub a: usize,
    pub v: usize,
    pub g: usize,
    /// Each of RWKV-6's five token shifts.
    pub mix: usize,
}

/// A canonical tensor's name and shape. Matrices are `[outputs, inputs]`, and vectors are `[width]`.
type Entry = (String, Vec<usize>);

impl Shape {
    pub fn heads(&self) -> usize {
        self.width / self.head_size
    }

    /// The f32 tensors of one layer's state, in order. `wkv` is `[head, value, key]` in every version.
    ///
    /// All zeros is the empty state. That holds for RWKV-4 too, whose `pp` counts as -∞ wherever `bb` is zero.
    pub fn state_tensors(&self, layer: usize) -> Vec<Entry> {
        let vector = |name| (name, vec![self.width]);
        let recurrence = match self.version {
            Version::V4 => ["aa", "bb", "pp"].map(vector).into(),
            _ => vec![("wkv", vec![self.heads(), self.head_size, self.head_size])],
        };
        let parts = [vector("att_shift")].into_iter().chain(recurrence).chain([vector("ffn_shift")]);
        parts.map(|(name, shape)| (format!("state.{layer}.{name}"), shape)).collect()
    }

    /// One sequence's state in all layers, in f32.
    pub fn state_bytes(&self) -> usize {
        4 * self.layers * self.state_tensors(0).iter().map(|(_, shape)| shape.iter().product::<usize>()).sum::<usize>()
    }

    /// The tensors that cross a cut between stages, in order. Each is f32 `[tokens, width]`, so a cut loses nothing.
    pub fn crossing(&self) -> &'static [&'static str] {
        if self.version == Version::V7 { &["residual", "v_first"] } else { &["residual"] }
    }

    /// The ranks that this version has, by name.
    pub fn named_ranks(&self) -> Vec<(&'static str, usize)> {
        let Ranks { w, a, v, g, mix } = self.ranks;
        match self.version {
            Version::V7 => vec![("w", w), ("a", a), ("v", v), ("g", g)],
            Version::V6 => vec![("w", w), ("mix", mix)],
            _ => Vec::new(),
        }
    }

    /// Checks dimensions that came from a file or a peer. The upper bounds keep every size from overflowing.
    pub fn validate(&self) -> Result<()> {
        let ranks = self.named_ranks().into_iter().map(|(_, rank)| rank);
        let mut sizes = [self.width, self.hidden, self.vocab, self.head_size].into_iter().chain(ranks);
        ensure!(
            (1..=1024).contains(&self.layers) && sizes.all(|size| (1..=1 << 20).contains(&size)),
            "the model's dimensions are out of range: {self:?}"
        );
        ensure!(
            self.width.is_multiple_of(self.head_size),
            "the width {} is no multiple of the head size {}",
            self.width,
            self.head_size
        );
        Ok(())
    }

    /// The tensors of a stage. The first stage also holds the embedding, and the last one the head.
    pub fn tensors(&self, layers: Range<usize>) -> Vec<Entry> {
        let mut tensors = if layers.start == 0 { self.embedding_tensors() } else { Vec::new() };
        tensors.extend(layers.clone().flat_map(|layer| self.layer_tensors(layer)));
        if layers.end == self.layers {
            tensors.extend(self.head_tensors());
        }
        tensors
    }

    /// The canonical shape of the named tensor.
    pub fn tensor(&self, name: &str) -> Result<Vec<usize>> {
        let layer = layer_of(name).filter(|&layer| layer < self.layers).unwrap_or(0);
        let mut candidates =
            self.layer_tensors(layer).into_iter().chain(self.embedding_tensors()).chain(self.head_tensors());
        let found = candidates.find(|(candidate, _)| candidate == name);
        found.map(|(_, shape)| shape).ok_or_else(|| invalid!("RWKV-{} has no tensor {name:?}", self.version))
    }

    pub fn parameters(&self) -> u64 {
        self.tensors(0..self.layers).iter().map(|(_, shape)| shape.iter().product::<usize>() as u64).sum()
    }

    pub(crate) fn embedding_tensors(&self) -> Vec<Entry> {
        vec![
            ("emb.weight".into(), vec![self.vocab, self.width]),
            ("blocks.0.ln0.weight".into(), vec![self.width]),
            ("blocks.0.ln0.bias".into(), vec![self.width]),
        ]
    }

    pub(crate) fn head_tensors(&self) -> Vec<Entry> {
        vec![
            ("ln_out.weight".into(), vec![self.width]),
            ("ln_out.bias".into(), vec![self.width]),
            ("head.weight".into(), vec![self.vocab, self.width]),
        ]
    }

    /// The names are the author's. Every RWKV-5 has the tensors of 5.2, but for the gate.
    pub(crate) fn layer_tensors(&self, layer: usize) -> Vec<Entry> {
        let Self { version, width, hidden, ranks, .. } = *self;
        let mut tensors = Vec::new();
        let mut add = |names: &str, shape: &[usize]| {
            tensors.extend(names.split(' ').map(|name| (format!("blocks.{layer}.{name}"), shape.to_vec())));
        };

        add("ln1.weight ln1.bias ln2.weight ln2.bias", &[width]);
        add(if version == Version::V4 { "att.time_first" } else { "att.ln_x.weight att.ln_x.bias" }, &[width]);
        match version {
            Version::V7 => {
                add("att.x_r att.x_w att.x_k att.x_v att.x_a att.x_g att.w0 att.a0", &[width]);
                add("att.k_k att.k_a att.r_k ffn.x_k", &[width]);
                let mut pairs = vec![("w", ranks.w), ("a", ranks.a), ("g", ranks.g)];
                // The first layer makes the value that the others mix in.
                if layer > 0 {
                    add("att.v0", &[width]);
                    pairs.push(("v", ranks.v));
                }
                for (name, rank) in pairs {
                    add(&format!("att.{name}1"), &[rank, width]);
                    add(&format!("att.{name}2"), &[width, rank]);
                }
            }
            Version::V6 => {
                add("att.time_maa_x att.time_maa_w att.time_maa_k att.time_maa_v att.time_maa_r", &[width]);
                add("att.time_maa_g att.time_decay att.time_faaaa ffn.time_maa_k ffn.time_maa_r", &[width]);
                // Five matrices each, one below the other, in the order w, k, v, r, g.
                add("att.time_maa_w1", &[5 * ranks.mix, width]);
                add("att.time_maa_w2", &[5 * width, ranks.mix]);
                add("att.time_decay_w1", &[ranks.w, width]);
                add("att.time_decay_w2", &[width, ranks.w]);
            }
            _ => {
                add(
                    "att.time_mix_k att.time_mix_v att.time_mix_r att.time_decay ffn.time_mix_k ffn.time_mix_r",
                    &[width],
                );
                if version.has_gate_matrix() {
                    add("att.time_mix_g", &[width]);
                }
                if version != Version::V4 {
                    add("att.time_faaaa", &[width]);
                }
            }
        }
        add("att.receptance.weight att.key.weight att.value.weight att.output.weight", &[width, width]);
        if version.has_gate_matrix() {
            add("att.gate.weight", &[width, width]);
        }
        add("ffn.key.weight", &[hidden, width]);
        add("ffn.value.weight", &[width, hidden]);
        if version != Version::V7 {
            add("ffn.receptance.weight", &[width, width]);
        }
        tensors
    }
}

impl Version {
    pub const ALL: [Self; 6] = [Self::V4, Self::V5_0, Self::V5_1, Self::V5_2, Self::V6, Self::V7];

    pub(crate) fn has_gate_matrix(self) -> bool {
        (Self::V5_1..=Self::V6).contains(&self)
    }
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
        })
    }
}

/// The `7` of `blocks.7.att.key.weight`.
pub(crate) fn layer_of(name: &str) -> Option<usize> {
    name.strip_prefix("blocks.")?.split_once('.')?.0.parse().ok()
}
