//! Chooses how a group of matmuls runs, by the number of its rows and by the card.

use skein_model::engine::{self, Activation, Layout, Per};
use skein_model::{Quant, Result};

use super::blas::Blas;
use super::tensor_map::TensorMaps;
use super::{activate, gemm, gemm_large, matvec, sparse, widen};
use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Kernel, Memory};
use crate::cuda::scratch::{is_f32, stride};

pub(super) type Matmul<'a> = engine::Matmul<'a, Cuda>;

/// The most matmuls in one launch.
pub(super) const MAX_MATMULS: usize = 7;

/// Among more tokens than this, few rows of a matrix meet only zeros.
const SPARSE_TOKENS: usize = 4;

/// Widening a quantised matrix and reading that moves five to nine times its bytes. Up to this many tokens, it is less
/// to read the codes for each 16, or a tenth of them for each one.
const QUANTISED_TOKENS: usize = 48;

/// What the matmuls keep from step to step.
pub(in crate::cuda) struct Multiplier {
    pub(super) blas: Blas,
    pub(super) maps: TensorMaps,
    /// Room for one group of quantised matrices in f16.
    pub(super) widened: Memory,
}

impl Multiplier {
    pub(in crate::cuda) fn new(layout: &Layout) -> Result<Self> {
        let widened = Memory::new(Self::widened_bytes(layout))?;
        Ok(Self { blas: Blas::new()?, maps: TensorMaps::default(), widened })
    }

    pub(in crate::cuda) fn widened_bytes(layout: &Layout) -> usize {
        2 * layout.quantised_group
    }
}

pub(in crate::cuda) fn multiply(cuda: &Cuda, matmuls: &[Matmul<'_>]) -> Result<()> {
    let tokens = cuda.tables.rows(matmuls[0].output.per);
    matmuls.iter().for_each(|matmul| cuda.scratch.parts(matmul.output).set(1));
    if let Some(index) = matmuls.iter().position(|matmul| matmul.activation == Activation::Silu) {
        let mut plain: Vec<_> = matmuls.iter().map(|matmul| Matmul { ..*matmul }).collect();
        plain[index].activation = Activation::None;
        return multiply(cuda, &plain).and_then(|()| activate::launch(cuda, &matmuls[index], tokens));
    }
    if matmuls.iter().any(|matmul| matmul.matrix.quant.is_some()) {
        return multiply_quantised(cuda, matmuls, tokens);
    }
    let matvec_tokens = if cuda.gpu.is_hopper { 4 } else { 16 };
    match matmuls {
        [matmul] if matmul.matrix.by_input && tokens <= SPARSE_TOKENS => {
            return sparse::launch(cuda, matmul, tokens);
        }
        [matmul] if matmul.matrix.by_input => {}
        _ if tokens <= matvec_tokens => return matvec::launch(cuda, matmuls, tokens),
        _ if gemm_large::suits(cuda, matmuls, tokens) => return gemm_large::launch(cuda, matmuls, tokens),
        _ => {}
    }

    // cuBLASLt is ahead only on large matmuls. It has no activations, and a group gains more from being one launch.
    let suits_library = matches!(matmuls, [Matmul { matrix, activation: Activation::None, .. }]
        if tokens > 256 && matrix.rows.min(matrix.columns) > 512);
    if cuda.gpu.is_hopper && !suits_library {
        return gemm::launch(cuda, matmuls, tokens);
    }
    matmuls.iter().try_for_each(|matmul| cuda.multiplier.blas.launch(cuda, matmul, tokens))
}

fn multiply_quantised(cuda: &Cuda, matmuls: &[Matmul<'_>], tokens: usize) -> Result<()> {
    // The head is too large to widen.
    if tokens > QUANTISED_TOKENS && matmuls[0].output.per == Per::Token {
        let matrices = widen::launch(cuda, matmuls)?;
        let plain = matmuls.iter().zip(&matrices).map(|(matmul, matrix)| Matmul { matrix, ..*matmul });
        return multiply(cuda, &plain.collect::<Vec<_>>());
    }
    match matmuls {
        [matmul] if matmul.matrix.by_input => sparse::launch(cuda, matmul, tokens),
        _ => matvec::launch(cuda, matmuls, tokens),
    }
}

/// A kernel that is compiled for each format of matrix.
pub(super) fn kernel_for(cuda: &Cuda, name: &str, quant: Option<Quant>) -> Result<Kernel> {
    cuda.gpu.kernel(&quant.map_or_else(|| name.to_owned(), |quant| format!("{name}_{quant}")))
}

/// `Target` in common.cuh.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Target {
    output: Address,
    stride: u32,
    is_f32: u32,
    activation: u32,
    rows: u32,
}

impl Target {
    pub(super) fn new(cuda: &Cuda, matmul: &Matmul<'_>) -> Self {
        Self {
            output: cuda.scratch.address(matmul.output),
            stride: stride(matmul.output) as u32,
            is_f32: is_f32(matmul.output).into(),
            activation: activation_code(matmul.activation),
            rows: matmul.matrix.rows as u32,
        }
    }
}

pub(super) fn activation_code(activation: Activation) -> u32 {
    match activation {
        Activation::None => 0,
        Activation::Tanh => 1,
        Activation::Sigmoid => 2,
        Activation::ReluSquared => 3,
        Activation::Silu => 4,
    }
}
