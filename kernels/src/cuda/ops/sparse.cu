// parts[part, token, column] = Σ input[token, k] · matrix[k, column], over the k of that part whose input is not zero.
//
// About nine in ten of the channel mix's activations are zero, and their rows are never read: 2 bytes for each weight
// that counts. A block has 64 columns, so a row's share is one 128-byte line. Each warp lists the non-zero inputs of
// its 256, and then reads four rows at a time. Quantised, a share is a half or a quarter of a line.

#include "quant.cuh"

constexpr int WARPS = 8, SPAN = 256, LOADS = 12;

struct Sparse {
    const f16 *matrix, *input;  // A quantised matrix is its codes, and then its scales.
    float* parts;
    u32 k, columns;
};

template <Format FORMAT> DEVICE void skip_zeros(const Sparse& p) {
    let_next_start();
    __shared__ u32 lists[WARPS][SPAN];  // The offset of a row in the high half, and its input in the low.
    __shared__ uint4 scales[WARPS][SPAN / BLOCK][8];
    __shared__ float totals[WARPS][64];
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, part = blockIdx.y, token = blockIdx.z;
    u32 column = min(64 * blockIdx.x + lane % 8 * 8, p.columns - 8);
    u32* list = lists[warp];
    await_inputs();

    Eight sums = {};
    for (u32 first = (part * WARPS + warp) * SPAN; first < p.k; first += gridDim.y * WARPS * SPAN) {
        uint4 loaded =
            first + 8 * lane < p.k ? *(const uint4*)(p.input + (u64)token * p.k + first + 8 * lane) : uint4{};
        u32 pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w}, count = 0;
        __syncwarp();
        if (FORMAT != PLAIN && first + lane / 8 * BLOCK < p.k) {
            const f16* all = p.matrix + bytes_of(FORMAT, (u64)whole_blocks(p.k) * p.columns) / 2;
            scales[warp][lane / 8][lane % 8] =
                *(const uint4*)(all + (u64)(first / BLOCK + lane / 8) * p.columns + column);
        }
        EACH(i, 8) {
            u32 bits = pairs[i / 2] >> (i % 2 * 16) & 0xffff;
            u32 present = __ballot_sync(WHOLE_WARP, bits & 0x7fff);
            if (bits & 0x7fff) list[count + __popc(present & ((1u << lane) - 1))] = (8 * lane + i) << 16 | bits;
            count += __popc(present);
        }
        __syncwarp();

        for (u32 next = lane / 8; next < count; next += 4 * LOADS) {
            uint4 weights[LOADS];
            uint2 codes[LOADS];
            EACH(i, LOADS)
                if (next + 4 * i < count) {
                    u64 row = (u64)(first + (list[next + 4 * i] >> 16)) * p.columns;
                    if (FORMAT == PLAIN) weights[i] = stream8(p.matrix + row + column);
                    if (FORMAT != PLAIN) codes[i] = load_codes<FORMAT>(p.matrix, row + column);
                }
            EACH(i, LOADS)
                if (next + 4 * i < count) {
                    float input = unpack(list[next + 4 * i]).x;
                    if (FORMAT != PLAIN)
                        weights[i] =
                            scaled<FORMAT>(codes[i], scales[warp][(list[next + 4 * i] >> 16) / BLOCK][lane % 8]);
                    Eight row = unpack(weights[i]);
                    EACH(c, 8) sums[c] += input * row[c];
                }
        }
    }

    EACH(c, 8) {
        sums[c] += __shfl_xor_sync(WHOLE_WARP, sums[c], 8);
        sums[c] += __shfl_xor_sync(WHOLE_WARP, sums[c], 16);
        if (lane < 8) totals[warp][8 * lane + c] = sums[c];
    }
    __syncthreads();
    column = 64 * blockIdx.x + threadIdx.x;
    if (threadIdx.x >= 64 || column >= p.columns) return;
    float total = 0.f;
    EACH(other, WARPS) total += totals[other][threadIdx.x];
    p.parts[((u64)part * gridDim.z + token) * p.columns + column] = FORMAT == PLAIN ? total : total * LEVEL;
}

KERNEL __launch_bounds__(32 * WARPS, 2) sparse(Sparse p) { skip_zeros<PLAIN>(p); }
KERNEL __launch_bounds__(32 * WARPS, 2) sparse_int8(Sparse p) { skip_zeros<INT8>(p); }
KERNEL __launch_bounds__(32 * WARPS, 2) sparse_nf4(Sparse p) { skip_zeros<NF4>(p); }
