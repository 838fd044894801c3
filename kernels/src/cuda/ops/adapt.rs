use skein_model::engine::{self, Per};
use skein_model::{Error, Result};

use super::multiply::activation_code;
use crate::cuda::Cuda;
use crate::cuda::adapters::MAX_ADAPTATIONS;
use crate::cuda::driver::{Address, Grid};
use crate::cuda::scratch::{is_f32, stride};

const THREADS: usize = 256;
/// A step of few rows has few tiles, so up to this many blocks share each one's inputs.
const MAX_SLICES: usize = 8;

#[repr(C)]
pub(super) struct Adapt {
    adaptations: [Adaptation; MAX_ADAPTATIONS],
    tiles: Address,
    middle: Address,
    slices: u32,
    rows: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Adaptation {
    input: Address,
    output: Address,
    inputs: u32,
    stride: u32,
    is_f32: u32,
    target: u32,
    activation: u32,
}

pub(in crate::cuda) fn adapt(cuda: &Cuda, group: &[engine::Adaptation]) -> Result<()> {
    let per = group[0].input.per;
    let first_logit_row = (per == Per::LogitRow).then_some(cuda.tables.first_logit_row);
    let work = cuda.adapters.work(first_logit_row).filter(|_| group.len() <= MAX_ADAPTATIONS);
    let work = work.ok_or_else(|| Error::Failed("the CUDA back end cannot adapt this group of matmuls".into()))?;
    let rows = cuda.tables.rows(per);
    let slices = (work.middle_rows / rows).clamp(1, MAX_SLICES);

    let mut adaptations = [Adaptation::default(); MAX_ADAPTATIONS];
    for (own, &engine::Adaptation { target, input, activation, output }) in adaptations.iter_mut().zip(group) {
        *own = Adaptation {
            input: cuda.scratch.address(input),
            output: cuda.scratch.address(output),
            inputs: stride(input) as u32,
            stride: stride(output) as u32,
            is_f32: is_f32(output).into(),
            target: target as u32,
            activation: activation_code(activation),
        };
    }
    let parameter =
        Adapt { adaptations, tiles: work.tiles, middle: work.middle, slices: slices as u32, rows: rows as u32 };
    let grid = |blocks| Grid { blocks: [blocks, work.tile_count, group.len()], ..Grid::new(1, THREADS) };
    cuda.stream.launch(cuda.gpu.kernel("adapt_down")?, grid(slices), &parameter)?;
    let widest = group.iter().fold(0, |most, own| own.output.width.max(most));
    cuda.stream.launch(cuda.gpu.kernel("adapt_up")?, grid(widest.div_ceil(THREADS)), &parameter)
}
