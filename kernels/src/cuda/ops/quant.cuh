// Quantised matrices as tiles.rs lays them out, and how their codes become f16 in registers.
//
// A tile is one block of 64 inputs for a band of 128 rows: its codes, and then an f16 scale for each row. A band's
// tiles follow each other. Codes lie in 16-bit cells, with a byte for each of two neighbouring rows. A cell has one
// input, or with nf4 two, so a tile is 64 pairs of rows by 64 or 32 lines of cells. They lie in one of two orders:
//
//   dense       16 bytes are 8 lines of one pair. Then come 8 pairs, then the other lines, and then the other pairs.
//   by input    16 bytes are 8 pairs of one line, and a line is 128 bytes, whose pieces are swizzled by the line.
//
// Either way, `ldmatrix` leaves a lane the cells that the tensor cores want from it, and meets no bank twice.

// A kernel that reads matrices is compiled once for each of these, as MATRIX_FORMAT.
enum Format : u32 { F16, INT8, NF4, FP8 };

constexpr u32 BLOCK = 64, BAND = 128;
template <Format FORMAT> constexpr u32 LINES = FORMAT == NF4 ? BLOCK / 2 : BLOCK;
template <Format FORMAT> constexpr u32 CODE_BYTES = LINES<FORMAT> * BAND;
template <Format FORMAT> constexpr u32 TILE_BYTES = CODE_BYTES<FORMAT> + 2 * BAND;

// A weight is its scale, times what its code is decoded to here, times this.
template <Format FORMAT> constexpr float LEVEL = FORMAT == F16 ? 1.f : FORMAT == FP8 ? 1.f / 448.f : 128.f / 127.f;

DEVICE u32 multiply_pairs(u32 left, u32 right) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(left) : "r"(right));
    return left;
}

// Decodes bytes FIRST and SECOND of a word as an f16 pair.
//
// An int8 code is stored plus 128. It becomes the low byte of an f16 from 8 to 10, whose steps are 1/128, so that
// subtracting 9 leaves code / 128 exactly. The same goes for nf4, after `look_up`.
template <Format FORMAT, u32 FIRST, u32 SECOND> DEVICE u32 decode(u32 bytes) {
    u32 pair;
    if constexpr (FORMAT == FP8) {
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((f16)__byte_perm(bytes, 0, SECOND << 4 | FIRST)));
    } else {
        u32 biased = __byte_perm(bytes, 0x48484848, 0x4040 | SECOND << 8 | FIRST);
        asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(biased), "r"(0x48804880));
    }
    return pair;
}

// Four bytes of a table of eight below 128, by the four low nibbles of `places`. A place from 8 on gives zero.
DEVICE u32 select_bytes(u64 table, u32 places) {
    u32 bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"((u32)table), "r"((u32)(table >> 32)), "r"(places));
    return bytes;
}

// The int8 codes of eight nf4 codes, plus 128. NF4_LOW and NF4_HIGH are the magnitudes of the levels up to zero and of
// those above.
DEVICE uint2 look_up(u32 codes) {
    u32 flipped = codes ^ 0x88888888;
    return make_uint2(0x80808080 + select_bytes(NF4_HIGH, flipped) - select_bytes(NF4_LOW, codes),
                      0x80808080 + select_bytes(NF4_HIGH, flipped >> 16) - select_bytes(NF4_LOW, codes >> 16));
}

// Decodes a lane's share of 16 rows by 16 inputs as `mma` takes it, without the scales. Its two rows stand where the
// tensor cores count rows r and r + 8. `words` are four words of two cells each, which make two such fragments, or
// with nf4 four.
template <Format FORMAT> DEVICE uint4 decode_fragment(uint4 words, int index) {
    u32 word[] = {words.x, words.y, words.z, words.w};
    if constexpr (FORMAT == NF4) {
        uint2 bytes = look_up(word[index]);
        return make_uint4(decode<NF4, 0, 1>(bytes.x), decode<NF4, 2, 3>(bytes.x), decode<NF4, 0, 1>(bytes.y),
                          decode<NF4, 2, 3>(bytes.y));
    } else {
        u32 early = word[2 * index], late = word[2 * index + 1];
        return make_uint4(decode<FORMAT, 0, 2>(early), decode<FORMAT, 1, 3>(early), decode<FORMAT, 0, 2>(late),
                          decode<FORMAT, 1, 3>(late));
    }
}
