// A group of matmuls of a few tokens, as matvec.rs lays it out. A warp has 8 rows and a slice of k, and the warps of a
// block add up their slices.

#include "quant.cuh"

constexpr int MAX_MATMULS = 7, WARPS = 8, LOADS = 8;

struct Matmul {
    const f16 *matrix, *input;  // A quantised matrix is its codes, and then its scales.
    Target target;
    u32 k, slices, slice_length, first_block;  // `slices` divides WARPS, and `slice_length` is a multiple of a load.
};

struct Matvec {
    Matmul matmuls[MAX_MATMULS];
    u32 count, tokens;
    Format formats[MAX_MATMULS];
};

// The index of this block's matmul.
DEVICE u32 find_matmul(const Matvec& p) {
    u32 index = 0;
    while (index + 1 < p.count && blockIdx.x >= p.matmuls[index + 1].first_block) ++index;
    return index;
}

// Eight of the weights in a load.
template <Format FORMAT> DEVICE uint4 weights_of(uint4 load, u32 scale, int part) {
    u32 words[] = {load.x, load.y, load.z, load.w};
    if constexpr (FORMAT == INT8) return scaled<INT8>({words[2 * part], words[2 * part + 1]}, eight_times(scale));
    if constexpr (FORMAT == NF4) return scaled<NF4>({words[part]}, eight_times(scale));
    return load;
}
