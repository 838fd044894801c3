// output[token, row] = activation(Σ input[token, k] · matrix[row, k]), for a group of matrices and up to 8 tokens,
// or 4 if it is quantised.
//
// Reads each weight once, 2 bytes or its code, straight into the registers that the tensor cores take it from. A
// lane's first loads are on their way before the inputs are ready, which keeps memory busy through the small
// kernels that come before.
//
// A sum does not care about the order of k, so each lane takes neighbouring values of both operands.

#include "matvec.cuh"

// A warp's share of a matmul.
struct Slice {
    u32 first_row, start, end;

    __device__ Slice(const Matmul& matmul, u32 rows) {
        u32 warp = threadIdx.x / 32;
        first_row = ((blockIdx.x - matmul.first_block) * WARPS + warp) / matmul.slices * rows;
        start = warp % matmul.slices * matmul.slice_length;
        end = min(start + matmul.slice_length, matmul.k);
    }
};

// Adds up the slices of the same rows. Returns whether this is the warp that has the totals.
DEVICE bool join_slices(const Matmul& matmul, float (&sums)[4]) {
    __shared__ float4 shared[WARPS][32];
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    shared[warp][lane] = make_float4(sums[0], sums[1], sums[2], sums[3]);
    __syncthreads();
    if (warp % matmul.slices > 0) return false;
    EACH(slice, WARPS)
        if (slice > 0 && slice < matmul.slices) {
            float4 other = shared[warp + slice][lane];
            sums[0] += other.x, sums[1] += other.y, sums[2] += other.z, sums[3] += other.w;
        }
    return true;
}

DEVICE void store_pair(const Target& target, u32 tokens, u32 token, u32 row, float first, float second) {
    if (token >= tokens || row >= target.rows) return;
    u64 at = (u64)token * target.stride + row;
    first = activate(target.activation, first), second = activate(target.activation, second);
    target.is_f32 ? store2((float*)target.output + at, first, second) : store2((f16*)target.output + at, first, second);
}

// A warp has 8 rows, and a load 32 of k.
DEVICE void multiply_f16(const Matmul& matmul, u32 tokens) {
    Slice slice(matmul, 8);
    u32 lane = threadIdx.x % 32;
    const f16* row = matmul.matrix + (u64)min(slice.first_row + lane / 4, matmul.target.rows - 1) * matmul.k;
    uint4 weights[LOADS];
    auto load_weights = [&](u32 from) {
        EACH(i, LOADS) {
            u32 k = from + 32 * i + lane % 4 * 8;
            weights[i] = k < slice.end ? stream8(row + k) : uint4{};
        }
    };
    load_weights(slice.start);
    await_inputs();

    float sums[4] = {};
    for (u32 from = slice.start; from < slice.end;) {
        EACH(i, LOADS) {
            u32 k = from + 32 * i + lane % 4 * 8, token = lane / 4;
            uint4 inputs =
                k < slice.end && token < tokens ? *(const uint4*)(matmul.input + token * matmul.k + k) : uint4{};
            mma(sums, make_uint4(inputs.x, 0, inputs.y, 0), weights[i].x, weights[i].y);
            mma(sums, make_uint4(inputs.z, 0, inputs.w, 0), weights[i].z, weights[i].w);
        }
        from += 32 * LOADS;
        if (from < slice.end) load_weights(from);
    }
    if (join_slices(matmul, sums))
        store_pair(matmul.target, tokens, lane / 4, slice.first_row + lane % 4 * 2, sums[0], sums[1]);
}

// A warp has 16 rows, and a load 32 lines of a tile. A block's scales multiply its sums, not its weights.
template <Format FORMAT> DEVICE void multiply_quantised(const Matmul& matmul, u32 tokens) {
    constexpr u32 TILE_LOADS = LINES<FORMAT> / 32, TILES = 4;
    Slice slice(matmul, 16);
    u32 lane = threadIdx.x % 32, row = min(slice.first_row, matmul.target.rows - 1), unit = row % BAND / 16;
    const char* band = (const char*)matmul.matrix + (u64)(row / BAND) * matmul.blocks * TILE_BYTES<FORMAT>;
    const char* own_cells = band + (unit * LINES<FORMAT> + lane % 4 * 8 + lane / 4) * 16;
    const char* own_scales = band + CODE_BYTES<FORMAT> + (8 * unit + lane / 4) * 4;
    uint4 cells[TILES][TILE_LOADS] = {};
    u32 scales[TILES];
    auto load_tile = [&](int i, u32 from) {
        u32 offset = (from / BLOCK + i) * TILE_BYTES<FORMAT>;
        scales[i] = 0;
        if (from + BLOCK * i >= slice.end) return;
        EACH(load, TILE_LOADS) cells[i][load] = stream8((const f16*)(own_cells + offset + 512 * load));
        scales[i] = *(const u32*)(own_scales + offset);
    };
    EACH(i, TILES) load_tile(i, slice.start);
    await_inputs();

    // The inputs wait in shared memory, where reading them does not queue behind the next cells.
    extern __shared__ __align__(16) f16 staged[];
    // The padding puts neighbouring tokens in different banks.
    constexpr u32 INPUT_PADDING = 32;
    u32 stride = matmul.blocks * BLOCK + INPUT_PADDING;
    for (u32 token = 0; token < tokens; ++token)
        for (u32 k = 8 * threadIdx.x; k < matmul.blocks * BLOCK; k += 8 * blockDim.x)
            stage8<false>(staged + token * stride + k, matmul.input + token * matmul.k + k, k < matmul.k);
    await_staged();
    __syncthreads();
    const f16* own_inputs = staged + min(lane / 4, tokens - 1) * stride + lane % 4 * (FORMAT == NF4 ? 16 : 8);

    float sums[4] = {};
    for (u32 from = slice.start; from < slice.end; from += BLOCK * TILES)
        EACH(i, TILES) {
            // Past the slice's end the scales are zeros, so it does not matter which cells and inputs are read.
            float block[4] = {};
            u32 k = min(from + BLOCK * i, (slice.end - 1) / BLOCK * BLOCK);
            uint4 early = *(const uint4*)(own_inputs + k),
                  late = *(const uint4*)(own_inputs + k + (FORMAT == NF4 ? 8 : 32));
            u32 inputs[] = {early.x, early.y, early.z, early.w, late.x, late.y, late.z, late.w};
            EACH(j, 4) {
                if constexpr (FORMAT == NF4)
                    mma(block, decode_fragment<NF4>(cells[i][0], j), inputs[j], inputs[4 + j]);
                else
                    mma(block, decode_fragment<FORMAT>(cells[i][j / 2], j % 2), inputs[2 * j], inputs[2 * j + 1]);
            }
            float2 scale = unpack(scales[i]);
            EACH(j, 4) sums[j] += block[j] * (j < 2 ? scale.x : scale.y);
            load_tile(i, from + BLOCK * TILES);
        }
    EACH(j, 4) sums[j] *= LEVEL<FORMAT>;
    if (join_slices(matmul, sums))
        EACH(e, 2)
            store_pair(matmul.target, tokens, lane % 4 * 2 + e, slice.first_row + lane / 4 * 2, sums[e], sums[2 + e]);
}

// nf4 has fewer bytes in flight, and so registers for one more block, except on Blackwell. Turing stages the inputs
// through registers, and so has too few for three blocks of int8.
constexpr int RESIDENT_BLOCKS = MATRIX_FORMAT == NF4 && SM < 100 ? 4 : MATRIX_FORMAT == INT8 && SM < 80 ? 2 : 3;

// The low-rank matrices of a quantised group are f16.
KERNEL __launch_bounds__(32 * WARPS, RESIDENT_BLOCKS) matvec(const __grid_constant__ Matvec p) {
    let_next_start();
    const Matmul& matmul = find_matmul(p, blockIdx.x);
#if IS_QUANTISED
    if (matmul.format != F16) return multiply_quantised<MATRIX_FORMAT>(matmul, p.tokens);
#endif
    multiply_f16(matmul, p.tokens);
}
