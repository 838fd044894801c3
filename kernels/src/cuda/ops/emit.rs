use skein_model::Result;
use skein_model::engine::Buffer;

use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Grid};
use crate::cuda::scratch::stride;
use crate::cuda::slots::Strided;

const MAX_TEAM: usize = 8;

#[repr(C)]
struct Emit {
    logit_rows: Address,
    logits: Address,
    tables: Address,
    samplers: Strided,
    vocab: u32,
    stride: u32,
}

pub(in crate::cuda) fn emit(cuda: &Cuda, logits: Buffer) -> Result<()> {
    let parameter = Emit {
        logit_rows: cuda.tables.logit_rows.address,
        logits: cuda.scratch.address(logits),
        tables: cuda.tables.address(),
        samplers: cuda.slots.samplers(),
        vocab: logits.width as u32,
        stride: stride(logits) as u32,
    };
    // A few logit rows would leave most of the card idle, so each gets a team of blocks.
    let logit_rows = cuda.tables.logit_rows.len;
    let spare = if cuda.gpu.is_hopper { 2 * cuda.gpu.multiprocessors / logit_rows } else { 1 };
    let team = 1 << spare.min(logits.width / 4096).clamp(1, MAX_TEAM).ilog2();
    let grid = Grid { blocks: [team, logit_rows, 1], cluster: team, ..Grid::new(1, if team > 1 { 512 } else { 1024 }) };
    cuda.stream.launch(cuda.gpu.kernel("emit")?, grid, &parameter)
}
