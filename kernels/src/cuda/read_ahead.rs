//! Keeps memory busy through the short kernels of a small batch, by having them pull the next weights into L2.
//!
//! A stage loads its dense matrices in the order in which it uses them. End to end they form one stream, which the
//! products consume, and in which this runs a little ahead. A wrong guess would only cost time.

use std::cell::Cell;
use std::ops::Range;

use super::driver::Address;

#[derive(Default)]
pub(super) struct ReadAhead {
    /// Each matrix's address, and its place in the stream.
    matrices: Vec<(Address, Range<usize>)>,
    position: Cell<usize>,
}

/// `Ahead` in common.cuh.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Ahead {
    start: Address,
    bytes: u64,
}

impl ReadAhead {
    pub(super) fn push(&mut self, address: Address, bytes: usize) {
        let start = self.matrices.last().map_or(0, |(_, place)| place.end);
        self.matrices.push((address, start..start + bytes));
    }

    pub(super) fn rewind(&self) {
        self.position.set(0);
    }

    /// Notes that a product reads this matrix itself.
    pub(super) fn pass(&self, address: Address) {
        if let Some((_, place)) = self.matrices.iter().find(|(start, _)| *start == address) {
            self.position.set(self.position.get().max(place.end + (super::tune::get("skip", 0) << 20)));
        }
    }

    /// Up to that many of the next bytes, from one matrix.
    pub(super) fn take(&self, bytes: usize) -> Ahead {
        let position = self.position.get();
        let Some((address, place)) = self.matrices.iter().find(|(_, place)| place.contains(&position)) else {
            return Ahead::default();
        };
        let bytes = bytes.min(place.end - position);
        self.position.set(position + bytes);
        Ahead { start: address + (position - place.start) as u64, bytes: bytes as u64 }
    }
}
