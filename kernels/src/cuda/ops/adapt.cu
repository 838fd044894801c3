// output = activation(output + (input · downᵀ) · up), with the factors of each row's own adapter.
//
// The host sorts a step's rows into tiles of up to 16 that share an adapter, so the factors are read once for each tile
// and multiplied on the tensor cores. `adapt_down` reads 2 bytes of each input and of `down`. `adapt_up` reads 2 bytes
// of `up`, and reads and writes the output. Along y lie the tiles, and along z the matmuls of the group.
//
// A sum does not depend on the order of its terms' indices. So a lane loads neighbouring values in one access, and both
// operands of an `mma` are permuted alike.

constexpr u32 TILE = 16, WARPS = 8, MAX_RANK = 256, MAX_ADAPTATIONS = 4;

// f16 [rank, inputs] and [outputs, rank]. Zeros fill the rank to a multiple of 16, and the outputs to one of 32.
struct Pair {
    const f16* down;
    const f16* up;
    u64 rank;  // It is 0 if the adapter leaves the matrix alone.
};

struct Tile {
    const Pair* pairs;  // By target. Rows without an adapter have none.
    u64 count;
    unsigned short rows[TILE];
};

struct Adaptation {
    const f16* input;
    void* output;
    u32 inputs, stride, is_f32, target;
    Activation activation;
};

struct Adapt {
    Adaptation adaptations[MAX_ADAPTATIONS];
    const Tile* tiles;
    float* middle;  // [adaptation, slice, row, MAX_RANK]: `input · downᵀ`, as a sum for each slice of the inputs.
    u32 slices, rows;
};

DEVICE Pair pair_of(const Tile& tile, u32 target) { return tile.pairs ? tile.pairs[target] : Pair{}; }

DEVICE float* middle_of(const Adapt& p, u32 slice, u32 row) {
    return p.middle + (((u64)blockIdx.z * p.slices + slice) * p.rows + row) * MAX_RANK;
}

DEVICE uint4 load_or_zeros(const f16* from, bool exists) { return exists ? *(const uint4*)from : uint4{}; }

// A block takes one slice of the inputs, and its warps take 32 of them in turn.
KERNEL __launch_bounds__(32 * WARPS) adapt_down(const __grid_constant__ Adapt p) {
    __shared__ float parts[WARPS][TILE][16];
    let_next_start();
    const Adaptation& own = p.adaptations[blockIdx.z];
    const Tile& tile = p.tiles[blockIdx.y];
    Pair pair = pair_of(tile, own.target);
    u32 warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, count = tile.count;
    const f16* upper = own.input + (u64)tile.rows[g] * own.inputs;
    const f16* lower = own.input + (u64)tile.rows[g + 8] * own.inputs;
    await_inputs();

    for (u32 first = 0; first < pair.rank; first += 16) {
        float sums[2][4] = {};
#pragma unroll 4
        for (u32 start = 32 * (blockIdx.x * WARPS + warp); start < own.inputs; start += 32 * WARPS * p.slices) {
            u32 k = start + 8 * t;
            bool exists = k < own.inputs;
            uint4 a = load_or_zeros(upper + k, exists && g < count);
            uint4 b = load_or_zeros(lower + k, exists && g + 8 < count);
            EACH(half, 2) {
                uint4 weights = load_or_zeros(pair.down + (u64)(first + 8 * half + g) * own.inputs + k, exists);
                mma(sums[half], make_uint4(a.x, b.x, a.y, b.y), weights.x, weights.y);
                mma(sums[half], make_uint4(a.z, b.z, a.w, b.w), weights.z, weights.w);
            }
        }
        EACH(half, 2)
            EACH(i, 4) parts[warp][g + i / 2 * 8][8 * half + 2 * t + i % 2] = sums[half][i];
        __syncthreads();
        u32 row = threadIdx.x / 16, r = threadIdx.x % 16;
        float total = 0.f;
        EACH(part, WARPS) total += parts[part][row][r];
        if (row < count) middle_of(p, blockIdx.x, tile.rows[row])[first + r] = total;
        __syncthreads();
    }
}

// Of an output with partial sums, this changes the first.
template <typename T> DEVICE void finish(T* at, Eight term, Activation activation) {
    Eight values = load8(at);
    EACH(i, 8) values[i] += term[i];
    if (activation == SILU)
        EACH(i, 8) values[i] *= sigmoid(values[i]);
    else
        activate(activation, values.at);
    store8(at, values);
}

// A warp takes 32 outputs. They are dealt to its four `mma`s so that each lane ends with eight neighbours of two rows.
KERNEL __launch_bounds__(32 * WARPS) adapt_up(const __grid_constant__ Adapt p) {
    __shared__ uint2 middle[TILE][MAX_RANK / 4 + 4];
    let_next_start();
    const Adaptation& own = p.adaptations[blockIdx.z];
    const Tile& tile = p.tiles[blockIdx.y];
    Pair pair = pair_of(tile, own.target);
    u32 rank = pair.rank, count = tile.count, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    u32 first_output = 32 * (blockIdx.x * WARPS + threadIdx.x / 32);
    await_inputs();
    if (rank == 0 && own.activation == NONE) return;

    for (u32 index = threadIdx.x; index < TILE * rank / 4; index += 32 * WARPS) {
        u32 row = index / (rank / 4), quad = index % (rank / 4);
        float4 sum = {};
        for (u32 slice = 0; slice < p.slices && row < count; ++slice) {
            float4 part = ((const float4*)middle_of(p, slice, tile.rows[row]))[quad];
            sum = make_float4(sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w);
        }
        middle[row][quad] = make_uint2(pack(sum.x, sum.y), pack(sum.z, sum.w));
    }
    __syncthreads();
    if (first_output >= own.stride) return;

    float sums[4][4] = {};
    for (u32 first = 0; first < rank; first += 16) {
        uint2 a = middle[g][first / 4 + t], b = middle[g + 8][first / 4 + t];
        EACH(j, 4) {
            u64 output = first_output + g / 2 * 8 + 2 * j + g % 2;
            uint2 weights = *(const uint2*)(pair.up + output * rank + first + 4 * t);
            mma(sums[j], make_uint4(a.x, b.x, a.y, b.y), weights.x, weights.y);
        }
    }
    u32 column = first_output + 8 * t;
    EACH(half, 2) {
        if (g + 8 * half >= count || column >= own.stride) continue;
        Eight term;
        EACH(i, 8) term[i] = sums[i / 2][2 * half + i % 2];
        u64 at = (u64)tile.rows[g + 8 * half] * own.stride + column;
        if (own.is_f32)
            finish((float*)own.output + at, term, own.activation);
        else
            finish((f16*)own.output + at, term, own.activation);
    }
}
