use skein_model::{Quant, Result};

use super::multiply::{self, MAX_MATMULS, Target, kernel_for};
use crate::cuda::driver::{Address, Grid};
use crate::cuda::{Cuda, Matrix};

const WARPS: usize = 8;
/// The loads that a warp has in flight.
const LOADS: usize = 8;
/// The loads that a warp of matvec_one.cu holds. It never loads again.
const HELD_LOADS: usize = 2 * LOADS;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Matmul {
    matrix: Address,
    input: Address,
    target: Target,
    k: u32,
    slices: u32,
    slice_length: u32,
    first_block: u32,
}

#[repr(C)]
#[derive(Default)]
struct Matvec {
    matmuls: [Matmul; MAX_MATMULS],
    count: u32,
    tokens: u32,
    formats: [u32; MAX_MATMULS],
}

/// Those matrices that are quantised have one format. If none is, there are at most 16 tokens.
pub(super) fn launch(cuda: &Cuda, matmuls: &[multiply::Matmul<'_>], tokens: usize) -> Result<()> {
    let mut parameter = Matvec { count: matmuls.len() as u32, tokens: tokens as u32, ..Default::default() };
    let can_hold = |matmul: &multiply::Matmul<'_>| {
        let (k, (_, load)) = (matmul.matrix.columns, format_of(matmul.matrix));
        k <= WARPS * HELD_LOADS * load && k.is_multiple_of(load)
    };
    let is_held = cuda.gpu.is_hopper && tokens == 1 && matmuls.iter().all(can_hold);
    let (loads, mut blocks) = (if is_held { HELD_LOADS } else { LOADS }, 0);
    for (index, matmul) in matmuls.iter().enumerate() {
        let (k, (format, load)) = (matmul.matrix.columns, format_of(matmul.matrix));
        parameter.formats[index] = format;
        let slices = k.div_ceil(loads * load).next_power_of_two().min(WARPS);
        parameter.matmuls[index] = Matmul {
            matrix: matmul.matrix.address(),
            input: cuda.scratch.address(matmul.input),
            target: Target::new(cuda, matmul),
            k: k as u32,
            slices: slices as u32,
            slice_length: k.div_ceil(slices).next_multiple_of(load) as u32,
            first_block: blocks as u32,
        };
        blocks += matmul.matrix.rows.div_ceil(8 * WARPS / slices);
    }
    let (tile, quant) = (if tokens <= 8 { 8 } else { 16 }, matmuls.iter().find_map(|matmul| matmul.matrix.quant));
    let grid = Grid { blocks: [blocks, tokens.div_ceil(tile), 1], ..Grid::new(1, 32 * WARPS) };
    let name = if is_held { "matvec_one" } else { &format!("matvec_{tile}") };
    cuda.stream.launch(kernel_for(cuda, name, quant)?, grid, &parameter)
}

/// `Format` in quant.cuh, and the weights of a row in one load.
fn format_of(matrix: &Matrix) -> (u32, usize) {
    match matrix.quant {
        None => (0, 32),
        Some(Quant::Int8) => (1, 64),
        Some(Quant::Nf4) => (2, 128),
    }
}
