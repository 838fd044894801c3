use skein_model::Result;

use super::multiply::{Product, kernel_for};
use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Grid};

/// The inputs that a block looks at in one round.
const BLOCK_SPAN: usize = 8 * 256;
/// The next norm has to add them up.
const MAX_PARTS: usize = 8;
/// About what memory can deliver before the next product starts.
const READ_AHEAD_BYTES: usize = 6 << 20;

#[repr(C)]
struct Sparse {
    matrix: Address,
    input: Address,
    parts: Address,
    upcoming: Address,
    upcoming_bytes: u32,
    k: u32,
    columns: u32,
}

/// The product's output must take partial sums, and have no activation.
pub(super) fn launch(cuda: &Cuda, &Product { matrix, input, output, .. }: &Product<'_>, tokens: usize) -> Result<()> {
    let parts = matrix.columns.div_ceil(BLOCK_SPAN).min(cuda.scratch.max_parts(output, tokens)).min(MAX_PARTS);
    cuda.scratch.parts(output).set(parts);
    // The next product loads the start of its first matrix early by itself, so take the one after that.
    let (upcoming, bytes) = cuda.multiplier.loaded_after(matrix, 2).unwrap_or_default();
    let parameter = Sparse {
        matrix: matrix.address(),
        input: cuda.scratch.address(input),
        parts: cuda.scratch.address(output),
        upcoming,
        upcoming_bytes: bytes.min(READ_AHEAD_BYTES) as u32,
        k: matrix.columns as u32,
        columns: matrix.rows as u32,
    };
    let grid = Grid { blocks: [matrix.rows.div_ceil(64), parts, tokens], ..Grid::new(1, 256) };
    cuda.stream.launch(kernel_for(cuda, "sparse", matrix.quant)?, grid, &parameter)
}
