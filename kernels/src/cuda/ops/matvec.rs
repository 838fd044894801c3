use skein_model::Result;

use super::multiply::{self, MAX_PRODUCTS, Target};
use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Grid};

const WARPS: usize = 8;
/// The weights of a row that a warp loads at once.
const SLICE: usize = 256;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Product {
    matrix: Address,
    input: Address,
    target: Target,
    k: u32,
    slices: u32,
    slice_length: u32,
    first_block: u32,
}

#[repr(C)]
#[derive(Default)]
struct Matvec {
    products: [Product; MAX_PRODUCTS],
    count: u32,
    tokens: u32,
}

pub(super) fn launch(cuda: &Cuda, products: &[multiply::Product<'_>], tokens: usize) -> Result<()> {
    let mut parameter = Matvec { count: products.len() as u32, tokens: tokens as u32, ..Default::default() };
    let mut blocks = 0;
    for (index, product) in products.iter().enumerate() {
        let k = product.matrix.columns;
        let slices = k.div_ceil(SLICE).next_power_of_two().min(WARPS);
        parameter.products[index] = Product {
            matrix: product.matrix.address(),
            input: cuda.scratch.address(product.input),
            target: Target::new(cuda, product),
            k: k as u32,
            slices: slices as u32,
            slice_length: k.div_ceil(slices).next_multiple_of(32) as u32,
            first_block: blocks as u32,
        };
        blocks += product.matrix.rows.div_ceil(8 * WARPS / slices);
    }
    let kernel = cuda.gpu.kernel(if tokens <= 8 { "matvec_8" } else { "matvec_16" })?;
    cuda.stream.launch(kernel, Grid::new(blocks, 32 * WARPS), &parameter)
}
