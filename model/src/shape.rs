//! The dimensions of an RWKV-7 model, and the tensors that follow from them.

use std::ops::Range;

use crate::Result;
use crate::error::{ensure, invalid};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    pub layers: usize,
    /// Channels of the residual stream.
    pub width: usize,
    /// Channels inside the channel mix.
    pub hidden: usize,
    pub vocab: usize,
    pub head_size: usize,
    pub ranks: Ranks,
}

/// Inner sizes of the time mix's low-rank pairs: decay, learning rate, value residual and gate.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ranks {
    pub w: usize,
    pub a: usize,
    pub v: usize,
    pub g: usize,
}

/// A canonical tensor's name and shape. Matrices are `[outputs, inputs]`, and vectors have one axis.
type Entry = (String, Vec<usize>);

impl Shape {
    pub fn heads(&self) -> usize {
        self.width / self.head_size
    }

    /// One sequence's state in all layers, in f32.
    pub fn state_bytes(&self) -> usize {
        4 * self.layers * self.width * (self.head_size + 2)
    }

    /// Checks dimensions that came from a file or a peer. The upper bounds keep every size from overflowing.
    pub fn validate(&self) -> Result<()> {
        let Ranks { w, a, v, g } = self.ranks;
        let sizes = [self.width, self.hidden, self.vocab, self.head_size, w, a, v, g];
        ensure!(
            (1..=1024).contains(&self.layers) && sizes.iter().all(|size| (1..=1 << 20).contains(size)),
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
        found.map(|(_, shape)| shape).ok_or_else(|| invalid!("RWKV-7 has no tensor {name:?}"))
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

    pub(crate) fn layer_tensors(&self, layer: usize) -> Vec<Entry> {
        const VECTORS: &str = "ln1.weight ln1.bias ln2.weight ln2.bias att.ln_x.weight att.ln_x.bias att.x_r att.x_w \
            att.x_k att.x_v att.x_a att.x_g att.w0 att.a0 att.k_k att.k_a att.r_k ffn.x_k";
        let Self { width, hidden, ranks, .. } = *self;
        let mut tensors = Vec::new();
        let mut add = |name: &str, shape: &[usize]| tensors.push((format!("blocks.{layer}.{name}"), shape.to_vec()));

        VECTORS.split(' ').for_each(|name| add(name, &[width]));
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
        for name in ["receptance", "key", "value", "output"] {
            add(&format!("att.{name}.weight"), &[width, width]);
        }
        add("ffn.key.weight", &[hidden, width]);
        add("ffn.value.weight", &[width, hidden]);
        tensors
    }
}

/// The `7` of `blocks.7.att.key.weight`.
pub(crate) fn layer_of(name: &str) -> Option<usize> {
    name.strip_prefix("blocks.")?.split_once('.')?.0.parse().ok()
}
