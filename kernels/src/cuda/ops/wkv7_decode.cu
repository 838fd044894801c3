// S = S · diag(decay) - (S κ) removalᵀ + value keyᵀ;  y = S r,  for rows of one token.
//
// One block a head. The state is nearly all the traffic: each value is read once and written once, 2 or 4 bytes each
// way, in 16-byte accesses. A thread has 8 keys of 4 rows, and loads them before the inputs are ready.

#include "wkv7.cuh"

template <typename State> DEVICE void wkv7_decode(const Wkv7& p) {
    let_next_start();
    __shared__ __align__(16) float decay[HEAD], kappa[HEAD], removal[HEAD], key[HEAD], r[HEAD], value[HEAD], y[HEAD];
    Row row = p.rows[blockIdx.y];
    if (row.len == 0) return;
    u32 head = blockIdx.x, first_key = threadIdx.x % 8 * 8, first_row = threadIdx.x / 8, pair = 2 * threadIdx.x;
    State* state = p.state.at<State>(row.slot) + head * HEAD * HEAD + 8 * threadIdx.x;
    constexpr int WORDS = sizeof(State) / 2;
    uint4 stored[4][WORDS];
    EACH(i, 4)
        EACH(word, WORDS) stored[i][word] = __ldcs((const uint4*)(state + 16 * HEAD * i) + word);

    // The first warp also does the work before and after.
    bool leads = threadIdx.x < 32;
    Channels<2> channels(p, leads);
    auto own = [&](float* vector) -> Values<2>& { return Values<2>::in(vector + pair); };
    await_inputs();
    Packed<2> g;
    float bonus;
    if (leads) {
        auto load = [&](const f16* buffer) { return channels.of(buffer, row.first); };
        Packed<2> w = load(p.w);
        g = load(p.g);
        auto loaded = channels.load_value(row.first);
        auto terms = channels.terms(load(p.r), load(p.k), load(p.a));
        own(decay) = exponential(channels.log_decay(w)), own(value) = channels.value(loaded);
        own(kappa) = terms.kappa, own(removal) = terms.removal, own(key) = terms.key, own(r) = terms.r;
        bonus = terms.bonus;
    }

    __syncthreads();
    float removed[4] = {};
    Eight kappas = load8(kappa + first_key);
    EACH(i, 4) {
        Eight s = load8((const State*)stored[i]);
        EACH(c, 8) removed[i] += s[c] * kappas[c];
        removed[i] = lane_sum<8>(removed[i]);
    }
    Eight decays = load8(decay + first_key), removals = load8(removal + first_key);
    Eight keys = load8(key + first_key), rs = load8(r + first_key);
    EACH(i, 4) {
        Eight s = load8((const State*)stored[i]);
        float added = value[first_row + 16 * i], read = 0.f;
        EACH(c, 8) {
            s[c] = s[c] * decays[c] - removed[i] * removals[c] + added * keys[c];
            read += s[c] * rs[c];
        }
        store8((State*)stored[i], s);
        EACH(word, WORDS) __stcs((uint4*)(state + 16 * HEAD * i) + word, stored[i][word]);
        read = lane_sum<8>(read);
        if (first_key == 0) y[first_row + 16 * i] = read;
    }
    __syncthreads();

    if (leads) channels.store(row.first, channels.output(own(y), own(value), bonus, g), own(value));
}

KERNEL __launch_bounds__(128, 5) wkv7_decode_f16(const __grid_constant__ Wkv7 p) { wkv7_decode<f16>(p); }
KERNEL __launch_bounds__(128, 5) wkv7_decode_f32(const __grid_constant__ Wkv7 p) { wkv7_decode<float>(p); }
