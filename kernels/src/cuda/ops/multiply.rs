//! Runs a group of matmuls on the kernel that `choice.rs` names.

use skein_model::Result;
use skein_model::engine::{self, Activation, Layout};

use super::blas::Blas;
use super::choice::{Choice, Group, choose};
use super::quantise::{self, Fp8Inputs};
use super::tensor_map::TensorMaps;
use super::{activate, gemm, gemm_large, gemm_mma, gemm_quantised, matvec, sparse};
use crate::cuda::Cuda;
use crate::cuda::driver::Address;
use crate::cuda::scratch::{is_f32, stride};

pub(super) type Matmul<'a> = engine::Matmul<'a, Cuda>;

/// The most matmuls in one launch.
pub(super) const MAX_MATMULS: usize = 7;

/// What the matmuls keep from step to step.
pub(in crate::cuda) struct Multiplier {
    pub(super) blas: Blas,
    pub(super) maps: TensorMaps,
    pub(super) fp8_inputs: Fp8Inputs,
}

impl Multiplier {
    pub(in crate::cuda) fn new(layout: &Layout) -> Result<Self> {
        Ok(Self { blas: Blas::new()?, maps: TensorMaps::default(), fp8_inputs: Fp8Inputs::new(layout)? })
    }

    /// Those that grow with the layout.
    pub(in crate::cuda) fn bytes(layout: &Layout) -> usize {
        Fp8Inputs::bytes(layout)
    }
}

pub(in crate::cuda) fn multiply(cuda: &Cuda, matmuls: &[Matmul<'_>]) -> Result<()> {
    let group = describe(cuda, matmuls);
    let choice = choose(&group, cuda.gpu.abilities);
    for matmul in matmuls {
        cuda.scratch.parts(matmul.output).set(choice.parts());
    }
    match choice {
        Choice::Sparse { parts } => sparse::launch(cuda, &matmuls[0], group.tokens, parts)?,
        Choice::MatvecOne => matvec::launch_one(cuda, matmuls)?,
        Choice::Matvec => matvec::launch(cuda, matmuls, &group)?,
        Choice::Gemm(tiling) => gemm::launch(cuda, matmuls, &group, tiling)?,
        Choice::GemmLarge => gemm_large::launch(cuda, matmuls, group.tokens)?,
        Choice::GemmQuantised(tiling) => {
            let inputs = quantise::inputs(cuda, matmuls, group.tokens)?;
            gemm_quantised::launch(cuda, matmuls, &inputs, &group, tiling)?;
        }
        Choice::GemmMma(tiling) => {
            let inputs = quantise::inputs(cuda, matmuls, group.tokens)?;
            gemm_mma::launch(cuda, matmuls, &inputs, &group, tiling)?;
        }
        Choice::Library => {
            for matmul in matmuls {
                cuda.multiplier.blas.launch(cuda, matmul, group.tokens)?;
            }
        }
        Choice::Apart => {
            let copies = matmuls.iter().map(|matmul| Matmul { ..*matmul });
            let (quantised, plain): (Vec<_>, Vec<_>) = copies.partition(|matmul| matmul.matrix.form.quant.is_some());
            multiply(cuda, &plain)?;
            return multiply(cuda, &quantised);
        }
    }
    for matmul in matmuls {
        if choice == Choice::Library || fused_activation(matmul) != matmul.activation {
            activate::launch(cuda, matmul, group.tokens)?;
        }
    }
    Ok(())
}

pub(in crate::cuda) fn describe(cuda: &Cuda, matmuls: &[Matmul<'_>]) -> Group {
    let tokens = cuda.tables.rows(matmuls[0].output.per);
    Group {
        matrices: matmuls.iter().map(|matmul| matmul.matrix.form).collect(),
        tokens,
        max_parts: if let [only] = matmuls { cuda.scratch.max_parts(only.output, tokens) } else { 1 },
        has_activation: matmuls.iter().any(|matmul| fused_activation(matmul) != Activation::None),
        has_f32_output: matmuls.iter().any(|matmul| is_f32(matmul.output)),
    }
}

/// What a kernel's epilogue applies. SiLU is left to activate.cu.
pub(super) fn fused_activation(matmul: &Matmul<'_>) -> Activation {
    if matmul.activation == Activation::Silu { Activation::None } else { matmul.activation }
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
            activation: activation_code(fused_activation(matmul)),
            rows: matmul.matrix.form.rows as u32,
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
