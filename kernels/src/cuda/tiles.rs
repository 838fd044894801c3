//! Lays a quantised matrix out in the tiles that `ops/quant.cuh` describes.
//!
//! The host quantises, so that every back end gets the same codes.

use rayon::prelude::*;
use skein_model::quant::{BLOCK, Quantised};
use skein_model::{Quant, Result, Tensor};

use super::driver::Stream;
use super::matrix::{Form, Matrix};

/// The rows of a tile.
pub(super) const BAND: usize = 128;

pub(super) fn tile_bytes(quant: Quant) -> usize {
    BAND * (quant.block_bytes() + 2)
}

/// Fills a matrix from pieces that lie one below the other. They need not end where bands do.
pub(super) fn upload(
    stream: &Stream,
    matrix: &Matrix,
    quant: Quant,
    pieces: impl Iterator<Item = Result<Tensor>>,
) -> Result<()> {
    let form = matrix.form;
    let mut waiting = Quantised { quant, rows: 0, columns: form.columns, codes: Vec::new(), scales: Vec::new() };
    let (mut address, mut rows_left) = (matrix.address(), form.rows);
    for piece in pieces {
        let piece = quant.encode(&piece?)?;
        rows_left -= piece.rows;
        waiting.rows += piece.rows;
        waiting.codes.extend(piece.codes);
        waiting.scales.extend(piece.scales);

        let rows = if rows_left == 0 { waiting.rows } else { waiting.rows / BAND * BAND };
        let tiles = lay_out(&waiting, rows, form);
        stream.upload(address, &tiles)?;
        address += tiles.len() as u64;

        let blocks = rows * waiting.blocks();
        waiting.rows -= rows;
        waiting.codes.drain(..blocks * quant.block_bytes());
        waiting.scales.drain(..blocks);
    }
    Ok(())
}

/// The tiles of the first `rows` rows. Padding has a scale of zero.
fn lay_out(matrix: &Quantised, rows: usize, form: Form) -> Vec<u8> {
    let (quant, block_bytes) = (matrix.quant, matrix.quant.block_bytes());
    // The kernels turn a byte into f16 most quickly if it has no sign.
    let bias = if quant == Quant::Int8 { 128 } else { 0 };
    let places: Vec<u16> = (0..BAND * block_bytes).map(|at| place(form, at / block_bytes, at % block_bytes)).collect();

    let mut tiles = vec![0; rows.div_ceil(BAND) * form.blocks() * tile_bytes(quant)];
    tiles.par_chunks_mut(tile_bytes(quant)).enumerate().for_each(|(index, tile)| {
        let (first_row, block) = (index / form.blocks() * BAND, index % form.blocks());
        if block >= matrix.blocks() {
            return;
        }
        let (codes, scales) = tile.split_at_mut(BAND * block_bytes);
        for (within, row) in (first_row..rows.min(first_row + BAND)).enumerate() {
            let stored = row * matrix.blocks() + block;
            let bytes = &matrix.codes[stored * block_bytes..][..block_bytes];
            for (&byte, &place) in bytes.iter().zip(&places[within * block_bytes..]) {
                codes[usize::from(place)] = byte ^ bias;
            }
            scales[2 * within..][..2].copy_from_slice(&matrix.scales[stored].to_le_bytes());
        }
    });
    tiles
}

/// Where in a tile that byte of that row's block belongs.
fn place(form: Form, row: usize, byte: usize) -> u16 {
    // A lane's word is two neighbouring lines. With nf4 those are pairs of inputs, which the tensor cores want 8 apart.
    let (lines, line) = match form.quant {
        Some(Quant::Nf4) => (BLOCK / 2, byte / 8 * 8 + byte % 4 * 2 + byte % 8 / 4),
        _ => (BLOCK, byte),
    };
    let pair = row / 2;
    let cell = if form.by_input {
        64 * line + 8 * ((pair / 8) ^ (line % 8)) + pair % 8
    } else {
        8 * (pair / 8 * lines + line / 8 * 8 + pair % 8) + line % 8
    };
    (2 * cell + row % 2) as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_has_a_place_of_its_own() {
        for quant in [Quant::Int8, Quant::Nf4, Quant::Fp8] {
            for by_input in [false, true] {
                let form = Form { rows: BAND, columns: BLOCK, by_input, quant: Some(quant) };
                let bytes = quant.block_bytes();
                let mut places: Vec<_> = (0..BAND * bytes).map(|at| place(form, at / bytes, at % bytes)).collect();
                places.sort_unstable();
                assert!(places.into_iter().map(usize::from).eq(0..BAND * bytes), "{form:?}");
            }
        }
    }
}
