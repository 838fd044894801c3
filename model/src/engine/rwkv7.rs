//! RWKV-7's time mix. ARWKV's is the same, but may lack the gate or the norm of each head.

use super::parts::{Linear, Loader, Mixes, multiply};
use super::scratch::{LowRankPath, Path};
use super::{Activation, Backend, Buffer, Field, Layout, Per, Phase, Precision, Wkv7};
use crate::{Result, Shape, Version};

pub(super) struct TimeMix<B: Backend> {
    buffers: Buffers,
    head_size: usize,
    state: Field,
    /// The matmuls of the mixed inputs, and then the second halves of the low-rank pairs.
    inward: Vec<Linear<B>>,
    outward: Vec<Linear<B>>,
    w0: B::Vector,
    a0: B::Vector,
    v0: Option<B::Vector>,
    k_k: B::Vector,
    k_a: B::Vector,
    r_k: B::Vector,
    ln_x: Option<[B::Vector; 2]>,
}

impl<B: Backend> TimeMix<B> {
    pub(super) fn forward(&self, backend: &mut B, output: Buffer) -> Result<()> {
        let s = &self.buffers;
        multiply(backend, &self.inward)?;
        multiply(backend, &self.outward)?;
        backend.wkv7(&Wkv7 {
            head_size: self.head_size,
            state: self.state,
            r: s.r.output,
            k: s.k.output,
            v: s.v.output,
            w: s.w.output,
            a: s.a.output,
            g: s.g.map(|g| g.output),
            v_first: s.v_first,
            value_residual: self.v0.as_ref().map(|v0| (v0, s.v_gate.output)),
            w0: &self.w0,
            a0: &self.a0,
            k_k: &self.k_k,
            k_a: &self.k_a,
            r_k: &self.r_k,
            norm: self.ln_x.as_ref(),
            output,
        })
    }

    pub(super) fn load(
        loader: &mut Loader<'_, B>,
        layer: usize,
        s: &Buffers,
        state: Field,
        mixes: &mut Mixes<B>,
    ) -> Result<Self> {
        let (mut inward, mut outward) = (Vec::new(), Vec::new());
        for (name, path) in [("receptance", s.r), ("key", s.k), ("value", s.v)] {
            inward.push(loader.shifted("att", name, path, Activation::None, mixes)?);
        }
        let mut pairs = vec![("w", s.w, Activation::Tanh), ("a", s.a, Activation::None)];
        pairs.extend(s.g.map(|g| ("g", g, Activation::Sigmoid)));
        for &(name, path, _) in &pairs {
            mixes.push((loader.mix("att", name)?, path.input));
        }
        for (name, path, between) in pairs.into_iter().chain((layer > 0).then_some(("v", s.v_gate, Activation::None))) {
            let (first, second) = loader.low_rank(&format!("att.{name}"), (0, 1), path, between)?;
            inward.push(first);
            outward.push(second);
        }
        Ok(Self {
            buffers: *s,
            head_size: loader.weights.shape().head_size,
            state,
            inward,
            outward,
            w0: loader.vector("att.w0")?,
            a0: loader.vector("att.a0")?,
            v0: (layer > 0).then(|| loader.vector("att.v0")).transpose()?,
            k_k: loader.vector("att.k_k")?,
            k_a: loader.vector("att.k_a")?,
            r_k: loader.vector("att.r_k")?,
            ln_x: loader.weights.shape().switches.has_head_norm.then(|| loader.head_norm()).transpose()?,
        })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Buffers {
    pub(super) v_first: Buffer,
    r: Path,
    k: Path,
    v: Path,
    w: LowRankPath,
    a: LowRankPath,
    g: Option<LowRankPath>,
    v_gate: LowRankPath,
}

impl Buffers {
    pub(super) fn plan(&Shape { version, width, ranks, switches, .. }: &Shape, layout: &mut Layout) -> Self {
        let v_first = layout.add_buffer(width, Precision::Activation, Per::Token, Phase::Always);
        // At a sequence's first token a head gives `v (r · k)`, and where that sum nearly cancels, the head's norm
        // magnifies its rounding. RWKV-7 itself keeps activations here, which is what its CUDA kernels read.
        let is_exact = version == Version::Arwkv && switches.has_head_norm;
        let precision = if is_exact { Precision::Full } else { Precision::Activation };
        let [r, k] = [width; 2].map(|width| Path {
            input: layout.time_buffer(width),
            output: layout.add_buffer(width, precision, Per::Token, Phase::TimeMix),
        });
        let v = layout.time_path(width);
        let mut pair = |rank| {
            let input = layout.time_buffer(width);
            layout.low_rank_path(input, rank)
        };
        let [w, a] = [ranks.w, ranks.a].map(&mut pair);
        let g = (ranks.g > 0).then(|| pair(ranks.g));
        Self { v_first, r, k, v, w, a, g, v_gate: layout.low_rank_path(v.input, ranks.v) }
    }
}
