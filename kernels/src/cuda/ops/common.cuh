// What all kernels share. NVRTC has no CUDA headers, so f16 and the tensor cores are reached through PTX.
//
// Each kernel takes one struct, which its launcher mirrors. SM is the compute capability whose instructions may be
// used, which is the card's own unless `--cuda-kernels` names a lesser class.

typedef unsigned int u32;
typedef unsigned long long u64;
typedef unsigned short f16;

#define DEVICE static __device__ __forceinline__
#define KERNEL extern "C" __global__ void

// For the checks that compile.rs appends to each source.
template <typename Parameter> Parameter parameter_of(void kernel(Parameter));

constexpr u32 WHOLE_WARP = 0xffffffff;
#define NAN __int_as_float(0x7fffffff)
#define INFINITY __int_as_float(0x7f800000)

// The step's tables, as tables.rs writes them. Padding is all zeros, so its `len` or `output` is 0.
struct alignas(16) Token {
    u32 id, slot, offset, len;
};  // `offset` and `len` place it in its row
struct alignas(16) Row {
    u32 first, slot, len;
    bool follows, continues;  // A long row comes in pieces.
    unsigned char logged;     // How many tokens the slot's log holds, if the row's state write is deferred.
};
struct alignas(16) LogitRow {
    u32 token, slot;
    unsigned short output, top_logprobs;
    u32 argument;  // A score's target, or the entry of the tables at which a sample's mask begins, or 0.
};

// All the rows and pieces, for kernels that take a row whole.
struct Rows {
    const Row* pieces;
    const Token* tokens;
    // The row that begins with this piece. Its `len` is 0 if there is none.
    __device__ Row whole(u32 index) const {
        Row row = pieces[index];
        row.len = row.len > 0 && !row.follows ? tokens[row.first].len : 0;
        return row;
    }
};

// A slot's sampler, as skein-model's `packed.rs` writes it. `biased` entries follow it, and then `seen` more.
struct Sampler {
    float temperature, top_p, log_min_p, presence, frequency, decay, repetition;
    u32 top_k, key, position, last, has_penalties, biased, seen;
};

// One field of every slot.
struct Slots {
    char* base;
    u64 stride;
    template <typename T> __device__ T* at(u32 slot) const { return (T*)(base + slot * stride); }
};

// Launches overlap. A kernel lets the next one start, loads what no earlier kernel of the step writes (weights,
// tables and its own state), and only then awaits its inputs. It writes nothing before that.
DEVICE void let_next_start() {
#if SM >= 90
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_inputs() {
#if SM >= 90
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// f16 pairs. Values beyond f16's range become its largest, and NaN stays NaN.
DEVICE u32 pack(float low, float high) {
    u32 pair;
#if SM >= 80
    asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
    auto clamp = [](float x) { return fabsf(x) > 65504.f ? copysignf(65504.f, x) : x; };
    asm("{ .reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(pair)
        : "f"(clamp(low)), "f"(clamp(high)));
#endif
    return pair;
}

DEVICE float2 unpack(u32 pair) {
    float2 values;
    asm("{ .reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
}

DEVICE float2 load2(const float* from) { return *(const float2*)from; }
DEVICE float2 load2(const f16* from) { return unpack(*(const u32*)from); }
DEVICE void store2(float* to, float x, float y) { *(float2*)to = make_float2(x, y); }
DEVICE void store2(f16* to, float x, float y) { *(u32*)to = pack(x, y); }

// Eight neighbouring values, which move in 16-byte accesses.
struct Eight {
    float at[8];
    __device__ float& operator[](int i) { return at[i]; }
    __device__ float operator[](int i) const { return at[i]; }
};
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

DEVICE Eight unpack(uint4 pairs) {
    float2 a = unpack(pairs.x), b = unpack(pairs.y), c = unpack(pairs.z), d = unpack(pairs.w);
    return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
}
DEVICE Eight load8(const f16* from) { return unpack(*(const uint4*)from); }
DEVICE Eight load8(const float* from) {
    float4 a = ((const float4*)from)[0], b = ((const float4*)from)[1];
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
}
DEVICE void store8(f16* to, const Eight& x) {
    *(uint4*)to = make_uint4(pack(x[0], x[1]), pack(x[2], x[3]), pack(x[4], x[5]), pack(x[6], x[7]));
}
DEVICE void store8(float* to, const Eight& x) {
    ((float4*)to)[0] = make_float4(x[0], x[1], x[2], x[3]);
    ((float4*)to)[1] = make_float4(x[4], x[5], x[6], x[7]);
}

// Policies for the L2 cache, as PTX's `createpolicy` encodes them.
constexpr u64 EVICT_NORMAL = 0x1000000000000000, EVICT_FIRST = 0x12f0000000000000;

// Reads eight weights that will not be read again soon, so that they push nothing useful out of the caches.
// It is not `ld.global.nc`, which the compiler would move down past `await_inputs`.
DEVICE uint4 stream8(const f16* from) {
    uint4 x;
#if SM >= 90
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "l"(from), "l"(EVICT_FIRST)
                 : "memory");
#else
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "l"(from)
                 : "memory");
#endif
    return x;
}

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Copies eight values into shared memory, where the thread finds them after `await_staged`, or zeros if they do not
// exist. IS_STREAMED treats the caches as `stream8` does.
template <bool IS_STREAMED = true> DEVICE void stage8(void* to, const f16* from, bool exists) {
#if SM >= 80
    if constexpr (IS_STREAMED && SM >= 90)
        asm volatile(
            "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(shared_address(to)),
            "l"(from), "r"(exists ? 16 : 0), "l"(EVICT_FIRST)
            : "memory");
    else
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                     "r"(exists ? 16 : 0)
                     : "memory");
#else
    *(uint4*)to = exists ? *(const uint4*)from : uint4{};
#endif
}

DEVICE void await_staged() {
#if SM >= 80
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Makes a group of what the thread has staged since the last one.
DEVICE void close_staged_group() {
#if SM >= 80
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but the thread's last PENDING groups.
template <int PENDING> DEVICE void await_staged_groups() {
#if SM >= 80
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// Loads four 8 × 8 matrices of 16-bit values. Each eight lanes name the rows of one, and lane 4g + t gets its values
// (g, 2t) and (g, 2t + 1), or those of its transpose.
template <bool TRANSPOSED> DEVICE uint4 load_matrices(const void* row) {
    uint4 x;
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                     : "r"(shared_address(row))
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                     : "r"(shared_address(row))
                     : "memory");
    return x;
}

// Waits for `threads` threads at one of the block's sixteen barriers. Barrier 0 is __syncthreads.
DEVICE void meet(u32 barrier, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }

// The sum over each group of LANES neighbouring lanes, in all of them.
template <int LANES = 32> DEVICE float lane_sum(float x) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) x += __shfl_xor_sync(WHOLE_WARP, x, distance);
    return x;
}

// sums[16, 8] += a[16, 16] · b[8, 16]ᵀ on the tensor cores, in the register layout of PTX's mma.m16n8k16.
DEVICE void mma(float* sums, uint4 a, u32 b0, u32 b1) {
#if SM >= 80
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#else
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};"
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};"
        : "+&f"(sums[0]), "+&f"(sums[1]), "+&f"(sums[2]), "+&f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#endif
}

DEVICE float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }

// Only activate.cu has SILU, which keeps it out of the epilogues that RWKV-7 runs.
enum Activation : u32 { NONE, TANH, SIGMOID, RELU_SQUARED, SILU };

template <int COUNT> DEVICE void activate(Activation activation, float (&values)[COUNT]) {
    if (activation == RELU_SQUARED) {
        EACH(i, COUNT) values[i] = values[i] < 0.f ? 0.f : values[i] * values[i];
    } else if (activation != NONE) {
        // tanh(x) = 2 σ(2x) - 1
        float gain = activation == TANH ? 2.f : 1.f;
        EACH(i, COUNT) values[i] = gain * sigmoid(gain * values[i]) - (gain - 1.f);
    }
}

DEVICE float activate(Activation activation, float x) {
    float values[] = {x};
    activate(activation, values);
    return values[0];
}

// Where a matmul goes: `output[token, row] = activation(sum)`. The stride is a multiple of 8.
struct Target {
    void* output;
    u32 stride, is_f32;
    Activation activation;
    u32 rows;
};

// The matmul of a group to which that block belongs.
template <typename Group> DEVICE const auto& find_matmul(const Group& group, u32 block) {
    u32 index = 0;
    while (index + 1 < group.count && block >= group.matmuls[index + 1].first_block) ++index;
    return group.matmuls[index];
}
