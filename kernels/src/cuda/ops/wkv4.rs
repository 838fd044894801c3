use skein_model::Result;
use skein_model::engine;

use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Grid};
use crate::cuda::slots::Strided;
use crate::cuda::tables::Rows;

/// It divides the width.
const THREADS: usize = 64;

#[repr(C)]
pub(super) struct Wkv4 {
    rows: Rows,
    state: [Strided; 3],
    inputs: [Address; 3],
    w0: Address,
    bonus: Address,
    output: Address,
    width: u64,
}

pub(in crate::cuda) fn wkv4(cuda: &Cuda, wkv: &engine::Wkv4<'_, Cuda>) -> Result<()> {
    let (rows, count) = cuda.tables.all_rows();
    let parameter = Wkv4 {
        rows,
        state: wkv.state.map(|field| cuda.slots.field(field)),
        inputs: [wkv.r, wkv.k, wkv.v].map(|buffer| cuda.scratch.address(buffer)),
        w0: wkv.w0.address(),
        bonus: wkv.bonus.address(),
        output: cuda.scratch.address(wkv.output),
        width: wkv.r.width as u64,
    };
    let grid = Grid { blocks: [wkv.r.width / THREADS, count, 1], ..Grid::new(1, THREADS) };
    cuda.stream.launch(cuda.gpu.kernel("wkv4")?, grid, &parameter)
}
