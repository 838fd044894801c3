// output[token, row] = activation(Σ input[token, k] · matrix[row, k]), for a group of matrices and up to 16 tokens.
//
// Reads each weight once, 2 bytes, straight into the registers that the tensor cores take it from. The first 256
// weights of each slice are on their way before the inputs are ready, which keeps memory busy through the small kernels
// that come before.
//
// Quantised weights come in loads of the same size, so two or four times as many are on their way. They become f16 in
// registers. That kernel takes any number of tokens, 16 for each block along y.

#include "matvec.cuh"

template <int TOKENS, Format FORMAT> DEVICE void matvec(const Matvec& p, const Matmul& matmul, u32 first_token) {
    constexpr u32 PER_LANE = FORMAT == NF4 ? 32 : FORMAT == INT8 ? 16 : 8, PER_LOAD = 4 * PER_LANE;
    const Target& target = matmul.target;
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, slices = matmul.slices;
    u32 first_row = ((blockIdx.x - matmul.first_block) * WARPS + warp) / slices * 8;

    // The sum does not care about the order of k, so each lane takes neighbouring values of both operands.
    u32 start = warp % slices * matmul.slice_length, end = min(start + matmul.slice_length, matmul.k);
    u32 stored_k = FORMAT == PLAIN ? matmul.k : whole_blocks(matmul.k);
    u64 first_weight = (u64)min(first_row + lane / 4, target.rows - 1) * stored_k;
    const f16* row = matmul.matrix + first_weight / (PER_LANE / 8);
    const f16* row_scales = matmul.matrix + (u64)target.rows * stored_k / (PER_LANE / 8) + first_weight / BLOCK;
    const f16* input = matmul.input + (first_token + lane / 4) * matmul.k;
    uint4 weights[LOADS];
    u32 scales[LOADS];
    auto load_weights = [&](u32 from) {
        EACH(i, LOADS) {
            u32 k = from + PER_LOAD * i + lane % 4 * PER_LANE;
            weights[i] = k < end ? stream8(row + k / (PER_LANE / 8)) : uint4{};
            scales[i] = FORMAT != PLAIN && k < end ? row_scales[k / BLOCK] : 0;
        }
    };
    load_weights(start);
    await_inputs();

    float sums[4] = {};
    for (u32 from = start; from < end;) {
        EACH(i, LOADS)
            EACH(part, PER_LANE / 8) {
                u32 k = from + PER_LOAD * i + lane % 4 * PER_LANE + 8 * part, token = first_token + lane / 4;
                uint4 low = {}, high = {}, eight = weights_of<FORMAT>(weights[i], scales[i], part);
                if (k < end && token < p.tokens) low = *(const uint4*)(input + k);
                if (TOKENS > 8 && k < end && token + 8 < p.tokens) high = *(const uint4*)(input + 8 * matmul.k + k);
                mma(sums, make_uint4(low.x, high.x, low.y, high.y), eight.x, eight.y);
                mma(sums, make_uint4(low.z, high.z, low.w, high.w), eight.z, eight.w);
            }
        from += PER_LOAD * LOADS;
        if (from < end) load_weights(from);
    }
    if (FORMAT != PLAIN)
        EACH(i, 4) sums[i] *= LEVEL;

    __shared__ float4 shared[WARPS][32];
    shared[warp][lane] = make_float4(sums[0], sums[1], sums[2], sums[3]);
    __syncthreads();
    if (warp % slices > 0 || first_row >= target.rows) return;
    EACH(slice, WARPS)
        if (slice > 0 && slice < slices) {
            float4 other = shared[warp + slice][lane];
            sums[0] += other.x, sums[1] += other.y, sums[2] += other.z, sums[3] += other.w;
        }
    EACH(half, TOKENS / 8) {
        u32 token = first_token + lane / 4 + 8 * half;
        u64 at = (u64)token * target.stride + first_row + lane % 4 * 2;
        float x = activate(target.activation, sums[2 * half]), y = activate(target.activation, sums[2 * half + 1]);
        if (token < p.tokens)
            target.is_f32 ? store2((float*)target.output + at, x, y) : store2((f16*)target.output + at, x, y);
    }
}

// The low-rank matrices of a group stay plain.
template <int TOKENS, Format FORMAT> DEVICE void matvec(const Matvec& p) {
    let_next_start();
    u32 index = find_matmul(p), first_token = FORMAT == PLAIN ? 0 : TOKENS * blockIdx.y;
    if (FORMAT != PLAIN && p.formats[index] != PLAIN) return matvec<TOKENS, FORMAT>(p, p.matmuls[index], first_token);
    matvec<TOKENS, PLAIN>(p, p.matmuls[index], first_token);
}

#define MATVEC(name, TOKENS, FORMAT, BLOCKS) \
    KERNEL __launch_bounds__(32 * WARPS, BLOCKS) name(const __grid_constant__ Matvec p) { matvec<TOKENS, FORMAT>(p); }
MATVEC(matvec_8, 8, PLAIN, 3)
MATVEC(matvec_16, 16, PLAIN, 3)
MATVEC(matvec_8_int8, 8, INT8, 3)
MATVEC(matvec_16_int8, 16, INT8, 2)
MATVEC(matvec_8_nf4, 8, NF4, 3)
MATVEC(matvec_16_nf4, 16, NF4, 2)
