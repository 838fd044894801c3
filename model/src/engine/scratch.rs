//! The buffers of a pass, which all of a stage's layers share.

use super::{Buffer, Layout, Per, Phase, Precision, rwkv4, rwkv6, rwkv7};
use crate::{Shape, Version};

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
    pub(super) ffn: Path,
    /// Before RWKV-7.
    pub(super) ffn_gate: Option<Path>,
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
        let Shape { version, width, hidden, .. } = *shape;
        let head = layout.sampled_vocab.map(|vocab| Path {
            input: layout.add_buffer(width, Precision::Activation, Per::LogitRow, Phase::Head),
            output: layout.add_buffer(vocab, Precision::Full, Per::LogitRow, Phase::Head),
        });
        let mut add = |precision| layout.add_buffer(width, precision, Per::Token, Phase::Always);
        let ([x, x_between, tap], delta) = ([Precision::Full; 3].map(&mut add), add(Precision::Partial));

        let mut add = |width| layout.add_buffer(width, Precision::Activation, Per::Token, Phase::ChannelMix);
        let ffn = Path { input: add(width), output: add(hidden) };
        let ffn_gate = (version != Version::V7).then(|| Path { input: add(width), output: add(width) });
        let time = match version {
            Version::V4 => TimeBuffers::V4(rwkv4::Buffers::plan(shape, layout)),
            Version::V7 => TimeBuffers::V7(rwkv7::Buffers::plan(shape, layout).into()),
            _ => TimeBuffers::V6(rwkv6::Buffers::plan(shape, layout).into()),
        };
        Self { x, x_between, delta, tap, time, wkv: layout.time_buffer(width), ffn, ffn_gate, head }
    }

    /// What RWKV-7 sends across a cut beside the residual stream.
    pub(super) fn v_first(&self) -> Option<Buffer> {
        if let TimeBuffers::V7(buffers) = &self.time { Some(buffers.v_first) } else { None }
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
