use skein_model::Result;
use skein_model::engine::Buffer;

use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Grid, Memory};

const THREADS: usize = 256;

#[repr(C)]
pub(super) struct Scale {
    values: Address,
    factors: Address,
    bias: Address,
    width: u64,
}

pub(in crate::cuda) fn scale(cuda: &Cuda, values: Buffer, factors: Buffer, bias: Option<&Memory>) -> Result<()> {
    let parameter = Scale {
        values: cuda.scratch.address(values),
        factors: cuda.scratch.address(factors),
        bias: bias.map_or(0, Memory::address),
        width: values.width as u64,
    };
    let blocks = [values.width.div_ceil(8 * THREADS), cuda.tables.tokens.len, 1];
    cuda.stream.launch(cuda.gpu.kernel("scale")?, Grid { blocks, ..Grid::new(1, THREADS) }, &parameter)
}
