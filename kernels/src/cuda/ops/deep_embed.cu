// output[token, j] = Σ input[token, i] · (table[token, i, j] + projected[token, i, j]), for RWKV-7a's DeepEmbed.
//
// One block a token, and a thread for each j. Reads 6 bytes for each value of the token's matrix.

constexpr int RANK = 32;

struct DeepEmbed {
    const f16* input;
    const float* table;
    const f16* projected;
    f16* output;
};

KERNEL deep_embed(DeepEmbed p) {
    let_next_start();
    await_inputs();
    u64 first = (u64)blockIdx.x * RANK;
    float sum = 0.f;
    EACH(i, RANK) {
        u64 at = (first + i) * RANK + threadIdx.x;
        sum += unpack(p.input[first + i]).x * (p.table[at] + unpack(p.projected[at]).x);
    }
    p.output[first + threadIdx.x] = pack(sum, 0.f);
}
