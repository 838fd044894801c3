// output[token, row] = activation(Σ input[token, k] · matrix[row, k]), for a group of matrices and up to 16 tokens.
//
// Reads each weight once, 2 bytes, straight into the registers that the tensor cores take it from. A warp has 8 rows
// and a slice of k, and the warps of a block add up their slices. The first 256 weights of each slice are on their way
// before the inputs are ready, which keeps memory busy through the small kernels that come before.

constexpr int MAX_PRODUCTS = 7, WARPS = 8, LOADS = 8;

struct Product {
    const f16 *matrix, *input;
    Target target;
    u32 k, slices, slice_length, first_block;  // `slices` divides WARPS, and `slice_length` is a multiple of 32.
};

struct Matvec {
    Product products[MAX_PRODUCTS];
    u32 count, tokens;
};

template <int TOKENS> DEVICE void matvec(const Matvec& p) {
    let_next_start();
    u32 index = 0;
    while (index + 1 < p.count && blockIdx.x >= p.products[index + 1].first_block) ++index;
    const Product& product = p.products[index];
    const Target& target = product.target;
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, slices = product.slices;
    u32 first_row = ((blockIdx.x - product.first_block) * WARPS + warp) / slices * 8;

    // The sum does not care about the order of k, so each lane takes 8 neighbouring values of both operands.
    u32 start = warp % slices * product.slice_length, end = min(start + product.slice_length, product.k);
    const f16* row = product.matrix + (u64)min(first_row + lane / 4, target.rows - 1) * product.k;
    const f16* input = product.input + lane / 4 * product.k;
    uint4 weights[LOADS];
    auto load_weights = [&](u32 from) {
        EACH(i, LOADS) {
            u32 k = from + 32 * i + lane % 4 * 8;
            weights[i] = k < end ? stream8(row + k) : uint4{};
        }
    };
    load_weights(start);
    await_inputs();

    float sums[4] = {};
    for (u32 from = start; from < end;) {
        EACH(i, LOADS) {
            u32 k = from + 32 * i + lane % 4 * 8;
            uint4 low = {}, high = {};
            if (k < end && lane / 4 < p.tokens) low = *(const uint4*)(input + k);
            if (TOKENS > 8 && k < end && lane / 4 + 8 < p.tokens) high = *(const uint4*)(input + 8 * product.k + k);
            mma(sums, make_uint4(low.x, high.x, low.y, high.y), weights[i].x, weights[i].y);
            mma(sums, make_uint4(low.z, high.z, low.w, high.w), weights[i].z, weights[i].w);
        }
        from += 32 * LOADS;
        if (from < end) load_weights(from);
    }

    __shared__ float4 shared[WARPS][32];
    shared[warp][lane] = make_float4(sums[0], sums[1], sums[2], sums[3]);
    __syncthreads();
    if (warp % slices > 0 || first_row >= target.rows) return;
    EACH(slice, WARPS)
        if (slice > 0 && slice < slices) {
            float4 other = shared[warp + slice][lane];
            sums[0] += other.x, sums[1] += other.y, sums[2] += other.z, sums[3] += other.w;
        }
    EACH(half, TOKENS / 8) {
        u32 token = lane / 4 + 8 * half;
        u64 at = (u64)token * target.stride + first_row + lane % 4 * 2;
        float x = activate(target.activation, sums[2 * half]), y = activate(target.activation, sums[2 * half + 1]);
        if (token < p.tokens)
            target.is_f32 ? store2((float*)target.output + at, x, y) : store2((f16*)target.output + at, x, y);
    }
}

KERNEL __launch_bounds__(32 * WARPS, 3) matvec_8(const __grid_constant__ Matvec p) { matvec<8>(p); }
KERNEL __launch_bounds__(32 * WARPS, 3) matvec_16(const __grid_constant__ Matvec p) { matvec<16>(p); }
