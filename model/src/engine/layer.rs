//! A layer of any version, and the two ends of the model, written once for every back end.
//!
//! A block's output waits in `delta`, and the next norm adds it to the residual stream. So between blocks the stream is
//! `x + delta`, except where a stage begins.

use super::feed_forward::ChannelMix;
use super::parts::{Affine, Linear, Loader, Mixes, multiply};
use super::scratch::{Path, Scratch, TimeBuffers};
use super::{Activation, Backend, Buffer, Field, MatrixUse, NormOutput, Plan, rwkv4, rwkv6, rwkv7};
use crate::Result;

pub(super) struct Layer<B: Backend> {
    ln1: Affine<B>,
    /// The token shift that makes the time mix's inputs.
    shift: Field,
    mixes: Mixes<B>,
    time_mix: TimeMix<B>,
    output: Linear<B>,
    channel_mix: ChannelMix<B>,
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
        let mixed = NormOutput::Mixed { shift: self.shift, mixes: &self.mixes };
        backend.norm(&self.ln1.norm(s.x, pending.then_some(s.delta), Some(s.x_between), mixed))?;
        match &self.time_mix {
            TimeMix::V4(time_mix) => time_mix.forward(backend, s.wkv),
            TimeMix::V6(time_mix) => time_mix.forward(backend, s.wkv),
            TimeMix::V7(time_mix) => time_mix.forward(backend, s.wkv),
        }?;
        multiply(backend, [&self.output])?;
        self.channel_mix.forward(backend, s)
    }

    /// `state` has a field for each of [`crate::Shape::state_tensors`].
    pub(super) fn load(loader: &mut Loader<'_, B>, index: usize, s: &Scratch, state: &[Field]) -> Result<Self> {
        loader.prefix = format!("blocks.{index}.");
        let mut mixes = Mixes::<B>::new();
        let time_mix = match s.time {
            TimeBuffers::V4(buffers) => {
                TimeMix::V4(rwkv4::TimeMix::load(loader, buffers, [state[1], state[2], state[3]], &mut mixes)?)
            }
            TimeBuffers::V6(ref buffers) => {
                TimeMix::V6(rwkv6::TimeMix::load(loader, buffers, state[1], &mut mixes)?.into())
            }
            TimeBuffers::V7(ref buffers) => {
                TimeMix::V7(rwkv7::TimeMix::load(loader, index, buffers, state[1], &mut mixes)?)
            }
        };
        let output = loader.linear("att.output.weight", Path { input: s.wkv, output: s.delta }, Activation::None)?;
        let channel_mix = ChannelMix::load(loader, s, state)?;
        Ok(Self { ln1: loader.affine("ln1")?, shift: state[0], mixes, time_mix, output, channel_mix })
    }
}

/// What a stage does before its first layer.
pub(super) struct Embedding<B: Backend> {
    /// The first stage has it.
    table: Option<B::Matrix>,
    /// A conversion of Qwen has none. With DeepEmbed, every stage has it.
    ln0: Option<Affine<B>>,
}

impl<B: Backend> Embedding<B> {
    pub(super) fn forward(&self, backend: &mut B, s: &Scratch) -> Result<()> {
        match (&self.table, &self.ln0) {
            (Some(table), Some(ln0)) => {
                let rows = s.embedding.map_or(s.x_between, |embedding| embedding.input);
                backend.embed(table, rows)?;
                backend.norm(&ln0.norm(rows, None, None, NormOutput::Plain(s.x)))?;
            }
            (Some(table), None) => backend.embed(table, s.x)?,
            (None, _) => {}
        }
        if let (Some(ln0), Some(Path { input, output })) = (&self.ln0, s.embedding) {
            backend.norm(&ln0.norm(input, None, None, NormOutput::Plain(output)))?;
        }
        Ok(())
    }

    pub(super) fn load(loader: &mut Loader<'_, B>, plan: &Plan) -> Result<Self> {
        loader.prefix.clear();
        let has_ln0 = !plan.shape.version.is_qwen() && (plan.is_first() || plan.scratch.embedding.is_some());
        Ok(Self {
            table: plan.is_first().then(|| loader.matrix("emb.weight", MatrixUse::Lookup)).transpose()?,
            ln0: has_ln0.then(|| loader.affine("blocks.0.ln0")).transpose()?,
        })
    }
}

pub(super) struct Head<B: Backend> {
    ln_out: Affine<B>,
    linear: Linear<B>,
}

impl<B: Backend> Head<B> {
    /// It reads `x + delta`.
    pub(super) fn forward(&self, backend: &mut B, x: Buffer, delta: Option<Buffer>) -> Result<()> {
        let Path { input, output } = self.linear.path;
        backend.run_head(&|backend| {
            backend.norm(&self.ln_out.norm(x, delta, None, NormOutput::Plain(input)))?;
            multiply(backend, [&self.linear])?;
            backend.sample(output)
        })
    }

    pub(super) fn load(loader: &mut Loader<'_, B>, path: Path) -> Result<Self> {
        loader.prefix.clear();
        Ok(Self { linear: loader.linear("head.weight", path, Activation::None)?, ln_out: loader.affine("ln_out")? })
    }
}
