// state[layer, slot] = 0, for every layer. Writes the slot's bytes once.

struct Reset {
    char* first_layer;
    u64 layer_stride, bytes;
};

KERNEL reset(Reset p) {
    u64 at = 16 * (blockIdx.x * blockDim.x + threadIdx.x);
    if (at < p.bytes) *(uint4*)(p.first_layer + blockIdx.y * p.layer_stride + at) = {};
}
