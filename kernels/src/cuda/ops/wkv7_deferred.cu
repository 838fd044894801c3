// The recurrence of wkv7_decode.cu for a batch, which writes each f16 state only when its log is full.
//
// One warp a head. Each token reads the 8 KiB of S₀ and the log, and adds 512 bytes to the log. Every fourth writes the
// state. With the inputs, that is 0.73 of the bytes that reading and writing the state at every token would move.

#include "wkv7_log.cuh"

struct Wkv7Deferred {
    Wkv7 wkv;
    Slots logs;
};

// Replaces two vectors q with (S₀ + Σ u bᵀ + value kᵀ) q. A lane has two channels of each.
DEVICE void multiply(const Head& head, u32 logged, Values<2> (&q)[2]) {
    __shared__ __align__(16) u32 packed[2][32];
    u32 lane = threadIdx.x % 32, g = lane / 4;
    EACH(n, 2) packed[n][lane] = pack(q[n]).pairs[0];
    __syncwarp();

    // Rows 2i and 2i + 1 meet the vectors only in columns 2i and 2i + 1, whose sums land in the lanes with t = i.
    float sums[2][4] = {};
    EACH(half, 2) {
        uint4 vector = *(const uint4*)&packed[g % 2][16 * half + lane % 4 * 4];
        EACH(i, 4) {
            uint4 own = g / 2 == i ? vector : uint4{};
            const u32 *upper = head.stale[2 * i][half], *lower = head.stale[2 * i + 1][half];
            mma(sums[0], make_uint4(upper[0], lower[0], upper[1], lower[1]), own.x, own.y);
            mma(sums[1], make_uint4(upper[2], lower[2], upper[3], lower[3]), own.z, own.w);
        }
    }
    EACH(i, 4) sums[0][i] += sums[1][i];
    EACH(j, LOG_ENTRIES)
        if (j < logged) {
            const Entry& entry = head.entries[j];
            float2 first = unpack(entry.b_and_k[0]), second = unpack(entry.b_and_k[1]);
            EACH(n, 2) {
                float of_u = head_sum<HEAD>(Values<2>{first.x, second.x} * q[n]);
                float of_value = head_sum<HEAD>(Values<2>{first.y, second.y} * q[n]);
                EACH(e, 2)
                    sums[0][2 * e + n] +=
                        unpack(entry.u_and_value[e]).x * of_u + unpack(entry.u_and_value[e]).y * of_value;
            }
        }
    EACH(n, 2) q[n] = {sums[0][n], sums[0][2 + n]};
}

KERNEL __launch_bounds__(32, 12) wkv7_deferred(const __grid_constant__ Wkv7Deferred deferred) {
    let_next_start();
    const Wkv7& p = deferred.wkv;
    Row row = p.rows[blockIdx.y];
    if (row.len == 0) return;
    f16* state = p.state.at<f16>(row.slot) + blockIdx.x * HEAD * HEAD;
    Log& log = deferred.logs.at<Log>(row.slot)[blockIdx.x];
    Head head(state, log, row.logged);
    Channels<2> channels(p);
    await_inputs();

    auto load = [&](const f16* buffer) { return channels.of(buffer, row.first); };
    Packed<2> w = load(p.w), g = load(p.g);
    auto loaded = channels.load_value(row.first);
    auto terms = channels.terms(load(p.r), load(p.k), load(p.a));
    Values<2> value = channels.value(loaded), kappa = terms.kappa * head.decay;
    head.decay = head.decay * exponential(channels.log_decay(w));

    Values<2> read[] = {kappa, terms.r * head.decay};
    multiply(head, row.logged, read);
    Values<2> u = read[0] * -1.f;
    Values<2> y = read[1] + u * head_sum<HEAD>(terms.removal * terms.r) + value * head_sum<HEAD>(terms.key * terms.r);
    channels.store(row.first, channels.output(y, value, terms.bonus, g), value);

    Entry& entry = head.entries[LOG_ENTRIES];
    EACH(e, 2) {
        entry.b_and_k[e] = pack(terms.removal.at[e] / head.decay.at[e], terms.key.at[e] / head.decay.at[e]);
        entry.u_and_value[e] = pack(u.at[e], value.at[e]);
    }
    if (row.logged == LOG_ENTRIES) return head.merge(state);
    __stcs((uint4*)&log.entries[row.logged][threadIdx.x], *(uint4*)&entry);
    Values<2>::in(log.decay + 2 * threadIdx.x) = head.decay;
}
