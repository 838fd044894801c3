//! A layer of any version, and the two ends of the model, written once for every back end.
//!
//! A block's output waits in `delta`, and the next norm adds it to the residual stream. So between blocks the stream is
//! `x + delta`, except where a stage begins.

use super::parts::{Affine, Linear, Loader, Mixes, multiply};
use super::scratch::{Path, Scratch, TimeBuffers};
use super::{Activation, Backend, Field, MatrixUse, NormOutput, rwkv4, rwkv6, rwkv7};
use crate::Result;

pub(super) struct Layer<B: Backend> {
    ln1: Shift<B>,
    time_mix: TimeMix<B>,
    output: Linear<B>,
    ln2: Shift<B>,
    /// The channel mix's key and, before RWKV-7, its gate.
    inward: Vec<Linear<B>>,
    value: Linear<B>,
}

/// A norm, and the token shift that makes a block's inputs from it.
struct Shift<B: Backend> {
    affine: Affine<B>,
    field: Field,
    mixes: Mixes<B>,
}

/// All between a time mix's token shift and its output matrix.
enum TimeMix<B: Backend> {
    V4(rwkv4::TimeMix<B>),
    V6(Box<rwkv6::TimeMix<B>>),
    V7(rwkv7::TimeMix<B>),
}

impl<B: Backend> Layer<B> {
    /// `pending` says whether `delta` holds the output of a layer before.
    pub(super) fn forward(&self, backend: &mut B, s: &Scratch, pending: bool) -> Result<()> {
        backend.norm(&self.ln1.affine.norm(s.x, pending.then_some(s.delta), Some(s.x_between), self.ln1.mixed()))?;
        match &self.time_mix {
            TimeMix::V4(time_mix) => time_mix.forward(backend, s.wkv),
            TimeMix::V6(time_mix) => time_mix.forward(backend, s.wkv),
            TimeMix::V7(time_mix) => time_mix.forward(backend, s.wkv),
        }?;
        multiply(backend, [&self.output])?;

        backend.norm(&self.ln2.affine.norm(s.x_between, Some(s.delta), Some(s.x), self.ln2.mixed()))?;
        multiply(backend, &self.inward)?;
        multiply(backend, [&self.value])?;
        s.ffn_gate.map_or(Ok(()), |gate| backend.gate(s.delta, gate.output))
    }

    /// `state` has a field for each of [`crate::Shape::state_tensors`].
    pub(super) fn load(loader: &mut Loader<'_, B>, index: usize, s: &Scratch, state: &[Field]) -> Result<Self> {
        loader.prefix = format!("blocks.{index}.");
        let (mut time_mixes, mut channel_mixes) = (Mixes::<B>::new(), Mixes::<B>::new());
        let time_mix = match s.time {
            TimeBuffers::V4(buffers) => {
                TimeMix::V4(rwkv4::TimeMix::load(loader, buffers, [state[1], state[2], state[3]], &mut time_mixes)?)
            }
            TimeBuffers::V6(ref buffers) => {
                TimeMix::V6(rwkv6::TimeMix::load(loader, buffers, state[1], &mut time_mixes)?.into())
            }
            TimeBuffers::V7(ref buffers) => {
                TimeMix::V7(rwkv7::TimeMix::load(loader, index, buffers, state[1], &mut time_mixes)?)
            }
        };
        let output = loader.linear("att.output.weight", Path { input: s.wkv, output: s.delta }, Activation::None)?;

        let mut inward = vec![loader.shifted("ffn", "key", s.ffn, Activation::ReluSquared, &mut channel_mixes)?];
        if let Some(gate) = s.ffn_gate {
            inward.push(loader.shifted("ffn", "receptance", gate, Activation::Sigmoid, &mut channel_mixes)?);
        }
        let value = loader.matrix("ffn.value.weight", MatrixUse::SparseInput)?;
        Ok(Self {
            ln1: Shift { affine: loader.affine("ln1")?, field: state[0], mixes: time_mixes },
            time_mix,
            output,
            ln2: Shift { affine: loader.affine("ln2")?, field: state[state.len() - 1], mixes: channel_mixes },
            inward,
            value: Linear {
                matrix: value,
                path: Path { input: s.ffn.output, output: s.delta },
                activation: Activation::None,
            },
        })
    }
}

impl<B: Backend> Shift<B> {
    fn mixed(&self) -> NormOutput<'_, B> {
        NormOutput::Mixed { shift: self.field, mixes: &self.mixes }
    }
}

pub(super) struct Embedding<B: Backend> {
    table: B::Matrix,
    ln0: Affine<B>,
}

impl<B: Backend> Embedding<B> {
    pub(super) fn forward(&self, backend: &mut B, s: &Scratch) -> Result<()> {
        backend.embed(&self.table, s.x_between)?;
        backend.norm(&self.ln0.norm(s.x_between, None, None, NormOutput::Plain(s.x)))
    }

    pub(super) fn load(loader: &mut Loader<'_, B>) -> Result<Self> {
        loader.prefix.clear();
        Ok(Self { table: loader.matrix("emb.weight", MatrixUse::Lookup)?, ln0: loader.affine("blocks.0.ln0")? })
    }
}

pub(super) struct Head<B: Backend> {
    ln_out: Affine<B>,
    linear: Linear<B>,
}

impl<B: Backend> Head<B> {
    pub(super) fn forward(&self, backend: &mut B, s: &Scratch) -> Result<()> {
        let Path { input, output } = self.linear.path;
        backend.run_head(&|backend| {
            backend.norm(&self.ln_out.norm(s.x, Some(s.delta), None, NormOutput::Plain(input)))?;
            multiply(backend, [&self.linear])?;
            backend.sample(output)
        })
    }

    pub(super) fn load(loader: &mut Loader<'_, B>, path: Path) -> Result<Self> {
        loader.prefix.clear();
        Ok(Self { linear: loader.linear("head.weight", path, Activation::None)?, ln_out: loader.affine("ln_out")? })
    }
}
