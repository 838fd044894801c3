use skein_model::Result;

use super::choice::{Group, Tiling};
use super::multiply::{self, MAX_MATMULS, Target};
use super::quantise::Operand;
use super::tensor_map::{ALIGNMENT, TensorMap};
use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Grid};
use crate::cuda::tiles::BAND;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Matmul {
    f16_matrix: TensorMap,
    input: TensorMap,
    tiles: Address,
    token_scales: Address,
    target: Target,
    format: u32,
    by_input: u32,
    steps: u32,
    first_tile: u32,
}

#[repr(C)]
#[derive(Default)]
pub(super) struct GemmQuantised {
    matmuls: [Matmul; MAX_MATMULS],
    count: u32,
    tokens: u32,
    token_tiles: u32,
    parts: u32,
    tiles: u32,
    ring_bytes: u32,
}

pub(super) fn launch(
    cuda: &Cuda,
    matmuls: &[multiply::Matmul<'_>],
    inputs: &[Operand],
    group: &Group,
    tiling: Tiling,
) -> Result<()> {
    let (card, maps) = (cuda.gpu.abilities, &cuda.multiplier.maps);
    let team = if tiling.tokens >= 128 { 2 } else { 1 };
    // Even a small tile takes all the shared memory, since two blocks on one multiprocessor would leave another idle.
    let ring_bytes = card.shared_bytes - ALIGNMENT;
    let token_tiles = group.tokens.div_ceil(tiling.tokens);
    let mut parameter = GemmQuantised {
        count: matmuls.len() as u32,
        tokens: group.tokens as u32,
        token_tiles: token_tiles as u32,
        parts: tiling.parts as u32,
        ring_bytes: ring_bytes as u32,
        ..Default::default()
    };
    let mut tiles = 0;
    for (index, (matmul, input)) in matmuls.iter().zip(inputs).enumerate() {
        let form = matmul.matrix.form;
        let rows = if form.quant.is_none() { BAND / 2 } else { BAND };
        parameter.matmuls[index] = Matmul {
            f16_matrix: if form.quant.is_none() { maps.of_matrix(matmul.matrix, rows)? } else { TensorMap::default() },
            input: maps.get(input.address, [input.rows, input.width], tiling.tokens / team)?,
            tiles: matmul.matrix.address(),
            token_scales: input.scales,
            target: Target::new(cuda, matmul),
            format: form.format_code(),
            by_input: form.by_input.into(),
            steps: form.steps() as u32,
            first_tile: tiles as u32,
        };
        tiles += form.rows.div_ceil(team * rows) * token_tiles * tiling.parts;
    }
    parameter.tiles = tiles as u32;

    // A block's ring is cut for one format, so in a mixed group it takes only one tile.
    let teams = if group.is_mixed() { tiles } else { tiles.min((card.multiprocessors / team).max(1)) };
    let threads = if tiling.tokens > 128 { 384 } else { 288 };
    let grid = Grid { shared_bytes: ring_bytes + ALIGNMENT, cluster: team, ..Grid::new(team * teams, threads) };
    let kernel = cuda.gpu.kernel_for(&format!("gemm_quantised_{}", tiling.tokens), group.quant())?;
    cuda.stream.launch(kernel, grid, &parameter)
}
