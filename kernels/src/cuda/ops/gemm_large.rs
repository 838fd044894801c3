use skein_model::Result;
use skein_model::engine::Buffer;

use super::multiply::{self, MAX_MATMULS, activation_code};
use super::tensor_map::TensorMap;
use crate::cuda::Cuda;
use crate::cuda::driver::Grid;
use crate::cuda::scratch::is_f32;

// These mirror gemm_large.cu.
const TILE: usize = 256;
const THREADS: usize = 288;
const SHARED_BYTES: usize = 229_440;
const ALIGNMENT: usize = 1024;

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
struct GemmLarge {
    matmuls: [Matmul; MAX_MATMULS],
    count: u32,
    token_tiles: u32,
    tiles: u32,
}

/// Whether the kernel can take these matmuls, and their tiles keep most of the card busy.
pub(super) fn suits(cuda: &Cuda, matmuls: &[multiply::Matmul<'_>], tokens: usize) -> bool {
    let fits = |matmul: &multiply::Matmul<'_>| !matmul.matrix.by_input && !is_f32(matmul.output);
    let row_tiles: usize = matmuls.iter().map(|matmul| matmul.matrix.rows.div_ceil(TILE)).sum();
    let room = (row_tiles * tokens.div_ceil(TILE)).next_multiple_of(pairs(cuda)) * TILE;
    cuda.gpu.is_hopper && matmuls.iter().all(fits) && 100 * row_tiles * tokens >= 60 * room
}

pub(super) fn launch(cuda: &Cuda, matmuls: &[multiply::Matmul<'_>], tokens: usize) -> Result<()> {
    let (maps, token_tiles) = (&cuda.multiplier.maps, tokens.div_ceil(TILE));
    let map = |buffer: Buffer, box_rows| maps.of_buffer(&cuda.scratch, buffer, box_rows);
    let mut parameter =
        GemmLarge { count: matmuls.len() as u32, token_tiles: token_tiles as u32, ..Default::default() };
    for (index, &multiply::Matmul { matrix, input, output, activation }) in matmuls.iter().enumerate() {
        parameter.matmuls[index] = Matmul {
            matrix: maps.of_matrix(matrix, TILE / 2)?,
            input: map(input, TILE / 2)?,
            output: map(output, 16)?,
            activation: activation_code(activation),
            steps: matrix.columns.div_ceil(64) as u32,
            first_tile: parameter.tiles,
        };
        parameter.tiles += (token_tiles * matrix.rows.div_ceil(TILE)) as u32;
    }
    let blocks = 2 * pairs(cuda).min(parameter.tiles as usize);
    let grid = Grid { shared_bytes: SHARED_BYTES + ALIGNMENT, cluster: 2, ..Grid::new(blocks, THREADS) };
    cuda.stream.launch(cuda.gpu.kernel("gemm_large")?, grid, &parameter)
}

fn pairs(cuda: &Cuda) -> usize {
    (cuda.gpu.multiprocessors / 2).max(1)
}
