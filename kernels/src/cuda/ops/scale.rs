use skein_model::Result;
use skein_model::engine::{Buffer, Factor};

use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Grid};

const THREADS: usize = 256;

#[repr(C)]
pub(super) struct Scale {
    values: Address,
    factors: Address,
    bias: Address,
    width: u64,
}

pub(in crate::cuda) fn scale(cuda: &Cuda, values: Buffer, factors: Buffer, factor: Factor<'_, Cuda>) -> Result<()> {
    let parameter = Scale {
        values: cuda.scratch.address(values),
        factors: cuda.scratch.address(factors),
        bias: if let Factor::Plus(bias) = factor { bias.address() } else { 0 },
        width: values.width as u64,
    };
    let blocks = [values.width.div_ceil(8 * THREADS), cuda.tables.tokens.len, 1];
    cuda.stream.launch(cuda.gpu.kernel("scale")?, Grid { blocks, ..Grid::new(1, THREADS) }, &parameter)
}
