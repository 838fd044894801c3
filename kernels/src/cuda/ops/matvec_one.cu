// output[row] = activation(Σ input[k] · matrix[row, k]), for a group of matrices and one token. Hopper only.
//
// Reads each weight once: 2 bytes, or its code. A block holds all of its weights, half in registers and half in shared
// memory, so the card has room for about 30 MB: most of the next matmuls, loaded while the short kernels before them
// run. Those wait for memory too, and would queue behind a flood of loads. So a thread has only two in flight until the
// inputs are ready.

#include "hopper.cuh"
#include "matvec.cuh"

// So few blocks are no flood, and neither are short slices.
constexpr u32 FEW_BLOCKS = 128;

struct Shared {
    uint4 staged[LOADS][32 * WARPS];
    float totals[WARPS][8];
    u64 ready;
};

// Each four lanes have the inputs of one load. Only they take part, so the sums end up spread over the warp.
template <Format FORMAT, int PARTS>
DEVICE void add_load(float (&sums)[4], uint4 load, u32 scale, const uint4 (&inputs)[PARTS], u32 index) {
    EACH(part, PARTS) {
        uint4 weights = weights_of<FORMAT>(load, scale, part),
              own = threadIdx.x % 32 / 4 == index ? inputs[part] : uint4{};
        mma(sums, make_uint4(own.x, 0, own.y, 0), weights.x, weights.y);
        mma(sums, make_uint4(own.z, 0, own.w, 0), weights.z, weights.w);
    }
}

template <Format FORMAT> DEVICE void sum_slices(const Matmul& matmul, Shared& shared) {
    // A lane's load has PARTS × 8 weights. A slice is two halves, of LOADS loads each.
    constexpr u32 PARTS = FORMAT == NF4 ? 4 : FORMAT == INT8 ? 2 : 1, PER_LOAD = 32 * PARTS, HALF = LOADS * PER_LOAD;
    const Target& target = matmul.target;
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, slices = matmul.slices;
    u32 first_row = ((blockIdx.x - matmul.first_block) * WARPS + warp) / slices * 8;
    u32 start = min(warp % slices * matmul.slice_length, matmul.k);
    u32 length = min(matmul.slice_length, matmul.k - start);
    u64 first_weight = (u64)min(first_row + lane / 4, target.rows - 1) * matmul.k + start;
    const f16* row = matmul.matrix + first_weight / PARTS + lane % 4 * 8;

    // The first warp goes ahead, to tell the others when the inputs are ready.
    bool paces = warp > 0 && length > HALF && gridDim.x > FEW_BLOCKS;
    uint4 held[LOADS];
    EACH(i, LOADS) {
        held[i] = PER_LOAD * i < length ? stream8(row + 32 * i) : uint4{};
        stage8(&shared.staged[i][threadIdx.x], row + 32 * (LOADS + i), HALF + PER_LOAD * i < length);
        if (paces && !barrier_is_open(&shared.ready, 0)) await_staged();
    }
    constexpr u32 SCALES = 2 * HALF / BLOCK;
    __shared__ f16 scales[WARPS][8][SCALES + 2];
    if (FORMAT != PLAIN) {
        const f16* stored = matmul.matrix + (u64)target.rows * matmul.k / PARTS + first_weight / BLOCK;
        EACH(i, SCALES / 4) {
            u32 block = 4 * i + lane % 4;
            scales[warp][lane / 4][block] = BLOCK * block < length ? stored[block] : 0;
        }
        __syncwarp();
    }
    await_inputs();
    if (threadIdx.x == 0) barrier_arrive(&shared.ready);

    uint4 inputs[2][PARTS] = {};
    EACH(half, 2)
        EACH(part, PARTS) {
            u32 k = HALF * half + 8 * (PARTS * lane + part);
            if (k < length) inputs[half][part] = *(const uint4*)(matmul.input + start + k);
        }
    await_staged();
    float sums[4] = {};
    EACH(half, 2)
        EACH(i, LOADS) {
            u32 k = HALF * half + PER_LOAD * i + lane % 4 * 8 * PARTS;
            u32 scale = FORMAT == PLAIN ? 0 : scales[warp][lane / 4][k / BLOCK];
            add_load<FORMAT>(sums, half ? shared.staged[i][threadIdx.x] : held[i], scale, inputs[half], i);
        }
    EACH(i, 2) {
        EACH(bit, 3) sums[i] += __shfl_xor_sync(WHOLE_WARP, sums[i], 4 << bit);
        if (lane < 4) shared.totals[warp][2 * lane + i] = FORMAT == PLAIN ? sums[i] : sums[i] * LEVEL;
    }
}

// A thread adds up the slices of one row.
DEVICE void finish(const Matmul& matmul, const Shared& shared) {
    const Target& target = matmul.target;
    u32 rows = 8 * WARPS / matmul.slices, row = (blockIdx.x - matmul.first_block) * rows + threadIdx.x;
    if (threadIdx.x >= rows || row >= target.rows) return;
    float total = 0.f;
    EACH(slice, WARPS)
        if (slice < matmul.slices) total += shared.totals[threadIdx.x / 8 * matmul.slices + slice][threadIdx.x % 8];
    total = activate(target.activation, total);
    if (target.is_f32)
        ((float*)target.output)[row] = total;
    else
        ((f16*)target.output)[row] = pack(total, 0.f);
}

// The low-rank matrices of a group stay plain.
template <Format FORMAT> DEVICE void matvec(const Matvec& p) {
    let_next_start();
    __shared__ Shared shared;
    if (threadIdx.x == 0) barrier_init(&shared.ready, 1);
    __syncthreads();
    u32 index = find_matmul(p);
    if (FORMAT != PLAIN && p.formats[index] != PLAIN)
        sum_slices<FORMAT>(p.matmuls[index], shared);
    else
        sum_slices<PLAIN>(p.matmuls[index], shared);
    __syncthreads();
    finish(p.matmuls[index], shared);
}

KERNEL __launch_bounds__(32 * WARPS, 4) matvec_one(const __grid_constant__ Matvec p) { matvec<PLAIN>(p); }
KERNEL __launch_bounds__(32 * WARPS, 3) matvec_one_int8(const __grid_constant__ Matvec p) { matvec<INT8>(p); }
KERNEL __launch_bounds__(32 * WARPS, 2) matvec_one_nf4(const __grid_constant__ Matvec p) { matvec<NF4>(p); }
