// The recurrence for rows of many tokens, 16 at a time on the tensor cores.
//
// Let G be a chunk's running sum of log-decays, and m half its total. Scaled from that middle, nothing grows or shrinks
// by more than e^4.9, so f16 operands are safe:
//
//   A[t] = -κ[t] e^(G[t-1] - m)       R[t] = r[t] e^(G[t] - m)
//   B[t] = removal[t] e^(m - G[t])    K[t] = key[t] e^(m - G[t])
//
// With S' = S e^m, and matmuls of tokens kept only where the left one is later (or, for R, no earlier):
//
//   Uᵀ = (S' Aᵀ + Vᵀ (A Kᵀ)ᵀ) (I - A Bᵀ)⁻ᵀ      Yᵀ = S' Rᵀ + Uᵀ (R Bᵀ)ᵀ + Vᵀ (R Kᵀ)ᵀ      S = (S' + Uᵀ B + Vᵀ K) e^m
//
// Only that last line is serial. A block takes one head of one piece of a row, with a warp for each chunk, which
// prepares it and finishes it. In between, four warps scan all the chunks, with S in f32 registers.
//
// A piece that follows another needs its state S₀. With few heads, the card would idle while they wait, so such a piece
// scans ahead: from zero, while four more warps scan from the identity without values, which gives M in place of S and
// Q in place of Y. Then S += S₀ M and Yᵀ += S₀ Qᵀ.
//
// For each channel of a token this reads 16 bytes and writes 2. The values go through L2, as does the state once for
// each piece.

#include "wkv7_chunk.cuh"

constexpr int BANDS = HEAD / 16;

// A scanning warp's 16 rows of S or of M.
typedef StateBand<HEAD> Band;

// Advances a band over a chunk, and returns its columns of Y.
template <bool HAS_VALUES> DEVICE Tile advance(Band& band, const Chunk& chunk) {
    Tile read = {}, removed = {}, y = {}, (&state)[BANDS] = band.tiles;
    float2 decay[BANDS][2];
    auto decay_halfway = [&](int j) {
        EACH(i, 8) state[j].at[i] *= i % 2 ? decay[j][i / 4].y : decay[j][i / 4].x;
    };
    uint4 values;
    if (HAS_VALUES) {
        values = transposed(chunk.v, 16 * band.index());
        read.add(values, operand(chunk.relations, AK));
        y.add(operand(chunk.relations, RK), values);
    }
    EACH(j, BANDS) {
        EACH(half, 2) decay[j][half] = load2(chunk.half_decay + 16 * j + Tile::column(4 * half));
        decay_halfway(j);
        uint4 keys = state[j].operand();
        read.add(keys, operand(chunk.a, 16 * j));
        y.add(operand(chunk.r, 16 * j), keys);
        if (HAS_VALUES) state[j].add(values, transposed(chunk.k, 16 * j));
    }
    removed.add(read.operand(), operand(chunk.relations, INVERSE));
    uint4 u = removed.operand();
    y.add(operand(chunk.relations, RB), u);
    EACH(j, BANDS) {
        state[j].add(u, transposed(chunk.b, 16 * j));
        decay_halfway(j);
    }
    EACH(i, 8) y.at[i] *= 1.f / HEADROOM;
    return y;
}

// A band passes from piece to piece through the slot. Blocks start in the order of their index, so the piece before is
// always running or done.
DEVICE bool* turn_of(const Wkv7& p, u32 piece) {
    return p.turns + (piece * gridDim.x + blockIdx.x) * BANDS + Band::index();
}

DEVICE void await_turn(const Wkv7& p) {
    bool* turn = turn_of(p, blockIdx.y);
    if (threadIdx.x % 32 == 0) {
        for (u32 has_come = 0; !has_come;)
            asm volatile("ld.acquire.gpu.global.u8 %0, [%1];" : "=r"(has_come) : "l"(turn) : "memory");
        *turn = false;
    }
    __syncwarp();
}

DEVICE void pass_turn(const Wkv7& p) {
    __syncwarp();
    if (threadIdx.x % 32 == 0)
        asm volatile("st.release.gpu.global.u8 [%0], 1;" ::"l"(turn_of(p, blockIdx.y + 1)) : "memory");
}

// For the first four warps.
template <typename State> DEVICE void scan_in_turn(const Wkv7& p, Row piece, Chunk* chunks, State* stored) {
    Band band;
    if (piece.follows) await_turn(p);
    band.load(stored);
    for (u32 index = 0; index * CHUNK < piece.len; ++index) {
        Tile y = advance<true>(band, chunks[index]);
        __syncwarp();
        y.store(chunks[index].v, 16 * band.index());
    }
    band.store(stored);
    if (piece.continues) pass_turn(p);
}

// For the whole block. It leaves M in place of the first four chunks' A, and S₀ in place of their B.
template <typename State> DEVICE void scan_ahead(const Wkv7& p, Row piece, Chunk* chunks, State* stored) {
    bool has_s = threadIdx.x / 32 / BANDS == 0, has_m = threadIdx.x / 32 / BANDS == 1;
    Band band, start;
    EACH(j, BANDS)
        EACH(i, 8) band.tiles[j].at[i] = has_m && j == band.index() && Tile::row(i) == Tile::column(i);
    for (u32 index = 0; index * CHUNK < piece.len; ++index) {
        Chunk& chunk = chunks[index];
        Tile y = has_s ? advance<true>(band, chunk) : has_m ? advance<false>(band, chunk) : Tile{};
        __syncthreads();
        if (has_s || has_m) y.store(has_s ? chunk.v : chunk.r, 16 * band.index());
    }
    if (has_m) band.share(chunks[band.index()].a);
    __syncthreads();
    if (!has_s) return;

    await_turn(p);
    start.load(stored);
    EACH(i, BANDS)
        EACH(j, BANDS) band.tiles[j].add(start.tiles[i].operand(), transposed(chunks[i].a, 16 * j));
    band.store(stored);
    if (piece.continues) pass_turn(p);
    start.share(chunks[band.index()].b);
}

// Yᵀ += S₀ Qᵀ
DEVICE void add_start(Chunk& chunk, const Chunk* chunks) {
    Tile y[BANDS];
    EACH(i, BANDS) y[i] = Tile::of(operand(chunk.v, 16 * i));
    EACH(j, BANDS) {
        uint4 q = operand(chunk.r, 16 * j);
        EACH(i, BANDS) y[i].add(q, operand(chunks[i].b, 16 * j));
    }
    __syncwarp();
    EACH(i, BANDS) y[i].store(chunk.v, 16 * i);
    __syncwarp();
}

template <typename State> DEVICE void wkv7_prefill(const Wkv7& p) {
    let_next_start();
    extern __shared__ Chunk chunks[];
    Row piece = p.rows[blockIdx.y];
    u32 warp = threadIdx.x / 32, before = warp * CHUNK;
    bool has_chunk = before < piece.len, is_ahead = piece.follows && p.scans_ahead;
    Chunk& chunk = chunks[warp];
    Share share = {piece.first + before, min(CHUNK, piece.len - before)};
    await_inputs();

    if (has_chunk) {
        scale_inputs(chunk, p, share);
        if (threadIdx.x % 32 == 0) chunk.first = share.first, chunk.count = share.count;
        relate_tokens(chunk);
    }
    __syncthreads();
    State* stored = p.state.at<State>(piece.slot) + blockIdx.x * HEAD * HEAD;
    if (is_ahead)
        scan_ahead(p, piece, chunks, stored);
    else if (warp < BANDS)
        scan_in_turn(p, piece, chunks, stored);
    if (has_chunk) share = {chunk.first, chunk.count};
    Channels<8> channels(p, has_chunk);
    Packed<8> values[TOKENS], g[TOKENS];
    if (has_chunk)
        EACH(i, TOKENS) values[i] = channels.of(p.output, share.token(i)), g[i] = channels.of(p.g, share.token(i));
    __syncthreads();

    if (!has_chunk) return;
    if (is_ahead) add_start(chunk, chunks);
    EACH(i, TOKENS) {
        Values<8> y = unpack(share.of(chunk.v, i)) * HEADROOM, value = unpack(values[i]);
        Values<8> output = channels.output(y, value, chunk.bonus[share.row(i)], g[i]);
        if (share.has(i)) channels.store(share.token(i), output, value);
    }
}

// A card with little shared memory has fewer chunks in a block, and so more registers for each.
constexpr int WARPS = SHARED_BYTES / sizeof(Chunk) > 12 ? 16 : 12;
KERNEL __launch_bounds__(32 * WARPS) wkv7_prefill_f16(const __grid_constant__ Wkv7 p) { wkv7_prefill<f16>(p); }
KERNEL __launch_bounds__(32 * WARPS) wkv7_prefill_f32(const __grid_constant__ Wkv7 p) { wkv7_prefill<float>(p); }
