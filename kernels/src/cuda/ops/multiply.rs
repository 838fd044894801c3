//! Chooses how a group of products runs, by the number of its rows and by the card.

use skein_model::Result;
use skein_model::engine::{self, Activation};

use super::blas::Blas;
use super::gemm::{self, TensorMaps};
use super::{matvec, sparse};
use crate::cuda::driver::Address;
use crate::cuda::scratch::{is_f32, stride};
use crate::cuda::{Cuda, tune};

pub(super) type Product<'a> = engine::Product<'a, Cuda>;

/// The most products in one launch.
pub(super) const MAX_PRODUCTS: usize = 7;

/// What the products keep from step to step.
pub(in crate::cuda) struct Multiplier {
    pub(super) blas: Blas,
    pub(super) maps: TensorMaps,
}

impl Multiplier {
    pub(in crate::cuda) fn new() -> Result<Self> {
        Ok(Self { blas: Blas::new()?, maps: TensorMaps::default() })
    }
}

pub(in crate::cuda) fn multiply(cuda: &Cuda, products: &[Product<'_>]) -> Result<()> {
    let tokens = cuda.tables.rows(products[0].output.per);
    products.iter().for_each(|product| cuda.scratch.parts(product.output).set(1));
    products.iter().for_each(|product| cuda.read_ahead.pass(product.matrix.address()));
    let bytes: usize = products.iter().map(|product| 2 * product.matrix.rows * product.matrix.columns).sum();
    let short = tokens <= 32 && bytes < 12 << 20;
    let ahead = cuda.read_ahead.take(
        (if !short {
            0
        } else if products.len() > 1 {
            tune::get("a1", 0)
        } else {
            tune::get("a3", 0)
        }) << 20,
    );
    let most = if !cuda.gpu.is_hopper {
        16
    } else if products[0].matrix.columns <= 512 {
        tune::get("matvecs", 4)
    } else {
        tune::get("matvec", 4)
    };
    match products {
        // Among more tokens than this, few rows of the matrix are zero for all.
        [product] if product.matrix.by_input && tokens <= tune::get("sparse", 4) => {
            return sparse::launch(cuda, product, tokens);
        }
        [product] if product.matrix.by_input => {}
        _ if tokens <= most => return matvec::launch(cuda, products, tokens, ahead),
        _ => {}
    }

    // cuBLASLt is ahead only on large products, and has neither groups nor activations.
    let is_large = |product: &Product<'_>| {
        tokens > 256
            && tokens * product.matrix.rows * product.matrix.columns
                >= 1 << tune::get(
                    if products.len() > 1 { "blasg" } else { "blas" },
                    if products.len() > 1 { 33 } else { 20 },
                )
            && product.matrix.rows.min(product.matrix.columns) > 512
            && (product.activation == Activation::None || tune::get("blasact", 0) == 1)
    };
    let (library, own): (Vec<_>, Vec<_>) =
        products.iter().partition(|product| !cuda.gpu.is_hopper || is_large(product));
    if !own.is_empty() {
        gemm::launch(cuda, &own, tokens, ahead)?;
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
    }
}
