use skein_model::Result;
use skein_model::engine;

use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Grid};

const PARTS: usize = 5;

#[repr(C)]
pub(super) struct Blend {
    now: Address,
    before: Address,
    parts: [[Address; 3]; PARTS],
    width: u64,
}

pub(in crate::cuda) fn blend(
    cuda: &Cuda,
    &engine::Blend { now, before, parts }: &engine::Blend<'_, Cuda>,
) -> Result<()> {
    let address = |buffer| cuda.scratch.address(buffer);
    let part = |index: usize| [parts[index].0.address(), address(parts[index].1), address(parts[index].2)];
    let parameter =
        Blend { now: address(now), before: address(before), parts: std::array::from_fn(part), width: now.width as u64 };
    let grid = Grid { blocks: [cuda.tables.tokens.len, PARTS, 1], ..Grid::new(1, now.width / 8) };
    cuda.stream.launch(cuda.gpu.kernel("blend")?, grid, &parameter)
}
