use skein_model::Result;
use skein_model::engine::{self, Buffer, NormKind, NormOutput, Per};

use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Grid};
use crate::cuda::scratch::is_f32;
use crate::cuda::slots::Strided;

const MAX_MIXES: usize = 6;

#[repr(C)]
#[derive(Default)]
pub(super) struct Residual {
    x: Address,
    delta: Address,
    sum: Address,
    part_stride: u64,
    parts: u32,
    width: u32,
}

#[repr(C)]
#[derive(Default)]
pub(super) struct Norm {
    residual: Residual,
    tokens: Address,
    logit_rows: Address,
    weight: Address,
    bias: Address,
    mixes: [Address; MAX_MIXES],
    outputs: [Address; MAX_MIXES],
    shift: Strided,
    rows: u32,
    rows_per_block: u32,
    is_rms: u32,
    is_f32: u32,
    epsilon: f32,
}

pub(in crate::cuda) fn norm(cuda: &Cuda, norm: &engine::Norm<'_, Cuda>) -> Result<()> {
    let mut parameter = Norm {
        residual: residual(cuda, norm.x, norm.delta, norm.sum),
        tokens: cuda.tables.tokens.address,
        weight: norm.weight.address(),
        bias: norm.bias.address(),
        is_rms: (norm.kind == NormKind::Rms).into(),
        epsilon: norm.epsilon,
        ..Default::default()
    };
    let (kernel, blocks) = match norm.output {
        NormOutput::Plain(output) => {
            parameter.outputs[0] = cuda.scratch.address(output);
            parameter.is_f32 = is_f32(output).into();
            parameter.logit_rows = if output.per == Per::LogitRow { cuda.tables.logit_rows.address } else { 0 };
            (
                if threads(norm.x) > 512 { "norm_plain_wide" } else { "norm_plain" }.to_owned(),
                cuda.tables.rows(output.per),
            )
        }
        NormOutput::Mixed { shift, mixes } => {
            for (index, (mix, output)) in mixes.iter().enumerate() {
                (parameter.mixes[index], parameter.outputs[index]) = (mix.address(), cuda.scratch.address(*output));
            }
            // As few blocks as fill the card: each reads all the weights, and one token more than it writes.
            // Registers limit the threads that a multiprocessor holds.
            let rows = cuda.tables.tokens.len;
            let resident = if mixes.len() == 1 { 768 } else { 512 } / threads(norm.x);
            let rows_per_block = rows.div_ceil(cuda.gpu.abilities.multiprocessors * resident.max(1));
            (parameter.shift, parameter.rows, parameter.rows_per_block) =
                (cuda.slots.field(shift), rows as u32, rows_per_block as u32);
            let most_threads = if mixes.len() <= 3 { 640 } else { 512 };
            let suffix = if threads(norm.x) > most_threads { "_wide" } else { "" };
            (format!("norm_mix_{}{suffix}", mixes.len()), rows.div_ceil(rows_per_block))
        }
    };
    cuda.stream.launch(cuda.gpu.kernel(&kernel)?, Grid::new(blocks, threads(norm.x)), &parameter)
}

pub(in crate::cuda) fn add(cuda: &Cuda, x: Buffer, delta: Buffer, sum: Buffer) -> Result<()> {
    let grid = Grid::new(cuda.tables.tokens.len, threads(x));
    cuda.stream.launch(cuda.gpu.kernel("add")?, grid, &residual(cuda, x, Some(delta), Some(sum)))
}

fn residual(cuda: &Cuda, x: Buffer, delta: Option<Buffer>, sum: Option<Buffer>) -> Residual {
    let address = |buffer: Option<Buffer>| buffer.map_or(0, |buffer| cuda.scratch.address(buffer));
    Residual {
        x: address(Some(x)),
        delta: address(delta),
        sum: address(sum),
        part_stride: (cuda.tables.tokens.len * x.width) as u64,
        parts: delta.map_or(0, |delta| cuda.scratch.parts(delta).get() as u32),
        width: x.width as u32,
    }
}

fn threads(x: Buffer) -> usize {
    (x.width / 8).next_multiple_of(32)
}
