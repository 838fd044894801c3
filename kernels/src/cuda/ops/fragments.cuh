// What gemm_mma.cu and gemm_quantised.cu do alike: a warp takes 16 rows of weights from shared memory into registers,
// step by step, and in the end stores its sums from registers.
//
// A step is 128 bytes of each token's inputs: 64 in f16, or 128 in FP8. So it is four instructions deep either way.

#include "quant.cuh"

template <Format FORMAT> constexpr u32 STEP_TILES = FORMAT == FP8 ? 2 : 1;

// The bytes of one step's weights. A quantised matrix comes in whole bands.
template <Format FORMAT, u32 ROWS> constexpr u32 STEP_BYTES =
    FORMAT == F16 ? ROWS * 128 : STEP_TILES<FORMAT> * TILE_BYTES<FORMAT>;

// A lane's cells of half a step. They are decoded a fragment at a time, so that the tensor cores need not wait for all.
template <Format FORMAT> struct Cells {
    uint4 words[STEP_TILES<FORMAT>];
    u32 scales;  // Of the lane's two rows.

    // `unit` counts the tile's rows in sixteens. One load takes 32 lines, which with nf4 are both halves.
    __device__ void load(const char* tile, u32 unit, bool by_input, int half) {
        u32 lane = threadIdx.x % 32;
        const char* own = tile + (by_input ? 128 * lane + 16 * (unit ^ lane % 8) : 16 * (unit * LINES<FORMAT> + lane));
        if (FORMAT == FP8) own += half * TILE_BYTES<FP8>;
        int first = FORMAT == INT8 ? half : 0;
        if (by_input)
            EACH(i, STEP_TILES<FORMAT>) words[i] = load_matrices<true>(own + (first + i) * 32 * 128);
        else
            EACH(i, STEP_TILES<FORMAT>) words[i] = load_matrices<false>(own + (first + i) * 32 * 16);
        if (FORMAT == NF4 && half == 1) words[0].x = words[0].z, words[0].y = words[0].w;
        scales = ((const u32*)(tile + CODE_BYTES<FORMAT>))[8 * unit + lane / 4];
    }

    // The weights of the half's first or second instruction. FP8 stays as it is, and leaves its scales for the sums.
    __device__ uint4 fragment(int i) const {
        if constexpr (FORMAT == FP8) {
            // This leaves each 16 inputs in another order, which quantise.cu gives to the tokens too.
            auto [w0, w1, w2, w3] = words[i];
            return make_uint4(__byte_perm(w0, w1, 0x6420), __byte_perm(w0, w1, 0x7531), __byte_perm(w2, w3, 0x6420),
                              __byte_perm(w2, w3, 0x7531));
        } else {
            uint4 levels = decode_fragment<FORMAT>(words[0], i);
            u32 first = __byte_perm(scales, 0, 0x1010), second = __byte_perm(scales, 0, 0x3232);
            return make_uint4(multiply_pairs(levels.x, first), multiply_pairs(levels.y, second),
                              multiply_pairs(levels.z, first), multiply_pairs(levels.w, second));
        }
    }
};

// The scales of a warp's tokens, spread over its lanes. Only the inputs of an FP8 matrix have them.
template <Format FORMAT, int TOKENS> struct TokenScales {
    float held[(TOKENS + 31) / 32] = {};

    __device__ TokenScales(const float* scales, u32 first_token, u32 tokens) {
        if (FORMAT == FP8 && scales)
            EACH(i, (TOKENS + 31) / 32) held[i] = scales[min(first_token + 32 * i + threadIdx.x % 32, tokens - 1)];
    }

    // Gives sums their true size.
    __device__ void apply(float (&sums)[TOKENS / 2], u32 row_scales) const {
        if constexpr (FORMAT == FP8) {
            float2 rows = unpack(row_scales);
            rows.x *= LEVEL<FP8>, rows.y *= LEVEL<FP8>;
            EACH(j, TOKENS / 8)
                EACH(e, 2) {
                    float token = __shfl_sync(WHOLE_WARP, held[j / 4], j % 4 * 8 + threadIdx.x % 4 * 2 + e);
                    sums[4 * j + e] *= rows.x * token, sums[4 * j + 2 + e] *= rows.y * token;
                }
        } else {
            EACH(i, TOKENS / 2) sums[i] *= LEVEL<FORMAT>;
        }
    }
};

// With f16 weights, a lane's sums are of rows r and r + 8. It trades one of them for a neighbour of the other, and
// returns the first of its rows.
template <int COUNT> DEVICE u32 pair_rows(float (&sums)[COUNT]) {
    u32 row = threadIdx.x % 32 / 4;
    bool is_odd = row % 2;
    EACH(j, COUNT / 4)
        EACH(e, 2) {
            float &upper = sums[4 * j + e], &lower = sums[4 * j + 2 + e];
            float traded = __shfl_xor_sync(WHOLE_WARP, is_odd ? upper : lower, 4);
            upper = is_odd ? traded : upper, lower = is_odd ? lower : traded;
        }
    return is_odd ? row + 7 : row;
}

// Stores a warp's sums of 16 rows by 2 · COUNT tokens. A token's rows leave together, in whole sectors.
template <int COUNT> DEVICE void store_sums(const Target& target, float (&sums)[COUNT], bool is_f16, u32 first_row,
                                            u32 first_token, u32 tokens, u32 part) {
    activate(target.activation, sums);
    u32 row = first_row + (is_f16 ? pair_rows(sums) : threadIdx.x % 32 / 4 * 2);
    u32 token = first_token + threadIdx.x % 4 * 2;
    if (row >= target.rows) return;
    int left = tokens - token;
    u32 stride = target.stride;
    auto store = [&](auto* output) {
        output += ((u64)part * tokens + token) * stride + row;
        EACH(j, COUNT / 4) {
            if (left > 8 * j) store2(output, sums[4 * j], sums[4 * j + 2]);
            if (left > 8 * j + 1) store2(output + stride, sums[4 * j + 1], sums[4 * j + 3]);
            output += 8 * stride;
        }
    };
    target.is_f32 ? store((float*)target.output) : store((f16*)target.output);
}
