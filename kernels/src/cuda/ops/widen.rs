use skein_model::Result;

use super::multiply::Matmul;
use crate::cuda::driver::{Address, Grid};
use crate::cuda::{Cuda, Matrix};

#[repr(C)]
struct Widen {
    codes: Address,
    scales: Address,
    values: Address,
    lines: u32,
    length: u32,
    by_input: u32,
}

/// The matrices of a group of a layer's matmuls, all in f16. They last until the next call.
pub(super) fn launch(cuda: &Cuda, matmuls: &[Matmul<'_>]) -> Result<Vec<Matrix>> {
    let (mut widened, mut values) = (Vec::new(), cuda.multiplier.widened.address());
    for &Matmul { matrix, .. } in matmuls {
        let Some(quant) = matrix.quant else {
            widened.push(matrix.plain_at(matrix.address()));
            continue;
        };
        let [lines, length] = matrix.stored_shape();
        let parameter = Widen {
            codes: matrix.address(),
            scales: matrix.scales(),
            values,
            lines: lines as u32,
            length: length as u32,
            by_input: matrix.by_input.into(),
        };
        let grid = Grid::new((lines * length).div_ceil(8 * 256), 256);
        cuda.stream.launch(cuda.gpu.kernel(&format!("widen_{quant}"))?, grid, &parameter)?;
        widened.push(matrix.plain_at(values));
        values += 2 * (lines * length) as u64;
    }
    // A matmul loads weights before it awaits its inputs, so it must not overlap these launches.
    cuda.stream.fenced();
    Ok(widened)
}
