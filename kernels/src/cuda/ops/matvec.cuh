// A group of matmuls of a few tokens, as matvec.rs lays it out. A warp has a few rows and a slice of k, and the warps
// of a block add up their slices.

#include "quant.cuh"

constexpr int MAX_MATMULS = 7, WARPS = 8, LOADS = 8;

struct Matmul {
    const f16 *matrix, *input;
    Target target;
    Format format;
    u32 k, blocks;                          // `blocks` is how many tiles a quantised matrix has in a band.
    u32 slices, slice_length, first_block;  // `slices` divides WARPS, and `slice_length` is a multiple of a load.
};

struct Matvec {
    Matmul matmuls[MAX_MATMULS];
    u32 count, tokens;
};
