//! The buffers of a pass, in one binding. Those of different phases lie on top of each other.
//!
//! Shaders address memory in units of 16 bytes, and so does every `start` and `stride` in this crate.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use skein_model::engine::{Buffer, Layout, Phase, Precision, Sampled};
use skein_model::{DType, Result};

use crate::Gpu;

pub(crate) struct Scratch {
    pub(crate) memory: wgpu::Buffer,
    places: Vec<Rows>,
    /// Where each slot has a unit for the token that it sampled last.
    pub(crate) last_sampled: u32,
    /// Where each logit row has its [`Sampled`].
    pub(crate) results: u32,
}

/// `Rows` of common.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(crate) struct Rows {
    pub(crate) start: u32,
    pub(crate) stride: u32,
    octets: u32,
    is_f32: u32,
    partial_sums: u32,
}

impl Scratch {
    pub(crate) fn new(gpu: &Gpu, layout: &Layout) -> Result<Self> {
        let (places, bytes) = place(layout, gpu.features.f16);
        gpu.check_binding(&format!("a step of {} tokens", layout.capacity.tokens), bytes)?;
        Ok(Self {
            memory: gpu.storage("scratch", bytes),
            places,
            last_sampled: 0,
            results: layout.capacity.slots as u32,
        })
    }

    pub(crate) fn bytes(layout: &Layout, is_f16: bool) -> usize {
        place(layout, is_f16).1
    }

    pub(crate) fn rows(&self, buffer: impl Into<Option<Buffer>>) -> Rows {
        buffer.into().map(|buffer| self.places[buffer.id]).unwrap_or_default()
    }

    /// Tells the operations that are recorded from now on how many partial sums the buffer holds.
    pub(crate) fn set_partial_sums(&mut self, buffer: Buffer, count: usize) {
        self.places[buffer.id].partial_sums = count as u32;
    }
}

impl Rows {
    pub(crate) fn dtype(self) -> DType {
        if self.is_f32 == 1 { DType::F32 } else { DType::F16 }
    }

    pub(crate) fn row_bytes(self) -> usize {
        offset(self.stride) as usize
    }

    /// Where a row begins, in bytes.
    pub(crate) fn row_offset(self, row: usize) -> u64 {
        offset(self.start) + (row * self.row_bytes()) as u64
    }

    /// Some of the columns, from a multiple of 8 on.
    pub(crate) fn columns(self, columns: &Range<usize>) -> Self {
        let start = self.start + columns.start as u32 / 8 * (1 + self.is_f32);
        Self { start, octets: columns.len().div_ceil(8) as u32, ..self }
    }
}

/// Where a unit begins, in bytes.
pub(crate) fn offset(units: u32) -> u64 {
    16 * u64::from(units)
}

/// Each buffer's place, and the bytes of all. A buffer has whole octets, and rows for whole groups of matvec.wgsl.
fn place(layout: &Layout, is_f16: bool) -> (Vec<Rows>, usize) {
    let mut places = vec![Rows::default(); layout.buffers.len()];
    let mut lay = |phase, mut end: usize| {
        for buffer in layout.buffers.iter().filter(|buffer| buffer.phase == phase) {
            let (octets, is_f32) = (buffer.width.div_ceil(8), !is_f16 || buffer.precision != Precision::Activation);
            let (start, stride) = (end.next_multiple_of(16), if is_f32 { 2 * octets } else { octets });
            places[buffer.id] = Rows {
                start: start as u32,
                stride: stride as u32,
                octets: octets as u32,
                is_f32: is_f32.into(),
                partial_sums: 1,
            };
            end = start + stride * layout.capacity.rows(buffer.per).next_multiple_of(8);
        }
        end
    };
    let results = (layout.capacity.logit_rows * size_of::<Sampled>()).div_ceil(16);
    let shared = lay(Phase::Always, layout.capacity.slots + results);
    let ends = [Phase::TimeMix, Phase::ChannelMix, Phase::Head].map(|phase| lay(phase, shared));
    (places, 16 * ends.into_iter().fold(shared, usize::max))
}
