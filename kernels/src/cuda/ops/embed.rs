use skein_model::Result;
use skein_model::engine::Buffer;

use crate::cuda::driver::{Address, Grid};
use crate::cuda::slots::Strided;
use crate::cuda::{Cuda, Matrix};

#[repr(C)]
pub(super) struct Embed {
    tokens: Address,
    table: Address,
    output: Address,
    samplers: Strided,
    vocab: u32,
    width: u32,
}

pub(in crate::cuda) fn embed(cuda: &Cuda, table: &Matrix, output: Buffer) -> Result<()> {
    let parameter = Embed {
        tokens: cuda.tables.tokens.address,
        table: table.address(),
        output: cuda.scratch.address(output),
        samplers: cuda.slots.samplers(),
        vocab: table.form.rows as u32,
        width: table.form.columns as u32,
    };
    cuda.stream.launch(cuda.gpu.kernel("embed")?, Grid::new(cuda.tables.tokens.len, 256), &parameter)
}
