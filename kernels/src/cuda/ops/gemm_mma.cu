// output[token, row] = activation(Σ input[token, k] · matrix[row, k]), for a group of matrices in any format, on the
// cards that lack Hopper's warp-group instructions.
//
// A block has ROWS rows by TOKENS tokens, and blocks along z split k and each write a partial sum. All eight warps copy
// weights and inputs into a ring of stages, several steps ahead of the one that they multiply. Codes are decoded in
// registers. Reads each weight from memory once; other tiles of tokens find it in L2.

#include "fragments.cuh"

constexpr u32 MAX_MATMULS = 7, WARPS = 8, THREADS = 32 * WARPS;
// Every card with asynchronous copies has this much. One without them gains nothing from a second stage.
constexpr u32 RING_BYTES = 98 * 1024, MAX_STAGES = SM >= 80 ? 10 : 1;

struct Matmul {
    const f16 *matrix, *input;
    const float* token_scales;
    Target target;
    Format format;
    u32 by_input, input_width, first_block;  // FP8 inputs count in pairs.
};

struct GemmMma {
    Matmul matmuls[MAX_MATMULS];
    u32 count, tokens;
};

// A box has lines of 128 bytes, whose eight pieces are swizzled so that `ldmatrix` meets no bank twice.
DEVICE u32 in_box(u32 line, u32 piece) { return 128 * line + 16 * (piece ^ line % 8); }

// Like `stage8`, if it `is_wanted`. It does not branch, so the compiler can place it among the multiplications.
DEVICE void stage_if(bool is_wanted, char* to, const f16* from, bool exists) {
#if SM >= 80
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2; }"
                 :
                 : "r"(shared_address(to)), "l"(from), "r"(exists ? 16 : 0), "r"((u32)is_wanted)
                 : "memory");
#else
    if (is_wanted) stage8(to, from, exists);
#endif
}

// A matrix of 16-bit values.
struct Plane {
    const f16* values;
    u32 lines, columns;

    // Copies the box at (line, column). What lies outside the plane becomes zeros.
    template <u32 BOX_LINES> __device__ void stage_box(bool is_wanted, char* box, u32 line, u32 column) const {
        u32 own = threadIdx.x / 8, piece = threadIdx.x % 8;
        line += own, column += 8 * piece;
        const f16* from = values + ((u64)line * columns + column);
        EACH(i, (BOX_LINES + 31) / 32)
            stage_if(is_wanted && (BOX_LINES >= 32 || own < BOX_LINES), box + in_box(own, piece) + i * 32 * 128,
                     from + 32 * i * columns, line + 32 * i < lines && column < columns);
    }
};

template <Format FORMAT, u32 ROWS>
DEVICE void stage_weights(bool is_wanted, char* to, const Matmul& matmul, u32 first_row, u32 step) {
    u32 rows = matmul.target.rows, k = matmul.input_width;
    if constexpr (FORMAT == F16) {
        bool by_input = matmul.by_input;
        Plane plane = {matmul.matrix, by_input ? k : rows, by_input ? rows : k};
        EACH(i, ROWS / 64) {
            u32 row = first_row + 64 * i;
            plane.stage_box<64>(is_wanted, to + i * 64 * 128, by_input ? 64 * step : row, by_input ? row : 64 * step);
        }
    } else {
        constexpr u32 PIECES = STEP_BYTES<FORMAT, ROWS> / 16;
        const f16* from =
            matmul.matrix + (u64)(first_row / BAND * ((k + 63) / 64) + step) * (8 * PIECES) + 8 * threadIdx.x;
        EACH(i, (PIECES + THREADS - 1) / THREADS)
            stage_if(is_wanted && (THREADS * (i + 1) <= PIECES || threadIdx.x < PIECES % THREADS),
                     to + 16 * (THREADS * i + threadIdx.x), from + 8 * THREADS * i, true);
    }
}

// f16 weights lie in boxes, and need no decoding.
template <> struct Cells<F16> {
    uint4 fragments[2];
    u32 scales;

    __device__ void load(const char* boxes, u32 unit, bool by_input, int half) {
        u32 lane = threadIdx.x % 32;
        if (by_input) {
            u32 line = unit / 4 * 64 + lane / 16 * 8 + lane % 8, piece = unit % 4 * 2 + lane / 8 % 2;
            EACH(i, 2) fragments[i] = load_matrices<true>(boxes + in_box(line, piece) + (2 * half + i) * 16 * 128);
        } else {
            u32 line = 16 * unit + lane % 16, piece = 4 * half + lane / 16;
            EACH(i, 2) fragments[i] = load_matrices<false>(boxes + in_box(line, piece + 2 * i));
        }
    }
    __device__ uint4 fragment(int i) const { return fragments[i]; }
};

template <Format FORMAT> DEVICE void mma_in(float* sums, uint4 a, u32 b0, u32 b1) {
    if constexpr (FORMAT == FP8)
        asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
    else
        mma(sums, a, b0, b1);
}

template <Format FORMAT, u32 ROWS, u32 TOKENS> DEVICE void multiply_tile(const Matmul& matmul, u32 tokens) {
    // A warp has UNITS times 16 rows. With many tokens it has two, so that the inputs are read half as often.
    constexpr u32 UNITS = TOKENS >= 128 ? 2 : 1, ROW_WARPS = ROWS / 16 / UNITS, OWN = TOKENS * ROW_WARPS / WARPS;
    constexpr u32 INPUT_BYTES = 128 * TOKENS, STAGE_BYTES = INPUT_BYTES + STEP_BYTES<FORMAT, ROWS>;
    constexpr u32 STAGES = RING_BYTES / STAGE_BYTES < MAX_STAGES ? RING_BYTES / STAGE_BYTES : MAX_STAGES;
    extern __shared__ __align__(128) char ring[];
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    u32 first_unit = warp % ROW_WARPS * UNITS, own_token = warp / ROW_WARPS * OWN;
    u32 first_row = (blockIdx.y - matmul.first_block) * ROWS, first_token = blockIdx.x * TOKENS;
    u32 all_steps = (matmul.input_width + 63) / 64, first_step = all_steps * blockIdx.z / gridDim.z;
    u32 steps = all_steps * (blockIdx.z + 1) / gridDim.z - first_step;

    Plane inputs = {matmul.input, tokens, matmul.input_width};
    auto copy_weights = [&](u32 step, u32 stage) {
        stage_weights<FORMAT, ROWS>(step < steps, ring + stage * STAGE_BYTES + INPUT_BYTES, matmul, first_row,
                                    first_step + step);
    };
    auto copy_inputs = [&](u32 step, u32 stage) {
        inputs.stage_box<TOKENS>(step < steps, ring + stage * STAGE_BYTES, first_token, 64 * (first_step + step));
        close_staged_group();
    };
    // Where launches overlap, the first weights are on their way before the inputs are ready.
    constexpr bool OVERLAPS = SM >= 90;
#pragma unroll 1
    for (u32 step = 0; OVERLAPS && step < STAGES; ++step) copy_weights(step, step);
    await_inputs();
#pragma unroll 1
    for (u32 step = 0; step < STAGES; ++step) {
        if (!OVERLAPS) copy_weights(step, step);
        copy_inputs(step, step);
    }

    TokenScales<FORMAT, OWN> token_scales(matmul.token_scales, first_token + own_token, tokens);
    float sums[UNITS][OWN / 2] = {};
    Cells<FORMAT> cells[2][UNITS] = {};
    uint4 own_inputs[2][OWN / 8];
    auto load_half = [&](int half, u32 stage) {
        const char* full = ring + stage * STAGE_BYTES;
        EACH(unit, UNITS) cells[half][unit].load(full + INPUT_BYTES, first_unit + unit, matmul.by_input, half);
        const char* own = full + in_box(own_token + lane % 8, 4 * half + lane / 8);
        EACH(j, OWN / 8) own_inputs[half][j] = load_matrices<false>(own + j * 8 * 128);
    };
    auto multiply_half = [&](int half) {
        EACH(i, 2)
            EACH(unit, UNITS) {
                uint4 weights = cells[half][unit].fragment(i);
                EACH(j, OWN / 8) {
                    uint4 own = own_inputs[half][j];
                    mma_in<FORMAT>(sums[unit] + 4 * j, weights, i ? own.z : own.x, i ? own.w : own.y);
                }
            }
    };

    // While the tensor cores work on one half of a step, the next half comes into registers.
    await_staged_groups<STAGES - 1>();
    __syncthreads();
    load_half(0, 0);
    for (u32 step = 0, stage = 0; step < steps; ++step) {
        load_half(1, stage);
        multiply_half(0);

        // Past this barrier, the step's stage is free and the next one is full. A ring of one has to fill it now.
        await_staged_groups<(STAGES > 1 ? STAGES - 2 : 0)>();
        __syncthreads();
        copy_weights(step + STAGES, stage), copy_inputs(step + STAGES, stage);
        if (STAGES == 1) __syncthreads();
        if (step + 1 < steps) stage = (stage + 1) % STAGES;
        load_half(0, stage);
        multiply_half(1);
    }
    EACH(unit, UNITS) {
        token_scales.apply(sums[unit], cells[1][unit].scales);
        store_sums(matmul.target, sums[unit], FORMAT == F16, first_row + 16 * (first_unit + unit),
                   first_token + own_token, tokens, blockIdx.z);
    }
}

// The low-rank matrices of a quantised group are f16. A group without codes has half bands, so that a small model
// still fills the card.
template <u32 TOKENS> DEVICE void gemm_mma(const GemmMma& p) {
    // Compute capability 10.0 widens FP8 in registers, and has too few for 128 tokens. choice.rs never asks for them.
    if (MATRIX_FORMAT == FP8 && SM == 100 && TOKENS == 128) __trap();
    let_next_start();
    constexpr u32 ROWS = IS_QUANTISED ? BAND : BAND / 2;
    const Matmul& matmul = find_matmul(p, blockIdx.y);
    if (IS_QUANTISED && matmul.format != F16) return multiply_tile<MATRIX_FORMAT, ROWS, TOKENS>(matmul, p.tokens);
    multiply_tile<F16, ROWS, TOKENS>(matmul, p.tokens);
}

#define GEMM(TOKENS)                                                                                               \
    KERNEL __launch_bounds__(THREADS, IS_QUANTISED ? 1 : 2) gemm_mma_##TOKENS(const __grid_constant__ GemmMma p) { \
        gemm_mma<TOKENS>(p);                                                                                       \
    }
GEMM(16)
GEMM(32)
GEMM(64)
GEMM(128)
