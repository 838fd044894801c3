//! Chooses how a group of products runs, by the number of its rows and by the card.

use skein_model::Result;
use skein_model::engine::{self, Activation};

use super::blas::Blas;
use super::gemm::{self, TensorMaps};
use super::{Matrix, matvec, sparse};
use crate::cuda::Cuda;
use crate::cuda::driver::Address;
use crate::cuda::scratch::{is_f32, stride};

pub(super) type Product<'a> = engine::Product<'a, Cuda>;

/// The most products in one launch.
pub(super) const MAX_PRODUCTS: usize = 7;

/// Among more tokens than this, few rows of a matrix meet only zeros.
const SPARSE_TOKENS: usize = 4;

/// What the products keep from step to step.
pub(in crate::cuda) struct Multiplier {
    pub(super) blas: Blas,
    pub(super) maps: TensorMaps,
    /// The address and bytes of each matrix. A stage loads them in about the order in which it uses them.
    loaded: Vec<(Address, usize)>,
}

impl Multiplier {
    pub(in crate::cuda) fn new() -> Result<Self> {
        Ok(Self { blas: Blas::new()?, maps: TensorMaps::default(), loaded: Vec::new() })
    }

    pub(in crate::cuda) fn note_loaded(&mut self, matrix: &Matrix) {
        self.loaded.push((matrix.address(), 2 * matrix.rows * matrix.columns));
    }

    pub(super) fn loaded_after(&self, matrix: &Matrix, distance: usize) -> Option<(Address, usize)> {
        self.loaded.iter().copied().skip_while(|(address, _)| *address != matrix.address()).nth(distance)
    }
}

pub(in crate::cuda) fn multiply(cuda: &Cuda, products: &[Product<'_>]) -> Result<()> {
    let tokens = cuda.tables.rows(products[0].output.per);
    products.iter().for_each(|product| cuda.scratch.parts(product.output).set(1));
    let matvec_tokens = if cuda.gpu.is_hopper { 4 } else { 16 };
    match products {
        [product] if product.matrix.by_input && tokens <= SPARSE_TOKENS => {
            return sparse::launch(cuda, product, tokens);
        }
        [product] if product.matrix.by_input => {}
        _ if tokens <= matvec_tokens => return matvec::launch(cuda, products, tokens),
        _ => {}
    }

    // cuBLASLt is ahead only on large products. It has no activations, and a group gains more from being one launch
    // until its products are very large.
    let suits_library = |Product { matrix, activation, .. }: &Product<'_>| {
        let is_large = tokens > 256 && matrix.rows.min(matrix.columns) > 512;
        let stands_alone = products.len() == 1 || tokens * matrix.rows * matrix.columns >= 1 << 33;
        is_large && stands_alone && *activation == Activation::None
    };
    let (library, own): (Vec<_>, Vec<_>) =
        products.iter().partition(|product| !cuda.gpu.is_hopper || suits_library(product));
    if !own.is_empty() {
        gemm::launch(cuda, &own, tokens)?;
    }
    library.into_iter().try_for_each(|product| cuda.multiplier.blas.launch(cuda, product, tokens))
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
