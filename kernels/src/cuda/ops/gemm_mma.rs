use skein_model::Result;

use super::choice::{Group, Tiling};
use super::multiply::{self, MAX_MATMULS, Target};
use super::quantise::Operand;
use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Grid};

// These mirror gemm_mma.cu.
const THREADS: usize = 256;
const RING_BYTES: usize = 98 << 10;
const MAX_STAGES: usize = 10;

/// A block with a larger ring than this has enough loads under way to keep a multiprocessor busy.
const BUSY_RING_BYTES: usize = 90 << 10;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Matmul {
    matrix: Address,
    input: Address,
    token_scales: Address,
    target: Target,
    format: u32,
    by_input: u32,
    input_width: u32,
    first_block: u32,
}

#[repr(C)]
#[derive(Default)]
pub(super) struct GemmMma {
    matmuls: [Matmul; MAX_MATMULS],
    count: u32,
    tokens: u32,
}

pub(super) fn launch(
    cuda: &Cuda,
    matmuls: &[multiply::Matmul<'_>],
    inputs: &[Operand],
    group: &Group,
    tiling: Tiling,
) -> Result<()> {
    let mut parameter = GemmMma { count: matmuls.len() as u32, tokens: group.tokens as u32, ..Default::default() };
    let max_stages = if cuda.gpu.abilities.has_async_copies() { MAX_STAGES } else { 1 };
    let (mut blocks, mut shared_bytes) = (0, 0);
    for (index, (matmul, input)) in matmuls.iter().zip(inputs).enumerate() {
        let form = matmul.matrix.form;
        parameter.matmuls[index] = Matmul {
            matrix: matmul.matrix.address(),
            input: input.address,
            token_scales: input.scales,
            target: Target::new(cuda, matmul),
            format: form.format_code(),
            by_input: form.by_input.into(),
            input_width: input.width as u32,
            first_block: blocks as u32,
        };
        blocks += form.rows.div_ceil(tiling.rows);

        // A short matmul never reaches the later stages, and leaves their memory to other blocks.
        let stage_bytes = 128 * tiling.tokens + form.step_bytes(tiling.rows);
        let stages = (RING_BYTES / stage_bytes).min(max_stages).min(form.steps().div_ceil(tiling.parts));
        shared_bytes = shared_bytes.max(stages * stage_bytes);
    }
    // Blocks that start early go wherever there is room, two to a multiprocessor while others get none. So if there are
    // multiprocessors for all, each block asks for too much memory to share one. Only cards like the B200 have such room.
    let card = cuda.gpu.abilities;
    if card.overlaps_launches() && shared_bytes > BUSY_RING_BYTES && group.blocks(tiling) <= card.multiprocessors {
        shared_bytes = shared_bytes.max(card.shared_bytes / 2 + 1024);
    }
    let name = format!("gemm_mma_{}", tiling.tokens);
    let blocks = [group.tokens.div_ceil(tiling.tokens), blocks, tiling.parts];
    let grid = Grid { blocks, shared_bytes, ..Grid::new(1, THREADS) };
    cuda.stream.launch(cuda.gpu.kernel_for(&name, group.quant())?, grid, &parameter)
}
