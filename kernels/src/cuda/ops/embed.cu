// output[token] = table[id], where an id of LAST_SAMPLED stands for the last sample of the token's slot.
//
// An id outside the table gives NaN, which fails that sequence alone. One block a token. Reads 2 and writes 4 bytes
// for each channel.

constexpr u32 LAST_SAMPLED = 0xffffffff;

struct Embed {
    const Token* tokens;
    const f16* table;
    float* output;
    Slots samplers;
    u32 vocab, width;
};

KERNEL embed(Embed p) {
    let_next_start();
    await_inputs();
    Token token = p.tokens[blockIdx.x];
    u32 id = token.id == LAST_SAMPLED ? p.samplers.at<Sampler>(token.slot)->last : token.id;
    for (u32 channel = 8 * threadIdx.x; channel < p.width; channel += 8 * blockDim.x) {
        Eight values = {NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN};
        if (id < p.vocab) values = load8(p.table + (u64)id * p.width + channel);
        store8(p.output + (u64)blockIdx.x * p.width + channel, values);
    }
}
