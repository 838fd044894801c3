// For each logit row, a sample by the rule of skein-model's `sampling`, or log softmax(logits)[target].
//
// The sample is the arg-max of logit + temperature · noise among the tokens that the cuts keep. It needs no sort:
// take the arg-max of all; if too much lies above it, take the arg-max of those above, and so on. That ends at the same
// token, after about 2 + ln(1 / top_p) passes. Each pass reads 4 bytes a token.

enum OutputKind : u32 { NOTHING, SAMPLE, SCORE, LOGITS };
constexpr u32 NOT_FINITE = 0xffffffff, MAX_TEAM_WARPS = 128;
constexpr float MASKED = 1e30f;

struct Emit {
    const LogitRow* logit_rows;
    float* logits;
    const uint4* tables;  // They begin with the address of the host's memory for this step.
    Slots samplers;
    u32 vocab, stride;
};

DEVICE u32 mix(u32 bits) {
    bits = (bits ^ bits >> 16) * 0x7feb352d;
    bits = (bits ^ bits >> 15) * 0x846ca68b;
    return bits ^ bits >> 16;
}

DEVICE float gumbel(u32 key, u32 id) {
    float u = fminf((mix(key + id * 0x9e3779b9) + 0.5f) * 0x1p-32f, 0.99999994f);
    // The samples that win are near 0, where 1 - u would lose them.
    return -__logf(u < 0.02f ? u * (1.f + u * (0.5f + u * (1.f / 3.f))) : -__logf(1.f - u));
}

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

// The blocks along x are a team that shares one logit row. On Hopper they can be several, as a cluster.
DEVICE u32 team_thread() { return blockIdx.x * blockDim.x + threadIdx.x; }
DEVICE u32 team_threads() { return gridDim.x * blockDim.x; }

DEVICE void sync_team() {
#if HOPPER
    if (gridDim.x > 1) return __cluster_barrier_arrive(), __cluster_barrier_wait();
#endif
    __syncthreads();
}

DEVICE Survey* in_block(Survey* shared, u32 block) {
#if HOPPER
    if (gridDim.x > 1) return (Survey*)__cluster_map_shared_rank(shared, block);
#endif
    return shared;
}

// Calls `visit(survey, logit, id)` for each token, and gives every thread the team's total.
template <typename Visit> DEVICE Survey survey(const float* logits, u32 vocab, Visit visit) {
    Survey s;
    u32 whole = vocab / 8 * 8, thread = team_thread(), lane = thread % 32;
#pragma unroll 2
    for (u32 first = 8 * thread; first < whole; first += 8 * team_threads()) {
        Eight values = load8(logits + first);
        EACH(i, 8) visit(s, values[i], first + i);
    }
    if (whole + thread < vocab) visit(s, logits[whole + thread], whole + thread);

    __shared__ __align__(8) char memory[MAX_TEAM_WARPS * sizeof(Survey)];
    Survey* shared = (Survey*)memory;
    s = warp_total(s);
    sync_team();
    if (lane < gridDim.x) in_block(shared, lane)[thread / 32] = s;
    sync_team();
    Survey total;
    for (u32 warp = lane; warp < team_threads() / 32; warp += 32) merge(total, shared[warp]);
    return warp_total(total);
}

// In a first pass, `mass` is NaN if any logit is not finite, and otherwise 0.
DEVICE void note_range(Survey& s, float logit) { s.max = fmaxf(s.max, logit), s.mass += logit * 0.f; }

DEVICE float log_probability(const float* logits, u32 vocab, u32 target) {
    Survey range = survey(logits, vocab, [](Survey& s, float logit, u32) { note_range(s, logit); });
    Survey total = survey(logits, vocab, [&](Survey& s, float logit, u32) { s.mass += __expf(logit - range.max); });
    return logits[target] - range.max - logf(total.mass) + range.mass;
}

DEVICE u32 draw(const float* logits, u32 vocab, const Sampler& sampler) {
    u32 key = mix(sampler.key + sampler.samples);
    auto offer = [&](Survey& s, float logit, u32 id) {
        s.best.offer(logit + sampler.temperature * gumbel(key, id), id);
    };
    Survey all =
        survey(logits, vocab, [&](Survey& s, float logit, u32 id) { note_range(s, logit), offer(s, logit, id); });
    if (all.mass != 0.f) return NOT_FINITE;

    u32 candidate = all.best.id;
    float least = all.max + sampler.log_min_p;
    while (logits[candidate] < all.max && (sampler.top_p < 1.f || sampler.top_k > 0 || logits[candidate] < least)) {
        float floor = logits[candidate];
        Survey above = survey(logits, vocab, [&](Survey& s, float logit, u32 id) {
            float weight = __expf(logit - all.max);
            s.mass += weight;
            if (logit > floor) s.mass_above += weight, s.count_above += 1.f, offer(s, logit, id);
        });
        bool in_top_p = sampler.top_p == 1.f || above.mass_above < sampler.top_p * above.mass;
        if (floor >= least && in_top_p && (sampler.top_k == 0 || above.count_above < sampler.top_k)) break;
        candidate = above.best.id;
    }
    return candidate;
}

DEVICE u32 sample(float* logits, u32 vocab, Sampler* stored, const u32* mask) {
    Sampler sampler = *stored;
    const Bias* biases = (const Bias*)(stored + 1);
    Seen* seen = (Seen*)(biases + sampler.biased);
    for (u32 i = team_thread(); i < sampler.seen; i += team_threads()) {
        logits[seen[i].id] -= sampler.presence + sampler.frequency * seen[i].count;
    }
    sync_team();
    if (sampler.biased > 0) {
        for (u32 i = team_thread(); i < sampler.biased; i += team_threads()) logits[biases[i].id] += biases[i].value;
        sync_team();
    }
    if (mask) {
        // Rows of logits are padded to whole eights.
        for (u32 first = 8 * team_thread(); first < vocab; first += 8 * team_threads()) {
            u32 allowed = mask[first / 32] >> first % 32;
            Eight eight = load8(logits + first);
            EACH(i, 8) eight[i] -= allowed >> i & 1 ? 0.f : MASKED;
            store8(logits + first, eight);
        }
        sync_team();
    }
    u32 token = draw(logits, vocab, sampler);
    if (token == NOT_FINITE || blockIdx.x > 0) return token;

    bool known = false;
    for (u32 i = threadIdx.x; i < sampler.seen; i += blockDim.x) {
        known |= seen[i].id == token;
        seen[i].count = seen[i].count * sampler.decay + (seen[i].id == token);
    }
    known = __syncthreads_or(known);
    if (threadIdx.x == 0) {
        if (!known) seen[stored->seen++] = {token, 1.f};
        stored->samples += 1, stored->last = token;
    }
    return token;
}

KERNEL __launch_bounds__(1024) emit(Emit p) {
    LogitRow logit_row = p.logit_rows[blockIdx.y];
    u32* results = *(u32* const*)p.tables;
    await_inputs();
    if (logit_row.output != SAMPLE && logit_row.output != SCORE) return;
    float* logits = p.logits + (u64)blockIdx.y * p.stride;
    const u32* mask = logit_row.target > 0 ? (const u32*)(p.tables + logit_row.target) : nullptr;
    u32 result = logit_row.output == SAMPLE ? sample(logits, p.vocab, p.samplers.at<Sampler>(logit_row.slot), mask)
                                            : __float_as_uint(log_probability(logits, p.vocab, logit_row.target));
    if (team_thread() == 0) results[blockIdx.y] = result;
}
