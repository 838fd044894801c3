//! The outputs that slots [hold](OutputKind::Hold) until a later step samples from them.
//!
//! An output is a row of the residual stream after the last layer. The next batch finds it where its own batch left it,
//! so the two run back to back. For any later batch it is put back from a copy on the host, which has arrived by then.

use std::collections::BTreeSet;
use std::ops::Range;

use super::{Buffer, Input, OutputKind, Step};
use crate::error::ensure;
use crate::{DType, Result, Tensor, TensorDesc};

pub(super) struct Held {
    buffer: Buffer,
    slots: Vec<Slot>,
    /// How many batches have started.
    batches: u64,
}

#[derive(Clone, Default)]
struct Slot {
    /// The batch that made its output, and the row of the buffer.
    origin: Option<(u64, usize)>,
    copy: Vec<u8>,
}

/// The outputs that one batch makes.
pub(super) struct Holds {
    /// Each with its row of the buffer.
    slots: Vec<(usize, usize)>,
    /// The rows to read, from the first of those to the last.
    pub(super) rows: Range<usize>,
}

impl Held {
    pub(super) fn new(buffer: Buffer, slots: usize) -> Self {
        Self { buffer, slots: vec![Slot::default(); slots], batches: 0 }
    }

    pub(super) fn check(&self, step: &Step) -> Result<()> {
        for row in step.rows.iter().filter(|row| row.len == 0) {
            ensure!(self.slots[row.slot as usize].origin.is_some(), "slot {} holds no output to sample", row.slot);
        }
        Ok(())
    }

    /// Every batch passes here as it starts.
    pub(super) fn note_batch(&mut self, step: &Step) -> Option<Holds> {
        self.batches += 1;
        let mut slots = Vec::new();
        for (row, end) in step.rows_with_ends() {
            let slot = row.slot as usize;
            self.slots[slot].origin = None;
            if row.output == OutputKind::Hold {
                self.slots[slot].origin = Some((self.batches, end as usize - 1));
                slots.push((slot, end as usize - 1));
            }
        }
        let rows = slots.first()?.1..slots.last()?.1 + 1;
        Some(Holds { slots, rows })
    }

    /// Takes the rows that were read after a batch.
    pub(super) fn keep(&mut self, holds: Holds, rows: &Tensor) {
        let row_bytes = self.buffer.width * size_of::<f32>();
        for (slot, row) in holds.slots {
            let copy = &mut self.slots[slot].copy;
            copy.clear();
            copy.extend_from_slice(&rows.bytes()[(row - holds.rows.start) * row_bytes..][..row_bytes]);
        }
    }

    /// For a step that only samples: where in the buffer each row's output will be, and the inputs that put it there.
    pub(super) fn places(&self, step: &Step) -> Result<(Vec<usize>, Vec<Input>)> {
        let slots = step.rows.iter().map(|row| &self.slots[row.slot as usize]);
        let place_of = |slot: &Slot| slot.origin.filter(|&(batch, _)| batch == self.batches).map(|(_, row)| row);
        let taken: BTreeSet<usize> = slots.clone().filter_map(place_of).collect();

        let mut places = Vec::new();
        let mut copies = Vec::new();
        let mut free = 0;
        for slot in slots {
            if let Some(place) = place_of(slot) {
                places.push(place);
                continue;
            }
            while taken.contains(&free) {
                free += 1;
            }
            places.push(free);
            copies.push((free, &slot.copy[..]));
            free += 1;
        }

        let mut inputs = Vec::new();
        for neighbours in copies.chunk_by(|a, b| a.0 + 1 == b.0) {
            let bytes = neighbours.iter().map(|(_, copy)| *copy).collect::<Vec<_>>().concat();
            let desc = TensorDesc::new("held", DType::F32, &[neighbours.len(), self.buffer.width]);
            inputs.push(Input {
                buffer: self.buffer,
                first_row: neighbours[0].0,
                rows: Tensor::new(desc, bytes.into())?,
            });
        }
        Ok((places, inputs))
    }
}
