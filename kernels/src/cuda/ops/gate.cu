// delta = Σ parts of delta · gate, which takes the place of the first part.
//
// One block a token, and a thread for eight channels. Reads 4 bytes of each part and 2 of the gate, and writes 4.

struct Gate {
    float* delta;
    const f16* gate;
    u32 parts, width;
};

KERNEL gate(Gate p) {
    let_next_start();
    await_inputs();
    u64 at = (u64)blockIdx.x * p.width + 8 * threadIdx.x;
    Eight gate = load8(p.gate + at), sum = {};
    for (u32 part = 0; part < p.parts; ++part) {
        Eight values = load8(p.delta + (u64)part * gridDim.x * p.width + at);
        EACH(i, 8) sum[i] += values[i] * gate[i];
    }
    store8(p.delta + at, sum);
}
