//! A matrix in device memory.

use skein_model::quant::BLOCK;
use skein_model::{Quant, Result};

use super::driver::{Address, Memory};
use super::tiles::{BAND, tile_bytes};

/// f16 weights, or else the tiles of `tiles.rs`.
pub(crate) struct Matrix {
    memory: Memory,
    pub(super) form: Form,
}

/// A matrix has a row for each output and a column for each input.
#[derive(Debug, Clone, Copy)]
pub(super) struct Form {
    pub(super) rows: usize,
    pub(super) columns: usize,
    /// Whether each input's weights lie together, so that those of an input that is zero can be skipped.
    pub(super) by_input: bool,
    pub(super) quant: Option<Quant>,
}

impl Matrix {
    /// Its memory is not filled yet.
    pub(super) fn new(form: Form) -> Result<Self> {
        Ok(Self { memory: Memory::new(form.bytes())?, form })
    }

    pub(super) fn address(&self) -> Address {
        self.memory.address()
    }
}

impl Form {
    pub(super) fn bytes(self) -> usize {
        match self.quant {
            None => 2 * self.rows * self.columns,
            Some(quant) => self.rows.div_ceil(BAND) * self.blocks() * tile_bytes(quant),
        }
    }

    /// The tensor-core kernels take 128 bytes of each token's inputs in a step.
    pub(super) fn steps(self) -> usize {
        self.columns.div_ceil(BLOCK * self.step_blocks())
    }

    /// The blocks of each row, padded to whole steps.
    pub(super) fn blocks(self) -> usize {
        self.steps() * self.step_blocks()
    }

    /// The bytes that a step takes of that many rows, which for a quantised matrix are one band.
    pub(super) fn step_bytes(self, rows: usize) -> usize {
        match self.quant {
            None => 2 * BLOCK * rows,
            Some(quant) => self.step_blocks() * tile_bytes(quant),
        }
    }

    fn step_blocks(self) -> usize {
        if self.quant == Some(Quant::Fp8) { 2 } else { 1 }
    }

    /// `Format` in quant.cuh.
    pub(super) fn format_code(self) -> u32 {
        match self.quant {
            None => 0,
            Some(Quant::Int8) => 1,
            Some(Quant::Nf4) => 2,
            Some(Quant::Fp8) => 3,
        }
    }

    /// The lines and their length, for an f16 matrix.
    pub(super) fn stored_shape(self) -> [usize; 2] {
        if self.by_input { [self.columns, self.rows] } else { [self.rows, self.columns] }
    }
}
