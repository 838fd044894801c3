use skein_model::Result;
use skein_model::engine;

use super::decaying::{self, Operands};
use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Grid, Memory};
use crate::cuda::slots::Strided;
use crate::cuda::tables::Rows;

/// Of a block.
const CHANNELS: usize = 64;

#[repr(C)]
pub(super) struct Wkv6 {
    rows: Rows,
    state: Strided,
    inputs: [Address; 5],
    vectors: [Address; 4],
    output: Address,
    width: u64,
}

pub(in crate::cuda) fn wkv6(cuda: &Cuda, wkv: &engine::Wkv6<'_, Cuda>) -> Result<()> {
    let &engine::Wkv6 { head_size, state, r, k, v, w, g, w0, bonus, norm_weight, norm_bias, output } = wkv;
    let (rows, count) = cuda.tables.all_rows();
    // Heads of 8 are too small for the tensor cores.
    if head_size == 8 {
        return token_by_token(cuda, wkv, rows, count);
    }
    if cuda.tables.singles.len > 0 {
        token_by_token(cuda, wkv, rows, cuda.tables.singles.len)?;
    }
    let vectors = [bonus, norm_weight, norm_bias];
    decaying::scan(cuda, "wkv6_prefill", &Operands { head_size, state, r, k, v, w, g, w0, vectors, output })
}

/// Runs the first `count` of the rows.
fn token_by_token(cuda: &Cuda, wkv: &engine::Wkv6<'_, Cuda>, rows: Rows, count: usize) -> Result<()> {
    let inputs = [Some(wkv.r), Some(wkv.k), Some(wkv.v), wkv.w, wkv.g];
    let parameter = Wkv6 {
        rows,
        state: cuda.slots.field(wkv.state),
        inputs: inputs.map(|buffer| buffer.map_or(0, |buffer| cuda.scratch.address(buffer))),
        vectors: [wkv.w0, wkv.bonus, wkv.norm_weight, wkv.norm_bias].map(Memory::address),
        output: cuda.scratch.address(wkv.output),
        width: wkv.r.width as u64,
    };
    let grid = Grid { blocks: [wkv.r.width / CHANNELS, count, 1], ..Grid::new(1, CHANNELS * wkv.head_size / 8) };
    cuda.stream.launch(cuda.gpu.kernel(&format!("wkv6_{}_{}", wkv.head_size, cuda.slots.wkv_dtype))?, grid, &parameter)
}
