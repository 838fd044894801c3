// For each logit row: a token sampled by the rule of skein-model's `sampling`, or else a given target; and if they are
// wanted, that token's logprob and the top logprobs. Each pass over a row reads 4 bytes a token.
//
// The sample is the arg-max of logit + temperature · noise among the tokens that the cuts keep. It needs no sort: take
// the arg-max of all; if too much lies above it, take the arg-max of those above, and so on. That ends at the same
// token, after about 2 + ln(1 / top_p) passes.
//
// Logprobs take two passes. The first leaves each thread with the best of its own tokens, and the top logprobs are the
// best of those in turn. Only the thread whose token was taken reads its share of the row again.

// `OutputKind::code`.
enum OutputKind : u32 { NOTHING, SAMPLE, SCORE, LOGITS, SAMPLE_WITH_LOGPROBS };
constexpr u32 NOT_FINITE = 0xffffffff, MAX_TEAM_WARPS = 128, MAX_TOP_LOGPROBS = 20;
constexpr float MASKED = 1e30f;

// These two follow a `Sampler`, as skein-model's `packed.rs` writes them.
struct Bias {
    u32 id;
    float value;
};
struct Seen {
    u32 id;
    float count;
    u32 position;
};

// `Logprob` and `Sampled` of skein-model.
struct alignas(8) Logprob {
    u32 id;
    float value;
};
struct Sampled {
    Logprob token, top[MAX_TOP_LOGPROBS];
};

struct Sample {
    const LogitRow* rows;
    float* logits;
    const uint4* tables;  // They begin with the address of the host's memory for this step's results.
    Slots samplers;
    u32 vocab, stride;
    u32 first_row;  // Where these rows begin among the step's.
    u32 spare_row;  // The words from a sampler to its room for a row of logits.
};

// The highest score, and the first id that has it.
struct Best {
    float score = -INFINITY;
    u32 id = NOT_FINITE;
    __device__ void offer(float other, u32 other_id) {
        if (other > score) score = other, id = other_id;
    }
};

// What one pass learns.
struct Survey {
    Best best;
    float max = -INFINITY, mass = 0.f, mass_above = 0.f, count_above = 0.f;
};

DEVICE void merge(Survey& s, const Survey& other) {
    if (other.best.score > s.best.score || (other.best.score == s.best.score && other.best.id < s.best.id))
        s.best = other.best;
    s.max = fmaxf(s.max, other.max);
    s.mass += other.mass, s.mass_above += other.mass_above, s.count_above += other.count_above;
}

DEVICE Survey warp_total(Survey s) {
    for (int distance = 16; distance > 0; distance /= 2) {
        auto other = [&](auto value) { return __shfl_xor_sync(WHOLE_WARP, value, distance); };
        merge(s, {{other(s.best.score), other(s.best.id)},
                  other(s.max),
                  other(s.mass),
                  other(s.mass_above),
                  other(s.count_above)});
    }
    return s;
}

// The blocks along x are a team that shares one logit row. They are several only as a cluster.
DEVICE u32 team_thread() { return blockIdx.x * blockDim.x + threadIdx.x; }
DEVICE u32 team_threads() { return gridDim.x * blockDim.x; }

DEVICE void sync_team() {
#if SM >= 90
    if (gridDim.x > 1) return __cluster_barrier_arrive(), __cluster_barrier_wait();
#endif
    __syncthreads();
}

DEVICE Survey* in_block(Survey* shared, u32 block) {
#if SM >= 90
    if (gridDim.x > 1) return (Survey*)__cluster_map_shared_rank(shared, block);
#endif
    return shared;
}

// The whole team calls this, and every thread gets the total.
DEVICE Survey team_total(Survey own) {
    __shared__ __align__(8) char memory[MAX_TEAM_WARPS * sizeof(Survey)];
    Survey* shared = (Survey*)memory;
    u32 lane = threadIdx.x % 32;
    own = warp_total(own);
    sync_team();
    if (lane < gridDim.x) in_block(shared, lane)[team_thread() / 32] = own;
    sync_team();
    Survey total;
    for (u32 warp = lane; warp < team_threads() / 32; warp += 32) merge(total, shared[warp]);
    return warp_total(total);
}

// Calls `visit(survey, logit, id)` for each of this thread's tokens, in the order of their ids.
template <typename Visit> DEVICE Survey scan(const float* logits, u32 vocab, Visit visit) {
    Survey s;
    u32 whole = vocab / 8 * 8, thread = team_thread();
#pragma unroll 2
    for (u32 first = 8 * thread; first < whole; first += 8 * team_threads()) {
        Eight values = load8(logits + first);
        EACH(i, 8) visit(s, values[i], first + i);
    }
    if (whole + thread < vocab) visit(s, logits[whole + thread], whole + thread);
    return s;
}

// In a first pass, `mass` is NaN if any logit is not finite, and otherwise 0.
DEVICE void note_range(Survey& s, float logit) { s.max = fmaxf(s.max, logit), s.mass += logit * 0.f; }

// Writes the logprob of `token`, and the `count` top logprobs. Of a row that is not finite, only a NaN is written.
DEVICE void write_logprobs(const float* logits, u32 vocab, u32 token, u32 count, Sampled* result) {
    Survey own = scan(logits, vocab, [](Survey& s, float logit, u32 id) {
        note_range(s, logit);
        s.best.offer(logit, id);
    });
    Survey first = team_total(own);
    if (first.mass != 0.f || token == NOT_FINITE) {
        if (team_thread() == 0) result->token = {token, NAN};
        return;
    }
    auto add_mass = [&](Survey& s, float logit, u32) { s.mass += __expf(logit - first.max); };
    float log_mass = logf(team_total(scan(logits, vocab, add_mass)).mass);
    if (team_thread() == 0) result->token = {token, logits[token] - first.max - log_mass};

    Best best = first.best;
    for (u32 rank = 0; rank < count; ++rank) {
        if (rank > 0) {
            if (own.best.id == best.id) {
                own = scan(logits, vocab, [&](Survey& s, float logit, u32 id) {
                    if (logit < best.score || (logit == best.score && id > best.id)) s.best.offer(logit, id);
                });
            }
            best = team_total({own.best}).best;
        }
        if (team_thread() == 0) result->top[rank] = {best.id, best.score - first.max - log_mass};
    }
}

DEVICE u32 mix(u32 bits) {
    bits = (bits ^ bits >> 16) * 0x7feb352d;
    bits = (bits ^ bits >> 15) * 0x846ca68b;
    return bits ^ bits >> 16;
}

DEVICE float gumbel(u32 key, u32 id) {
    float u = fminf((mix(key + id * 0x9e3779b9) + 0.5f) * 0x1p-32f, 0.99999994f);
    // The values that win are near 0, where 1 - u would lose them.
    return -__logf(u < 0.02f ? u * (1.f + u * (0.5f + u * (1.f / 3.f))) : -__logf(1.f - u));
}

DEVICE u32 choose(const float* logits, u32 vocab, const Sampler& sampler) {
    u32 key = mix(sampler.key + sampler.position);
    auto offer = [&](Survey& s, float logit, u32 id) {
        s.best.offer(logit + sampler.temperature * gumbel(key, id), id);
    };
    Survey all = team_total(scan(logits, vocab, [&](Survey& s, float logit, u32 id) {
        note_range(s, logit);
        offer(s, logit, id);
    }));
    if (all.mass != 0.f) return NOT_FINITE;

    u32 candidate = all.best.id;
    float least = all.max + sampler.log_min_p;
    while (logits[candidate] < all.max && (sampler.top_p < 1.f || sampler.top_k > 0 || logits[candidate] < least)) {
        float floor = logits[candidate];
        Survey above = team_total(scan(logits, vocab, [&](Survey& s, float logit, u32 id) {
            float weight = __expf(logit - all.max);
            s.mass += weight;
            if (logit > floor) s.mass_above += weight, s.count_above += 1.f, offer(s, logit, id);
        }));
        bool in_top_p = sampler.top_p == 1.f || above.mass_above < sampler.top_p * above.mass;
        if (floor >= least && in_top_p && (sampler.top_k == 0 || above.count_above < sampler.top_k)) break;
        candidate = above.best.id;
    }
    return candidate;
}

// The count when `position` tokens have been sampled, with the host's bits. `__fmul_rn` is never fused with a sum.
DEVICE float count_at(const Seen& seen, u32 position, float decay) {
    float count = seen.count;
    for (u32 steps = position - seen.position; steps > 0; steps /= 2) {
        if (steps % 2 == 1) count = __fmul_rn(count, decay);
        decay *= decay;
    }
    return count;
}

// Applies the penalties, the biases and the mask. Rows of logits are padded to whole eights.
DEVICE void adjust(float* logits, u32 vocab, const Sampler& sampler, const Bias* biases, const u32* mask) {
    const Seen* all_seen = (const Seen*)(biases + sampler.biased);
    for (u32 i = team_thread(); i < sampler.seen; i += team_threads()) {
        Seen seen = all_seen[i];
        float logit = logits[seen.id];
        logit = logit > 0.f ? __fdiv_rn(logit, sampler.repetition) : logit * sampler.repetition;
        if (seen.count > 0.f)
            logit -= sampler.presence + sampler.frequency * count_at(seen, sampler.position, sampler.decay);
        logits[seen.id] = logit;
    }
    sync_team();
    if (sampler.biased > 0) {
        for (u32 i = team_thread(); i < sampler.biased; i += team_threads()) logits[biases[i].id] += biases[i].value;
        sync_team();
    }
    if (mask) {
        for (u32 first = 8 * team_thread(); first < vocab; first += 8 * team_threads()) {
            u32 allowed = mask[first / 32] >> first % 32;
            Eight eight = load8(logits + first);
            EACH(i, 8) eight[i] -= allowed >> i & 1 ? 0.f : MASKED;
            store8(logits + first, eight);
        }
        sync_team();
    }
}

// One block calls this. `sampler` is what `stored` held before.
DEVICE void record(Sampler* stored, const Sampler& sampler, u32 token) {
    Seen* seen = (Seen*)((Bias*)(stored + 1) + sampler.biased);
    u32 position = sampler.position + 1;
    bool is_known = false;
    for (u32 i = threadIdx.x; i < sampler.seen; i += blockDim.x) {
        if (seen[i].id != token) continue;
        seen[i] = {token, count_at(seen[i], position, sampler.decay) + 1.f, position};
        is_known = true;
    }
    is_known = __syncthreads_or(is_known);
    if (threadIdx.x > 0) return;
    if (sampler.has_penalties && !is_known) {
        seen[sampler.seen] = {token, 1.f, position};
        stored->seen = sampler.seen + 1;
    }
    stored->position = position;
    stored->last = token;
}

DEVICE u32 sample_row(const Sample& p, const LogitRow& row, float* logits) {
    Sampler* stored = p.samplers.at<Sampler>(row.slot);
    Sampler sampler = *stored;
    const u32* mask = row.argument > 0 ? (const u32*)(p.tables + row.argument) : nullptr;
    if (sampler.seen > 0 || sampler.biased > 0 || mask) {
        // Logprobs are those of the model's own logits, so a copy is adjusted.
        if (row.output == SAMPLE_WITH_LOGPROBS) {
            float* copy = (float*)stored + p.spare_row;
            for (u32 first = 8 * team_thread(); first < p.vocab; first += 8 * team_threads())
                store8(copy + first, load8(logits + first));
            sync_team();
            logits = copy;
        }
        adjust(logits, p.vocab, sampler, (const Bias*)(stored + 1), mask);
    }
    u32 token = choose(logits, p.vocab, sampler);
    if (token != NOT_FINITE && blockIdx.x == 0) record(stored, sampler, token);
    return token;
}

KERNEL __launch_bounds__(1024) sample(Sample p) {
    LogitRow row = p.rows[blockIdx.y];
    Sampled* result = *(Sampled* const*)p.tables + p.first_row + blockIdx.y;
    await_inputs();
    if (row.output == NOTHING || row.output == LOGITS) return;
    float* logits = p.logits + (u64)blockIdx.y * p.stride;
    u32 token = row.output == SCORE ? row.argument : sample_row(p, row, logits);
    if (row.output != SAMPLE)
        write_logprobs(logits, p.vocab, token, min((u32)row.top_logprobs, p.vocab), result);
    else if (team_thread() == 0)
        result->token.id = token;
}
