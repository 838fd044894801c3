use skein_model::engine::Layout;
use skein_model::{Quant, Result};

use super::multiply::{MAX_MATMULS, Matmul};
use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Grid, Memory};

/// The codes of one step.
const STEP: usize = 128;

/// From this many values in an input, a full L1 is worth more to the kernel than an early start.
const FENCED_VALUES: usize = 8 << 20;

/// Room for the inputs of one group of FP8 matmuls.
pub(super) struct Fp8Inputs {
    memory: Memory,
}

impl Fp8Inputs {
    pub(super) fn new(layout: &Layout) -> Result<Self> {
        Ok(Self { memory: Memory::new(Self::bytes(layout))? })
    }

    pub(super) fn bytes(layout: &Layout) -> usize {
        if layout.fp8_inputs == 0 {
            return 0;
        }
        // Each input may need padding, and has a scale.
        scale_count(layout.capacity.tokens) * (layout.fp8_inputs + MAX_MATMULS * (STEP + size_of::<f32>()))
    }
}

/// What the tensor cores read for one matmul: `rows` of `width` 16-bit values, each one f16 or two FP8 codes.
pub(super) struct Operand {
    pub(super) address: Address,
    pub(super) rows: usize,
    pub(super) width: usize,
    /// One for each token, with FP8.
    pub(super) scales: Address,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Input {
    values: Address,
    codes: Address,
    scales: Address,
    width: u32,
    code_width: u32,
}

#[repr(C)]
#[derive(Default)]
pub(super) struct Quantise {
    inputs: [Input; MAX_MATMULS],
}

/// Each matmul's input, quantised if its matrix is FP8. The codes last until the next call.
pub(super) fn inputs(cuda: &Cuda, matmuls: &[Matmul<'_>], tokens: usize) -> Result<Vec<Operand>> {
    let mut parameter = Quantise::default();
    let mut free = cuda.multiplier.fp8_inputs.memory.address();
    let (mut operands, mut count, mut widest) = (Vec::new(), 0, 0);
    for &Matmul { matrix, input, .. } in matmuls {
        let (values, rows) = (cuda.scratch.address(input), cuda.scratch.capacity.rows(input.per));
        if matrix.form.quant != Some(Quant::Fp8) {
            operands.push(Operand { address: values, rows, width: input.width, scales: 0 });
            continue;
        }
        let code_width = input.width.next_multiple_of(STEP);
        let (codes, scales) = (free, free + (rows * code_width) as u64);
        free = scales + (scale_count(rows) * size_of::<f32>()) as u64;
        parameter.inputs[count] =
            Input { values, codes, scales, width: input.width as u32, code_width: code_width as u32 };
        operands.push(Operand { address: codes, rows, width: code_width / 2, scales });
        count += 1;
        widest = widest.max(code_width);
    }
    if count > 0 {
        // With few tokens, large blocks keep more loads in flight. With many, small ones wait less at their barrier.
        let most_threads = if tokens > 256 { 512 } else { 1024 };
        let threads = (widest / 16).next_multiple_of(32).min(most_threads);
        if tokens * widest >= FENCED_VALUES {
            cuda.stream.fence();
        }
        let grid = Grid { blocks: [tokens, count, 1], ..Grid::new(1, threads) };
        cuda.stream.launch(cuda.gpu.kernel("quantise_fp8")?, grid, &parameter)?;
    }
    Ok(operands)
}

/// Scales take whole cache lines, so that the codes after them are aligned.
fn scale_count(tokens: usize) -> usize {
    tokens.next_multiple_of(32)
}
