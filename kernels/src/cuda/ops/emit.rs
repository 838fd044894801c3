use skein_model::Result;
use skein_model::engine::Buffer;

use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Grid};
use crate::cuda::scratch::stride;
use crate::cuda::slots::Strided;

#[repr(C)]
struct Emit {
    picks: Address,
    logits: Address,
    results: Address,
    samplers: Strided,
    vocab: u32,
    stride: u32,
}

pub(in crate::cuda) fn emit(cuda: &Cuda, logits: Buffer) -> Result<()> {
    let parameter = Emit {
        picks: cuda.tables.picks.address,
        logits: cuda.scratch.address(logits),
        results: cuda.tables.address(),
        samplers: cuda.slots.samplers(),
        vocab: logits.width as u32,
        stride: stride(logits) as u32,
    };
    cuda.stream.launch(cuda.gpu.kernel("emit")?, Grid::new(cuda.tables.picks.len, 1024), &parameter)
}
