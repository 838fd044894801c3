use skein_model::Result;
use skein_model::engine::Wkv6;

use super::decaying::{self, Decaying, Operands};
use crate::cuda::Cuda;
use crate::cuda::driver::Grid;
use crate::cuda::tables::Rows;

/// Of a block.
const CHANNELS: usize = 64;

pub(in crate::cuda) fn wkv6(cuda: &Cuda, wkv: &Wkv6<'_, Cuda>) -> Result<()> {
    let &Wkv6 { head_size, state, r, k, v, w, g, w0, bonus, norm_weight, norm_bias, output } = wkv;
    let operands = Operands { head_size, state, r, k, v, w, g, w0, vectors: [bonus, norm_weight, norm_bias], output };
    let (rows, count) = cuda.tables.all_rows();
    // Heads of 8 are too small for the tensor cores.
    if head_size == 8 {
        return token_by_token(cuda, &operands, rows, count);
    }
    if cuda.tables.singles.len > 0 {
        token_by_token(cuda, &operands, rows, cuda.tables.singles.len)?;
    }
    decaying::scan(cuda, "wkv6_prefill", &operands)
}

/// Runs the first `count` of the rows.
fn token_by_token(cuda: &Cuda, operands: &Operands<'_>, rows: Rows, count: usize) -> Result<()> {
    let head_size = operands.head_size;
    let grid = Grid { blocks: [operands.r.width / CHANNELS, count, 1], ..Grid::new(1, CHANNELS * head_size / 8) };
    let kernel = cuda.gpu.kernel(&format!("wkv6_{head_size}_{}", cuda.slots.wkv_dtype))?;
    cuda.stream.launch(kernel, grid, &Decaying::new(cuda, operands, rows))
}
