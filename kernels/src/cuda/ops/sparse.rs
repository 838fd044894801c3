use skein_model::Result;

use super::multiply::Matmul;
use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Grid};
use crate::cuda::matrix::Form;
use crate::cuda::tiles::BAND;

/// The inputs that a block looks at in one round.
const BLOCK_SPAN: usize = 8 * 256;
/// The next norm has to add them up.
const MAX_PARTS: usize = 8;

#[repr(C)]
pub(super) struct Sparse {
    matrix: Address,
    input: Address,
    parts: Address,
    k: u32,
    rows: u32,
    blocks: u32,
}

/// The matmul's output must take that many partial sums, and have no activation.
pub(super) fn launch(cuda: &Cuda, matmul: &Matmul<'_>, tokens: usize, parts: usize) -> Result<()> {
    let form = matmul.matrix.form;
    let parameter = Sparse {
        matrix: matmul.matrix.address(),
        input: cuda.scratch.address(matmul.input),
        parts: cuda.scratch.address(matmul.output),
        k: form.columns as u32,
        rows: form.rows as u32,
        blocks: form.blocks() as u32,
    };
    let block_rows = if form.quant.is_none() { 64 } else { BAND };
    let grid = Grid { blocks: [form.rows.div_ceil(block_rows), parts, tokens], ..Grid::new(1, 256) };
    cuda.stream.launch(cuda.gpu.kernel_for("sparse", form.quant)?, grid, &parameter)
}

/// How many parts suit a matrix.
pub(super) fn parts(form: Form) -> usize {
    form.columns.div_ceil(BLOCK_SPAN).min(MAX_PARTS)
}
