//! The buffers of a pass, in one allocation. Those of different phases lie on top of each other.

use std::cell::Cell;

use skein_model::engine::{Buffer, Capacity, Layout, Phase, Precision};
use skein_model::{DType, Result};

use super::driver::{Address, Memory, Stream};

pub(super) struct Scratch {
    memory: Memory,
    offsets: Vec<usize>,
    pub(super) capacity: Capacity,
    /// For each buffer, how many partial sums its last matmul left in it, one after the other.
    parts: Vec<Cell<usize>>,
}

impl Scratch {
    pub(super) fn new(layout: &Layout, stream: &Stream) -> Result<Self> {
        let (offsets, bytes) = place(layout);
        let memory = Memory::new(bytes)?;
        stream.zero(memory.address(), bytes)?;
        Ok(Self { memory, offsets, capacity: layout.capacity, parts: vec![Cell::new(1); layout.buffers.len()] })
    }

    pub(super) fn bytes(layout: &Layout) -> usize {
        place(layout).1
    }

    pub(super) fn address(&self, buffer: Buffer) -> Address {
        self.memory.address() + self.offsets[buffer.id] as u64
    }

    pub(super) fn row_address(&self, buffer: Buffer, row: usize) -> Address {
        self.address(buffer) + (row * row_bytes(buffer)) as u64
    }

    pub(super) fn parts(&self, buffer: Buffer) -> &Cell<usize> {
        &self.parts[buffer.id]
    }

    /// How many partial sums of that many rows the buffer may hold.
    pub(super) fn max_parts(&self, buffer: Buffer, rows: usize) -> usize {
        if buffer.precision == Precision::Partial { self.capacity.rows(buffer.per) / rows } else { 1 }
    }
}

/// The values from one row to the next. Kernels move eight at a time, and a vocabulary can have any size.
pub(super) fn stride(buffer: Buffer) -> usize {
    buffer.width.next_multiple_of(8)
}

pub(super) fn is_f32(buffer: Buffer) -> bool {
    buffer.precision != Precision::Activation
}

pub(super) fn dtype(buffer: Buffer) -> DType {
    if is_f32(buffer) { DType::F32 } else { DType::F16 }
}

pub(super) fn row_bytes(buffer: Buffer) -> usize {
    stride(buffer) * dtype(buffer).size()
}

/// Each buffer's offset, and the bytes of all.
fn place(layout: &Layout) -> (Vec<usize>, usize) {
    let mut offsets = vec![0; layout.buffers.len()];
    let mut lay = |phase, mut end: usize| {
        for &buffer in layout.buffers.iter().filter(|buffer| buffer.phase == phase) {
            offsets[buffer.id] = end;
            let bytes = layout.capacity.rows(buffer.per) * row_bytes(buffer);
            end += bytes.next_multiple_of(1024);
        }
        end
    };
    let shared = lay(Phase::Always, 0);
    let ends = [Phase::TimeMix, Phase::ChannelMix, Phase::Head].map(|phase| lay(phase, shared));
    (offsets, ends.into_iter().fold(shared, usize::max))
}
