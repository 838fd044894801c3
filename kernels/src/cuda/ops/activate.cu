// values = activation(values), for SiLU, and after a matmul by cuBLASLt, which has no activation.
//
// Reads and writes 2 bytes a value.

struct Activate {
    f16* values;
    u32 eights;
    Activation activation;
};

KERNEL activate_in_place(Activate p) {
    let_next_start();
    await_inputs();
    u64 index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= p.eights) return;
    Eight values = load8(p.values + 8 * index);
    if (p.activation == SILU)
        EACH(i, 8) values[i] *= sigmoid(values[i]);
    else
        activate(p.activation, values.at);
    store8(p.values + 8 * index, values);
}
