// output[i] = now + (before - now) · (mix[i] + offset[i]), for the five inputs of RWKV-6's time mix.
//
// One block for each token and input, and a thread for eight channels. Reads 6 bytes of activations and writes 2 for
// each.

constexpr int PARTS = 5;

struct Blend {
    const f16 *now, *before;
    struct {
        const float* mix;
        const f16* offset;
        f16* output;
    } parts[PARTS];
    u64 width;
};

KERNEL blend(const __grid_constant__ Blend p) {
    let_next_start();
    const auto& part = p.parts[blockIdx.y];
    u64 at = blockIdx.x * p.width + 8 * threadIdx.x;
    Eight values = load8(part.mix + 8 * threadIdx.x);
    await_inputs();
    Eight now = load8(p.now + at), before = load8(p.before + at), offset = load8(part.offset + at);
    EACH(i, 8) values[i] = now[i] + (before[i] - now[i]) * (values[i] + offset[i]);
    store8(part.output + at, values);
}
