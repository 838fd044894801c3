use skein_model::{FeedForward, Result, engine};

use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Grid};

/// It mirrors deep_embed.cu.
const RANK: usize = 32;
const _: () = assert!(RANK == FeedForward::DEEP_EMBED_RANK);

#[repr(C)]
pub(super) struct DeepEmbed {
    input: Address,
    table: Address,
    projected: Address,
    output: Address,
}

pub(in crate::cuda) fn deep_embed(cuda: &Cuda, deep_embed: &engine::DeepEmbed) -> Result<()> {
    let parameter = DeepEmbed {
        input: cuda.scratch.address(deep_embed.input),
        table: cuda.scratch.address(deep_embed.table),
        projected: cuda.scratch.address(deep_embed.projected),
        output: cuda.scratch.address(deep_embed.output),
    };
    cuda.stream.launch(cuda.gpu.kernel("deep_embed")?, Grid::new(cuda.tables.tokens.len, RANK), &parameter)
}
