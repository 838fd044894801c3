use skein_model::Result;
use skein_model::engine::Gla;

use super::decaying::{self, Decaying, Operands};
use crate::cuda::Cuda;
use crate::cuda::driver::Grid;

// These mirror gla_decode.cu.
const THREADS: usize = 64;
const THREAD_VALUES: usize = 8 * 8;

pub(in crate::cuda) fn gla(cuda: &Cuda, gla: &Gla<'_, Cuda>) -> Result<()> {
    let &Gla { head_size, state, r, k, v, w, g, w0, biases, output } = gla;
    let operands =
        Operands { head_size, state, r, k, v, w: Some(w), g: Some(g), w0, vectors: biases.each_ref(), output };
    let singles = cuda.tables.singles;
    if singles.len > 0 {
        let parameter = Decaying::new(cuda, &operands, cuda.tables.rows_from(singles));
        let blocks = [r.width / head_size, singles.len, head_size * head_size / (THREADS * THREAD_VALUES)];
        let kernel = cuda.gpu.kernel(&format!("gla_decode_{head_size}_{}", cuda.slots.wkv_dtype))?;
        cuda.stream.launch(kernel, Grid { blocks, ..Grid::new(1, THREADS) }, &parameter)?;
    }
    decaying::scan(cuda, "gla_prefill", &operands)
}
