//! A stage's weights on the device. Vectors share one buffer. Matrices fill pages one after the other, and are cut by
//! rows where a page ends. So no binding is too large, and the matmuls of one operation mostly share a dispatch.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;
use skein_model::engine::{MatrixUse, Plan};
use skein_model::quant::BLOCK;
use skein_model::{Error, MatrixSource, Quant, Result, Tensor};
use wgpu::Buffer;

use crate::Gpu;
use crate::scratch::offset;

/// A matrix is stored in bands of this many rows, the last one filled with zeros.
pub(crate) const BAND: usize = 32;
/// sparse.wgsl keeps a bit for each input.
pub(crate) const MAX_SPARSE_INPUTS: usize = 32_768;
/// A dispatch has up to eight pieces and a group for each eight rows, within 65,535 groups.
const MAX_PIECE_ROWS: usize = 32_768;
/// Larger allocations fail sooner, and would save few dispatches.
const MAX_PAGE_BYTES: usize = 1 << 30;

pub(crate) struct Weights {
    pub(crate) vectors: Buffer,
    vectors_end: u64,
    page: Option<Buffer>,
    page_end: u64,
    /// The bytes of the matrices that are still to come.
    expected: usize,
}

pub(crate) struct Matrix {
    pub(crate) rows: usize,
    pub(crate) format: Format,
    /// The size of a row.
    pub(crate) stride: u32,
    pub(crate) pieces: Vec<Piece>,
}

pub(crate) struct Piece {
    pub(crate) page: Buffer,
    pub(crate) start: u32,
    pub(crate) rows: Range<usize>,
}

/// How a band lies in memory. matmul.wgsl reads each.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Format {
    /// f16 `[row, input]`.
    Plain,
    /// f16 `[input, row]`, so that the weights of an input that is zero can be skipped.
    Transposed,
    /// For each row, its codes and then its scales.
    Quantised(Quant),
}

impl Weights {
    pub(crate) fn new(gpu: &Gpu, plan: &Plan) -> Result<Self> {
        // A layer may load four vectors of its own making, and the head one.
        let (mut vector_values, mut expected) = ((4 * plan.layers().len() + 1) * plan.shape().width, 0);
        for (name, axes) in plan.shape().tensors(plan.layers()) {
            let format = plan.quant().and_then(|quant| quant.of(&name)).map_or(Format::Plain, Format::Quantised);
            match axes[..] {
                [rows, columns] => expected += rows.next_multiple_of(BAND) * format.row_bytes(columns),
                _ => vector_values += axes[0],
            }
        }
        let vector_bytes = 4 * vector_values;
        gpu.check_binding("a stage's vectors", vector_bytes)?;
        Ok(Self { vectors: gpu.storage("vectors", vector_bytes), vectors_end: 0, page: None, page_end: 0, expected })
    }

    /// Gives the vector's start.
    pub(crate) fn load_vector(&mut self, gpu: &Gpu, values: &[f32]) -> u32 {
        let start = self.vectors_end;
        gpu.queue.write_buffer(&self.vectors, start, bytemuck::cast_slice(values));
        self.vectors_end += size_of_val(values) as u64;
        (start / 16) as u32
    }

    /// `wait` is called after each upload, to bound the memory that is on its way.
    pub(crate) fn load_matrix(
        &mut self,
        gpu: &Gpu,
        source: &MatrixSource<'_>,
        format: Format,
        mut wait: impl FnMut() -> Result<()>,
    ) -> Result<Matrix> {
        let row_bytes = format.row_bytes(source.columns);
        gpu.check_binding("a few rows of a matrix", BAND * row_bytes)?;
        let mut matrix = Matrix { rows: source.rows, format, stride: (row_bytes / 16) as u32, pieces: Vec::new() };
        self.allocate(gpu, &mut matrix);

        // Rows wait in `bytes` until their band is whole.
        let (mut bytes, mut first_row) = (Vec::new(), 0);
        for read in source.pieces() {
            let (rows, tensor) = read?;
            let (filled, is_last) = (bytes.len(), rows.end == source.rows);
            let end = if is_last { rows.end.next_multiple_of(BAND) } else { rows.end };
            bytes.resize((end - first_row) * row_bytes, 0);
            format.encode(&tensor, &mut bytes[filled..][..rows.len() * row_bytes])?;

            let whole = first_row..end / BAND * BAND;
            if format == Format::Transposed {
                bytes.par_chunks_exact_mut(BAND * row_bytes).for_each(transpose_band);
            }
            matrix.write(gpu, whole.clone(), &bytes);
            bytes.drain(..whole.len() * row_bytes);
            first_row = whole.end;
            wait()?;
        }
        Ok(matrix)
    }

    fn allocate(&mut self, gpu: &Gpu, matrix: &mut Matrix) {
        let (band_bytes, mut first) = (BAND * offset(matrix.stride) as usize, 0);
        while first < matrix.rows {
            let page = self.page.take().filter(|page| self.page_end + band_bytes as u64 <= page.size());
            let page = self.page.insert(page.unwrap_or_else(|| {
                self.page_end = 0;
                let bytes = self.expected.min(MAX_PAGE_BYTES).max((matrix.rows - first).div_ceil(BAND) * band_bytes);
                gpu.storage("matrices", bytes.min(gpu.features.binding_limit))
            }));
            let room = (page.size() - self.page_end) as usize / band_bytes * BAND;
            let rows = first..matrix.rows.min(first + room.min(MAX_PIECE_ROWS));
            let bytes = rows.len().div_ceil(BAND) * band_bytes;
            first = rows.end;
            matrix.pieces.push(Piece { page: page.clone(), start: (self.page_end / 16) as u32, rows });
            self.page_end += bytes as u64;
            self.expected = self.expected.saturating_sub(bytes);
        }
    }
}

impl Matrix {
    /// Its pieces, with those of more than `most` rows cut up. That must be a multiple of [`BAND`].
    pub(crate) fn pieces_of(&self, most: usize) -> impl Iterator<Item = Piece> {
        self.pieces.iter().flat_map(move |Piece { page, start, rows }| {
            rows.clone().step_by(most).map(move |first| Piece {
                page: page.clone(),
                start: start + (first - rows.start) as u32 * self.stride,
                rows: first..rows.end.min(first + most),
            })
        })
    }

    /// Uploads whole bands, to the pieces that hold them.
    fn write(&self, gpu: &Gpu, rows: Range<usize>, bytes: &[u8]) {
        let row_bytes = offset(self.stride) as usize;
        for piece in &self.pieces {
            let (first, end) = (rows.start.max(piece.rows.start), rows.end.min(piece.rows.end.next_multiple_of(BAND)));
            if first < end {
                let at = offset(piece.start) + ((first - piece.rows.start) * row_bytes) as u64;
                let own = &bytes[(first - rows.start) * row_bytes..(end - rows.start) * row_bytes];
                gpu.queue.write_buffer(&piece.page, at, own);
            }
        }
    }
}

impl Format {
    pub(crate) fn new(usage: MatrixUse, quant: Option<Quant>, columns: usize) -> Self {
        match quant {
            Some(quant) => Self::Quantised(quant),
            None if usage == MatrixUse::SparseInput && columns <= MAX_SPARSE_INPUTS => Self::Transposed,
            None => Self::Plain,
        }
    }

    fn row_bytes(self, columns: usize) -> usize {
        match self {
            Self::Quantised(quant) => quant.bytes(1, columns).next_multiple_of(16),
            _ => 2 * columns,
        }
    }

    /// Fills `bytes` with the tensor's rows, not yet transposed.
    fn encode(self, tensor: &Tensor, bytes: &mut [u8]) -> Result<()> {
        let columns = tensor.desc().shape[1];
        let rows = bytes.par_chunks_mut(self.row_bytes(columns)).enumerate().with_min_len(BAND);
        let Self::Quantised(quant) = self else {
            return rows.try_for_each(|(row, bytes)| {
                let mut values = tensor.rows(row..row + 1)?.to_f32();
                // A weight beyond f16 saturates, but one that is not finite must show.
                values.iter_mut().for_each(|x| *x = if x.is_finite() { x.clamp(-65_504., 65_504.) } else { *x });
                let mut halves = vec![f16::ZERO; columns];
                halves.convert_from_f32_slice(&values);
                bytes.copy_from_slice(bytemuck::cast_slice(&halves));
                Ok::<_, Error>(())
            });
        };
        let (encoded, blocks) = (quant.encode(tensor)?, columns.div_ceil(BLOCK));
        rows.for_each(|(row, bytes)| {
            let (codes, scales) = bytes.split_at_mut(blocks * quant.block_bytes());
            codes.copy_from_slice(&encoded.codes[row * codes.len()..][..codes.len()]);
            scales[..2 * blocks].copy_from_slice(bytemuck::cast_slice(&encoded.scales[row * blocks..][..blocks]));
        });
        Ok(())
    }
}

fn transpose_band(band: &mut [u8]) {
    let (band, _) = band.as_chunks_mut::<2>();
    let (rows, columns) = (band.to_vec(), band.len() / BAND);
    for (column, weights) in band.chunks_mut(BAND).enumerate() {
        weights.iter_mut().enumerate().for_each(|(row, weight)| *weight = rows[row * columns + column]);
    }
}
