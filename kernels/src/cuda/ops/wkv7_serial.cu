// S = S · diag(decay) - (S κ) removalᵀ + value keyᵀ;  y = S r,  token by token and all in f32, for ARWKV. That has r
// and k in f32, or else no norm of each head, and it may have no gate.
//
// A block takes one head through a whole row. A thread keeps 8 keys of 4 values in registers, so the state is read once
// and written once. Before and after each chunk of tokens, it does the element-wise work for 8 channels of one token.
// For each channel of a token this reads up to 22 bytes and writes 2.

#include "wkv7.cuh"

constexpr int CHUNK = 16, LANES = HEAD / 8, THREADS = CHUNK * LANES, VALUES = HEAD / CHUNK;

struct Wkv7Serial {
    Wkv7 wkv;  // It may lack `g`, and `norm_weight` with `norm_bias`.
    const Token* tokens;
    bool has_f32_keys;  // Whether `r` and `k` point to f32.
};

// What the scan needs of one token, and the `y` that it makes.
struct Step {
    Values<8> decay[LANES], kappa[LANES], removal[LANES], key[LANES], r[LANES];
    alignas(16) float value[HEAD], y[HEAD];
};

// Writes the lane's channels of a step, and returns the head's bonus.
DEVICE float prepare(const Wkv7Serial& serial, u32 token, Step& step) {
    const Wkv7& p = serial.wkv;
    Channels<8, true> channels(p);
    auto load = [&](const f16* buffer) {
        if (serial.has_f32_keys) return Values<8>::in((const float*)buffer + channels.at(token));
        return unpack(channels.of(buffer, token));
    };
    auto terms = channels.terms(load(p.r), load(p.k), channels.of(p.a, token));
    u32 lane = threadIdx.x % LANES;
    step.decay[lane] = exponential(channels.log_decay(channels.of(p.w, token)));
    step.kappa[lane] = terms.kappa, step.removal[lane] = terms.removal;
    step.key[lane] = terms.key, step.r[lane] = terms.r;
    Values<8>::in(step.value + 8 * lane) = channels.value(channels.load_value(token));
    return terms.bonus;
}

DEVICE void advance(Eight (&state)[VALUES], Step& step) {
    u32 lane = threadIdx.x % LANES;
    Values<8> decay = step.decay[lane], kappa = step.kappa[lane], removal = step.removal[lane];
    Values<8> key = step.key[lane], r = step.r[lane];
    float removed[VALUES] = {}, y[VALUES] = {};
    EACH(i, VALUES) {
        EACH(c, 8) removed[i] += state[i][c] * kappa.at[c];
        removed[i] = lane_sum<LANES>(removed[i]);
    }
    EACH(i, VALUES) {
        float value = step.value[threadIdx.x / LANES + CHUNK * i];
        EACH(c, 8) {
            state[i][c] = state[i][c] * decay.at[c] - removed[i] * removal.at[c] + value * key.at[c];
            y[i] += state[i][c] * r.at[c];
        }
        y[i] = lane_sum<LANES>(y[i]);
    }
    if (lane == 0)
        EACH(i, VALUES) step.y[threadIdx.x / LANES + CHUNK * i] = y[i];
}

// The whole warp calls this, for the sake of the norm's sums.
DEVICE void finish(const Wkv7& p, u32 token, const Step& step, float bonus, bool is_stored) {
    Channels<8, true> channels(p);
    u32 first = threadIdx.x % LANES * 8;
    Values<8> y = Values<8>::in(step.y + first), value = Values<8>::in(step.value + first);
    if (p.norm_weight) y = head_norm<HEAD>(y) * channels.norm_weight + channels.norm_bias;
    y = y + value * bonus;
    if (p.g) y = y * unpack(channels.of(p.g, token));
    if (is_stored) channels.store(token, y, value);
}

template <typename State> DEVICE void wkv7_serial(const Wkv7Serial& serial) {
    let_next_start();
    __shared__ Step steps[CHUNK];
    const Wkv7& p = serial.wkv;
    Row row = Rows{p.rows, serial.tokens}.whole(blockIdx.y);
    if (row.len == 0) return;
    State* stored = p.state.at<State>(row.slot) + blockIdx.x * HEAD * HEAD + 8 * threadIdx.x;
    Eight state[VALUES];
    EACH(i, VALUES) state[i] = load8(stored + 8 * THREADS * i);
    await_inputs();

    for (u32 first = 0; first < row.len; first += CHUNK) {
        // Threads beyond the chunk repeat its last token, and store nothing.
        u32 count = min(CHUNK, row.len - first), own = threadIdx.x / LANES;
        u32 token = row.first + first + min(own, count - 1);
        float bonus = prepare(serial, token, steps[own]);
        __syncthreads();
#pragma unroll 1
        for (u32 t = 0; t < count; ++t) advance(state, steps[t]);
        __syncthreads();
        finish(p, token, steps[min(own, count - 1)], bonus, own < count);
    }
    EACH(i, VALUES) store8(stored + 8 * THREADS * i, state[i]);
}

KERNEL __launch_bounds__(THREADS) wkv7_serial_f16(const __grid_constant__ Wkv7Serial p) { wkv7_serial<f16>(p); }
KERNEL __launch_bounds__(THREADS) wkv7_serial_f32(const __grid_constant__ Wkv7Serial p) { wkv7_serial<float>(p); }
