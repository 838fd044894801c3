//! The parameter of the recurrences whose state only decays, and the launch of their chunked scan, scan.cuh.

use skein_model::Result;
use skein_model::engine::{Buffer, Field};

use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Grid, Memory};
use crate::cuda::slots::Strided;
use crate::cuda::tables::Rows;

// These mirror scan.cuh.
const CHUNK_TOKENS: usize = 16;
const BAND_VALUES: usize = 16;
const MAX_CHUNKS: usize = 8;

/// What `Gla` and `Wkv6` of skein-model both have.
pub(super) struct Operands<'a> {
    pub(super) head_size: usize,
    pub(super) state: Field,
    pub(super) r: Buffer,
    pub(super) k: Buffer,
    pub(super) v: Buffer,
    pub(super) w: Option<Buffer>,
    pub(super) g: Option<Buffer>,
    pub(super) w0: &'a Memory,
    pub(super) vectors: [&'a Memory; 3],
    pub(super) output: Buffer,
}

#[repr(C)]
pub(super) struct Decaying {
    rows: Rows,
    state: Strided,
    inputs: [Address; 5],
    w0: Address,
    vectors: [Address; 3],
    output: Address,
    width: u32,
    heads_per_key: u32,
    chunks: u32,
}

impl Decaying {
    pub(super) fn new(cuda: &Cuda, operands: &Operands<'_>, rows: Rows) -> Self {
        let &Operands { state, r, k, v, w, g, w0, vectors, output, .. } = operands;
        let address = |buffer: Option<Buffer>| buffer.map_or(0, |buffer| cuda.scratch.address(buffer));
        Self {
            rows,
            state: cuda.slots.field(state),
            inputs: [Some(r), Some(k), Some(v), w, g].map(address),
            w0: w0.address(),
            vectors: vectors.map(Memory::address),
            output: cuda.scratch.address(output),
            width: r.width as u32,
            heads_per_key: (r.width / k.width) as u32,
            chunks: 0,
        }
    }
}

/// Runs the step's rows of more than one token, if it has any. `file` is the stem of the kernel's file.
pub(super) fn scan(cuda: &Cuda, file: &str, operands: &Operands<'_>) -> Result<()> {
    let Cuda { tables, gpu, .. } = cuda;
    if tables.runs.len == 0 {
        return Ok(());
    }
    let head_size = operands.head_size;
    let chunk_bytes = if head_size == 64 { 14_848 } else { 27_392 };
    let most_chunks = (gpu.abilities.shared_bytes / chunk_bytes).min(MAX_CHUNKS);
    let chunks = tables.longest_run.div_ceil(CHUNK_TOKENS).min(most_chunks);
    let parameter = Decaying { chunks: chunks as u32, ..Decaying::new(cuda, operands, tables.rows_from(tables.runs)) };
    let grid = Grid {
        blocks: [operands.r.width / head_size, tables.runs.len, 1],
        threads: 32 * chunks.max(head_size / BAND_VALUES),
        shared_bytes: chunks * chunk_bytes,
        cluster: 1,
    };
    cuda.stream.launch(gpu.kernel(&format!("{file}_{head_size}_{}", cuda.slots.wkv_dtype))?, grid, &parameter)
}
