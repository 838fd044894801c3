use skein_model::Result;

use super::multiply::{Matmul, kernel_for};
use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Grid};

/// The inputs that a block looks at in one round.
const BLOCK_SPAN: usize = 8 * 256;
/// The next norm has to add them up.
const MAX_PARTS: usize = 8;

#[repr(C)]
struct Sparse {
    matrix: Address,
    input: Address,
    parts: Address,
    k: u32,
    columns: u32,
}

/// The matmul's output must take partial sums, and have no activation.
pub(super) fn launch(cuda: &Cuda, &Matmul { matrix, input, output, .. }: &Matmul<'_>, tokens: usize) -> Result<()> {
    let parts = matrix.columns.div_ceil(BLOCK_SPAN).min(cuda.scratch.max_parts(output, tokens)).min(MAX_PARTS);
    cuda.scratch.parts(output).set(parts);
    let parameter = Sparse {
        matrix: matrix.address(),
        input: cuda.scratch.address(input),
        parts: cuda.scratch.address(output),
        k: matrix.columns as u32,
        columns: matrix.rows as u32,
    };
    let grid = Grid { blocks: [matrix.rows.div_ceil(64), parts, tokens], ..Grid::new(1, 256) };
    cuda.stream.launch(kernel_for(cuda, "sparse", matrix.quant)?, grid, &parameter)
}
