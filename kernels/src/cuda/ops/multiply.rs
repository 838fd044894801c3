//! Chooses how a group of products runs, by the number of its rows and by the card.

use skein_model::engine::{self, Activation, Layout, Per};
use skein_model::{Quant, Result};

use super::blas::Blas;
use super::tensor_map::TensorMaps;
use super::{activate, gemm, gemm_large, matvec, sparse, widen};
use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Kernel, Memory};
use crate::cuda::scratch::{is_f32, stride};

pub(super) type Product<'a> = engine::Product<'a, Cuda>;

/// The most products in one launch.
pub(super) const MAX_PRODUCTS: usize = 7;

/// Among more tokens than this, few rows of a matrix meet only zeros.
const SPARSE_TOKENS: usize = 4;

/// Widening a quantised matrix and reading that moves five to nine times its bytes. Up to this many tokens, it is less
/// to read the codes for each 16, or a tenth of them for each one.
const QUANTISED_TOKENS: usize = 48;

/// What the products keep from step to step.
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

pub(in crate::cuda) fn multiply(cuda: &Cuda, products: &[Product<'_>]) -> Result<()> {
    let tokens = cuda.tables.rows(products[0].output.per);
    products.iter().for_each(|product| cuda.scratch.parts(product.output).set(1));
    if let Some(index) = products.iter().position(|product| product.activation == Activation::Silu) {
        let mut plain: Vec<_> = products.iter().map(|product| Product { ..*product }).collect();
        plain[index].activation = Activation::None;
        return multiply(cuda, &plain).and_then(|()| activate::launch(cuda, &products[index], tokens));
    }
    if products.iter().any(|product| product.matrix.quant.is_some()) {
        return multiply_quantised(cuda, products, tokens);
    }
    let matvec_tokens = if cuda.gpu.is_hopper { 4 } else { 16 };
    match products {
        [product] if product.matrix.by_input && tokens <= SPARSE_TOKENS => {
            return sparse::launch(cuda, product, tokens);
        }
        [product] if product.matrix.by_input => {}
        _ if tokens <= matvec_tokens => return matvec::launch(cuda, products, tokens),
        _ if gemm_large::suits(cuda, products, tokens) => return gemm_large::launch(cuda, products, tokens),
        _ => {}
    }

    // cuBLASLt is ahead only on large products. It has no activations, and a group gains more from being one launch.
    let suits_library = matches!(products, [Product { matrix, activation: Activation::None, .. }]
        if tokens > 256 && matrix.rows.min(matrix.columns) > 512);
    if cuda.gpu.is_hopper && !suits_library {
        return gemm::launch(cuda, products, tokens);
    }
    products.iter().try_for_each(|product| cuda.multiplier.blas.launch(cuda, product, tokens))
}

fn multiply_quantised(cuda: &Cuda, products: &[Product<'_>], tokens: usize) -> Result<()> {
    // The head is too large to widen.
    if tokens > QUANTISED_TOKENS && products[0].output.per == Per::Token {
        let matrices = widen::launch(cuda, products)?;
        let plain = products.iter().zip(&matrices).map(|(product, matrix)| Product { matrix, ..*product });
        return multiply(cuda, &plain.collect::<Vec<_>>());
    }
    match products {
        [product] if product.matrix.by_input => sparse::launch(cuda, product, tokens),
        _ => matvec::launch(cuda, products, tokens),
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
    pub(super) fn new(cuda: &Cuda, product: &Product<'_>) -> Self {
        Self {
            output: cuda.scratch.address(product.output),
            stride: stride(product.output) as u32,
            is_f32: is_f32(product.output).into(),
            activation: activation_code(product.activation),
            rows: product.matrix.rows as u32,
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
