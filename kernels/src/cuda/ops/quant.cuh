// Turns the codes of skein-model's `quant` into f16, in registers.
//
// An nf4 code is first looked up as an int8 code. That byte, plus 128, becomes the low byte of an f16 from 8 to 10,
// whose steps are 1/128. Subtracting 9 leaves code / 128, exactly. A level is code / 127, which LEVEL makes up for.

enum Format : u32 { PLAIN, INT8, NF4 };

constexpr u32 BLOCK = 64;
constexpr float LEVEL = 128.f / 127.f;

// The bytes of that many weights.
DEVICE u64 bytes_of(Format format, u64 weights) {
    return format == NF4 ? weights / 2 : format == INT8 ? weights : 2 * weights;
}
DEVICE u32 whole_blocks(u32 inputs) { return (inputs + BLOCK - 1) / BLOCK * BLOCK; }

DEVICE u32 subtract_pairs(u32 left, u32 right) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(left) : "r"(right));
    return left;
}

DEVICE u32 multiply_pairs(u32 left, u32 right) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(left) : "r"(right));
    return left;
}

// Four int8 codes, for the four nf4 codes in the low half. NF4_LOW and NF4_HIGH each hold eight of the table's bytes.
DEVICE u32 look_up(u32 codes) {
    u32 low = __byte_perm((u32)NF4_LOW, (u32)(NF4_LOW >> 32), codes & 0x7777);
    u32 high = __byte_perm((u32)NF4_HIGH, (u32)(NF4_HIGH >> 32), codes & 0x7777);
    return __byte_perm(low, high, 0x3210 | (codes >> 1 & 0x4444));
}

// Eight of code / 128. With nf4, all eight codes are in the first word.
template <Format FORMAT> DEVICE uint4 levels(uint2 codes) {
    if (FORMAT == NF4) codes = make_uint2(look_up(codes.x), look_up(codes.x >> 16));
    auto pair = [](u32 bytes, u32 which) {
        return subtract_pairs(__byte_perm(bytes ^ 0x80808080, 0x48484848, which), 0x48804880);
    };
    return make_uint4(pair(codes.x, 0x4140), pair(codes.x, 0x4342), pair(codes.y, 0x4140), pair(codes.y, 0x4342));
}

// Eight of weight / LEVEL.
template <Format FORMAT> DEVICE uint4 scaled(uint2 codes, uint4 scales) {
    uint4 x = levels<FORMAT>(codes);
    return make_uint4(multiply_pairs(x.x, scales.x), multiply_pairs(x.y, scales.y), multiply_pairs(x.z, scales.z),
                      multiply_pairs(x.w, scales.w));
}

DEVICE uint4 eight_times(u32 scale) {
    return make_uint4(scale * 0x10001, scale * 0x10001, scale * 0x10001, scale * 0x10001);
}

// The eight codes from that index on.
template <Format FORMAT> DEVICE uint2 load_codes(const void* codes, u64 index) {
    const char* from = (const char*)codes + bytes_of(FORMAT, index);
    return FORMAT == NF4 ? make_uint2(*(const u32*)from, 0) : *(const uint2*)from;
}
