// The element-wise work before and after RWKV-7's recurrence, as `Wkv7` in skein-model states it.
// A lane has N channels of a token, and HEAD / N neighbouring lanes have a head.

#include "values.cuh"

constexpr int HEAD = 64;

struct Wkv7 {
    const Row* rows;
    Slots state;
    const f16 *r, *k, *v, *w, *a, *g, *v_gate;  // The first layer has no `v_gate` and no `v0`.
    f16* v_first;
    const float *v0, *w0, *a0, *k_k, *k_a, *r_k, *norm_weight, *norm_bias;
    f16* output;
    bool* turns;  // For each piece of a long row and each 16 rows of a state, whether the piece before has stored them.
    u64 width;
    bool scans_ahead;
};

// A lane's weights, and what it does with them. Those that a caller does not use are never loaded.
template <int N, bool MAY_LACK_NORM = false> struct Channels {
    typedef Values<N> V;
    const Wkv7& p;
    u32 channel;
    V w0, a0, v0, k_k, k_a, r_k, norm_weight, norm_bias;

    __device__ Channels(const Wkv7& p, bool is_used = true)
        : p(p), channel(blockIdx.x * HEAD + threadIdx.x % (HEAD / N) * N) {
        if (!is_used) return;
        auto load = [&](const float* vector) { return V::in(vector + channel); };
        w0 = load(p.w0), a0 = load(p.a0), v0 = p.v0 ? load(p.v0) : V{};
        k_k = load(p.k_k), k_a = load(p.k_a), r_k = load(p.r_k);
        if (MAY_LACK_NORM && !p.norm_weight) return;
        norm_weight = load(p.norm_weight), norm_bias = load(p.norm_bias);
    }

    __device__ u64 at(u32 token) const { return token * p.width + channel; }
    __device__ Packed<N>& of(const f16* buffer, u32 token) const { return Packed<N>::in(buffer + at(token)); }

    // Never below -0.607, which bounds how far a chunk of tokens can decay.
    __device__ V log_decay(Packed<N> w) const { return sigmoid(w0 + unpack(w)) * -0.60653066f; }

    struct Loaded {
        Packed<N> v, gate, first;
    };

    __device__ Loaded load_value(u32 token) const {
        Loaded loaded = {of(p.v, token)};
        if (p.v0) loaded.gate = of(p.v_gate, token), loaded.first = of(p.v_first, token);
        return loaded;
    }

    __device__ V value(const Loaded& loaded) const {
        V v = unpack(loaded.v);
        return p.v0 ? v + (unpack(loaded.first) - v) * sigmoid(v0 + unpack(loaded.gate)) : v;
    }

    // What a token does to the state: S = S · diag(decay) - (S kappa) removalᵀ + value keyᵀ.
    struct Terms {
        V r, kappa, removal, key;
        float bonus;
    };

    __device__ Terms terms(Packed<N> r, Packed<N> k, Packed<N> a) const { return terms(unpack(r), unpack(k), a); }

    __device__ Terms terms(V r, V k, Packed<N> a) const {
        V rate = sigmoid(a0 + unpack(a));
        V kappa = k * k_k, key = k * ((rate - 1.f) * k_a + 1.f);
        kappa = kappa * rsqrtf(fmaxf(head_sum<HEAD>(kappa * kappa), 1e-24f));
        return {r, kappa, kappa * rate, key, head_sum<HEAD>(r * key * r_k)};
    }

    // The head's norm, its bonus and its gate.
    __device__ V output(V y, V value, float bonus, Packed<N> g) const {
        return (head_norm<HEAD>(y) * norm_weight + norm_bias + value * bonus) * unpack(g);
    }

    __device__ void store(u32 token, V output, V value) const {
        of(p.output, token) = pack(output);
        if (!p.v0) of(p.v_first, token) = pack(value);
    }
};
