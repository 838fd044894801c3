// y = S query + Σ present · value;  S = S · diag(decay) + value keyᵀ,  for RWKV6Qwen2's rows of one token.
//
// A thread has 8 keys of 8 values, and makes their terms itself. The blocks along z share a head. The state is nearly
// all the traffic: each value is read once and written once, 2 or 4 bytes each way, in 16-byte accesses.

#include "gla.cuh"

constexpr int THREADS = 64;

template <int HEAD, typename State> DEVICE void gla_decode(const Decaying& p) {
    constexpr int LANES = HEAD / 8;
    let_next_start();
    Row row = p.rows.pieces[blockIdx.y];
    if (row.len == 0) return;
    u32 head = blockIdx.x, thread = blockIdx.z * THREADS + threadIdx.x;
    u32 first_key = thread % LANES * 8, first_value = thread / LANES * 8;
    State* stored = p.state.at<State>(row.slot) + (head * HEAD + first_value) * HEAD + first_key;
    Eight state[8];
    EACH(i, 8) state[i] = load8(stored + i * HEAD);
    GlaChannels<HEAD, 8> channels(p, first_key, first_value);
    await_inputs();

    u64 own = (u64)row.first * p.width + head * HEAD;
    u64 shared = (u64)row.first * (p.width / p.heads_per_key) + head / p.heads_per_key * HEAD;
    auto load = [](const f16* from) { return Packed<8>::in(from); };
    Terms<8> terms =
        channels.terms(load(p.r + own + first_key), load(p.k + shared + first_key), load(p.w + own + first_key));
    Values<8> value = channels.value(load(p.v + shared + first_value)), y = value * terms.present;
    Packed<8> g = load(p.g + own + first_value);
    EACH(i, 8) {
        EACH(c, 8) {
            y.at[i] += state[i][c] * terms.query.at[c];
            state[i][c] = state[i][c] * terms.decay.at[c] + value.at[i] * terms.key.at[c];
        }
        store8(stored + i * HEAD, state[i]);
        y.at[i] = lane_sum<LANES>(y.at[i]);
    }
    if (first_key == 0) Packed<8>::in(p.output + own + first_value) = pack(channels.output(y, g));
}

KERNEL __launch_bounds__(THREADS) gla_decode_64_f16(const __grid_constant__ Decaying p) { gla_decode<64, f16>(p); }
KERNEL __launch_bounds__(THREADS) gla_decode_64_f32(const __grid_constant__ Decaying p) { gla_decode<64, float>(p); }
KERNEL __launch_bounds__(THREADS) gla_decode_128_f16(const __grid_constant__ Decaying p) { gla_decode<128, f16>(p); }
KERNEL __launch_bounds__(THREADS) gla_decode_128_f32(const __grid_constant__ Decaying p) { gla_decode<128, float>(p); }
