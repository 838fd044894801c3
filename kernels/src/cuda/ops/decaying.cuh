// What RWKV-5, RWKV-6 and RWKV6Qwen2 have in common: a state S[value, key] that only decays and is added to.
//
//   y = S query + Σ present · value      S = S · diag(decay) + value keyᵀ

#pragma once

#include "values.cuh"

// The `vectors` of RWKV-5 and 6, and those of RWKV6Qwen2.
enum { BONUS, NORM_WEIGHT, NORM_BIAS };
enum { R_BIAS, K_BIAS, V_BIAS };

struct Decaying {
    Rows rows;
    Slots state;
    const f16 *r, *k, *v, *w, *g;  // RWKV-5 has no `w`, and 5.0 no `g`.
    const float* w0;
    const float* vectors[3];
    f16* output;
    u32 width, heads_per_key;  // `k` and `v` are narrower than `width` by that factor.
    u32 chunks;                // How many the scan's shared memory holds.
};

// A lane's share of what a token does.
template <int N> struct Terms {
    Values<N> query, key, decay;
    float present;

    __device__ static Terms none() { return {{}, {}, Values<N>{} + 1.f, 0.f}; }
};
