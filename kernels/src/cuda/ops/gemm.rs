use skein_model::Result;

use super::choice::{Group, Tiling};
use super::multiply::{self, MAX_MATMULS, Target};
use super::tensor_map::{ALIGNMENT, TensorMap};
use crate::cuda::Cuda;
use crate::cuda::driver::Grid;

// These mirror gemm.cu.
const MAX_STAGES: usize = 16;
const SUMS_ROW_BYTES: usize = 68 * 4;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Matmul {
    matrix: TensorMap,
    input: TensorMap,
    target: Target,
    k: u32,
    first_block: u32,
}

#[repr(C)]
#[derive(Default)]
pub(super) struct Gemm {
    matmuls: [Matmul; MAX_MATMULS],
    count: u32,
    tokens: u32,
    stages: u32,
}

pub(super) fn launch(cuda: &Cuda, matmuls: &[multiply::Matmul<'_>], group: &Group, tiling: Tiling) -> Result<()> {
    let stage_bytes = 128 * (tiling.rows + tiling.tokens);
    let stages = (ring_bytes(cuda, group, tiling) / stage_bytes).clamp(2, MAX_STAGES);
    let stages = stages.min(group.steps().div_ceil(tiling.parts));
    let mut parameter =
        Gemm { count: matmuls.len() as u32, tokens: group.tokens as u32, stages: stages as u32, ..Default::default() };
    let mut blocks = 0;
    for (index, matmul) in matmuls.iter().enumerate() {
        let maps = &cuda.multiplier.maps;
        parameter.matmuls[index] = Matmul {
            matrix: maps.of_matrix(matmul.matrix, 64)?,
            input: maps.of_buffer(&cuda.scratch, matmul.input, tiling.tokens)?,
            target: Target::new(cuda, matmul),
            k: matmul.matrix.form.columns as u32,
            first_block: blocks as u32,
        };
        blocks += matmul.matrix.form.rows.div_ceil(tiling.rows);
    }

    let name = format!("gemm_{}{}", tiling.tokens, if group.matrices[0].by_input { "_by_input" } else { "" });
    let warp_groups = tiling.rows / 64;
    let grid = Grid {
        blocks: [group.tokens.div_ceil(tiling.tokens), blocks, tiling.parts],
        threads: 128 * warp_groups + 32,
        shared_bytes: (stages * stage_bytes).max(warp_groups * tiling.tokens * SUMS_ROW_BYTES) + ALIGNMENT,
        cluster: 1,
    };
    cuda.stream.launch(cuda.gpu.kernel(&name)?, grid, &parameter)
}

/// A low-rank matmul spends its time on the way out, and wants many blocks at once to hide that.
pub(super) fn is_short(group: &Group) -> bool {
    group.steps() <= 8
}

/// Half the shared memory leaves room for a second block, or for the next kernel's first weights.
fn ring_bytes(cuda: &Cuda, group: &Group, tiling: Tiling) -> usize {
    let is_one_wave = group.blocks(tiling) <= cuda.gpu.abilities.multiprocessors;
    if tiling.tokens == 256 || (tiling.tokens == 128 && is_one_wave) {
        200 << 10
    } else if is_short(group) {
        72 << 10
    } else {
        108 << 10
    }
}
