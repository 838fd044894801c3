use skein_model::quant::BLOCK;
use skein_model::{Quant, Result};

use super::choice::Group;
use super::multiply::{self, MAX_MATMULS, Target};
use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Grid};
use crate::cuda::matrix::Form;

const WARPS: usize = 8;
/// The inputs whose f16 weights a warp of matvec_one.cu holds. It never loads again.
const HELD_INPUTS: usize = 512;
/// The inputs of one load of f16 weights.
const F16_LOAD: usize = 32;
/// A quantised matmul stages its inputs. With what else the kernel has, this is what a block gets without asking.
const MAX_STAGED_BYTES: usize = 44 << 10;
const INPUT_PADDING: usize = 32;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Matmul {
    matrix: Address,
    input: Address,
    target: Target,
    format: u32,
    k: u32,
    blocks: u32,
    slices: u32,
    slice_length: u32,
    first_block: u32,
}

#[repr(C)]
#[derive(Default)]
pub(super) struct Matvec {
    matmuls: [Matmul; MAX_MATMULS],
    count: u32,
    tokens: u32,
}

pub(super) fn launch(cuda: &Cuda, matmuls: &[multiply::Matmul<'_>], group: &Group) -> Result<()> {
    // A slice is what a warp has in flight, unless that would make too many. A tall nf4 group has longer ones, so that
    // all its blocks run at once, and decode some codes while the next are on their way.
    let rows: usize = group.matrices.iter().map(|form| form.rows).sum();
    let is_tall = rows >= 64 * cuda.gpu.abilities.multiprocessors;
    let slice_length = |form: Form| if form.quant == Some(Quant::Nf4) && is_tall { 1024 } else { 256 };
    let (parameter, grid) = lay_out(cuda, matmuls, group.tokens, slice_length);
    let grid = Grid { shared_bytes: staged_bytes(group), ..grid };
    cuda.stream.launch(cuda.gpu.kernel_for("matvec", group.quant())?, grid, &parameter)
}

/// Whether matvec.cu can take the group.
pub(super) fn can_take(group: &Group) -> bool {
    group.tokens <= if group.quant().is_some() { 4 } else { 8 } && staged_bytes(group) <= MAX_STAGED_BYTES
}

fn staged_bytes(group: &Group) -> usize {
    let quantised = group.matrices.iter().filter(|form| form.quant.is_some());
    quantised.map(|form| 2 * group.tokens * (form.blocks() * BLOCK + INPUT_PADDING)).max().unwrap_or(0)
}

pub(super) fn launch_one(cuda: &Cuda, matmuls: &[multiply::Matmul<'_>]) -> Result<()> {
    let (parameter, grid) = lay_out(cuda, matmuls, 1, |_| HELD_INPUTS);
    cuda.stream.launch(cuda.gpu.kernel("matvec_one")?, grid, &parameter)
}

/// Whether matvec_one.cu can take the matrix.
pub(super) fn can_hold(form: Form) -> bool {
    form.quant.is_none() && form.columns <= WARPS * HELD_INPUTS && form.columns.is_multiple_of(F16_LOAD)
}

fn lay_out(
    cuda: &Cuda,
    matmuls: &[multiply::Matmul<'_>],
    tokens: usize,
    slice_length: impl Fn(Form) -> usize,
) -> (Matvec, Grid) {
    let mut parameter = Matvec { count: matmuls.len() as u32, tokens: tokens as u32, ..Default::default() };
    let mut blocks = 0;
    for (index, matmul) in matmuls.iter().enumerate() {
        let form = matmul.matrix.form;
        let (warp_rows, granule) = if form.quant.is_none() { (8, F16_LOAD) } else { (16, BLOCK) };
        let slices = form.columns.div_ceil(slice_length(form)).next_power_of_two().min(WARPS);
        parameter.matmuls[index] = Matmul {
            matrix: matmul.matrix.address(),
            input: cuda.scratch.address(matmul.input),
            target: Target::new(cuda, matmul),
            format: form.format_code(),
            k: form.columns as u32,
            blocks: form.blocks() as u32,
            slices: slices as u32,
            slice_length: form.columns.div_ceil(slices).next_multiple_of(granule) as u32,
            first_block: blocks as u32,
        };
        blocks += form.rows.div_ceil(warp_rows * WARPS / slices);
    }
    (parameter, Grid::new(blocks, 32 * WARPS))
}
