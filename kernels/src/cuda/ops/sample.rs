use skein_model::Result;
use skein_model::engine::{Buffer, Pass, head_windows};
use skein_model::sampling::Sampler;

use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Grid};
use crate::cuda::scratch::stride;
use crate::cuda::slots::Strided;
use crate::cuda::tables::{Entry, Table};

/// The most blocks that share a logit row.
const MAX_TEAM: usize = 8;

#[repr(C)]
pub(super) struct Sample {
    logit_rows: Address,
    logits: Address,
    tables: Address,
    samplers: Strided,
    vocab: u32,
    stride: u32,
    first_row: u32,
    spare_row: u32,
}

pub(in crate::cuda) fn sample(cuda: &Cuda, logits: Buffer) -> Result<()> {
    let parameter = Sample {
        logit_rows: cuda.tables.logit_rows.address,
        logits: cuda.scratch.address(logits),
        tables: cuda.tables.address(),
        samplers: cuda.slots.samplers(),
        vocab: logits.width as u32,
        stride: stride(logits) as u32,
        first_row: cuda.tables.first_logit_row as u32,
        spare_row: Sampler::spare_row(logits.width) as u32,
    };
    // A few logit rows would leave most of the card idle, so each gets a team of blocks.
    let logit_rows = cuda.tables.logit_rows.len;
    let card = cuda.gpu.abilities;
    let spare = if card.has_clusters() { 2 * card.multiprocessors / logit_rows } else { 1 };
    let team = 1 << spare.min(logits.width / 4096).clamp(1, MAX_TEAM).ilog2();
    let grid = Grid { blocks: [team, logit_rows, 1], cluster: team, ..Grid::new(1, if team > 1 { 512 } else { 1024 }) };
    cuda.stream.launch(cuda.gpu.kernel("sample")?, grid, &parameter)
}

/// Narrows the table of logit rows to each window in turn. Its padding counts, so that a graph serves its whole bucket.
pub(in crate::cuda) fn run_head(cuda: &mut Cuda, head: &Pass<'_, Cuda>) -> Result<()> {
    let whole = cuda.tables.logit_rows;
    let result = head_windows(whole.len).try_for_each(|window| {
        let address = whole.address + (window.start * size_of::<Entry>()) as u64;
        cuda.tables.logit_rows = Table { address, len: window.len() };
        cuda.tables.first_logit_row = window.start;
        head(cuda)
    });
    cuda.tables.logit_rows = whole;
    result
}
