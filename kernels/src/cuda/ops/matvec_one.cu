// output[row] = activation(Σ input[k] · matrix[row, k]), for a group of f16 matrices and one token, on cards whose
// launches overlap.
//
// Reads each weight once, 2 bytes. A block holds all of its weights, half in registers and half in shared memory, so an
// H100 has room for about 30 MB: most of the next matmuls, loaded while the short kernels before them run. Those wait
// for memory too, and would queue behind a flood of loads. So a thread has only two in flight until the inputs are
// ready.

#include "barrier.cuh"
#include "matvec.cuh"

// So few blocks are no flood, and neither are short slices.
constexpr u32 FEW_BLOCKS = 128;
// A warp has 8 rows. Its slice is two halves, of LOADS loads each.
constexpr u32 PER_LOAD = 32, HALF = LOADS * PER_LOAD;

struct Shared {
    uint4 staged[LOADS][32 * WARPS];
    float totals[WARPS][8];
    u64 ready;
};

// Each four lanes have the inputs of one load. Only they take part, so the sums end up spread over the warp.
DEVICE void add_load(float (&sums)[4], uint4 weights, uint4 inputs, u32 index) {
    uint4 own = threadIdx.x % 32 / 4 == index ? inputs : uint4{};
    mma(sums, make_uint4(own.x, 0, own.y, 0), weights.x, weights.y);
    mma(sums, make_uint4(own.z, 0, own.w, 0), weights.z, weights.w);
}

DEVICE void sum_slices(const Matmul& matmul, Shared& shared) {
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, slices = matmul.slices;
    u32 first_row = ((blockIdx.x - matmul.first_block) * WARPS + warp) / slices * 8;
    u32 start = min(warp % slices * matmul.slice_length, matmul.k);
    u32 length = min(matmul.slice_length, matmul.k - start);
    u64 first_weight = (u64)min(first_row + lane / 4, matmul.target.rows - 1) * matmul.k + start;
    const f16* row = matmul.matrix + first_weight + lane % 4 * 8;

    // The first warp goes ahead, to tell the others when the inputs are ready.
    bool paces = warp > 0 && length > HALF && gridDim.x > FEW_BLOCKS;
    uint4 held[LOADS];
    EACH(i, LOADS) {
        held[i] = PER_LOAD * i < length ? stream8(row + PER_LOAD * i) : uint4{};
        stage8(&shared.staged[i][threadIdx.x], row + HALF + PER_LOAD * i, HALF + PER_LOAD * i < length);
        if (paces && !barrier_is_open(&shared.ready, 0)) await_staged();
    }
    await_inputs();
    if (threadIdx.x == 0) barrier_arrive(&shared.ready);

    uint4 inputs[2] = {};
    EACH(half, 2) {
        u32 k = HALF * half + 8 * lane;
        if (k < length) inputs[half] = *(const uint4*)(matmul.input + start + k);
    }
    await_staged();
    float sums[4] = {};
    EACH(i, LOADS) add_load(sums, held[i], inputs[0], i);
    EACH(i, LOADS) add_load(sums, shared.staged[i][threadIdx.x], inputs[1], i);
    EACH(i, 2) {
        EACH(bit, 3) sums[i] += __shfl_xor_sync(WHOLE_WARP, sums[i], 4 << bit);
        if (lane < 4) shared.totals[warp][2 * lane + i] = sums[i];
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

KERNEL __launch_bounds__(32 * WARPS, 4) matvec_one(const __grid_constant__ Matvec p) {
    let_next_start();
    __shared__ Shared shared;
    if (threadIdx.x == 0) barrier_init(&shared.ready, 1);
    __syncthreads();
    const Matmul& matmul = find_matmul(p, blockIdx.x);
    sum_slices(matmul, shared);
    __syncthreads();
    finish(matmul, shared);
}
