// scale[token] = max |input[token]| / 448;  codes[token, k] = fp8(input[token, k] / scale[token]), for the inputs of a
// group of FP8 matmuls.
//
// A block takes one token of one input, and a thread 16 values at a time, which it leaves in the order that
// fragments.cuh gives to the weights. Reads 2 bytes a value, the second time from L1, and writes 1.

constexpr u32 MAX_MATMULS = 7;
constexpr float LARGEST_FP8 = 448.f;

struct Input {
    const f16* values;
    uint4* codes;
    float* scales;
    u32 width, code_width;  // The codes of a token are padded with zeros to whole steps.
};

struct Quantise {
    Input inputs[MAX_MATMULS];
};

DEVICE u32 encode(float first, float second, float third, float fourth) {
    u32 codes;
    asm("{ .reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1; cvt.rn.satfinite.e4m3x2.f32 h, %4, %3;"
        "  mov.b32 %0, {l, h}; }"
        : "=r"(codes)
        : "f"(first), "f"(second), "f"(third), "f"(fourth));
    return codes;
}

KERNEL __launch_bounds__(1024) quantise_fp8(const __grid_constant__ Quantise p) {
    let_next_start();
    __shared__ u32 largest_of_warp[32];
    const Input& input = p.inputs[blockIdx.y];
    u32 token = blockIdx.x, lane = threadIdx.x % 32;
    auto load = [&](u32 k) { return k < input.width ? load8(input.values + (u64)token * input.width + k) : Eight{}; };
    await_inputs();

    float own = 0.f;
#pragma unroll 4
    for (u32 k = 16 * threadIdx.x; k < input.width; k += 16 * blockDim.x) {
        Eight early = load(k), late = load(k + 8);
        EACH(i, 8) own = fmaxf(own, fmaxf(fabsf(early[i]), fabsf(late[i])));
    }
    // Floats that are not negative order as their bits do.
    u32 bits = __reduce_max_sync(WHOLE_WARP, __float_as_uint(own));
    if (lane == 0) largest_of_warp[threadIdx.x / 32] = bits;
    __syncthreads();
    float largest = __uint_as_float(__reduce_max_sync(WHOLE_WARP, lane < blockDim.x / 32 ? largest_of_warp[lane] : 0));
    if (threadIdx.x == 0) input.scales[token] = largest / LARGEST_FP8;

    float inverse = largest > 0.f ? __fdiv_rn(LARGEST_FP8, largest) : 0.f;
#pragma unroll 4
    for (u32 k = 16 * threadIdx.x; k < input.code_width; k += 16 * blockDim.x) {
        Eight early = load(k), late = load(k + 8);
        EACH(i, 8) early[i] *= inverse, late[i] *= inverse;
        u32 codes[4];
        EACH(i, 4) codes[i] = encode(early[2 * i], early[2 * i + 1], late[2 * i], late[2 * i + 1]);
        input.codes[((u64)token * input.code_width + k) / 16] = make_uint4(codes[0], codes[1], codes[2], codes[3]);
    }
}
