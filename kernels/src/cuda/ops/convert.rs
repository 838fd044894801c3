//! Moves matrices to the device piece by piece, and makes them f16 there.

use rayon::prelude::*;
use skein_model::{DType, MatrixSource, Result};

use crate::cuda::driver::{Address, Grid, Memory, Pinned, Stream};
use crate::cuda::{Gpu, Matrix};

pub(in crate::cuda) struct Uploader {
    host: Pinned,
    device: Memory,
}

#[repr(C)]
pub(super) struct Convert {
    piece: Address,
    matrix: Address,
    values: u32,
    columns: u32,
    first_row: u32,
    row_stride: u32,
    column_stride: u32,
    dtype: u32,
}

impl Uploader {
    pub(in crate::cuda) fn new() -> Result<Self> {
        Ok(Self { host: Pinned::new(MatrixSource::PIECE_BYTES)?, device: Memory::new(MatrixSource::PIECE_BYTES)? })
    }

    /// The device converts one piece while the host reads the next.
    pub(in crate::cuda) fn fill(
        &mut self,
        gpu: &Gpu,
        stream: &Stream,
        source: &MatrixSource<'_>,
        matrix: &Matrix,
    ) -> Result<()> {
        let MatrixSource { rows, columns, .. } = *source;
        for piece in source.pieces() {
            let (piece_rows, piece) = piece?;
            stream.drain()?;
            let staged = &mut self.host.bytes()[..piece.bytes().len()];
            staged
                .par_chunks_mut(1 << 20)
                .zip(piece.bytes().par_chunks(1 << 20))
                .for_each(|(to, from)| to.copy_from_slice(from));
            stream.copy(self.device.address(), self.host.address(), piece.bytes().len())?;

            let values = piece_rows.len() * columns;
            let parameter = Convert {
                piece: self.device.address(),
                matrix: matrix.address(),
                values: values as u32,
                columns: columns as u32,
                first_row: piece_rows.start as u32,
                row_stride: if matrix.form.by_input { 1 } else { columns as u32 },
                column_stride: if matrix.form.by_input { rows as u32 } else { 1 },
                dtype: match piece.desc().dtype {
                    DType::F32 => 0,
                    DType::F16 => 1,
                    DType::Bf16 => 2,
                },
            };
            stream.launch(gpu.kernel("convert")?, Grid::new(values.div_ceil(256), 256), &parameter)?;
        }
        Ok(())
    }
}
