//! Deferred state writes. In a batch of RWKV-7 or 7a, a token is added to its slot's log, and the state is written only
//! when that is full. `ops/wkv7_log.cuh` has the method.
//!
//! The host counts each log's tokens, which is the same number in every layer. Whatever else wants a slot's state
//! merges its log first.

use skein_model::engine::{Field, Plan, Row};
use skein_model::{DType, Result, Shape, Version};

use super::driver::Memory;
use super::slots::Strided;

/// A longer log takes more memory, and as much more to read as it saves in writes.
pub(super) const LOG_ENTRIES: usize = 3;

/// Up to this many rows of one token, deferring gains nothing. It is the size of a bucket, so padding never takes a
/// batch across it.
const DIRECT_ROWS: usize = 16;

/// They lie `[layer, slot, head]`.
pub(super) struct Logs {
    /// Absent if no batch could use it.
    memory: Option<Memory>,
    /// Of one slot in one layer.
    slot_bytes: usize,
    fields_per_layer: usize,
    lengths: Vec<u8>,
}

impl Logs {
    pub(super) fn new(plan: &Plan, state: DType) -> Result<Self> {
        let (layout, layers) = (plan.layout(), plan.layers().len());
        let (slots, slot_bytes) = (layout.capacity.slots, Self::slot_bytes(plan.shape(), state));
        let mut memory = None;
        if slot_bytes > 0 && slots > DIRECT_ROWS {
            memory = Some(Memory::new(layers * slots * slot_bytes)?);
        }
        Ok(Self { memory, slot_bytes, fields_per_layer: layout.fields.len() / layers, lengths: vec![0; slots] })
    }

    /// One slot's logs in one layer: a `Log` of wkv7_log.cuh for each head.
    pub(super) fn slot_bytes(shape: &Shape, state: DType) -> usize {
        let defers = matches!(shape.version, Version::V7 | Version::V7a) && state == DType::F16;
        if defers { shape.heads() * (256 + 512 * LOG_ENTRIES) } else { 0 }
    }

    /// Whether a step with that many rows of one token defers their writes.
    pub(super) fn defers(&self, singles: usize) -> bool {
        self.memory.is_some() && singles > DIRECT_ROWS
    }

    /// The slots of a step's rows: those whose writes it defers, and the others.
    pub(super) fn split(&self, rows: &[Row]) -> (Vec<usize>, Vec<usize>) {
        let defers = self.defers(rows.iter().filter(|row| row.len == 1).count());
        let (mut deferred, mut direct) = (Vec::new(), Vec::new());
        for row in rows {
            let slots = if defers && row.len == 1 { &mut deferred } else { &mut direct };
            slots.push(row.slot as usize);
        }
        (deferred, direct)
    }

    /// How many tokens each slot's log holds.
    pub(super) fn lengths(&self) -> &[u8] {
        &self.lengths
    }

    /// Counts a token for each slot. One that finds its log full leaves it empty.
    pub(super) fn advance(&mut self, slots: &[usize]) {
        for &slot in slots {
            self.lengths[slot] = (self.lengths[slot] + 1) % (LOG_ENTRIES as u8 + 1);
        }
    }

    /// Empties a slot's log, and returns how many tokens it held.
    pub(super) fn take(&mut self, slot: usize) -> u8 {
        std::mem::take(&mut self.lengths[slot])
    }

    /// The logs of that field's layer.
    pub(super) fn of(&self, field: Field) -> Strided {
        let start = self.memory.as_ref().map_or(0, Memory::address);
        Strided::new(start + (field.id / self.fields_per_layer) as u64 * self.layer_stride(), self.slot_bytes)
    }

    pub(super) fn layer_stride(&self) -> u64 {
        (self.lengths.len() * self.slot_bytes) as u64
    }
}
