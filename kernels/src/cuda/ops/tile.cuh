// A 16 × 16 matrix spread over a warp: as f16 operands in a uint4, and as f32 sums in a Tile.

// Four of them side by side in shared memory, padded so that the eight rows of a fragment lie in different banks.
typedef f16 Matrix[16][64 + 8];

struct Tile {
    float at[8];
    __device__ static u32 row(int i) { return threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
    __device__ static u32 column(int i) { return threadIdx.x % 4 * 2 + i % 2 + i / 4 * 8; }
    __device__ static Tile of(uint4 operand) {
        Eight x = unpack(operand);
        return {x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]};
    }
    __device__ uint4 operand() const {
        return {pack(at[0], at[1]), pack(at[2], at[3]), pack(at[4], at[5]), pack(at[6], at[7])};
    }
    // this += x yᵀ
    __device__ void add(uint4 x, uint4 y) { mma(at, x, y.x, y.z), mma(at + 4, x, y.y, y.w); }
    template <typename T, int STRIDE> __device__ void store(T (&matrix)[16][STRIDE], u32 first_column) const {
        EACH(i, 4) store2(&matrix[row(2 * i)][first_column + column(2 * i)], at[2 * i], at[2 * i + 1]);
    }
};

template <int STRIDE> DEVICE uint4 operand(const f16 (&matrix)[16][STRIDE], u32 column) {
    return load_matrices<false>(&matrix[threadIdx.x % 16][column + threadIdx.x % 32 / 16 * 8]);
}

template <int STRIDE> DEVICE uint4 transposed(const f16 (&matrix)[16][STRIDE], u32 column) {
    uint4 x = load_matrices<true>(&matrix[threadIdx.x % 16][column + threadIdx.x % 32 / 16 * 8]);
    return make_uint4(x.x, x.z, x.y, x.w);
}

// A warp's 16 rows of a head's state [value, key]. Neighbouring warps have neighbouring bands.
template <int HEAD> struct StateBand {
    static constexpr int TILES = HEAD / 16;
    Tile tiles[TILES];
    __device__ static u32 index() { return threadIdx.x / 32 % TILES; }
    template <typename State> __device__ static State* place(State* head, int j, int i) {
        return head + (16 * index() + Tile::row(i)) * HEAD + 16 * j + Tile::column(i);
    }
    template <typename State> __device__ void load(const State* head) {
        EACH(j, TILES)
            EACH(i, 4) {
                float2 pair = load2(place(head, j, 2 * i));
                tiles[j].at[2 * i] = pair.x, tiles[j].at[2 * i + 1] = pair.y;
            }
    }
    template <typename State> __device__ void store(State* head) const {
        EACH(j, TILES)
            EACH(i, 4) store2(place(head, j, 2 * i), tiles[j].at[2 * i], tiles[j].at[2 * i + 1]);
    }
    __device__ void share(Matrix& matrix) const {
        EACH(j, TILES) tiles[j].store(matrix, 16 * j);
    }
};

// A scan's outputs can be much larger than its inputs and its state. So while they are in f16, they and the terms that
// make them are divided by this.
constexpr float HEADROOM = 16.f;
