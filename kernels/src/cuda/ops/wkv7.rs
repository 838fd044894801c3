use skein_model::{Result, engine};

use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Grid, Memory};
use crate::cuda::slots::Strided;

// These mirror wkv7_prefill.cu.
const CHUNK_TOKENS: usize = 16;
const CHUNK_BYTES: usize = 19_264;
const SCAN_THREADS: usize = 128;
const MAX_HELPERS: usize = 11;

#[repr(C)]
#[derive(Clone, Copy)]
struct Wkv7 {
    rows: Address,
    state: Strided,
    inputs: [Address; 6],
    v_gate: Address,
    v_first: Address,
    v0: Address,
    vectors: [Address; 7],
    output: Address,
    width: u64,
}

pub(in crate::cuda) fn wkv7(cuda: &Cuda, wkv: &engine::Wkv7<'_, Cuda>) -> Result<()> {
    let Cuda { scratch, tables, slots, gpu, stream, .. } = cuda;
    let (v0, v_gate) = wkv.value_residual.map_or((0, 0), |(v0, gate)| (v0.address(), scratch.address(gate)));
    let parameter = Wkv7 {
        rows: tables.singles.address,
        state: slots.field(wkv.state),
        inputs: [wkv.r, wkv.k, wkv.v, wkv.w, wkv.a, wkv.g].map(|buffer| scratch.address(buffer)),
        v_gate,
        v_first: scratch.address(wkv.v_first),
        v0,
        vectors: [wkv.w0, wkv.a0, wkv.k_k, wkv.k_a, wkv.r_k, wkv.norm_weight, wkv.norm_bias].map(Memory::address),
        output: scratch.address(wkv.output),
        width: wkv.r.width as u64,
    };
    let heads = wkv.r.width / wkv.head_size;

    if tables.singles.len > 0 {
        let grid = Grid { blocks: [heads, tables.singles.len, 1], threads: 128, shared_bytes: 0 };
        stream.launch(gpu.kernel(&format!("wkv7_decode_{}", slots.wkv_dtype))?, grid, &parameter)?;
    }
    if tables.runs.len > 0 {
        let helpers = tables.longest_run.div_ceil(CHUNK_TOKENS).min(gpu.shared_bytes / CHUNK_BYTES).min(MAX_HELPERS);
        let grid = Grid {
            blocks: [heads, tables.runs.len, 1],
            threads: SCAN_THREADS + 32 * helpers,
            shared_bytes: helpers * CHUNK_BYTES,
        };
        let kernel = gpu.kernel(&format!("wkv7_prefill_{}", slots.wkv_dtype))?;
        stream.launch(kernel, grid, &Wkv7 { rows: tables.runs.address, ..parameter })?;
    }
    Ok(())
}
