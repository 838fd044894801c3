// The element-wise work before and after RWKV-7's recurrence, as `Wkv7` in skein-model states it.
// One warp does it for one head of one token, with two channels in each lane.

constexpr int HEAD = 64;

struct Wkv7 {
    const Row* rows;
    Slots state;
    const f16 *r, *k, *v, *w, *a, *g, *v_gate;  // The first layer has no `v_gate` and no `v0`.
    float* v_first;
    const float *v0, *w0, *a0, *k_k, *k_a, *r_k, *norm_weight, *norm_bias;
    f16* output;
    u32* turns;  // For each piece of a long row and each head, whether the piece before has stored its state.
    u64 width;
};

DEVICE float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
DEVICE float2 operator-(float2 a, float2 b) { return {a.x - b.x, a.y - b.y}; }
DEVICE float2 operator*(float2 a, float2 b) { return {a.x * b.x, a.y * b.y}; }
DEVICE float2 both(float x) { return {x, x}; }
DEVICE float2 sigmoid(float2 x) { return {sigmoid(x.x), sigmoid(x.y)}; }
DEVICE float2 exp2d(float2 x) { return {__expf(x.x), __expf(x.y)}; }
DEVICE float head_sum(float2 x) { return lane_sum(x.x + x.y); }
template <typename T> DEVICE void store2(T* to, float2 values) { store2(to, values.x, values.y); }

// A token's inputs as they lie in memory, so that several tokens' loads can be in flight in few registers.
struct Loaded {
    u32 r, k, v, a, v_gate;
    float2 v_first;
};

// What a token does to the state: S = S · diag(decay) - (S kappa) removalᵀ + value keyᵀ.
struct Terms {
    float2 r, kappa, removal, key, value;
    float bonus;
};

struct Channels {
    const Wkv7& p;
    u32 channel;
    float2 w0, a0, v0, k_k, k_a, r_k, norm_weight, norm_bias;

    __device__ Channels(const Wkv7& p, u32 head, bool is_used) : p(p), channel(head * HEAD + threadIdx.x % 32 * 2) {
        if (!is_used) return;
        w0 = load2(p.w0 + channel), a0 = load2(p.a0 + channel), v0 = p.v0 ? load2(p.v0 + channel) : both(0.f);
        k_k = load2(p.k_k + channel), k_a = load2(p.k_a + channel), r_k = load2(p.r_k + channel);
        norm_weight = load2(p.norm_weight + channel), norm_bias = load2(p.norm_bias + channel);
    }

    __device__ u64 at(u32 token) const { return token * p.width + channel; }
    __device__ u32 pair(const f16* buffer, u32 token) const { return *(const u32*)(buffer + at(token)); }

    __device__ Loaded load(u32 token) const {
        Loaded loaded = {pair(p.r, token), pair(p.k, token), pair(p.v, token), pair(p.a, token)};
        if (p.v0) loaded.v_gate = pair(p.v_gate, token), loaded.v_first = load2(p.v_first + at(token));
        return loaded;
    }

    // Never below -0.607, which bounds how far a chunk of tokens can decay.
    __device__ float2 log_decay(u32 w) const { return both(-0.60653066f) * sigmoid(w0 + unpack(w)); }

    __device__ Terms terms(const Loaded& loaded) const {
        float2 r = unpack(loaded.r), k = unpack(loaded.k), v = unpack(loaded.v), rate = sigmoid(a0 + unpack(loaded.a));
        float2 kappa = k * k_k, key = k * (both(1.f) + (rate - both(1.f)) * k_a);
        kappa = kappa * both(rsqrtf(fmaxf(head_sum(kappa * kappa), 1e-24f)));
        if (p.v0) v = v + (loaded.v_first - v) * sigmoid(v0 + unpack(loaded.v_gate));
        return {r, kappa, kappa * rate, key, v, head_sum(r * key * r_k)};
    }

    // The head's norm, its bonus and its gate.
    __device__ float2 output(float2 y, float2 value, float bonus, u32 g) const {
        y = y - both(head_sum(y) / HEAD);
        y = y * both(rsqrtf(head_sum(y * y) / HEAD + 64e-5f));
        return (y * norm_weight + norm_bias + both(bonus) * value) * unpack(g);
    }

    __device__ void store(u32 token, float2 output, float2 value) const {
        store2(p.output + at(token), output);
        if (!p.v0) store2(p.v_first + at(token), value);
    }
};
