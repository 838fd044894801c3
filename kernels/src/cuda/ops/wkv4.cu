// RWKV-4's recurrence, as `Wkv4` in skein-model states it.
//
// A thread takes one channel through a whole row, with the loads of eight tokens in flight at once. For each channel it
// reads and writes 12 bytes of state, and for each token it reads 8 bytes and writes 2.

constexpr int AHEAD = 8;

struct Wkv4 {
    Rows rows;
    Slots aa, bb, pp;
    const f16* r;
    const float* k;
    const f16* v;
    const float *w0, *bonus;
    f16* output;
    u64 width;
};

// The exponentials of two exponents, both divided by the larger's.
DEVICE float2 weights(float old, float now) {
    float smaller = __expf(-fabsf(old - now));
    return old > now ? make_float2(1.f, smaller) : make_float2(smaller, 1.f);
}

KERNEL wkv4(Wkv4 p) {
    let_next_start();
    Row row = p.rows.whole(blockIdx.y);
    u32 channel = blockIdx.x * blockDim.x + threadIdx.x;
    if (row.len == 0) return;
    float *aa = p.aa.at<float>(row.slot) + channel, *bb = p.bb.at<float>(row.slot) + channel;
    float* pp = p.pp.at<float>(row.slot) + channel;
    float numerator = *aa, denominator = *bb, exponent = denominator == 0.f ? -1e30f : *pp;
    float decay = expf(p.w0[channel]), bonus = p.bonus[channel];
    await_inputs();

    for (u32 first = 0; first < row.len; first += AHEAD) {
        auto at = [&](u32 i) { return (row.first + min(first + i, row.len - 1)) * p.width + channel; };
        float r[AHEAD], k[AHEAD], v[AHEAD];
        EACH(i, AHEAD) r[i] = unpack(p.r[at(i)]).x, k[i] = p.k[at(i)], v[i] = unpack(p.v[at(i)]).x;
        EACH(i, AHEAD)
            if (first + i < row.len) {
                float2 w = weights(exponent, bonus + k[i]);
                p.output[at(i)] = pack(r[i] * (w.x * numerator + w.y * v[i]) / (w.x * denominator + w.y), 0.f);
                w = weights(exponent - decay, k[i]);
                numerator = w.x * numerator + w.y * v[i], denominator = w.x * denominator + w.y;
                exponent = fmaxf(exponent - decay, k[i]);
            }
    }
    *aa = numerator, *bb = denominator, *pp = exponent;
}
