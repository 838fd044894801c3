// state[layer, slot] = state[layer, from], or 0, for every layer. Writes the slot's bytes once, and reads as many.

struct Fill {
    char* to;  // Each is its slot in the first layer.
    const char* from;
    u64 layer_stride, bytes;
};

KERNEL fill(Fill p) {
    u64 within = 16 * (blockIdx.x * blockDim.x + threadIdx.x), at = blockIdx.y * p.layer_stride + within;
    if (within < p.bytes) *(uint4*)(p.to + at) = p.from ? *(const uint4*)(p.from + at) : uint4{};
}
