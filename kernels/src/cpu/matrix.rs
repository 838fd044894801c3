//! Matrices, repacked at load so that a matmul reads memory in ascending sweeps.
//!
//! A panel is 64 outputs, and a tile is a panel's weights for 64 inputs, `[input, output]`. So sums run down the lanes
//! of a vector and need no shuffle, and an input that is zero has whole cache lines that can be skipped. Edges are
//! padded with zeros.
//!
//! A core multiplies int8 codes faster when it reads them from two distant places at once. So a dense panel of them is
//! *braided*: its even strands of 128 bytes come first, and then its odd ones. 16-bit weights gain nothing by that.

use bytes::BytesMut;
use rayon::prelude::*;
use skein_model::engine::MatrixUse;
use skein_model::quant::{BLOCK, Quantised};
use skein_model::{DType, Error, MatrixSource, Quant, Result, Tensor};

use super::simd::{Element, Vector};

/// The outputs of a panel, and the inputs of a tile.
pub(super) const TILE: usize = BLOCK;

/// The bytes of 32 outputs' int8 codes for four inputs, and of a tile's scales.
pub(super) const STRAND: usize = 2 * TILE;

/// A value for each input of a tile, or for each output of a panel.
pub(super) type Line = [f32; TILE];

/// It begins with a cache line.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(super) struct Aligned<T>(pub(super) T);

pub(crate) enum Matrix {
    /// Pieces as they were read, each with its first row. Of a mapped file, only the rows in use take memory.
    Table(Vec<(usize, Tensor)>),
    Packed(Packed),
}

pub(crate) struct Packed {
    pub(super) format: Format,
    /// Whether inputs that are zero are skipped.
    pub(super) is_sparse: bool,
    is_braided: bool,
    rows: usize,
    pub(super) columns: usize,
    tiles: BytesMut,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    Plain(DType),
    /// A tile's codes are followed by its 64 scales. Unless the matrix is sparse, codes lie `[input / 4, output, 4]`,
    /// for integer dot products. With nf4, each 64 codes share 32 bytes: the first half has the low bits.
    Quantised(Quant),
}

impl Matrix {
    pub(super) fn load(
        arena: &mut Arena,
        source: &MatrixSource<'_>,
        usage: MatrixUse,
        quant: Option<Quant>,
    ) -> Result<Self> {
        if usage == MatrixUse::Lookup {
            let pieces = source.pieces().map(|piece| piece.map(|(rows, piece)| (rows.start, piece)));
            return pieces.collect::<Result<_>>().map(Self::Table);
        }
        let mut packed = None;
        for piece in source.pieces() {
            let (rows, piece) = piece?;
            let format = quant.map_or(Format::Plain(piece.desc().dtype), Format::Quantised);
            let new = || Packed::new(arena, format, usage == MatrixUse::SparseInput, source.rows, source.columns);
            packed.get_or_insert_with(new).fill(rows.start, &piece)?;
        }
        packed.map(Self::Packed).ok_or_else(|| Error::Invalid("a matrix has no rows".into()))
    }

    pub(super) fn row(&self, row: usize) -> Option<Vec<f32>> {
        let Self::Table(pieces) = self else { return None };
        let (first, piece) = pieces.iter().rfind(|(first, _)| *first <= row)?;
        piece.rows(row - first..(row - first).checked_add(1)?).ok().map(|row| row.to_f32())
    }
}

impl Packed {
    pub(super) fn new(arena: &mut Arena, format: Format, is_sparse: bool, rows: usize, columns: usize) -> Self {
        let tiles = arena.take(rows.div_ceil(TILE) * columns.div_ceil(TILE) * format.tile_bytes());
        let is_braided = !is_sparse && format == Format::Quantised(Quant::Int8);
        Self { format, is_sparse, is_braided, rows, columns, tiles }
    }

    pub(super) fn panels(&self) -> impl Iterator<Item = &[u8]> {
        self.tiles.chunks(self.panel_bytes())
    }

    /// Packs the next rows, which may begin and end within a panel.
    pub(super) fn fill(&mut self, first_row: usize, piece: &Tensor) -> Result<()> {
        let Self { format, is_sparse, is_braided, rows: all_rows, columns, .. } = *self;
        let (panel_bytes, end_row) = (self.panel_bytes(), first_row + piece.desc().shape[0]);
        let panels = self.tiles.par_chunks_mut(panel_bytes).enumerate().take(end_row.div_ceil(TILE));
        panels.skip(first_row / TILE).try_for_each(|(index, panel)| {
            let (start, end) = (first_row.max(index * TILE), end_row.min((index + 1) * TILE));
            let rows = piece.rows(start - first_row..end - first_row)?;
            match format {
                Format::Quantised(quant) => pack_codes(panel, start % TILE, &quant.encode(&rows)?, is_sparse),
                Format::Plain(dtype) if dtype != rows.desc().dtype => {
                    return Err(Error::Invalid(format!("tensor {} began as {dtype}", rows.desc())));
                }
                Format::Plain(DType::F32) => pack::<4>(panel, start % TILE, rows.bytes(), columns),
                Format::Plain(_) => pack::<2>(panel, start % TILE, rows.bytes(), columns),
            }
            if is_braided && (end == all_rows || end.is_multiple_of(TILE)) {
                braid(panel);
            }
            Ok(())
        })
    }

    fn panel_bytes(&self) -> usize {
        self.columns.div_ceil(TILE) * self.format.tile_bytes()
    }
}

impl Format {
    /// Of 64 weights or codes.
    #[inline(always)]
    pub(super) fn line_bytes(self) -> usize {
        match self {
            Self::Plain(dtype) => TILE * dtype.size(),
            Self::Quantised(quant) => quant.block_bytes(),
        }
    }

    #[inline(always)]
    pub(super) fn tile_bytes(self) -> usize {
        TILE * (self.line_bytes() + if let Self::Quantised(_) = self { 2 } else { 0 })
    }
}

/// What each output's codes are multiplied by, from a tile's scales.
///
/// # Safety
/// The processor must have `V`'s instructions, and `stored` must point at [`STRAND`] bytes.
#[inline(always)]
pub(super) unsafe fn load_scales<V: Vector>(stored: *const u8) -> Aligned<Line> {
    let mut scales = Aligned([0.; TILE]);
    for at in (0..TILE).step_by(V::LANES) {
        // SAFETY: the caller vouches for `V` and `stored`, and a line is a whole number of vectors.
        unsafe {
            let scale = V::load(Element::F16, stored.add(2 * at));
            V::splat(0.).add_product(scale, V::splat(1. / 127.)).store(scales.0.as_mut_ptr().add(at));
        }
    }
    scales
}

fn braid(panel: &mut [u8]) {
    for (index, strand) in panel.to_vec().chunks(STRAND).enumerate() {
        let at = braided(panel.len(), index * STRAND);
        panel[at..][..STRAND].copy_from_slice(strand);
    }
}

/// Where braiding puts the strand that was at that offset of a panel.
#[inline(always)]
pub(super) fn braided(panel_bytes: usize, offset: usize) -> usize {
    let strand = offset / STRAND;
    STRAND * (strand % 2 * panel_bytes.div_ceil(2 * STRAND) + strand / 2)
}

fn pack<const SIZE: usize>(panel: &mut [u8], first_output: usize, rows: &[u8], columns: usize) {
    for (tile, first) in panel.as_chunks_mut::<SIZE>().0.chunks_mut(TILE * TILE).zip((0..).step_by(TILE)) {
        for (row, output) in rows.as_chunks::<SIZE>().0.chunks(columns).zip(first_output..TILE) {
            tile.as_chunks_mut::<TILE>()
                .0
                .iter_mut()
                .zip(&row[first..])
                .for_each(|(line, weight)| line[output] = *weight);
        }
    }
}

fn pack_codes(panel: &mut [u8], first_output: usize, rows: &Quantised, is_sparse: bool) {
    let (format, block_bytes) = (Format::Quantised(rows.quant), rows.quant.block_bytes());
    for (block, tile) in panel.chunks_mut(format.tile_bytes()).enumerate() {
        let (codes, scales) = tile.split_at_mut(TILE * block_bytes);
        for (row, output) in (0..rows.rows).zip(first_output..) {
            let index = row * rows.blocks() + block;
            scales[2 * output..][..2].copy_from_slice(&rows.scales[index].to_le_bytes());
            let from = &rows.codes[index * block_bytes..][..block_bytes];
            for input in 0..TILE {
                let at = if is_sparse { input * TILE + output } else { (input / 4 * TILE + output) * 4 + input % 4 };
                match rows.quant {
                    Quant::Int8 | Quant::Fp8 => codes[at] = from[input],
                    Quant::Nf4 => {
                        codes[at / 64 * 32 + at % 32] |= (from[input / 2] >> (input % 2 * 4) & 15) << (at % 64 / 32 * 4)
                    }
                }
            }
        }
    }
}

/// Zeroed memory for a stage's matrices, in huge pages where the system has them: with small ones, a sweep over the
/// weights waits for the page tables.
#[derive(Default)]
pub(super) struct Arena(BytesMut);

impl Arena {
    /// Pages that are never written take no memory.
    const CHUNK_BYTES: usize = 64 << 20;
    const PAGE_BYTES: usize = 2 << 20;

    fn take(&mut self, bytes: usize) -> BytesMut {
        if self.0.len() < bytes {
            let mut chunk = BytesMut::zeroed(bytes.max(Self::CHUNK_BYTES) + Self::PAGE_BYTES);
            self.0 = chunk.split_off(chunk.as_ptr().addr().wrapping_neg() % Self::PAGE_BYTES);
            // SAFETY: the range is ours, and this advice changes none of its contents.
            #[cfg(target_os = "linux")]
            unsafe {
                libc::madvise(self.0.as_mut_ptr().cast(), self.0.len(), libc::MADV_HUGEPAGE)
            };
        }
        self.0.split_to(bytes)
    }
}
