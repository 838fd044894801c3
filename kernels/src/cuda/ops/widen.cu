// values = f16(scale · level(code)), for one quantised matrix, just before a matmul of many tokens reads it.
//
// The result lies as the codes do: `lines` of `length`, which are rows unless the matrix is stored by input. Reads 1
// byte or half a byte for each weight, and writes 2.

#include "quant.cuh"

struct Widen {
    const void* codes;
    const f16* scales;
    f16* values;
    u32 lines, length, by_input;
};

template <Format FORMAT> DEVICE void widen(const Widen& p) {
    // The matmul before may still be reading the values that this replaces.
    await_inputs();
    u32 index = blockIdx.x * blockDim.x + threadIdx.x, line = index / (p.length / 8), at = index % (p.length / 8) * 8;
    if (line >= p.lines) return;
    u64 code = (u64)line * (p.by_input ? p.length : whole_blocks(p.length)) + at;
    Eight scales = p.by_input ? load8(p.scales + (u64)(line / BLOCK) * p.length + at)
                              : unpack(eight_times(p.scales[code / BLOCK]));
    Eight values = unpack(levels<FORMAT>(load_codes<FORMAT>(p.codes, code)));
    EACH(i, 8) values[i] *= scales[i] * LEVEL;
    store8(p.values + 8 * (u64)index, values);
}

KERNEL widen_int8(Widen p) { widen<INT8>(p); }
KERNEL widen_nf4(Widen p) { widen<NF4>(p); }
