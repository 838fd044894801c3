//! The memory that a stage asks of its back end: scratch buffers for a step, and state fields for each slot.

use bytes::Bytes;

use crate::error::ensure;
use crate::{DType, Result, Tensor, TensorDesc};

#[derive(Debug, Clone)]
pub struct Layout {
    pub capacity: Capacity,
    /// The vocabulary's size, if this stage samples.
    pub sampled_vocab: Option<usize>,
    /// The most inputs of FP8 matrices that a token has in one call of [`super::Backend::multiply`].
    pub fp8_inputs: usize,
    pub buffers: Vec<Buffer>,
    pub fields: Vec<Field>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capacity {
    /// Sequences whose state the stage holds.
    pub slots: usize,
    /// Tokens in one step.
    pub tokens: usize,
    /// Tokens in one step that go through the head.
    pub logit_rows: usize,
}

/// A scratch matrix with `width` columns. Its `id` is its index in [`Layout::buffers`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Buffer {
    pub id: usize,
    pub width: usize,
    pub precision: Precision,
    pub per: Per,
    pub phase: Phase,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    /// f32.
    Full,
    /// f32 that a matmul writes and a sum reads, so a back end may keep it as partial sums.
    Partial,
    /// Whatever the back end multiplies in.
    Activation,
}

/// What a buffer has a row for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Per {
    Token,
    LogitRow,
}

/// When a buffer holds a value. Those of different phases may share memory, except with `Always`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Always,
    TimeMix,
    ChannelMix,
    Head,
}

/// A part of each slot's state, all zeros when empty. Its `id` is its index in [`Layout::fields`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Field {
    pub id: usize,
    pub len: usize,
    /// Whether this is a matrix-valued WKV state, which is stored in the chosen type. Other fields are f32.
    pub is_wkv: bool,
}

impl Buffer {
    /// Makes a tensor of some rows as a device holds them, with `stride` values from one to the next.
    pub fn tensor(self, dtype: DType, stride: usize, mut bytes: Bytes) -> Result<Tensor> {
        let rows = bytes.chunks(stride * dtype.size());
        let desc = TensorDesc::new("", dtype, &[rows.len(), self.width]);
        if stride > self.width {
            bytes = rows.map(|row| &row[..self.width * dtype.size()]).collect::<Vec<_>>().concat().into();
        }
        Tensor::new(desc, bytes)
    }
}

impl Layout {
    pub(super) fn add_buffer(&mut self, width: usize, precision: Precision, per: Per, phase: Phase) -> Buffer {
        let buffer = Buffer { id: self.buffers.len(), width, precision, per, phase };
        self.buffers.push(buffer);
        buffer
    }

    pub(super) fn add_field(&mut self, len: usize, is_wkv: bool) -> Field {
        let field = Field { id: self.fields.len(), len, is_wkv };
        self.fields.push(field);
        field
    }
}

impl Capacity {
    /// The head takes this many logit rows at a time, which bounds the memory of their logits.
    pub const HEAD_ROWS: usize = 1024;

    /// The most rows that a buffer can have.
    pub fn rows(&self, per: Per) -> usize {
        match per {
            Per::Token => self.tokens,
            Per::LogitRow => self.logit_rows.min(Self::HEAD_ROWS),
        }
    }

    pub fn check_slot(&self, slot: u32) -> Result<()> {
        ensure!((slot as usize) < self.slots, "there is no slot {slot}; the stage has {}", self.slots);
        Ok(())
    }
}
