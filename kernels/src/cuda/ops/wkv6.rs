use skein_model::Result;
use skein_model::engine;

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
    let (rows, count) = cuda.tables.all_rows();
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
