// The recurrence for rows of many tokens, 16 at a time on the tensor cores.
//
// Let G be a chunk's running sum of log-decays, and m half its total. Scaled from that middle, nothing grows or shrinks
// by more than e^4.9, so f16 operands are safe:
//
//   A[t] = -κ[t] e^(G[t-1] - m)       R[t] = r[t] e^(G[t] - m)
//   B[t] = removal[t] e^(m - G[t])    K[t] = key[t] e^(m - G[t])
//
// With S' = S e^m, and products of tokens kept only where the left one is later (or, for R, no earlier):
//
//   Uᵀ = (S' Aᵀ + Vᵀ (A Kᵀ)ᵀ) (I - A Bᵀ)⁻ᵀ      Yᵀ = S' Rᵀ + Uᵀ (R Bᵀ)ᵀ + Vᵀ (R Kᵀ)ᵀ      S = (S' + Uᵀ B + Vᵀ K) e^m
//
// Only that last line is serial. A block takes one head of one piece of a row, with a helper warp for each chunk, which
// prepares it, lends it to the block's four scanning warps, and finishes it. Those keep S in f32 registers, and get it
// from the piece before through the slot. So all pieces are prepared at once, even when there are few heads. For each
// channel of a token this reads 18 bytes and writes 2, and the state moves through L2 once for each piece.

#include "wkv7.cuh"

constexpr int CHUNK = 16, SCAN_THREADS = 128;
// Padded so that the eight rows of a fragment lie in different banks.
constexpr int WIDE = HEAD + 8, NARROW = CHUNK + 8;

struct alignas(16) Chunk {
    f16 a[CHUNK][WIDE], r[CHUNK][WIDE], b[CHUNK][WIDE], k[CHUNK][WIDE], v[CHUNK][WIDE];
    f16 inverse[CHUNK][NARROW], ak[CHUNK][NARROW], rb[CHUNK][NARROW], rk[CHUNK][NARROW];
    float half_decay[HEAD], bonus[CHUNK];
    float scratch[CHUNK][HEAD + 4];  // First G, then A Bᵀ, and then Y.
};
static_assert(sizeof(Chunk) == 19264, "wkv7.rs counts on this size");

// A 16 × 16 matrix spread over a warp: as f16 operands in a uint4, and as f32 sums in a Tile.
struct Tile {
    float at[8];
    __device__ static u32 row(int i) { return threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
    __device__ static u32 column(int i) { return threadIdx.x % 4 * 2 + i % 2 + i / 4 * 8; }
    __device__ uint4 operand() const {
        return {pack(at[0], at[1]), pack(at[2], at[3]), pack(at[4], at[5]), pack(at[6], at[7])};
    }
    // this += x yᵀ
    __device__ void add(uint4 x, uint4 y) { mma(at, x, y.x, y.z), mma(at + 4, x, y.y, y.w); }
};

template <int STRIDE> DEVICE uint4 operand(const f16 (&matrix)[CHUNK][STRIDE], u32 column = 0) {
    uint4 x;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "r"(shared_address(&matrix[threadIdx.x % 16][column + threadIdx.x % 32 / 16 * 8]))
                 : "memory");
    return x;
}

DEVICE uint4 transposed(const f16 (&matrix)[CHUNK][WIDE], u32 column) {
    uint4 x;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %2, %1, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "r"(shared_address(&matrix[threadIdx.x % 16][column + threadIdx.x % 32 / 16 * 8]))
                 : "memory");
    return x;
}

// Writes A, R, B, K and V. Tokens past `count` neither decay the state nor add to it.
DEVICE void scale_inputs(Chunk& chunk, const Channels& channels, u32 first, u32 count) {
    constexpr int BATCH = 8;
    u32 pair = threadIdx.x % 32 * 2, w[CHUNK];
    EACH(t, CHUNK) w[t] = channels.pair(channels.p.w, first + min(t, count - 1));
    float2 total = both(0.f);
    EACH(t, CHUNK) {
        if (t < count) total = total + channels.log_decay(w[t]);
        store2(&chunk.scratch[t][pair], total);
    }
    float2 middle = total * both(0.5f), grown = exp2d(both(0.f) - middle);
    store2(chunk.half_decay + pair, exp2d(middle));

#pragma unroll 1
    for (u32 batch = 0; batch < CHUNK; batch += BATCH) {
        Loaded loaded[BATCH] = {};
        EACH(i, BATCH)
            if (batch + i < count) loaded[i] = channels.load(first + batch + i);
        EACH(i, BATCH) {
            u32 t = batch + i;
            Terms terms = channels.terms(loaded[i]);
            float2 distance = load2(&chunk.scratch[t][pair]) - middle, shrunk = exp2d(both(0.f) - distance);
            store2(&chunk.a[t][pair], both(-1.f) * terms.kappa * grown);
            grown = exp2d(distance);
            store2(&chunk.r[t][pair], terms.r * grown);
            store2(&chunk.b[t][pair], terms.removal * shrunk);
            store2(&chunk.k[t][pair], terms.key * shrunk);
            store2(&chunk.v[t][pair], terms.value);
            if (pair == 0) chunk.bonus[t] = terms.bonus;
        }
    }
    __syncwarp();
}

// Writes the products of the chunk's tokens with each other, and (I - A Bᵀ)⁻¹.
DEVICE void relate_tokens(Chunk& chunk) {
    Tile ab = {}, ak = {}, rb = {}, rk = {};
    EACH(j, HEAD / 16) {
        uint4 a = operand(chunk.a, 16 * j), r = operand(chunk.r, 16 * j);
        uint4 b = operand(chunk.b, 16 * j), k = operand(chunk.k, 16 * j);
        ab.add(a, b), ak.add(a, k), rb.add(r, b), rk.add(r, k);
    }
    EACH(half, 4) {
        u32 i = 2 * half, t = Tile::row(i), s = Tile::column(i);
        auto before = [&](const Tile& tile, u32 end) {
            return make_float2(s < end ? tile.at[i] : 0.f, s + 1 < end ? tile.at[i + 1] : 0.f);
        };
        store2(&chunk.scratch[t][s], before(ab, t));
        store2(&chunk.ak[t][s], before(ak, t));
        store2(&chunk.rb[t][s], before(rb, t + 1));
        store2(&chunk.rk[t][s], before(rk, t + 1));
    }
    __syncwarp();

    // Forward substitution in f32, a column in each lane.
    u32 lane = threadIdx.x % 32;
    float column[CHUNK];
    EACH(t, CHUNK) {
        column[t] = t == lane;
        EACH(s, t) column[t] += chunk.scratch[t][s] * column[s];
        if (lane < CHUNK) chunk.inverse[t][lane] = pack(column[t], 0.f);
    }
}

DEVICE void finish(const Chunk& chunk, const Channels& channels, const u32 (&g)[CHUNK], u32 first, u32 count) {
    u32 pair = threadIdx.x % 32 * 2;
    EACH(t, CHUNK) {
        float2 value = load2(&chunk.v[t][pair]);
        float2 output = channels.output(load2(&chunk.scratch[t][pair]), value, chunk.bonus[t], g[t]);
        if (t < count) channels.store(first + t, output, value);
    }
}

// Advances 16 rows of the state over a chunk, and leaves their part of Y.
DEVICE void scan(Chunk& chunk, Tile (&state)[HEAD / 16], u32 first_value) {
    Tile read = {}, removed = {}, y = {};
    float2 decay[HEAD / 16][2];
    auto decay_halfway = [&](int j) {
        EACH(i, 8) state[j].at[i] *= i % 2 ? decay[j][i / 4].y : decay[j][i / 4].x;
    };
    uint4 values = transposed(chunk.v, first_value);
    read.add(values, operand(chunk.ak));
    y.add(values, operand(chunk.rk));
    EACH(j, HEAD / 16) {
        EACH(half, 2) decay[j][half] = load2(chunk.half_decay + 16 * j + Tile::column(4 * half));
        decay_halfway(j);
        uint4 keys = state[j].operand();
        read.add(keys, operand(chunk.a, 16 * j));
        y.add(keys, operand(chunk.r, 16 * j));
        state[j].add(values, transposed(chunk.k, 16 * j));
    }
    removed.add(read.operand(), operand(chunk.inverse));
    uint4 u = removed.operand();
    y.add(u, operand(chunk.rb));
    EACH(j, HEAD / 16) {
        state[j].add(u, transposed(chunk.b, 16 * j));
        decay_halfway(j);
    }
    EACH(i, 8) chunk.scratch[Tile::column(i)][first_value + Tile::row(i)] = y.at[i];
}

// Blocks start in the order of their index, so the piece before is always running or done.
DEVICE void await_turn(volatile u32* turn) {
    while (!*turn) __nanosleep(20);
    *turn = 0;
    __threadfence();
}

template <typename State> DEVICE void scan_piece(const Wkv7& p, Row piece, Chunk* chunks) {
    u32 head = blockIdx.x, warp = threadIdx.x / 32;
    State* stored = p.state.at<State>(piece.slot) + (head * HEAD + 16 * warp) * HEAD;
    auto place = [&](int j, int i) { return stored + Tile::row(i) * HEAD + 16 * j + Tile::column(i); };
    Tile state[HEAD / 16];
    EACH(j, HEAD / 16)
        EACH(half, 4) {
            float2 pair = load2(place(j, 2 * half));
            state[j].at[2 * half] = pair.x, state[j].at[2 * half + 1] = pair.y;
        }
    for (u32 chunk = 0; chunk * CHUNK < piece.len; ++chunk) scan(chunks[chunk], state, 16 * warp);
    EACH(j, HEAD / 16)
        EACH(half, 4) store2(place(j, 2 * half), state[j].at[2 * half], state[j].at[2 * half + 1]);
}

template <typename State> DEVICE void wkv7_prefill(const Wkv7& p) {
    let_next_start();
    extern __shared__ Chunk chunks[];
    Row piece = p.rows[blockIdx.y];
    volatile u32* turn = p.turns + blockIdx.y * gridDim.x + blockIdx.x;
    u32 chunk = (threadIdx.x - SCAN_THREADS) / 32, first = piece.first + chunk * CHUNK;
    bool scans = threadIdx.x < SCAN_THREADS, helps = !scans && chunk * CHUNK < piece.len;
    u32 count = min(CHUNK, piece.len - chunk * CHUNK), g[CHUNK];
    await_inputs();

    if (helps) {
        scale_inputs(chunks[chunk], Channels(p, blockIdx.x, true), first, count);
        relate_tokens(chunks[chunk]);
    }
    if (piece.follows && threadIdx.x == 0) await_turn(turn);
    __syncthreads();
    if (scans) scan_piece<State>(p, piece, chunks);
    Channels channels(p, blockIdx.x, helps);
    if (helps)
        EACH(t, CHUNK) g[t] = channels.pair(p.g, first + min(t, count - 1));
    __syncthreads();
    if (piece.continues && threadIdx.x == 0) __threadfence(), turn[gridDim.x] = 1;
    if (helps) finish(chunks[chunk], channels, g, first, count);
}

KERNEL __launch_bounds__(480) wkv7_prefill_f16(const __grid_constant__ Wkv7 p) { wkv7_prefill<f16>(p); }
KERNEL __launch_bounds__(480) wkv7_prefill_f32(const __grid_constant__ Wkv7 p) { wkv7_prefill<float>(p); }
