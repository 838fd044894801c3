// matrix[first_row + row, column] = f16(piece[row, column]), or the transpose of that.
//
// Runs once for each piece of a matrix, at load. Reads 2 or 4 bytes and writes 2 for each value.

enum DType : u32 { F32, F16, BF16 };

struct Convert {
    const void* piece;
    f16* matrix;
    u32 values, columns, first_row, row_stride, column_stride;
    DType dtype;
};

KERNEL convert(Convert p) {
    u32 index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= p.values) return;
    u32 bits = p.dtype == F32 ? ((const u32*)p.piece)[index] : ((const f16*)p.piece)[index];
    float weight = p.dtype == F16 ? unpack(bits).x : __uint_as_float(p.dtype == BF16 ? bits << 16 : bits);
    // Packing would make an infinite weight finite, and so hide the damage.
    f16 value = pack(fabsf(weight) == INFINITY ? NAN : weight, 0.f);
    u64 row = p.first_row + index / p.columns, column = index % p.columns;
    p.matrix[row * p.row_stride + column * p.column_stride] = value;
}
