// output[token, row] = activation(Σ input[token, k] · matrix[row, k]), for a group of quantised matrices. Hopper only.
//
// A tile is a band of 128 rows by N tokens, over one part of k. One warp feeds a ring of stages with codes and inputs,
// and runs ahead into the block's next tile. Two warp groups decode the codes in registers, from where the tensor cores
// take them. Reads each code from memory once; other tiles of tokens find it in L2.
//
// With many tokens, the inputs are most of what a tile reads. Then two blocks with neighbouring bands are a team, and
// each loads half of the inputs for both.
//
// The group may have f16 matrices too, if it is launched with a block for each tile. Their tiles are half a band, for
// one warp group, so that they take no longer than the others.

#include "fragments.cuh"
#include "hopper.cuh"

constexpr u32 MAX_MATMULS = 7, MAX_STAGES = 32, WARPS = 8;
template <int N> constexpr u32 TEAM = N >= 128 ? 2 : 1;

struct Matmul {
    TensorMap f16_matrix, input;
    const char* tiles;
    const float* token_scales;
    Target target;
    Format format;
    u32 by_input, steps, first_tile;
};

struct GemmQuantised {
    Matmul matmuls[MAX_MATMULS];
    u32 count, tokens, token_tiles, parts, tiles, ring_bytes;  // The tiles of a team count as one.
};

template <int N> struct Tile {
    u32 matmul = 0, band, first_token, part, first_step, steps;

    __device__ Tile(const GemmQuantised& p, u32 index) {
        while (matmul + 1 < p.count && index >= p.matmuls[matmul + 1].first_tile) ++matmul;
        index -= p.matmuls[matmul].first_tile;
        first_token = index % p.token_tiles * N;
        part = index / p.token_tiles % p.parts;
        band = index / p.token_tiles / p.parts * TEAM<N> + blockIdx.x % TEAM<N>;
        first_step = p.matmuls[matmul].steps * part / p.parts;
        steps = p.matmuls[matmul].steps * (part + 1) / p.parts - first_step;
    }
};

struct Barriers {
    u64 full[MAX_STAGES], empty[MAX_STAGES];
};

// The inputs of all stages, and then their weights. Each thread keeps its own place in the ring.
template <int N> struct Ring {
    static constexpr u32 INPUT_BYTES = N * 128;
    char* memory;
    bool is_f16;
    u32 weight_bytes, stages, stage = 0, lap = 0;

    __device__ u32 rows() const { return is_f16 ? BAND / 2 : BAND; }
    __device__ u32 warps() const { return rows() / 16; }
    __device__ u32 inputs() const { return shared_address(memory + stage * INPUT_BYTES); }
    __device__ char* weights(u32 stage) const { return memory + stages * INPUT_BYTES + stage * weight_bytes; }
    __device__ void advance() {
        if (++stage == stages) stage = 0, ++lap;
    }
};

template <int N> DEVICE void feed(const GemmQuantised& p, Barriers& barriers, Ring<N> ring) {
    u64 policy = p.token_tiles == 1 ? EVICT_FIRST : EVICT_NORMAL;
    for (u32 index = blockIdx.x / TEAM<N>; index < p.tiles; index += gridDim.x / TEAM<N>) {
        Tile<N> tile(p, index);
        const Matmul& matmul = p.matmuls[tile.matmul];
        // The last team may have a block too many, which repeats the last band and stores nothing.
        u32 band = min(tile.band, (matmul.target.rows - 1) / ring.rows());
        auto copy_weights = [&](u32 step, u32 stage) {
            u32 to = shared_address(ring.weights(stage));
            u64* full = barriers.full + stage;
            barrier_expect(full, ring.INPUT_BYTES + ring.weight_bytes);
            if (ring.is_f16)
                copy_box(to, matmul.f16_matrix, 64 * (tile.first_step + step), ring.rows() * band, full, policy);
            else
                copy_bytes(to, matmul.tiles + (u64)(band * matmul.steps + tile.first_step + step) * ring.weight_bytes,
                           ring.weight_bytes, full, policy);
        };

        u32 ahead = 0;
        if (index == blockIdx.x / TEAM<N>) {
            asm volatile("prefetch.tensormap [%0];" ::"l"(&matmul.input));
            for (; ahead < min(tile.steps, ring.stages); ++ahead) copy_weights(ahead, ahead);
            await_inputs();
        }
        for (u32 step = 0; step < tile.steps; ++step, ring.advance()) {
            if (ring.lap > 0) barrier_wait(barriers.empty + ring.stage, (ring.lap - 1) % 2);
            if (step >= ahead) copy_weights(step, ring.stage);
            u32 column = 64 * (tile.first_step + step), own = blockIdx.x % TEAM<N> * N / 2;
            u64* full = barriers.full + ring.stage;
            if constexpr (TEAM<N> == 2)
                copy_box_to_pair(ring.inputs() + 128 * own, matmul.input, column, tile.first_token + own, full);
            else
                copy_box(ring.inputs(), matmul.input, column, tile.first_token, full, EVICT_NORMAL);
        }
    }
}

// A stage is empty once every lane of the team has read it. To arrive once for a whole warp is no faster, and racecheck
// reports it as a race.
template <int N> DEVICE void release(u64* empty) {
    barrier_arrive(empty);
    if (TEAM<N> == 2) barrier_arrive_at(empty, 1 - blockIdx.x % 2);
}

template <Format FORMAT> DEVICE void load_step(Cells<FORMAT> (&cells)[2], const char* weights, bool by_input) {
    EACH(half, 2) cells[half].load(weights, threadIdx.x / 32, by_input, half);
}

// Multiplies a tile, and returns the scales of the lane's rows. A fragment is decoded while the tensor cores work on
// the two before it.
template <Format FORMAT, int N>
DEVICE u32 decode_and_multiply(Barriers& barriers, Ring<N>& ring, u32 steps, bool by_input, float (&sums)[N / 2]) {
    Cells<FORMAT> cells[2] = {};
    u32 previous = 0;
    for (u32 step = 0; step < steps; ++step, ring.advance()) {
        barrier_wait(barriers.full + ring.stage, ring.lap % 2);
        load_step(cells, ring.weights(ring.stage), by_input);
        EACH(i, 4) {
            uint4 fragment = pinned(cells[i / 2].fragment(i % 2));
            wgmma_begin();
            wgmma_from_registers<false>(sums, fragment, describe_quarter(ring.inputs(), i));
            wgmma_commit();
            wgmma_wait<2>();
            if (i == 1 && step > 0) release<N>(barriers.empty + previous);
        }
        previous = ring.stage;
    }
    wgmma_wait<0>();
    release<N>(barriers.empty + previous);
    return cells[0].scales;
}

// The same for weights that need no decoding. A whole step starts at once.
//
// The tensor cores cut off the low bits of an FP8 sum, and that loss grows with the sum. So a tile with registers to
// spare sets its sums aside now and then.
template <Format FORMAT, int N>
DEVICE u32 multiply(Barriers& barriers, Ring<N>& ring, u32 steps, bool by_input, float (&sums)[N / 2]) {
    constexpr bool SETS_ASIDE = FORMAT == FP8 && N <= 128;
    float earlier[N / 2] = {};
    Cells<FP8> cells[2] = {};
    for (u32 step = 0; step < steps; ++step, ring.advance()) {
        barrier_wait(barriers.full + ring.stage, ring.lap % 2);
        const char* weights = ring.weights(ring.stage);
        if constexpr (FORMAT == FP8) {
            uint4 fragments[4];
            load_step(cells, weights, by_input);
            EACH(i, 4) fragments[i] = pinned(cells[i / 2].fragment(i % 2));
            wgmma_begin();
            EACH(i, 4) wgmma_from_registers<true>(sums, fragments[i], describe_quarter(ring.inputs(), i));
        } else {
            wgmma_begin();
            EACH(i, 4)
                wgmma<false>(sums, describe_quarter(shared_address(weights), i), describe_quarter(ring.inputs(), i));
        }
        wgmma_commit();
        wgmma_wait<0>();
        release<N>(barriers.empty + ring.stage);
        if (SETS_ASIDE && step % 16 == 15) {
            pin(sums);
            EACH(i, N / 2) earlier[i] += sums[i], sums[i] = 0.f;
            pin(sums);
        }
    }
    if (SETS_ASIDE) {
        pin(sums);
        EACH(i, N / 2) sums[i] += earlier[i];
    }
    return cells[0].scales;
}

template <Format FORMAT, int N> DEVICE void consume(const GemmQuantised& p, Barriers& barriers, Ring<N> ring) {
    if (FORMAT == FP8) await_inputs();
    for (u32 index = blockIdx.x / TEAM<N>; index < p.tiles; index += gridDim.x / TEAM<N>) {
        Tile<N> tile(p, index);
        const Matmul& matmul = p.matmuls[tile.matmul];
        TokenScales<FORMAT, N> token_scales(matmul.token_scales, tile.first_token, p.tokens);
        float sums[N / 2] = {};
        u32 row_scales = 0;
        pin(sums);
        if (ring.is_f16)
            multiply<F16>(barriers, ring, tile.steps, false, sums);
        else if constexpr (FORMAT == FP8)
            row_scales = multiply<FP8>(barriers, ring, tile.steps, matmul.by_input, sums);
        else
            row_scales = decode_and_multiply<FORMAT>(barriers, ring, tile.steps, matmul.by_input, sums);
        pin(sums);
        if (!ring.is_f16) token_scales.apply(sums, row_scales);
        u32 first_row = ring.rows() * tile.band + threadIdx.x / 32 * 16;
        store_sums(matmul.target, sums, ring.is_f16, first_row, tile.first_token, p.tokens, tile.part);
    }
}

template <Format FORMAT, int N> DEVICE void gemm_quantised(const GemmQuantised& p) {
    let_next_start();
    extern __shared__ __align__(1024) char shared[];
    __shared__ Barriers barriers;
    bool is_f16 = p.matmuls[Tile<N>(p, blockIdx.x / TEAM<N>).matmul].format == F16;
    Ring<N> ring = {shared + -shared_address(shared) % 1024, is_f16,
                    is_f16 ? STEP_BYTES<F16, BAND / 2> : STEP_BYTES<FORMAT, BAND>};
    ring.stages = min(p.ring_bytes / (ring.INPUT_BYTES + ring.weight_bytes), MAX_STAGES);
    if (threadIdx.x < MAX_STAGES) {
        barrier_init(barriers.full + threadIdx.x, 1);
        barrier_init(barriers.empty + threadIdx.x, 32 * ring.warps() * TEAM<N>);
        show_to_copy_engine();
    }
    TEAM<N> == 2 ? meet_cluster() : __syncthreads();

    // The shuffle tells the compiler that a warp stays together, or it would run its matmuls one at a time.
    u32 warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0);
    // The sums of many tokens need the registers of a whole warp group that only feeds.
    if (warp >= WARPS) {
        if (N > 128) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (threadIdx.x == 32 * WARPS) feed(p, barriers, ring);
    } else {
        if (N > 128) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        if (warp < ring.warps()) consume<FORMAT>(p, barriers, ring);
    }
    // A block's memory must outlast what the other sends to it.
    if (TEAM<N> == 2) meet_cluster();
}

#define GEMM(N, THREADS)                                                                               \
    KERNEL __launch_bounds__(THREADS, 1) gemm_quantised_##N(const __grid_constant__ GemmQuantised p) { \
        gemm_quantised<MATRIX_FORMAT, N>(p);                                                           \
    }
GEMM(16, 288)
GEMM(32, 288)
GEMM(64, 288)
GEMM(128, 288)
GEMM(192, 384)
GEMM(256, 384)
