// output[token, row] = activation(Σ input[token, k] · matrix[row, k]) in f16, for a group of matrices and so many
// tokens that the tensor cores are the limit. Hopper only.
//
// A pair of blocks stays on its multiprocessors and takes one tile of 256 tokens by 256 rows after another. Each block
// has half of the tokens, and loads half of the weights for both, so a tile reads 1 KiB from L2 for each k. One warp
// feeds a ring of stages, and runs ahead into the next tile. The copy engine takes the results out meanwhile.

#include "hopper.cuh"

constexpr u32 MAX_MATMULS = 7, TILE = 256, STAGES = 4, WARPS = 8, OUTBOXES = 2;

struct Matmul {
    TensorMap matrix, input, output;
    Activation activation;
    u32 steps, first_tile;  // A step is 64 of k.
};

struct GemmLarge {
    Matmul matmuls[MAX_MATMULS];
    u32 count, token_tiles, tiles;
};

// The rows of each box are swizzled, as the copy engine does it.
struct Shared {
    f16 weights[STAGES][TILE][64], inputs[STAGES][TILE / 2][64], outboxes[WARPS][OUTBOXES][16][64];
    u64 full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) == 229440, "gemm_large.rs counts on this size");

// Calls `work(matmul, first_row, first_token)` for this block's half of each of its pair's tiles.
template <typename Work> DEVICE void each_tile(const GemmLarge& p, Work work) {
    for (u32 tile = blockIdx.x / 2, index = 0; tile < p.tiles; tile += gridDim.x / 2) {
        while (index + 1 < p.count && tile >= p.matmuls[index + 1].first_tile) ++index;
        u32 within = tile - p.matmuls[index].first_tile;
        work(p.matmuls[index], within / p.token_tiles * TILE,
             within % p.token_tiles * TILE + blockIdx.x % 2 * TILE / 2);
    }
}

DEVICE void feed(const GemmLarge& p, Shared& shared) {
    u32 turn = 0, half = blockIdx.x % 2 * TILE / 2;
    each_tile(p, [&](const Matmul& matmul, u32 first_row, u32 first_token) {
        for (u32 step = 0; step < matmul.steps; ++step, ++turn) {
            u32 stage = turn % STAGES;
            u64* full = shared.full + stage;
            if (turn >= STAGES) barrier_wait(shared.empty + stage, (turn / STAGES - 1) % 2);
            barrier_expect(full, sizeof(shared.weights[0]) + sizeof(shared.inputs[0]));
            copy_box_to_pair(shared_address(shared.weights[stage][half]), matmul.matrix, 64 * step, first_row + half,
                             full);
            if (turn == 0) await_inputs();
            copy_box(shared_address(shared.inputs[stage]), matmul.input, 64 * step, first_token, full, EVICT_NORMAL);
        }
    });
}

DEVICE void accumulate(Shared& shared, u32 steps, u32& turn, float (&sums)[TILE / 2]) {
    for (u32 step = 0; step < steps; ++step, ++turn) {
        u32 stage = turn % STAGES;
        u32 inputs = shared_address(shared.inputs[stage][threadIdx.x / 128 * 64]);
        u32 weights = shared_address(shared.weights[stage]);
        barrier_wait(shared.full + stage, turn / STAGES % 2);
        wgmma_begin();
        EACH(i, 4) wgmma<false>(sums, describe_tile(inputs + 32 * i), describe_tile(weights + 32 * i));
        wgmma_commit();
        wgmma_wait<0>();
        // A stage is empty once both blocks have read it.
        if (threadIdx.x % 128 < 2) barrier_arrive_at(shared.empty + stage, threadIdx.x % 128);
    }
    pin(sums);
}

// A warp has 16 tokens, which leave in boxes of 64 rows.
DEVICE void send(Shared& shared, const Matmul& matmul, u32 first_row, u32 first_token, const float (&sums)[TILE / 2]) {
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    EACH(box, TILE / 64) {
        auto& outbox = shared.outboxes[warp][box % OUTBOXES];
        if (lane == 0) await_sent<OUTBOXES - 1>();
        __syncwarp();
        EACH(j, 4) {
            Eight x;
            EACH(i, 8) x[i] = sums[32 * box + 8 * j + i];
            activate(matmul.activation, x.at);
            store_fragments(&outbox[lane % 16][((2 * j + lane / 16) ^ lane % 8) * 8], x);
        }
        show_to_copy_engine();
        __syncwarp();
        if (lane == 0) send_box(matmul.output, first_row + 64 * box, first_token + 16 * warp, shared_address(outbox));
    }
}

KERNEL __launch_bounds__(32 * WARPS + 32) gemm_large(const __grid_constant__ GemmLarge p) {
    let_next_start();
    extern __shared__ __align__(1024) char memory[];
    Shared& shared = *(Shared*)(memory + -shared_address(memory) % 1024);
    if (threadIdx.x < STAGES) {
        barrier_init(shared.full + threadIdx.x, 1);
        barrier_init(shared.empty + threadIdx.x, 2 * WARPS / 4);
        show_to_copy_engine();
    }
    meet_cluster();
    if (threadIdx.x == 32 * WARPS) feed(p, shared);
    if (threadIdx.x < 32 * WARPS) {
        u32 turn = 0;
        each_tile(p, [&](const Matmul& matmul, u32 first_row, u32 first_token) {
            float sums[TILE / 2] = {};
            accumulate(shared, matmul.steps, turn, sums);
            send(shared, matmul, first_row, first_token, sums);
        });
        await_sent<0>();
    }
    // A block's memory must outlast what the other sends to it.
    meet_cluster();
}
