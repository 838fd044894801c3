// y = S query + Σ present · value;  S = S · diag(decay) + value keyᵀ,  for rows of many tokens, 16 at a time on the
// tensor cores. A type `Channels` makes these terms of a token's inputs, and the output of its `y`.
//
// A decay may be as small as zero, so nothing is divided by one. Within a chunk, let D(s, t) be the product of the
// decays of the tokens strictly between s and t:
//
//   R[t] = query[t] · D(-1, t)      A[t, s] = Σ query[t] · key[s] · D(s, t), if s < t
//   K[s] = key[s] · D(s, 16)        A[t, t] = Σ present[t]
//
//   Y = R Sᵀ + A V                  S = S · diag(D(-1, 16)) + Vᵀ K
//
// R, K and A are made in f32, and only that last line is serial. A block takes one head through a whole row, in rounds
// of a few chunks. Each chunk has a warp, which prepares it and finishes it. In between, a warp for each 16 values
// scans all of them, with S in f32 registers.
//
// For each channel of a token this reads up to 10 bytes and writes 2, and the state is read once and written once.

#include "decaying.cuh"
#include "tile.cuh"

constexpr int CHUNK = 16, MAX_THREADS = 256;

// The padding puts the eight rows of a fragment in different banks.
template <int HEAD> struct alignas(16) Chunk {
    // They begin as the inputs of those names. `r`, `k` and `v` become R, K and V.
    f16 r[CHUNK][HEAD + 8], k[CHUNK][HEAD + 8], v[CHUNK][HEAD + 8], g[CHUNK][HEAD + 8];
    union {
        f16 w[CHUNK][HEAD + 8];
        float y[CHUNK][HEAD + 8];
    };
    f16 a[CHUNK][CHUNK + 8];
    float decay[HEAD];
};
static_assert(sizeof(Chunk<64>) == 14848 && sizeof(Chunk<128>) == 27392, "decaying.rs counts on these sizes");

// The warp copies a head of each of the chunk's `count` tokens. The other rows become zeros, as all do without a
// buffer.
template <int STRIDE>
DEVICE void stage_head(f16 (&to)[CHUNK][STRIDE], const f16* buffer, u32 width, u32 head, u32 first, u32 count) {
    constexpr int HEAD = STRIDE - 8, LANES = HEAD / 8;
    EACH(i, CHUNK * LANES / 32) {
        u32 t = (32 * i + threadIdx.x % 32) / LANES, column = threadIdx.x % LANES * 8;
        u64 at = (u64)(first + min(t, count - 1)) * width + head * HEAD + column;
        if (buffer)
            stage8<false>(&to[t][column], buffer + at, t < count);
        else
            *(uint4*)&to[t][column] = uint4{};
    }
}

template <int HEAD> DEVICE void stage_inputs(Chunk<HEAD>& chunk, const Decaying& p, u32 first, u32 count) {
    u32 head = blockIdx.x, key_head = head / p.heads_per_key, key_width = p.width / p.heads_per_key;
    stage_head(chunk.r, p.r, p.width, head, first, count);
    stage_head(chunk.k, p.k, key_width, key_head, first, count);
    stage_head(chunk.v, p.v, key_width, key_head, first, count);
    stage_head(chunk.w, p.w, p.width, head, first, count);
    stage_head(chunk.g, p.g, p.width, head, first, count);
    await_staged();
    __syncwarp();
}

// Sums each of the terms over the warp, and gives lane i the total of those at i % CHUNK. In each round, a lane leaves
// half of its terms to another, and takes over that one's other half.
template <int COUNT> DEVICE float spread_sums(Values<COUNT> terms) {
    if constexpr (COUNT == 1) {
        return terms.at[0] + __shfl_xor_sync(WHOLE_WARP, terms.at[0], CHUNK);
    } else {
        constexpr int HALF = COUNT / 2;
        bool is_upper = threadIdx.x & HALF;
        Values<HALF> kept;
        EACH(i, HALF) {
            float lower = terms.at[i], upper = terms.at[HALF + i];
            kept.at[i] = (is_upper ? upper : lower) + __shfl_xor_sync(WHOLE_WARP, is_upper ? lower : upper, HALF);
        }
        return spread_sums(kept);
    }
}

// Writes R, K, V, A and the chunk's decay. A lane has N channels of every token. Tokens past the count neither decay
// the state nor add to it.
template <int HEAD, typename Channels> DEVICE void prepare(Chunk<HEAD>& chunk, const Channels& channels, u32 count) {
    constexpr int N = HEAD / 32;
    u32 lane = threadIdx.x % 32;
    auto own = [&](const f16* row) -> Packed<N>& { return Packed<N>::in(row + N * lane); };
    // Before token t, `decayed` is D(-1, t), and `keys[i]` is key[s] · D(s, t) for s = t - 1 - i, or else zero.
    Values<N> keys[CHUNK] = {}, decayed = Values<N>{} + 1.f;
#pragma unroll 1
    for (u32 t = 0; t < CHUNK; ++t) {
        Terms<N> terms = channels.terms(own(chunk.r[t]), own(chunk.k[t]), own(chunk.w[t]));
        if (t >= count) terms = Terms<N>::none();
        own(chunk.r[t]) = pack(terms.query * decayed * (1.f / HEADROOM));
        own(chunk.v[t]) = pack(channels.value(own(chunk.v[t])));

        // Lane i gets A[t, t - i]. The lanes beyond t get zeros, which wrap round to the later tokens' columns.
        Values<CHUNK> products = {terms.present};
        EACH(i, CHUNK - 1) products.at[i + 1] = (terms.query * keys[i]).sum();
        float a = spread_sums(products) * (1.f / HEADROOM);
        if (lane < CHUNK) chunk.a[t][(t - lane) % CHUNK] = pack(a, 0.f);

        EACH(i, CHUNK - 1) keys[CHUNK - 1 - i] = keys[CHUNK - 2 - i] * terms.decay;
        keys[0] = terms.key;
        decayed = decayed * terms.decay;
    }
    EACH(s, CHUNK) own(chunk.k[s]) = pack(keys[CHUNK - 1 - s]);
    Values<N>::in(chunk.decay + N * lane) = decayed;
}

// Advances a band over a chunk, and writes its columns of Y.
template <int HEAD> DEVICE void advance(StateBand<HEAD>& band, Chunk<HEAD>& chunk) {
    uint4 values = transposed(chunk.v, 16 * band.index());
    Tile y = {};
    y.add(operand(chunk.a, 0), values);
    EACH(j, HEAD / 16) {
        Tile& state = band.tiles[j];
        y.add(operand(chunk.r, 16 * j), state.operand());
        EACH(i, 8) state.at[i] *= chunk.decay[16 * j + Tile::column(i)];
        state.add(values, transposed(chunk.k, 16 * j));
    }
    y.store(chunk.y, 16 * band.index());
}

template <int HEAD, typename Channels>
DEVICE void finish(const Chunk<HEAD>& chunk, const Channels& channels, const Decaying& p, u32 first, u32 count) {
    constexpr int N = HEAD / 32;
    u32 column = threadIdx.x % 32 * N;
#pragma unroll 4
    for (u32 t = 0; t < count; ++t) {
        Values<N> y = Values<N>::in(chunk.y[t] + column) * HEADROOM;
        Packed<N> output = pack(channels.output(y, Packed<N>::in(chunk.g[t] + column)));
        Packed<N>::in(p.output + (u64)(first + t) * p.width + blockIdx.x * HEAD + column) = output;
    }
    // The next round's inputs take the same memory.
    __syncwarp();
}

// The block has a warp for each of `p.chunks`, and at least one for each band.
template <int HEAD, typename State, template <int, int> typename Channels> DEVICE void scan(const Decaying& p) {
    let_next_start();
    extern __shared__ __align__(16) char memory[];
    Chunk<HEAD>* chunks = (Chunk<HEAD>*)memory;
    Row row = p.rows.whole(blockIdx.y);
    if (row.len == 0) return;
    u32 warp = threadIdx.x / 32, column = threadIdx.x % 32 * (HEAD / 32);
    bool has_band = warp < HEAD / 16;
    Channels<HEAD, HEAD / 32> channels(p, column, column);
    State* stored = p.state.at<State>(row.slot) + blockIdx.x * HEAD * HEAD;
    StateBand<HEAD> band = {};
    if (has_band) band.load(stored);
    await_inputs();

    for (u32 start = 0; start < row.len; start += p.chunks * CHUNK) {
        u32 tokens = min(p.chunks * CHUNK, row.len - start), before = warp * CHUNK;
        bool has_chunk = before < tokens;
        u32 first = row.first + start + before, count = min(CHUNK, tokens - before);
        if (has_chunk) {
            stage_inputs(chunks[warp], p, first, count);
            prepare(chunks[warp], channels, count);
        }
        __syncthreads();
        if (has_band)
            for (u32 index = 0; index * CHUNK < tokens; ++index) advance(band, chunks[index]);
        __syncthreads();
        if (has_chunk) finish(chunks[warp], channels, p, first, count);
    }
    if (has_band) band.store(stored);
}
