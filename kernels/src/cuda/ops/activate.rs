use skein_model::Result;
use skein_model::engine::Activation;

use super::multiply::{Matmul, activation_code};
use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Grid};
use crate::cuda::scratch::stride;

#[repr(C)]
pub(super) struct Activate {
    values: Address,
    eights: u32,
    activation: u32,
}

/// Applies a matmul's activation to its f16 output.
pub(super) fn launch(cuda: &Cuda, &Matmul { activation, output, .. }: &Matmul<'_>, tokens: usize) -> Result<()> {
    if activation == Activation::None {
        return Ok(());
    }
    let (values, eights) = (cuda.scratch.address(output), tokens * stride(output) / 8);
    let parameter = Activate { values, eights: eights as u32, activation: activation_code(activation) };
    cuda.stream.launch(cuda.gpu.kernel("activate_in_place")?, Grid::new(eights.div_ceil(256), 256), &parameter)
}
