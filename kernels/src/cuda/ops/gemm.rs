use skein_model::Result;

use super::multiply::{self, MAX_MATMULS, Target};
use super::tensor_map::TensorMap;
use crate::cuda::Cuda;
use crate::cuda::driver::Grid;

// These mirror gemm.cu.
const MAX_STAGES: usize = 16;
const WEIGHT_TILE_BYTES: usize = 64 * 64 * 2;
const SUMS_ROW_BYTES: usize = 68 * 4;
const ALIGNMENT: usize = 1024;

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
struct Gemm {
    matmuls: [Matmul; MAX_MATMULS],
    count: u32,
    tokens: u32,
    stages: u32,
}

/// All the matrices must be stored the same way.
pub(super) fn launch(cuda: &Cuda, matmuls: &[multiply::Matmul<'_>], tokens: usize) -> Result<()> {
    let tiling = Tiling::choose(cuda, matmuls, tokens);
    let mut parameter =
        Gemm { count: matmuls.len() as u32, tokens: tokens as u32, stages: tiling.stages as u32, ..Default::default() };
    let mut blocks = 0;
    for (index, matmul @ multiply::Matmul { matrix, input, .. }) in matmuls.iter().enumerate() {
        let maps = &cuda.multiplier.maps;
        parameter.matmuls[index] = Matmul {
            matrix: maps.of_matrix(matrix, 64)?,
            input: maps.of_buffer(&cuda.scratch, *input, tiling.tokens)?,
            target: Target::new(cuda, matmul),
            k: matrix.columns as u32,
            first_block: blocks as u32,
        };
        blocks += matrix.rows.div_ceil(64 * tiling.groups);
    }
    cuda.scratch.parts(matmuls[0].output).set(tiling.parts);

    let name = format!("gemm_{}{}", tiling.tokens, if matmuls[0].matrix.by_input { "_by_input" } else { "" });
    let grid = Grid {
        blocks: [tokens.div_ceil(tiling.tokens), blocks, tiling.parts],
        threads: 128 * tiling.groups + 32,
        shared_bytes: (tiling.stages * tiling.stage_bytes()).max(tiling.groups * tiling.tokens * SUMS_ROW_BYTES)
            + ALIGNMENT,
        cluster: 1,
    };
    cuda.stream.launch(cuda.gpu.kernel(&name)?, grid, &parameter)
}

/// A block has `tokens` by 64 × `groups` sums, over one of `parts` slices of k.
struct Tiling {
    tokens: usize,
    groups: usize,
    parts: usize,
    stages: usize,
}

impl Tiling {
    /// The thresholds were measured on an H100, at widths of 2,048 and 4,096.
    fn choose(cuda: &Cuda, matmuls: &[multiply::Matmul<'_>], tokens: usize) -> Self {
        let processors = cuda.gpu.multiprocessors;
        let steps = matmuls.iter().map(|matmul| matmul.matrix.columns.div_ceil(64)).max().unwrap_or(1);
        // A low-rank matmul spends its time on the way out, and wants many blocks at once to hide that.
        let is_short = steps <= 8;
        let max_parts = if let [only] = matmuls { cuda.scratch.max_parts(only.output, tokens) } else { 1 };
        let max_parts = max_parts.min(steps.div_ceil(4)).min(4);
        let blocks = |(tile, groups): (usize, usize)| {
            tokens.div_ceil(tile) * matmuls.iter().map(|matmul| matmul.matrix.rows.div_ceil(64 * groups)).sum::<usize>()
        };

        // Large tiles read less from L2, but there must be enough of them to fill most of the card.
        let widest = tokens.next_power_of_two().clamp(16, if is_short { 128 } else { 256 });
        let mut large = [(widest, 2), (128, 2), (128, 1)].into_iter().filter(|_| widest >= 128);
        let fills = |shape: &(usize, usize)| 10 * blocks(*shape) * max_parts >= 7 * processors;
        let (tile, groups) = large.find(fills).unwrap_or((widest.min(64), 1));
        let parts = (processors / blocks((tile, groups))).clamp(1, max_parts);

        // Half the shared memory leaves room for a second block, or for the next kernel's first weights.
        let tiling = Self { tokens: tile, groups, parts, stages: 0 };
        let takes_all = tile == 256 || (tile == 128 && blocks((tile, groups)) * parts <= processors);
        let kibibytes = match (takes_all, is_short) {
            (true, _) => 200,
            (false, false) => 108,
            (false, true) => 72,
        };
        let stages = (1024 * kibibytes / tiling.stage_bytes()).clamp(2, MAX_STAGES);
        Self { stages: stages.min(steps.div_ceil(parts)), ..tiling }
    }

    fn stage_bytes(&self) -> usize {
        self.groups * WEIGHT_TILE_BYTES + self.tokens * 128
    }
}
