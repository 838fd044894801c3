// How a warp prepares 16 tokens of one head for the scan, in the terms of wkv7_prefill.cu.

#include "tile.cuh"
#include "wkv7.cuh"

constexpr int CHUNK = 16;
// Where (I - A Bᵀ)⁻¹, A Kᵀ, R Bᵀ and R Kᵀ begin among the columns of `relations`.
constexpr u32 INVERSE = 0, AK = 16, RB = 32, RK = 48;

struct alignas(16) Chunk {
    Matrix a, r, b, k, v;  // The scan leaves Y in place of V, and Q in place of R.
    union {
        float ab[CHUNK][CHUNK + 8];
        Matrix relations;
    };
    float half_decay[HEAD], bonus[CHUNK];
    u32 first, count;  // Its tokens, for which the scan leaves no registers.
};
static_assert(sizeof(Chunk) == 14160, "wkv7.rs counts on this size");

// A lane's share of its warp's chunk: eight channels of TOKENS tokens in a row.
constexpr int TOKENS = 4;
struct Share {
    u32 first, count;  // Of the chunk's tokens.
    __device__ static u32 row(int i) { return threadIdx.x % 32 / 8 * TOKENS + i; }
    __device__ static u32 column() { return threadIdx.x % 8 * 8; }
    __device__ static Packed<8>& of(Matrix& matrix, int i) { return Packed<8>::in(&matrix[row(i)][column()]); }
    __device__ bool has(int i) const { return row(i) < count; }
    __device__ u32 token(int i) const { return first + min(row(i), count - 1); }
};

// Writes G - m for each of the lane's tokens, and returns it for the token before them.
DEVICE Values<8> sum_decays(Chunk& chunk, const Wkv7& p, Share share, const Packed<8> (&w)[TOKENS],
                            Values<8> (&distances)[TOKENS]) {
    Channels<8> channels(p);
    Values<8> own = {};
    EACH(i, TOKENS) distances[i] = own = own + channels.log_decay(w[i]) * share.has(i);
    auto across = [](Values<8> x, u32 lanes) {
        return x.map([&](float value) { return __shfl_xor_sync(WHOLE_WARP, value, lanes); });
    };
    Values<8> neighbour = across(own, 8), other_half = across(own + neighbour, 16);
    Values<8> middle = (own + neighbour + other_half) * 0.5f;
    Values<8> start = neighbour * bool(threadIdx.x & 8) + other_half * bool(threadIdx.x & 16) - middle;
    EACH(i, TOKENS) distances[i] = distances[i] + start;
    if (share.row(0) == 0) Values<8>::in(chunk.half_decay + share.column()) = exponential(middle);
    return start;
}

// Writes A, R, B, K and V. Tokens past the chunk's count neither decay the state nor add to it.
DEVICE void scale_inputs(Chunk& chunk, const Wkv7& p, Share share) {
    // The inputs that registers have no room for wait where their results will go.
    Channels<8> channels(p);
    Channels<8>::Loaded loaded[TOKENS];
    Packed<8> w[TOKENS];
    EACH(i, TOKENS) loaded[i] = channels.load_value(share.token(i));
    EACH(i, TOKENS) w[i] = channels.of(p.w, share.token(i));
    EACH(i, TOKENS) {
        u64 at = channels.at(share.token(i));
        stage8(&share.of(chunk.r, i), p.r + at, share.has(i));
        stage8(&share.of(chunk.k, i), p.k + at, share.has(i));
        stage8(&share.of(chunk.a, i), p.a + at, share.has(i));
    }
    EACH(i, TOKENS) {
        // The scan overwrites V, and needs every register. So a copy waits where the output will go.
        Packed<8> value = share.of(chunk.v, i) = pack(channels.value(loaded[i]));
        if (share.has(i)) channels.of(p.output, share.token(i)) = value;
    }
    Values<8> distances[TOKENS], grown = exponential(sum_decays(chunk, p, share, w, distances));

    Channels<8> keys(p);
    await_staged();
    EACH(i, TOKENS) {
        auto terms = keys.terms(share.of(chunk.r, i), share.of(chunk.k, i), share.of(chunk.a, i));
        share.of(chunk.a, i) = pack(terms.kappa * grown * -1.f);
        grown = exponential(distances[i]);
        Values<8> shrunk = grown.map([](float value) { return __fdividef(1.f, value); });
        share.of(chunk.r, i) = pack(terms.r * grown);
        share.of(chunk.b, i) = pack(terms.removal * shrunk);
        share.of(chunk.k, i) = pack(terms.key * shrunk);
        if (share.column() == 0) chunk.bonus[share.row(i)] = terms.bonus;
    }
    __syncwarp();
}

// Writes the relations.
DEVICE void relate_tokens(Chunk& chunk) {
    Tile ab = {}, ak = {}, rb = {}, rk = {};
    EACH(j, HEAD / 16) {
        uint4 a = operand(chunk.a, 16 * j), r = operand(chunk.r, 16 * j);
        uint4 b = operand(chunk.b, 16 * j), k = operand(chunk.k, 16 * j);
        ab.add(a, b), ak.add(a, k), rb.add(r, b), rk.add(r, k);
    }
    EACH(i, 8) {
        if (Tile::column(i) >= Tile::row(i)) ak.at[i] = 0.f;
        if (Tile::column(i) > Tile::row(i)) rb.at[i] = rk.at[i] = 0.f;
    }
    ab.store(chunk.ab, 0);
    __syncwarp();

    // Forward substitution in f32, a column in each lane.
    u32 lane = threadIdx.x % 32;
    float column[CHUNK];
    EACH(t, CHUNK) {
        column[t] = t == lane;
        EACH(s, t) column[t] += chunk.ab[t][s] * column[s];
    }
    __syncwarp();
    if (lane < CHUNK)
        EACH(t, CHUNK) chunk.relations[t][INVERSE + lane] = pack(column[t], 0.f);
    ak.store(chunk.relations, AK), rb.store(chunk.relations, RB), rk.store(chunk.relations, RK);
}
