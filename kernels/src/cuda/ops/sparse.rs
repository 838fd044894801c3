use skein_model::Result;

use super::multiply::Product;
use crate::cuda::driver::{Address, Grid};
use crate::cuda::read_ahead::Ahead;
use crate::cuda::{Cuda, tune};

/// The inputs that a block looks at in one round.
const BLOCK_SPAN: usize = 8 * 256;

#[repr(C)]
struct Sparse {
    matrix: Address,
    input: Address,
    parts: Address,
    ahead: Ahead,
    k: u32,
    columns: u32,
}

/// The product's output must take partial sums, and have no activation.
pub(super) fn launch(cuda: &Cuda, &Product { matrix, input, output, .. }: &Product<'_>, tokens: usize) -> Result<()> {
    let parts =
        matrix.columns.div_ceil(BLOCK_SPAN).min(cuda.scratch.max_parts(output, tokens)).min(tune::get("sparts", 8));
    cuda.scratch.parts(output).set(parts);
    let parameter = Sparse {
        matrix: matrix.address(),
        input: cuda.scratch.address(input),
        parts: cuda.scratch.address(output),
        ahead: cuda.read_ahead.take(tune::get("a4", 0) << 20),
        k: matrix.columns as u32,
        columns: matrix.rows as u32,
    };
    let grid = Grid { blocks: [matrix.rows.div_ceil(64), parts, tokens], ..Grid::new(1, 256) };
    cuda.stream.launch(cuda.gpu.kernel("sparse")?, grid, &parameter)
}
