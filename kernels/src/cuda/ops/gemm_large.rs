use skein_model::Result;
use skein_model::engine::Buffer;

use super::multiply::{self, MAX_MATMULS, activation_code, fused_activation};
use super::tensor_map::{ALIGNMENT, TensorMap};
use crate::cuda::Cuda;
use crate::cuda::class::Abilities;
use crate::cuda::driver::Grid;

// These mirror gemm_large.cu.
pub(super) const TILE: usize = 256;
const THREADS: usize = 288;
const SHARED_BYTES: usize = 229_440;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Matmul {
    matrix: TensorMap,
    input: TensorMap,
    output: TensorMap,
    activation: u32,
    steps: u32,
    first_tile: u32,
}

#[repr(C)]
#[derive(Default)]
pub(super) struct GemmLarge {
    matmuls: [Matmul; MAX_MATMULS],
    count: u32,
    token_tiles: u32,
    tiles: u32,
}

pub(super) fn launch(cuda: &Cuda, matmuls: &[multiply::Matmul<'_>], tokens: usize) -> Result<()> {
    let (maps, token_tiles) = (&cuda.multiplier.maps, tokens.div_ceil(TILE));
    let map = |buffer: Buffer, box_rows| maps.of_buffer(&cuda.scratch, buffer, box_rows);
    let mut parameter =
        GemmLarge { count: matmuls.len() as u32, token_tiles: token_tiles as u32, ..Default::default() };
    for (index, matmul) in matmuls.iter().enumerate() {
        let &multiply::Matmul { matrix, input, output, .. } = matmul;
        parameter.matmuls[index] = Matmul {
            matrix: maps.of_matrix(matrix, TILE / 2)?,
            input: map(input, TILE / 2)?,
            output: map(output, 16)?,
            activation: activation_code(fused_activation(matmul)),
            steps: matrix.form.steps() as u32,
            first_tile: parameter.tiles,
        };
        parameter.tiles += (token_tiles * matrix.form.rows.div_ceil(TILE)) as u32;
    }
    let blocks = 2 * pairs(cuda.gpu.abilities).min(parameter.tiles as usize);
    let grid = Grid { shared_bytes: SHARED_BYTES + ALIGNMENT, cluster: 2, ..Grid::new(blocks, THREADS) };
    cuda.stream.launch(cuda.gpu.kernel("gemm_large")?, grid, &parameter)
}

pub(super) fn pairs(card: Abilities) -> usize {
    (card.multiprocessors / 2).max(1)
}
