// sum = x + delta;  normal = norm(sum) · weight + bias;  output[i] = normal + (before - normal) · mix[i]
//
// `norm` is LayerNorm or RMS, and `before` is the previous token's `normal`. Without mixes the output is `normal`,
// cast to its type. `add` stops after the sum.
//
// A block takes a few neighbouring tokens, and a thread eight channels, whose weights stay in registers. For each
// channel of a token it reads 4 bytes of x and of each part of delta, and writes 4 of the sum and 2 of each output.
//
// A block that IS_WIDE has up to 1,024 threads. They have too few registers for the weights, and read them each time.

constexpr int MAX_MIXES = 6;

// A residual stream whose last term is still in `parts` partial sums.
struct Residual {
    const float* x;
    const float* delta;
    float* sum;
    u64 part_stride;
    u32 parts, width;
};

struct Norm {
    Residual residual;
    const Token* tokens;
    const LogitRow* logit_rows;  // If set, the output has a row for each logit row, and not for each token.
    const float *weight, *bias;
    const float* mixes[MAX_MIXES];
    void* outputs[MAX_MIXES];
    Slots shift;
    u32 rows, rows_per_block, is_rms, is_f32;
    float epsilon;
};

template <bool IS_WIDE = false> DEVICE Eight add_up(const Residual& p, u32 token, bool keep) {
    u64 at = (u64)token * p.width + 8 * threadIdx.x;
    Eight sum = load8(p.x + at);
    // The oldest cards need more registers for the same work, and have none to spare.
    constexpr int AT_ONCE = IS_WIDE ? 1 : SM >= 80 ? 4 : 2;
    for (u32 first = 0; first < p.parts; first += AT_ONCE) {
        Eight parts[AT_ONCE] = {};
        EACH(part, AT_ONCE)
            if (first + part < p.parts) parts[part] = load8(p.delta + (first + part) * p.part_stride + at);
        EACH(part, AT_ONCE)
            EACH(i, 8) sum[i] += parts[part][i];
    }
    if (keep && p.sum) store8(p.sum + at, sum);
    return sum;
}

// The sum over the block, in every thread. Two calls in a row must not use the same 32 floats of `shared`.
DEVICE float block_sum(float x, float* shared) {
    u32 lane = threadIdx.x % 32;
    x = lane_sum(x);
    if (lane == 0) shared[threadIdx.x / 32] = x;
    __syncthreads();
    return lane_sum(lane < blockDim.x / 32 ? shared[lane] : 0.f);
}

// The whole block calls this. Threads beyond the width only take part in the sums.
template <bool IS_WIDE = false> DEVICE Eight normalize(const Norm& p, u32 token, bool keep, Eight weight, Eight bias) {
    __shared__ float shared[2][32];
    bool active = 8 * threadIdx.x < p.residual.width;
    Eight x = active ? add_up<IS_WIDE>(p.residual, token, keep) : Eight{};
    float total = 0.f, squares = 0.f, share = 1.f / p.residual.width;
    EACH(i, 8) total += x[i];
    float mean = block_sum(p.is_rms ? 0.f : total, shared[0]) * share;
    EACH(i, 8) {
        x[i] -= mean;
        squares += x[i] * x[i];
    }
    float scale = rsqrtf(block_sum(active ? squares : 0.f, shared[1]) * share + p.epsilon);
    if (IS_WIDE && active) weight = load8(p.weight + 8 * threadIdx.x), bias = load8(p.bias + 8 * threadIdx.x);
    EACH(i, 8) x[i] = x[i] * scale * weight[i] + bias[i];
    return x;
}

template <int MIXES, bool IS_WIDE = false> DEVICE void norm_mixed(const Norm& p) {
    // The first norm of a layer holds the next kernel back, whose weights would delay the matmul before it. For one
    // token, that kernel paces itself.
    bool holds_back = MIXES == 6 && p.rows > 1;
    if (!holds_back) let_next_start();
    u32 first = blockIdx.x * p.rows_per_block, end = min(first + p.rows_per_block, p.rows), width = p.residual.width;
    bool active = 8 * threadIdx.x < width;
    u32 channel = active ? 8 * threadIdx.x : 0;
    Eight weight = {}, bias = {};
    uint4 mixes[MIXES][2];
    if constexpr (!IS_WIDE) {
        weight = load8(p.weight + channel), bias = load8(p.bias + channel);
        EACH(m, MIXES)
            EACH(half, 2) mixes[m][half] = ((const uint4*)(p.mixes[m] + channel))[half];
    }
    Token token = p.tokens[first];
    Eight before = {};
    if (active && token.len > 0 && token.offset == 0) before = load8(p.shift.at<float>(token.slot) + channel);
    await_inputs();
    if (holds_back) let_next_start();

    if (token.offset > 0) before = normalize<IS_WIDE>(p, first - 1, false, weight, bias);
    for (u32 t = first; t < end && token.len > 0;) {
        Eight normal = normalize<IS_WIDE>(p, t, true, weight, bias);
        if (active)
            EACH(m, MIXES) {
                Eight mix = load8(IS_WIDE ? p.mixes[m] + channel : (const float*)mixes[m]);
                EACH(i, 8) mix[i] = normal[i] + (before[i] - normal[i]) * mix[i];
                store8((f16*)p.outputs[m] + (u64)t * width + channel, mix);
            }
        // The block that read a slot's shift also replaces it, so that no other block can be too early.
        if (token.offset == 0) {
            Eight last = token.len == 1 ? normal : normalize<IS_WIDE>(p, t + token.len - 1, false, weight, bias);
            if (active) store8(p.shift.at<float>(token.slot) + channel, last);
        }
        if (++t == end) break;
        token = p.tokens[t];
        before = active && token.len > 0 && token.offset == 0 ? load8(p.shift.at<float>(token.slot) + channel) : normal;
    }
}

// Those that RWKV-4 uses have threads for its widest model.
KERNEL __launch_bounds__(768, 1) norm_mix_1(Norm p) { norm_mixed<1>(p); }
KERNEL __launch_bounds__(640) norm_mix_2(Norm p) { norm_mixed<2>(p); }
KERNEL __launch_bounds__(640) norm_mix_3(Norm p) { norm_mixed<3>(p); }
KERNEL __launch_bounds__(512) norm_mix_4(Norm p) { norm_mixed<4>(p); }
KERNEL __launch_bounds__(512) norm_mix_5(Norm p) { norm_mixed<5>(p); }
KERNEL __launch_bounds__(512) norm_mix_6(Norm p) { norm_mixed<6>(p); }

// For RWKV6Qwen2, and for ARWKV without and with a gate.
KERNEL __launch_bounds__(1024) norm_mix_3_wide(Norm p) { norm_mixed<3, true>(p); }
KERNEL __launch_bounds__(1024) norm_mix_5_wide(Norm p) { norm_mixed<5, true>(p); }
KERNEL __launch_bounds__(1024) norm_mix_6_wide(Norm p) { norm_mixed<6, true>(p); }

DEVICE void norm_unmixed(const Norm& p) {
    bool active = 8 * threadIdx.x < p.residual.width;
    u32 channel = active ? 8 * threadIdx.x : 0, token = p.logit_rows ? p.logit_rows[blockIdx.x].token : blockIdx.x;
    Eight weight = load8(p.weight + channel), bias = load8(p.bias + channel);
    await_inputs();
    let_next_start();
    Eight normal = normalize(p, token, true, weight, bias);
    u64 at = (u64)blockIdx.x * p.residual.width + channel;
    if (active) p.is_f32 ? store8((float*)p.outputs[0] + at, normal) : store8((f16*)p.outputs[0] + at, normal);
}

KERNEL __launch_bounds__(512) norm_plain(Norm p) { norm_unmixed(p); }
KERNEL __launch_bounds__(1024) norm_plain_wide(Norm p) { norm_unmixed(p); }

KERNEL add(Residual p) {
    await_inputs();
    if (8 * threadIdx.x < p.width) add_up(p, blockIdx.x, true);
}
