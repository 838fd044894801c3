use skein_model::Result;
use skein_model::engine::Buffer;

use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Grid};

#[repr(C)]
pub(super) struct Gate {
    delta: Address,
    gate: Address,
    parts: u32,
    width: u32,
}

pub(in crate::cuda) fn gate(cuda: &Cuda, delta: Buffer, gate: Buffer) -> Result<()> {
    let parameter = Gate {
        delta: cuda.scratch.address(delta),
        gate: cuda.scratch.address(gate),
        parts: cuda.scratch.parts(delta).replace(1) as u32,
        width: delta.width as u32,
    };
    cuda.stream.launch(cuda.gpu.kernel("gate")?, Grid::new(cuda.tables.tokens.len, delta.width / 8), &parameter)
}
