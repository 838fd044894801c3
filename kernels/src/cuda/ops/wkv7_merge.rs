use skein_model::Result;

use crate::cuda::Cuda;
use crate::cuda::driver::Grid;
use crate::cuda::slots::Strided;

const MAX_SLOTS: usize = 256;
const HEAD_VALUES: usize = 64 * 64;

#[repr(C)]
pub(super) struct Wkv7Merge {
    states: Strided,
    logs: Strided,
    state_layer_stride: u64,
    log_layer_stride: u64,
    /// Each slot, and the tokens of its log.
    slots: [[u16; 2]; MAX_SLOTS],
}

/// Brings the states of these slots up to date, after all that was started. A slot whose log is empty costs nothing.
pub(in crate::cuda) fn merge_logs(cuda: &mut Cuda, slots: &[usize]) -> Result<()> {
    let Some(field) = cuda.slots.first_wkv else { return Ok(()) };
    let mut stale = Vec::new();
    for &slot in slots {
        let logged = cuda.logs.take(slot);
        if logged > 0 {
            stale.push([slot as u16, logged.into()]);
        }
    }
    for stale in stale.chunks(MAX_SLOTS) {
        let mut parameter = Wkv7Merge {
            states: cuda.slots.field(field),
            logs: cuda.logs.of(field),
            state_layer_stride: cuda.slots.layer_stride(),
            log_layer_stride: cuda.logs.layer_stride(),
            slots: [[0; 2]; MAX_SLOTS],
        };
        parameter.slots[..stale.len()].copy_from_slice(stale);
        let grid = Grid { blocks: [field.len / HEAD_VALUES, cuda.slots.layers, stale.len()], ..Grid::new(1, 32) };
        // The kernel does not await its inputs, so it must not overlap the step before.
        cuda.stream.fence();
        cuda.stream.launch(cuda.gpu.kernel("wkv7_merge")?, grid, &parameter)?;
    }
    Ok(())
}
