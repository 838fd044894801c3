// A head's state as a stale matrix S₀ and a log of the tokens since, which a warp holds in its registers.
//
// With u = -S κ, a token makes S = S · diag(decay) + u removalᵀ + value keyᵀ. Let D be all the decays since S₀
// multiplied together, and log each token's removal and key divided by its D, as b and k. Then
//
//   S = (S₀ + Σ u bᵀ + value kᵀ) · diag(D)
//
// A decay is at least 0.545, so b and k grow too little within a log to harm f16.

#include "wkv7.cuh"

// The token that finds the log full is merged along with it.
constexpr int MERGED = LOG_ENTRIES + 1;
static_assert(MERGED == 4, "in a merge, each of four neighbouring lanes brings one entry");

// A lane's two channels of one token, as f16 pairs.
struct alignas(16) Entry {
    u32 b_and_k[2], u_and_value[2];
};

struct Log {
    float decay[HEAD];
    Entry entries[LOG_ENTRIES][32];
};

// Lane 4g + t has rows 8g to 8g + 7 of S₀, and of each half of a row the eight keys from 8t on. The tensor cores take
// two of those rows at a time, as their rows g and g + 8.
struct Head {
    u32 stale[8][2][4];
    Entry entries[MERGED] = {};
    Values<2> decay = {1.f, 1.f};

    __device__ static uint4* place(f16* state, int row, int half) {
        return (uint4*)(state + (threadIdx.x % 32 / 4 * 8 + row) * HEAD + 32 * half + threadIdx.x % 4 * 8);
    }

    __device__ Head(f16* state, const Log& log, u32 logged) {
        u32 lane = threadIdx.x % 32;
        EACH(row, 8)
            EACH(half, 2) *(uint4*)stale[row][half] = __ldcs(place(state, row, half));
        EACH(j, LOG_ENTRIES)
            if (j < logged) *(uint4*)&entries[j] = __ldcs((const uint4*)&log.entries[j][lane]);
        if (logged > 0) decay = Values<2>::in(log.decay + 2 * lane);
    }

    // Stores S in place of S₀.
    __device__ void merge(f16* state) {
        __shared__ u32 by_key[MERGED][HEAD + 2], by_row[MERGED][HEAD + 2];
        __shared__ __align__(16) float decays[HEAD];
        u32 lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
        EACH(j, MERGED)
            EACH(e, 2)
                by_key[j][2 * lane + e] = entries[j].b_and_k[e], by_row[j][2 * lane + e] = entries[j].u_and_value[e];
        Values<2>::in(decays + 2 * lane) = decay;
        __syncwarp();

        // The four entries are eight terms, which fill half of the depth of the tensor cores.
        EACH(half, 2) {
            Eight factors = load8(decays + 32 * half + 8 * t);
            u32 keys[4];
            EACH(word, 4) keys[word] = by_key[t][32 * half + g / 2 * 8 + 2 * word + g % 2];
            EACH(i, 4) {
                u32 row = 8 * g + 2 * i, (&upper)[4] = stale[2 * i][half], (&lower)[4] = stale[2 * i + 1][half];
                uint4 rows = make_uint4(by_row[t][row], by_row[t][row + 1], 0, 0);
                EACH(word, 4) {
                    float sums[] = {unpack(upper[word]).x, unpack(upper[word]).y, unpack(lower[word]).x,
                                    unpack(lower[word]).y};
                    mma(sums, rows, keys[word], 0);
                    upper[word] = pack(sums[0] * factors[2 * word], sums[1] * factors[2 * word + 1]);
                    lower[word] = pack(sums[2] * factors[2 * word], sums[3] * factors[2 * word + 1]);
                }
            }
        }
        EACH(row, 8)
            EACH(half, 2) __stcs(place(state, row, half), *(uint4*)stale[row][half]);
    }
};
