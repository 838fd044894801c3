// The element-wise work before and after RWKV-7's recurrence, as `Wkv7` in skein-model states it.
// A lane has N channels of a token, and HEAD / N neighbouring lanes have a head.

constexpr int HEAD = 64;

struct Wkv7 {
    const Row* rows;
    Slots state;
    const f16 *r, *k, *v, *w, *a, *g, *v_gate;  // The first layer has no `v_gate` and no `v0`.
    float* v_first;
    const float *v0, *w0, *a0, *k_k, *k_a, *r_k, *norm_weight, *norm_bias;
    f16* output;
    bool* turns;  // For each piece of a long row and each 16 rows of a state, whether the piece before has stored them.
    u64 width;
    bool scans_ahead;
};

// Neighbouring values, which `in` reads and writes in one piece.
template <int N> struct alignas(N < 4 ? 4 * N : 16) Values {
    float at[N];
    __device__ static Values& in(const float* memory) { return *(Values*)memory; }
    template <typename F> __device__ Values map(F function) const {
        Values mapped;
        EACH(i, N) mapped.at[i] = function(at[i]);
        return mapped;
    }
    __device__ float head_sum() const {
        float sum = at[0];
        EACH(i, N - 1) sum += at[i + 1];
        return lane_sum<HEAD / N>(sum);
    }
};

#define ELEMENT_WISE(OP)                                                      \
    template <int N> DEVICE Values<N> operator OP(Values<N> x, Values<N> y) { \
        EACH(i, N) x.at[i] = x.at[i] OP y.at[i];                              \
        return x;                                                             \
    }                                                                         \
    template <int N> DEVICE Values<N> operator OP(Values<N> x, float y) {     \
        return x.map([&](float value) { return value OP y; });                \
    }
ELEMENT_WISE(+)
ELEMENT_WISE(-)
ELEMENT_WISE(*)

template <int N> DEVICE Values<N> sigmoid(Values<N> x) {
    return x.map([](float value) { return sigmoid(value); });
}
template <int N> DEVICE Values<N> exponential(Values<N> x) {
    return x.map([](float value) { return __expf(value); });
}

// The same in f16, so that many loads can be in flight in few registers.
template <int N> struct alignas(2 * N) Packed {
    u32 pairs[N / 2];
    __device__ static Packed& in(const f16* memory) { return *(Packed*)memory; }
};

template <int N> DEVICE Packed<N> pack(Values<N> x) {
    Packed<N> packed;
    EACH(i, N / 2) packed.pairs[i] = pack(x.at[2 * i], x.at[2 * i + 1]);
    return packed;
}

template <int N> DEVICE Values<N> unpack(Packed<N> x) {
    Values<N> values;
    EACH(i, N / 2) values.at[2 * i] = unpack(x.pairs[i]).x, values.at[2 * i + 1] = unpack(x.pairs[i]).y;
    return values;
}

// A lane's weights, and what it does with them. Those that a caller does not use are never loaded.
template <int N> struct Channels {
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
        norm_weight = load(p.norm_weight), norm_bias = load(p.norm_bias);
    }

    __device__ u64 at(u32 token) const { return token * p.width + channel; }
    __device__ Packed<N>& of(const f16* buffer, u32 token) const { return Packed<N>::in(buffer + at(token)); }

    // Never below -0.607, which bounds how far a chunk of tokens can decay.
    __device__ V log_decay(Packed<N> w) const { return sigmoid(w0 + unpack(w)) * -0.60653066f; }

    struct Loaded {
        Packed<N> v, gate;
        V first;
    };

    __device__ Loaded load_value(u32 token) const {
        Loaded loaded = {of(p.v, token)};
        if (p.v0) loaded.gate = of(p.v_gate, token), loaded.first = V::in(p.v_first + at(token));
        return loaded;
    }

    __device__ V value(const Loaded& loaded) const {
        V v = unpack(loaded.v);
        return p.v0 ? v + (loaded.first - v) * sigmoid(v0 + unpack(loaded.gate)) : v;
    }

    // What a token does to the state: S = S · diag(decay) - (S kappa) removalᵀ + value keyᵀ.
    struct Terms {
        V r, kappa, removal, key;
        float bonus;
    };

    __device__ Terms terms(Packed<N> packed_r, Packed<N> packed_k, Packed<N> a) const {
        V r = unpack(packed_r), k = unpack(packed_k), rate = sigmoid(a0 + unpack(a));
        V kappa = k * k_k, key = k * ((rate - 1.f) * k_a + 1.f);
        kappa = kappa * rsqrtf(fmaxf((kappa * kappa).head_sum(), 1e-24f));
        return {r, kappa, kappa * rate, key, (r * key * r_k).head_sum()};
    }

    // The head's norm, its bonus and its gate.
    __device__ V output(V y, V value, float bonus, Packed<N> g) const {
        y = y - y.head_sum() / HEAD;
        y = y * rsqrtf((y * y).head_sum() / HEAD + 64e-5f);
        return (y * norm_weight + norm_bias + value * bonus) * unpack(g);
    }

    __device__ void store(u32 token, V output, V value) const {
        of(p.output, token) = pack(output);
        if (!p.v0) V::in(p.v_first + at(token)) = value;
    }
};
