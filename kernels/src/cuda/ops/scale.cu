// values = values · silu(factors), or values · (factors + bias), for each of a feed-forward's hidden activations.
//
// Along y lie the tokens, and a thread has eight channels. Reads 4 bytes of activations and writes 2 for each.

struct Scale {
    f16* values;
    const f16* factors;
    const float* bias;  // SwiGLU has none.
    u64 width;
};

KERNEL scale(Scale p) {
    let_next_start();
    await_inputs();
    u32 channel = 8 * (blockIdx.x * blockDim.x + threadIdx.x);
    if (channel >= p.width) return;
    u64 at = blockIdx.y * p.width + channel;
    Eight values = load8(p.values + at), factors = load8(p.factors + at);
    Eight bias = p.bias ? load8(p.bias + channel) : Eight{};
    EACH(i, 8) values[i] *= p.bias ? factors[i] + bias[i] : factors[i] * sigmoid(factors[i]);
    store8(p.values + at, values);
}
