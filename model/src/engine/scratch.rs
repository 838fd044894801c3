//! The buffers of a pass, which all of a stage's layers share.

use super::{Buffer, Layout, Per, Phase, Precision, feed_forward, rwkv4, rwkv6, rwkv7};
use crate::{Mixer, Shape};

#[derive(Clone)]
pub(super) struct Scratch {
    /// The residual stream before a layer, and between its two blocks.
    pub(super) x: Buffer,
    pub(super) x_between: Buffer,
    pub(super) delta: Buffer,
    /// The residual stream after the layer whose hidden vectors are wanted.
    pub(super) tap: Buffer,
    pub(super) time: TimeBuffers,
    pub(super) wkv: Buffer,
    pub(super) ffn: feed_forward::Buffers,
    /// For DeepEmbed, each token's embedding before and after its norm.
    pub(super) embedding: Option<Path>,
    pub(super) head: Option<Path>,
}

#[derive(Clone)]
pub(super) enum TimeBuffers {
    V4(rwkv4::Buffers),
    V6(Box<rwkv6::Buffers>),
    V7(Box<rwkv7::Buffers>),
}

#[derive(Clone, Copy)]
pub(super) struct Path {
    pub(super) input: Buffer,
    pub(super) output: Buffer,
}

#[derive(Clone, Copy)]
pub(super) struct LowRankPath {
    pub(super) input: Buffer,
    pub(super) middle: Buffer,
    pub(super) output: Buffer,
}

impl Scratch {
    pub(super) fn plan(shape: &Shape, layout: &mut Layout) -> Self {
        let Shape { version, width, .. } = *shape;
        let head = layout.sampled_vocab.map(|vocab| Path {
            input: layout.add_buffer(width, Precision::Activation, Per::LogitRow, Phase::Head),
            output: layout.add_buffer(vocab, Precision::Full, Per::LogitRow, Phase::Head),
        });
        let mut add = |precision| layout.add_buffer(width, precision, Per::Token, Phase::Always);
        let ([x, x_between, tap], delta) = ([Precision::Full; 3].map(&mut add), add(Precision::Partial));

        let ffn = feed_forward::Buffers::plan(shape, layout);
        let embedding = ffn
            .normed_embedding()
            .map(|output| Path { input: layout.add_buffer(width, Precision::Full, Per::Token, Phase::Always), output });
        let time = match version.layer().mixer {
            Mixer::Rwkv4 => TimeBuffers::V4(rwkv4::Buffers::plan(shape, layout)),
            Mixer::Rwkv5 | Mixer::Rwkv6 | Mixer::Gla => TimeBuffers::V6(rwkv6::Buffers::plan(shape, layout).into()),
            Mixer::Rwkv7 => TimeBuffers::V7(rwkv7::Buffers::plan(shape, layout).into()),
        };
        Self { x, x_between, delta, tap, time, wkv: layout.time_buffer(width), ffn, embedding, head }
    }

    /// What crosses a cut beside the residual stream, in the order of [`Shape::crossing`].
    pub(super) fn carried(&self) -> impl Iterator<Item = Buffer> {
        let v_first = if let TimeBuffers::V7(buffers) = &self.time { Some(buffers.v_first) } else { None };
        v_first.into_iter().chain(self.embedding.map(|embedding| embedding.input))
    }
}

/// Activations that live within a time mix.
impl Layout {
    pub(super) fn time_buffer(&mut self, width: usize) -> Buffer {
        self.add_buffer(width, Precision::Activation, Per::Token, Phase::TimeMix)
    }

    pub(super) fn time_path(&mut self, width: usize) -> Path {
        Path { input: self.time_buffer(width), output: self.time_buffer(width) }
    }

    pub(super) fn low_rank_path(&mut self, input: Buffer, rank: usize) -> LowRankPath {
        LowRankPath { input, middle: self.time_buffer(rank), output: self.time_buffer(input.width) }
    }
}
