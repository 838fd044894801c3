//! A matrix in device memory.

use half::f16;
use rayon::prelude::*;
use skein_model::engine::MatrixUse;
use skein_model::quant::{BLOCK, Quantised};
use skein_model::{MatrixSource, Quant, Result};

use super::driver::{Address, Memory, Stream};

/// A row for each output and a column for each input: f16 weights, or else codes and then their scales.
pub(crate) struct Matrix {
    address: Address,
    _owned: Option<Memory>,
    pub(super) rows: usize,
    pub(super) columns: usize,
    /// Stored transposed, scales too, so that the weights of an input that is zero can be skipped.
    pub(super) by_input: bool,
    pub(super) quant: Option<Quant>,
}

impl Matrix {
    /// Its memory is not filled yet.
    pub(super) fn new(
        &MatrixSource { rows, columns, .. }: &MatrixSource<'_>,
        usage: MatrixUse,
        quant: Option<Quant>,
    ) -> Result<Self> {
        let matrix = Self { address: 0, _owned: None, rows, columns, by_input: usage == MatrixUse::SparseInput, quant };
        Memory::new(matrix.bytes()).map(|memory| Self { address: memory.address(), _owned: Some(memory), ..matrix })
    }

    /// The same matrix in f16, in memory that another owns.
    pub(super) fn plain_at(&self, address: Address) -> Self {
        Self { address, _owned: None, quant: None, ..*self }
    }

    pub(super) fn address(&self) -> Address {
        self.address
    }

    fn bytes(&self) -> usize {
        self.quant.map_or(2 * self.rows * self.columns, |quant| quant.bytes(self.rows, self.columns))
    }

    /// Where a quantised matrix's codes end.
    pub(super) fn scales(&self) -> Address {
        self.address + (self.bytes() - 2 * self.rows * self.columns.div_ceil(BLOCK)) as u64
    }

    pub(super) fn stored_shape(&self) -> [usize; 2] {
        if self.by_input { [self.columns, self.rows] } else { [self.rows, self.columns] }
    }

    /// Quantises on the host, so that every back end gets the same codes.
    pub(super) fn quantise(&self, stream: &Stream, source: &MatrixSource<'_>, quant: Quant) -> Result<()> {
        let (mut pieces, blocks) = (Vec::new(), self.columns.div_ceil(BLOCK));
        for piece in source.pieces() {
            let (rows, piece) = piece?;
            let piece = quant.encode(&piece)?;
            if self.by_input {
                pieces.push(piece);
            } else {
                stream.upload(self.address + (rows.start * blocks * quant.block_bytes()) as u64, &piece.codes)?;
                stream.upload(self.scales() + (2 * rows.start * blocks) as u64, &piece.scales)?;
            }
        }
        if self.by_input {
            let (codes, scales) = transpose(&pieces, quant, self.rows, blocks);
            stream.upload(self.address, &codes)?;
            stream.upload(self.scales(), &scales)?;
        }
        Ok(())
    }
}

/// The codes `[input, row]` and the scales `[block, row]` of pieces that lie one below the other.
fn transpose(pieces: &[Quantised], quant: Quant, rows: usize, blocks: usize) -> (Vec<u8>, Vec<f16>) {
    let (mut codes, mut scales) = (vec![0; blocks * rows * quant.block_bytes()], vec![f16::ZERO; blocks * rows]);
    let by_block = codes.par_chunks_mut(rows * quant.block_bytes()).zip(scales.par_chunks_mut(rows));
    by_block.enumerate().for_each(|(block, (codes, scales))| {
        for (row, (piece, within)) in
            pieces.iter().flat_map(|piece| (0..piece.rows).map(move |row| (piece, row))).enumerate()
        {
            scales[row] = piece.scales[within * blocks + block];
            for input in 0..BLOCK {
                let (code, at) = (piece.code(within, block * BLOCK + input), input * rows + row);
                match quant {
                    Quant::Int8 => codes[at] = code,
                    Quant::Nf4 => codes[at / 2] |= code << (at % 2 * 4),
                }
            }
        }
    });
    (codes, scales)
}
