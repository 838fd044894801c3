// values = activation(values), after a product by cuBLASLt, which has none of these. Reads and writes 2 bytes a value.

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
    activate(p.activation, values);
    store8(p.values + 8 * index, values);
}
