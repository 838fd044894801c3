// output[token, row] = activation(Σ input[token, k] · matrix[row, k]), for a group of f16 matrices. Hopper only.
//
// Weights take the 64-row side of the tensor cores and tokens the side whose size is free, so a small batch wastes
// little. A block has N tokens, and 64 rows for each of its one or two warp groups. One more warp feeds them through a
// ring of stages, and fills it with weights before the inputs are ready. Blocks along z split k, and each writes a
// partial sum. Reads 2 bytes of each weight from memory once; other tiles of tokens find it in L2.

#include "hopper.cuh"

constexpr int MAX_MATMULS = 7, MAX_STAGES = 16;
constexpr u32 WEIGHT_TILE_BYTES = 64 * 64 * 2;
// A row of sums on its way out. The padding spreads a warp's writes over all banks.
constexpr int SUMS_STRIDE = 68;

struct Matmul {
    TensorMap matrix, input;
    Target target;
    u32 k, first_block;
};

struct Gemm {
    Matmul matmuls[MAX_MATMULS];
    u32 count, tokens, stages;
};

struct Ring {
    u64 *full, *empty;
    u32 base, stages, groups, stage_bytes;
    __device__ u32 weights(u32 stage, u32 group) const {
        return base + stage * stage_bytes + group * WEIGHT_TILE_BYTES;
    }
    __device__ u32 inputs(u32 stage) const { return weights(stage, groups); }
};

template <bool BY_INPUT>
DEVICE void feed(const Ring& ring, const Matmul& matmul, u32 first_row, u32 first_token, u32 first_k, u32 steps) {
    auto copy_weights = [&](u32 step, u32 stage) {
        barrier_expect(ring.full + stage, ring.stage_bytes);
        for (u32 group = 0; group < ring.groups; ++group) {
            u32 row = first_row + 64 * group, k = first_k + 64 * step;
            copy_box(ring.weights(stage, group), matmul.matrix, BY_INPUT ? row : k, BY_INPUT ? k : row,
                     ring.full + stage, gridDim.x == 1 ? EVICT_FIRST : EVICT_NORMAL);
        }
    };
    asm volatile("prefetch.tensormap [%0];" ::"l"(&matmul.input));
    for (u32 step = 0; step < min(steps, ring.stages); ++step) copy_weights(step, step);
    await_inputs();

    for (u32 step = 0, stage = 0, lap = 0; step < steps; ++step) {
        if (lap > 0) {
            barrier_wait(ring.empty + stage, (lap - 1) % 2);
            copy_weights(step, stage);
        }
        copy_box(ring.inputs(stage), matmul.input, first_k + 64 * step, first_token, ring.full + stage, EVICT_NORMAL);
        if (++stage == ring.stages) stage = 0, ++lap;
    }
}

template <int N, bool BY_INPUT> DEVICE void accumulate(const Ring& ring, u32 group, u32 steps, float (&sums)[N / 2]) {
    for (u32 step = 0, stage = 0, lap = 0, previous = 0; step < steps; ++step) {
        barrier_wait(ring.full + stage, lap % 2);
        wgmma_begin();
        EACH(i, 4) {
            u64 weights = describe_tile(ring.weights(stage, group) + i * (BY_INPUT ? 16 * 128 : 32));
            wgmma<BY_INPUT>(sums, weights, describe_tile(ring.inputs(stage) + i * 32));
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (step > 0 && threadIdx.x % 32 == 0) barrier_arrive(ring.empty + previous);
        previous = stage;
        if (++stage == ring.stages) stage = 0, ++lap;
    }
    wgmma_wait<0>();
    pin(sums);
}

template <int N, bool BY_INPUT> DEVICE void gemm(const Gemm& p) {
    let_next_start();
    extern __shared__ __align__(1024) char shared[];
    __shared__ u64 full[MAX_STAGES], empty[MAX_STAGES];
    u32 groups = blockDim.x / 128, group = threadIdx.x / 128, thread = threadIdx.x % 128;
    char* tiles = shared + -shared_address(shared) % 1024;
    Ring ring = {full, empty, shared_address(tiles), p.stages, groups, groups * WEIGHT_TILE_BYTES + N * 128};

    const Matmul& matmul = find_matmul(p, blockIdx.y);
    u32 first_row = (blockIdx.y - matmul.first_block) * 64 * groups, first_token = blockIdx.x * N;
    u32 all_steps = (matmul.k + 63) / 64, first_step = all_steps * blockIdx.z / gridDim.z;
    u32 steps = all_steps * (blockIdx.z + 1) / gridDim.z - first_step;

    if (threadIdx.x < p.stages) {
        barrier_init(full + threadIdx.x, 1);
        barrier_init(empty + threadIdx.x, 4 * groups);
        show_to_copy_engine();
    }
    __syncthreads();
    if (group == groups) {
        if (thread == 0) feed<BY_INPUT>(ring, matmul, first_row, first_token, 64 * first_step, steps);
        return;
    }
    float sums[N / 2] = {};
    accumulate<N, BY_INPUT>(ring, group, steps, sums);

    // Turn the sums over in the ring's memory, so that each token's rows leave in whole lines.
    meet(1, 128 * groups);
    float* turned = (float*)tiles + group * N * SUMS_STRIDE;
    EACH(i, N / 2) {
        u32 token = i / 4 * 8 + thread % 4 * 2 + i % 2, row = thread / 32 * 16 + thread % 32 / 4 + i / 2 % 2 * 8;
        turned[token * SUMS_STRIDE + row] = sums[i];
    }
    meet(1, 128 * groups);
    Target target = matmul.target;
    u32 row = first_row + 64 * group + thread % 8 * 8, tokens = min(N, p.tokens - first_token);
    if (row >= target.rows) return;
    for (u32 token = thread / 8; token < tokens; token += 16) {
        Eight values = load8(turned + token * SUMS_STRIDE + thread % 8 * 8);
        activate(target.activation, values.at);
        u64 at = ((u64)blockIdx.z * p.tokens + first_token + token) * target.stride + row;
        target.is_f32 ? store8((float*)target.output + at, values) : store8((f16*)target.output + at, values);
    }
}

// A matrix `by_input` is stored [k, row], for the sake of sparse.cu.
#define GEMM(N)                                                                                   \
    KERNEL __launch_bounds__(288) gemm_##N(const __grid_constant__ Gemm p) { gemm<N, false>(p); } \
    KERNEL __launch_bounds__(288) gemm_##N##_by_input(const __grid_constant__ Gemm p) { gemm<N, true>(p); }
GEMM(16)
GEMM(32)
GEMM(64)
GEMM(128)
GEMM(256)
