// The recurrence of RWKV-5 and 6 for rows of many tokens: the scan of scan.cuh, with the terms that `Wkv6` in
// skein-model states.

#include "scan.cuh"

// A lane's weights for N keys and N values of the block's head, and what it does with them.
template <int HEAD, int N> struct Wkv6Channels {
    typedef Values<N> V;
    V w0, bonus, norm_weight, norm_bias;
    bool has_gate;

    __device__ Wkv6Channels(const Decaying& p, u32 first_key, u32 first_value) : has_gate(p.g) {
        u32 own = blockIdx.x * HEAD;
        w0 = V::in(p.w0 + own + first_key);
        bonus = V::in(p.vectors[BONUS] + own + first_key);
        norm_weight = V::in(p.vectors[NORM_WEIGHT] + own + first_value);
        norm_bias = V::in(p.vectors[NORM_BIAS] + own + first_value);
    }

    __device__ Terms<N> terms(Packed<N> packed_r, Packed<N> packed_k, Packed<N> w) const {
        V r = unpack(packed_r), k = unpack(packed_k);
        V decay = exponential(w0 + unpack(w)).map([](float rate) { return expf(-rate); });
        return {r, k, decay, (r * k * bonus).sum()};
    }

    __device__ V value(Packed<N> v) const { return unpack(v); }

    __device__ V output(V y, Packed<N> g) const {
        y = head_norm<HEAD>(y) * norm_weight + norm_bias;
        return has_gate ? y * unpack(g) : y;
    }
};

template <typename State> DEVICE void wkv6(const Decaying& p) { scan<64, State, Wkv6Channels>(p); }

KERNEL __launch_bounds__(MAX_THREADS, 1) wkv6_prefill_64_f16(const __grid_constant__ Decaying p) { wkv6<f16>(p); }
KERNEL __launch_bounds__(MAX_THREADS, 1) wkv6_prefill_64_f32(const __grid_constant__ Decaying p) { wkv6<float>(p); }
