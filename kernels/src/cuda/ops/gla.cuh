// The element-wise work before and after RWKV6Qwen2's recurrence, as `Gla` in skein-model states it.
//
// It reads the state after the update. That is the same as reading it before with r · decay, and adding Σ r · key times
// the value.

#include "decaying.cuh"

// A lane's weights for N keys and N values of the block's head, and what it does with them.
template <int HEAD, int N> struct GlaChannels {
    typedef Values<N> V;
    V w0, r_bias, k_bias, v_bias;

    __device__ GlaChannels(const Decaying& p, u32 first_key, u32 first_value) {
        u32 own = blockIdx.x * HEAD, shared = blockIdx.x / p.heads_per_key * HEAD;
        w0 = V::in(p.w0 + own + first_key);
        r_bias = V::in(p.vectors[R_BIAS] + own + first_key);
        k_bias = V::in(p.vectors[K_BIAS] + shared + first_key);
        v_bias = V::in(p.vectors[V_BIAS] + shared + first_value);
    }

    __device__ Terms<N> terms(Packed<N> packed_r, Packed<N> k, Packed<N> w) const {
        // Unlike `fminf`, the comparison keeps NaN.
        V decay = exponential(w0 + unpack(w)).map([](float rate) { return expf(rate > 5.f ? -5.f : -rate); });
        V r = unpack(packed_r) + r_bias;
        V key = (unpack(k) + k_bias) * decay.map([](float kept) { return 1.f - kept; });
        return {r * decay, key, decay, (r * key).sum()};
    }

    __device__ V value(Packed<N> v) const { return unpack(v) + v_bias; }
    __device__ V output(V y, Packed<N> g) const { return y * rsqrtf(HEAD) * unpack(g); }
};
