// parts[part, token, row] = Σ input[token, k] · matrix[row, k], over the k of that part whose input is not zero.
//
// About nine in ten of the channel mix's activations are zero, and their weights are never read: 2 bytes for each one
// that counts, or 1 if it is quantised. The matrix is stored by input, and a block has as many rows as make an input's
// share one 128-byte line. Each warp lists the non-zero inputs of its 256, and then reads four lines at a time.

#include "quant.cuh"

constexpr int WARPS = 8, SPAN = 256;

struct Sparse {
    const f16 *matrix, *input;
    float* parts;
    u32 k, rows, blocks;  // `blocks` is how many tiles a quantised matrix has in a band.
};

// What a lane reads of the block's rows. `first` is where the warp's span begins, and `offset` counts from there.
template <Format FORMAT> struct Lines {
    static constexpr int EIGHTS = 2, LOADS = 10;
    const char* band;
    uint4 (&scales)[SPAN / BLOCK][BAND / 8];

    __device__ static Lines of(const Sparse& p) {
        __shared__ uint4 scales[WARPS][SPAN / BLOCK][BAND / 8];
        return {(const char*)p.matrix + (u64)blockIdx.x * p.blocks * TILE_BYTES<FORMAT>, scales[threadIdx.x / 32]};
    }

    __device__ void stage_scales(const Sparse& p, u32 first) const {
        EACH(i, SPAN / BLOCK / 2) {
            u32 tile = 2 * i + threadIdx.x % 32 / 16, piece = threadIdx.x % 16;
            const char* stored = band + (first / BLOCK + tile) * TILE_BYTES<FORMAT> + CODE_BYTES<FORMAT>;
            stage8<false>(&scales[tile][piece], (const f16*)stored + 8 * piece, first + BLOCK * tile < p.k);
        }
    }

    __device__ uint4 load(u32 k) const {
        u32 line = FORMAT == NF4 ? k % BLOCK / 16 * 8 + k % 8 / 2 * 2 + k % 16 / 8 : k % BLOCK;
        return stream8(
            (const f16*)(band + k / BLOCK * TILE_BYTES<FORMAT> + 128 * line + 16 * ((threadIdx.x ^ line) % 8)));
    }

    __device__ Eight weights(uint4 loaded, u32 offset, int eight) const {
        auto four = [&](u32 bytes) {
            if constexpr (FORMAT == NF4) {
                uint2 both = look_up(bytes);
                bytes = __byte_perm(both.x, both.y, offset % 2 ? 0x7531 : 0x6420);
            }
            return make_uint2(decode<FORMAT, 0, 1>(bytes), decode<FORMAT, 2, 3>(bytes));
        };
        uint2 early = four(eight ? loaded.z : loaded.x), late = four(eight ? loaded.w : loaded.y);
        uint4 scale = scales[offset / BLOCK][threadIdx.x % 8 * 2 + eight];
        if constexpr (FORMAT == FP8) {
            // An FP8 level times its scale may be beyond f16.
            Eight weights = unpack(make_uint4(early.x, early.y, late.x, late.y)), factors = unpack(scale);
            EACH(i, 8) weights[i] *= factors[i];
            return weights;
        }
        return unpack(make_uint4(multiply_pairs(early.x, scale.x), multiply_pairs(early.y, scale.y),
                                 multiply_pairs(late.x, scale.z), multiply_pairs(late.y, scale.w)));
    }
};

template <> struct Lines<F16> {
    static constexpr int EIGHTS = 1, LOADS = 12;
    const f16* own;
    u32 rows;

    __device__ static Lines of(const Sparse& p) {
        return {p.matrix + min(64 * blockIdx.x + threadIdx.x % 8 * 8, p.rows - 8), p.rows};
    }
    __device__ void stage_scales(const Sparse&, u32) const {}
    __device__ uint4 load(u32 k) const { return stream8(own + (u64)k * rows); }
    __device__ Eight weights(uint4 loaded, u32, int) const { return unpack(loaded); }
};

// Lists the span's inputs that are not zero, each with its offset in the high half. Returns how many they are.
DEVICE u32 list_inputs(const Sparse& p, u32 first, u32* list) {
    u32 lane = threadIdx.x % 32, k = first + 8 * lane, count = 0;
    uint4 loaded = k < p.k ? *(const uint4*)(p.input + (u64)blockIdx.z * p.k + k) : uint4{};
    u32 pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
    EACH(i, 8) {
        u32 bits = pairs[i / 2] >> (i % 2 * 16) & 0xffff;
        u32 present = __ballot_sync(WHOLE_WARP, bits & 0x7fff);
        if (bits & 0x7fff) list[count + __popc(present & ((1u << lane) - 1))] = (8 * lane + i) << 16 | bits;
        count += __popc(present);
    }
    return count;
}

KERNEL __launch_bounds__(32 * WARPS, 2) sparse(Sparse p) {
    let_next_start();
    constexpr Format FORMAT = MATRIX_FORMAT;
    constexpr int EIGHTS = Lines<FORMAT>::EIGHTS, LOADS = Lines<FORMAT>::LOADS, ROWS = 64 * EIGHTS;
    __shared__ u32 lists[WARPS][SPAN];
    __shared__ float totals[WARPS][ROWS];
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, part = blockIdx.y, token = blockIdx.z;
    u32 *list = lists[warp], first = (part * WARPS + warp) * SPAN;
    auto lines = Lines<FORMAT>::of(p);
    lines.stage_scales(p, first);
    await_inputs();

    Eight sums[EIGHTS] = {};
    while (first < p.k) {
        u32 count = list_inputs(p, first, list);
        if (FORMAT != F16) await_staged();
        __syncwarp();
        for (u32 next = lane / 8; next < count; next += 4 * LOADS) {
            uint4 loaded[LOADS];
            EACH(i, LOADS)
                if (next + 4 * i < count) loaded[i] = lines.load(first + (list[next + 4 * i] >> 16));
            EACH(i, LOADS)
                if (next + 4 * i < count) {
                    u32 entry = list[next + 4 * i];
                    EACH(eight, EIGHTS) {
                        Eight weights = lines.weights(loaded[i], entry >> 16, eight);
                        EACH(c, 8) sums[eight][c] += unpack(entry).x * weights[c];
                    }
                }
        }
        __syncwarp();
        first += gridDim.y * WARPS * SPAN;
        if (first < p.k) lines.stage_scales(p, first);
    }

    EACH(c, 8 * EIGHTS) {
        float sum = sums[c / 8][c % 8];
        sum += __shfl_xor_sync(WHOLE_WARP, sum, 8);
        sum += __shfl_xor_sync(WHOLE_WARP, sum, 16);
        if (lane < 8) totals[warp][8 * EIGHTS * lane + c] = sum;
    }
    __syncthreads();
    u32 row = ROWS * blockIdx.x + threadIdx.x;
    if (threadIdx.x >= ROWS || row >= p.rows) return;
    float total = 0.f;
    EACH(other, WARPS) total += totals[other][threadIdx.x];
    p.parts[((u64)part * gridDim.z + token) * p.rows + row] = total * LEVEL<FORMAT>;
}
