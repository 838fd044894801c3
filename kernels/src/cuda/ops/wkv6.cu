// y = S r + Σ(r · k · bonus) · v;  S = S · diag(exp(-exp(w0 + w))) + v kᵀ;  output = norm(y) · g,  for RWKV-5 and 6:
// for rows of one token, and for all rows if heads have 8 channels.
//
// A block takes 64 channels through a whole row, token by token, and so never divides by a product of decays. A thread
// keeps 8 keys of one value in registers: the state is read once and written once, in 16-byte accesses. The first
// threads also do the element-wise work before and after each chunk of tokens, with 8 channels of one token each.

#include "decaying.cuh"

constexpr int CHANNELS = 64;

template <int HEAD, typename State> DEVICE void wkv6(const Decaying& p) {
    constexpr int LANES = HEAD / 8, CHUNK = HEAD == 8 ? 8 : 16;
    let_next_start();
    __shared__ __align__(16) float rs[CHUNK][CHANNELS], keys[CHUNK][CHANNELS], decays[CHUNK][CHANNELS];
    __shared__ __align__(16) float values[CHUNK][CHANNELS], ys[CHUNK][CHANNELS];
    Row row = p.rows.whole(blockIdx.y);
    if (row.len == 0) return;
    State* state = p.state.at<State>(row.slot) + blockIdx.x * CHANNELS * HEAD + 8 * threadIdx.x;
    Eight s = load8(state);
    u32 value = threadIdx.x / LANES, first_key = value / HEAD * HEAD + threadIdx.x % LANES * 8;
    u32 own_token = threadIdx.x / 8, own = threadIdx.x % 8 * 8, channel = blockIdx.x * CHANNELS + own;
    await_inputs();

    for (u32 first = 0; first < row.len; first += CHUNK) {
        u32 tokens = min(CHUNK, row.len - first);
        // Whole warps help, for the sake of their sums. Threads beyond the chunk repeat its last token.
        bool helps = own_token / 4 * 4 < tokens;
        u64 at = (u64)(row.first + first + min(own_token, tokens - 1)) * p.width + channel;
        float present = 0.f;
        if (helps) {
            Eight r = load8(p.r + at), k = load8(p.k + at), bonus = load8(p.vectors[BONUS] + channel);
            EACH(i, 8) present += r[i] * k[i] * bonus[i];
            store8(rs[own_token] + own, r), store8(keys[own_token] + own, k);
            present = lane_sum<LANES>(present);
            Eight w = p.w ? load8(p.w + at) : Eight{}, w0 = load8(p.w0 + channel);
            EACH(i, 8) w[i] = expf(-__expf(w0[i] + w[i]));
            store8(decays[own_token] + own, w);
            store8(values[own_token] + own, load8(p.v + at));
        }
        __syncthreads();

#pragma unroll 1
        for (u32 t = 0; t < tokens; ++t) {
            Eight r = load8(rs[t] + first_key), k = load8(keys[t] + first_key), decay = load8(decays[t] + first_key);
            float v = values[t][value], y = 0.f;
            EACH(i, 8) y += s[i] * r[i], s[i] = s[i] * decay[i] + v * k[i];
            y = lane_sum<LANES>(y);
            if (threadIdx.x % LANES == 0) ys[t][value] = y;
        }
        __syncthreads();

        if (!helps) continue;
        Eight y = load8(ys[min(own_token, tokens - 1)] + own), v = load8(values[own_token] + own);
        float total = 0.f, squares = 0.f;
        EACH(i, 8) y[i] += present * v[i], total += y[i];
        float mean = lane_sum<LANES>(total) / HEAD;
        EACH(i, 8) y[i] -= mean, squares += y[i] * y[i];
        float scale = rsqrtf(lane_sum<LANES>(squares) / HEAD + 64e-5f);
        Eight weight = load8(p.vectors[NORM_WEIGHT] + channel), bias = load8(p.vectors[NORM_BIAS] + channel);
        Eight g = p.g ? load8(p.g + at) : Eight{1.f, 1.f, 1.f, 1.f, 1.f, 1.f, 1.f, 1.f};
        EACH(i, 8) y[i] = (y[i] * scale * weight[i] + bias[i]) * g[i];
        if (own_token < tokens) store8(p.output + at, y);
    }
    store8(state, s);
}

KERNEL __launch_bounds__(512, 2) wkv6_64_f16(const __grid_constant__ Decaying p) { wkv6<64, f16>(p); }
KERNEL __launch_bounds__(512, 2) wkv6_64_f32(const __grid_constant__ Decaying p) { wkv6<64, float>(p); }
KERNEL __launch_bounds__(64) wkv6_8_f16(const __grid_constant__ Decaying p) { wkv6<8, f16>(p); }
KERNEL __launch_bounds__(64) wkv6_8_f32(const __grid_constant__ Decaying p) { wkv6<8, float>(p); }
