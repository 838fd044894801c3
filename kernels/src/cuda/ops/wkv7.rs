use skein_model::engine::{self, Plan};
use skein_model::{DType, Result};

use crate::cuda::driver::{Address, Grid, Memory, Stream};
use crate::cuda::scratch::is_f32;
use crate::cuda::slots::Strided;
use crate::cuda::{Cuda, Gpu};

// These mirror wkv7_chunk.cuh and wkv7_prefill.cu.
const CHUNK_TOKENS: usize = 16;
const CHUNK_BYTES: usize = 14_160;
const BANDS: usize = 4;
const MAX_CHUNKS: usize = 16;

/// From this many heads in a step, a full L1 is worth more to the recurrence than an early start.
const FENCED_HEADS: usize = 8192;

/// The flags by which the pieces of a long row take turns. The kernel leaves them all cleared.
pub(in crate::cuda) struct Recurrence {
    turns: Memory,
}

impl Recurrence {
    pub(in crate::cuda) fn new(plan: &Plan, stream: &Stream) -> Result<Self> {
        let bytes = BANDS * plan.layout().capacity.tokens * plan.shape().heads();
        let turns = Memory::new(bytes)?;
        stream.zero(turns.address(), bytes).map(|()| Self { turns })
    }

    /// As many chunks as a block's shared memory holds. Scanning ahead needs four, and the oldest card has that.
    pub(in crate::cuda) fn piece_tokens(gpu: &Gpu) -> usize {
        CHUNK_TOKENS * (gpu.abilities.shared_bytes / CHUNK_BYTES).min(MAX_CHUNKS)
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Wkv7 {
    rows: Address,
    state: Strided,
    inputs: [Address; 5],
    g: Address,
    v_gate: Address,
    v_first: Address,
    v0: Address,
    vectors: [Address; 5],
    norm_weight: Address,
    norm_bias: Address,
    output: Address,
    turns: Address,
    width: u64,
    scans_ahead: bool,
}

#[repr(C)]
pub(super) struct Wkv7Deferred {
    wkv: Wkv7,
    logs: Strided,
}

#[repr(C)]
pub(super) struct Wkv7Serial {
    wkv: Wkv7,
    tokens: Address,
    has_f32_keys: bool,
}

pub(in crate::cuda) fn wkv7(cuda: &Cuda, wkv: &engine::Wkv7<'_, Cuda>) -> Result<()> {
    let Cuda { scratch, tables, slots, gpu, stream, .. } = cuda;
    let [norm_weight, norm_bias] = wkv.norm.map_or([0; 2], |norm| norm.each_ref().map(Memory::address));
    let (v0, v_gate) = wkv.value_residual.map_or((0, 0), |(v0, gate)| (v0.address(), scratch.address(gate)));
    let heads = wkv.r.width / wkv.head_size;
    // Scanning ahead is more work, which pays once three pieces of a row run together. It carries the state in f16.
    let scans_ahead = 3 * heads <= gpu.abilities.multiprocessors && slots.wkv_dtype == DType::F16;
    let parameter = Wkv7 {
        rows: tables.singles.address,
        state: slots.field(wkv.state),
        inputs: [wkv.r, wkv.k, wkv.v, wkv.w, wkv.a].map(|buffer| scratch.address(buffer)),
        g: wkv.g.map_or(0, |g| scratch.address(g)),
        v_gate,
        v_first: scratch.address(wkv.v_first),
        v0,
        vectors: [wkv.w0, wkv.a0, wkv.k_k, wkv.k_a, wkv.r_k].map(Memory::address),
        norm_weight,
        norm_bias,
        output: scratch.address(wkv.output),
        turns: cuda.recurrence.turns.address(),
        width: wkv.r.width as u64,
        scans_ahead,
    };

    // Every ARWKV is one of these, and has no logs.
    if is_f32(wkv.r) || wkv.g.is_none() || wkv.norm.is_none() {
        let parameter = Wkv7Serial { wkv: parameter, tokens: tables.tokens.address, has_f32_keys: is_f32(wkv.r) };
        let grid = Grid { blocks: [heads, tables.singles.len + tables.runs.len, 1], ..Grid::new(1, 128) };
        return stream.launch(gpu.kernel(&format!("wkv7_serial_{}", slots.wkv_dtype))?, grid, &parameter);
    }

    let blocks = [heads, tables.singles.len, 1];
    if cuda.logs.defers(tables.singles.len) {
        if heads * tables.singles.len >= FENCED_HEADS {
            stream.fence();
        }
        let parameter = Wkv7Deferred { wkv: parameter, logs: cuda.logs.of(wkv.state) };
        stream.launch(gpu.kernel("wkv7_deferred")?, Grid { blocks, ..Grid::new(1, 32) }, &parameter)?;
    } else if tables.singles.len > 0 {
        let grid = Grid { blocks, ..Grid::new(1, 128) };
        stream.launch(gpu.kernel(&format!("wkv7_decode_{}", slots.wkv_dtype))?, grid, &parameter)?;
    }
    if tables.runs.len > 0 {
        let chunks = tables.longest_run.div_ceil(CHUNK_TOKENS);
        let has_pieces = tables.longest_run == Recurrence::piece_tokens(gpu);
        let grid = Grid {
            blocks: [heads, tables.runs.len, 1],
            threads: 32 * chunks.max(if has_pieces { 2 * BANDS } else { BANDS }),
            shared_bytes: chunks * CHUNK_BYTES,
            cluster: 1,
        };
        let kernel = gpu.kernel(&format!("wkv7_prefill_{}", slots.wkv_dtype))?;
        stream.launch(kernel, grid, &Wkv7 { rows: tables.runs.address, ..parameter })?;
    }
    Ok(())
}
