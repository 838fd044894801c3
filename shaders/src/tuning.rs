//! Every number that trades one kind of speed for another. None changes a result by more than rounding.
//!
//! They suit an H100, with its 132 multiprocessors and the 2 MB of loads that must be in flight to keep its memory
//! busy. The tiles of cooperative matrices were measured there. Thread counts are powers of two.

use skein_model::engine::Capacity;

use crate::features::Features;

/// The largest step, where a binding holds 1 GiB and where it does not. Scratch is one binding, of up to 0.5 MB a
/// token.
pub(crate) const LARGE_STEP: Capacity = Capacity { slots: 1, tokens: 2048, logit_rows: 2048 };
pub(crate) const SMALL_STEP: Capacity = Capacity { slots: 1, tokens: 256, logit_rows: 256 };

/// Up to this many tokens, a matmul only streams its weights. Beyond, it goes by tiles.
pub(crate) fn few_tokens(features: &Features) -> usize {
    if features.matrices.is_some() { 8 } else { 16 }
}

/// The most tokens of each choice below, so that every shader can be compiled before the first step.
pub(crate) const STEP_SIZES: [usize; 7] = [1, 4, 8, 32, 64, 256, LARGE_STEP.tokens];

pub(crate) const CHANNEL_THREADS: usize = 64;
pub(crate) const ADAPTER_THREADS: usize = 128;
/// These three are upper bounds. A small model or an adapter's limits make them less.
pub(crate) const NORM_THREADS: usize = 512;
pub(crate) const SPARSE_THREADS: usize = 512;
pub(crate) const SAMPLE_THREADS: usize = 1024;
/// Loads in flight in each thread.
pub(crate) const SPARSE_LOADS: usize = 8;
pub(crate) const SAMPLE_LOADS: usize = 4;

/// `threads / lanes` must be 2, 4 or 8, and each of `threads × tokens` may take 16 bytes of the group's memory.
pub(crate) struct Matvec {
    pub(crate) tokens: usize,
    pub(crate) threads: usize,
    /// The threads that share four rows.
    pub(crate) lanes: usize,
    /// Of each row, in each thread.
    pub(crate) loads: usize,
}

pub(crate) fn matvec(tokens: usize, inputs: usize, features: &Features) -> Matvec {
    let (tokens, loads) = match tokens {
        1 => (1, 4),
        2..=4 => (4, 2),
        _ => (8, 2),
    };
    // Without subgroups, all sums meet in the group's memory, and every adapter must have room for them.
    let threads = if features.subgroup == 1 && tokens == 8 { 64 } else { 128 };
    match inputs {
        513.. => Matvec { tokens, threads, lanes: threads / 2, loads },
        // A CPU has no use for loads in flight, and takes seconds to compile them.
        _ if features.is_software => Matvec { tokens, threads: 32, lanes: 8, loads: 1 },
        // The second halves of the low-rank pairs have too few inputs for a wide team.
        _ => Matvec { tokens, threads, lanes: 16, loads },
    }
}

/// The size of some matmuls that run together.
#[derive(Clone, Copy)]
pub(crate) struct Work {
    pub(crate) tokens: usize,
    /// Of all the matrices.
    pub(crate) rows: usize,
    /// Of the widest matrix.
    pub(crate) inputs: usize,
    /// Whether the result may be left as partial sums.
    pub(crate) can_split: bool,
}

/// A group's outputs, and the inputs that it holds at a time.
pub(crate) struct Tile {
    pub(crate) tokens: usize,
    pub(crate) rows: usize,
    pub(crate) depth: usize,
    pub(crate) threads: usize,
}

const MULTIPROCESSORS: usize = 132;
const MAX_PARTIAL_SUMS: usize = 8;

impl Tile {
    /// Among how many groups to share each tile's rounds, so that the card is full. Each gets at least two rounds.
    pub(crate) fn partial_sums(&self, work: Work) -> usize {
        // Through Vulkan, the groups on a multiprocessor have about 48 KiB of memory among them, which holds one large
        // tile or two small ones.
        let resident = if self.tokens > 64 { 1 } else { 2 };
        let tiles = work.tokens.div_ceil(self.tokens) * work.rows.div_ceil(self.rows);
        let rounds = work.inputs.div_ceil(self.depth);
        (resident * MULTIPROCESSORS / tiles).min(rounds / 2).clamp(1, MAX_PARTIAL_SUMS)
    }
}

/// Without cooperative matrices, a thread has 32 outputs. A tile fits the 16 KiB that every adapter gives a group.
pub(crate) fn scalar_tile(is_f16: bool) -> Tile {
    Tile { tokens: 64, rows: 64, depth: if is_f16 { 32 } else { 16 }, threads: 128 }
}

/// A tile in cooperative matrices, along the tokens and along the rows. It must fit [`MATRIX_TILE_BYTES`].
pub(crate) struct MatrixTile {
    pub(crate) teams: [usize; 2],
    /// The matrices of each team.
    pub(crate) each: [usize; 2],
}

/// The depth of every such tile, in matrices.
pub(crate) const MATRIX_STEPS: usize = 4;
/// With matrices of 16 × 16.
pub(crate) const MATRIX_TILE_BYTES: usize = 48 << 10;

/// Large tiles move the fewest bytes, and are taken where there are enough of them for most of the card.
pub(crate) fn matrix_tile(work: Work) -> MatrixTile {
    let large_tiles = work.tokens.div_ceil(128) * work.rows.div_ceil(128);
    let large_groups = if work.can_split { MAX_PARTIAL_SUMS * large_tiles } else { large_tiles };
    if work.tokens <= 32 {
        MatrixTile { teams: [1, 4], each: [2, 1] }
    } else if work.tokens <= 64 || large_groups < MULTIPROCESSORS * 3 / 4 {
        MatrixTile { teams: [2, 2], each: [2, 2] }
    } else if work.tokens <= 256 {
        MatrixTile { teams: [2, 4], each: [4, 2] }
    } else {
        MatrixTile { teams: [2, 2], each: [4, 4] }
    }
}

/// The threads that share the keys of each value of a head, in a row of several tokens. Such a row is bound by the time
/// that one token takes, which two threads make shorter. Their chunk of tokens takes 24 KiB.
pub(crate) fn prefill_lanes(head_size: usize, features: &Features) -> usize {
    if head_size == 64 && features.subgroup > 1 && features.group_bytes >= 32 << 10 { 2 } else { 1 }
}

/// The tokens of such a row that are prepared together. With heads of 128, four fit the 16 KiB that every group has.
pub(crate) fn prefill_chunk(head_size: usize, lanes: usize) -> usize {
    if head_size > 64 { 4 } else { 8 * lanes }
}
