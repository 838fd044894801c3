// Hopper's asynchronous machinery: the tensor copy engine, and warp-group matmuls.

#include "barrier.cuh"

struct alignas(64) TensorMap {
    u64 opaque[16];
};

DEVICE void meet_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The copy engine does not see a thread's writes to shared memory before this.
DEVICE void show_to_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Copies the map's box at (x, y) into shared memory. What lies outside the tensor arrives as zeros.
DEVICE void copy_box(u32 to, const TensorMap& map, u32 x, u32 y, u64* barrier, u64 cache_policy) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
        "l"(&map), "r"(x), "r"(y), "r"(shared_address(barrier)), "l"(cache_policy)
        : "memory");
}

// The same, to that place and barrier in both blocks of a cluster.
DEVICE void copy_box_to_pair(u32 to, const TensorMap& map, u32 x, u32 y, u64* barrier) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3}], [%4], 3;" ::"r"(to),
        "l"(&map), "r"(x), "r"(y), "r"(shared_address(barrier))
        : "memory");
}

// Copies a run of bytes into shared memory. Both addresses and the count are multiples of 16.
DEVICE void copy_bytes(u32 to, const void* from, u32 bytes, u64* barrier, u64 cache_policy) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
        :
        : "r"(to), "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(cache_policy)
        : "memory");
}

// Copies a box out of shared memory. What lies outside the tensor is dropped.
DEVICE void send_box(const TensorMap& map, u32 x, u32 y, u32 from) {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
        "cp.async.bulk.commit_group;"
        :
        : "l"(&map), "r"(x), "r"(y), "r"(from)
        : "memory");
}

// Waits until all but the thread's last PENDING boxes have left shared memory.
template <int PENDING> DEVICE void await_sent() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Stores a warp's 16 × 16 sums as f16. Lanes 0 to 15 name the left halves of its rows, and the others the right halves.
DEVICE void store_fragments(f16* to, const Eight& x) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(to)),
                 "r"(pack(x[0], x[1])), "r"(pack(x[2], x[3])), "r"(pack(x[4], x[5])), "r"(pack(x[6], x[7]))
                 : "memory");
}

// Describes a tile of 128-byte rows, swizzled in groups of eight, as the copy engine leaves it.
DEVICE u64 describe_tile(u32 address) {
    constexpr u64 GROUP_STRIDE = 1024 >> 4, SWIZZLE_128 = 1;
    return (address & 0x3ffff) >> 4 | GROUP_STRIDE << 16 | GROUP_STRIDE << 32 | SWIZZLE_128 << 62;
}

// The same for one instruction's 32 bytes of each row. A description counts bytes in sixteens.
DEVICE u64 describe_quarter(u32 address, int quarter) { return describe_tile(address) + 2 * quarter; }

// Keeps the compiler from moving its own use of the sums past this place, into the time when the tensor cores have
// them.
template <int COUNT> DEVICE void pin(float (&sums)[COUNT]) {
    EACH(i, COUNT) asm volatile("" : "+f"(sums[i])::"memory");
}

// The same for an operand, which must be ready before `wgmma_begin`.
DEVICE uint4 pinned(uint4 operand) {
    asm volatile("" : "+r"(operand.x), "+r"(operand.y), "+r"(operand.z), "+r"(operand.w));
    return operand;
}

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// sums[64, N] += a[64, 16] · b[N, 16]ᵀ, started by four warps together. `a` is in shared memory or in registers, where
// it may be 32 FP8 values deep instead. PTX wants every register spelled out.
#define R0 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define R1 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define R2 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define R3 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define R4 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define R5 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define R6 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define R7 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define S4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define S16(i) S4(i), S4(i + 4), S4(i + 8), S4(i + 12)
#define S64(i) S16(i), S16(i + 16), S16(i + 32), S16(i + 48)
#define WGMMA(N, SUMS, P0, P1, P2, P3, P4, ...)                                                                  \
    template <int A_TRANSPOSED> DEVICE void wgmma(float (&sums)[N / 2], u64 a, u64 b) {                          \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" SUMS "}, %" #P0 ", %" #P1        \
                     ", 1, 1, 1, %" #P2 ", 0;"                                                                   \
                     : __VA_ARGS__                                                                               \
                     : "l"(a), "l"(b), "n"(A_TRANSPOSED));                                                       \
    }                                                                                                            \
    template <bool IS_FP8> DEVICE void wgmma_from_registers(float (&sums)[N / 2], uint4 a, u64 b) {              \
        if constexpr (IS_FP8)                                                                                    \
            asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" SUMS "}, {%" #P0 ", %" #P1 \
                         ", %" #P2 ", %" #P3 "}, %" #P4 ", 1, 1, 1;"                                             \
                         : __VA_ARGS__                                                                           \
                         : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));                                      \
        else                                                                                                     \
            asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" SUMS "}, {%" #P0 ", %" #P1   \
                         ", %" #P2 ", %" #P3 "}, %" #P4 ", 1, 1, 1, 0;"                                          \
                         : __VA_ARGS__                                                                           \
                         : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));                                      \
    }
WGMMA(16, "%0,%1,%2,%3,%4,%5,%6,%7", 8, 9, 10, 11, 12, S4(0), S4(4))
WGMMA(32, R0, 16, 17, 18, 19, 20, S16(0))
WGMMA(64, R0 R1, 32, 33, 34, 35, 36, S16(0), S16(16))
WGMMA(128, R0 R1 R2 R3, 64, 65, 66, 67, 68, S64(0))
WGMMA(192, R0 R1 R2 R3 R4 R5, 96, 97, 98, 99, 100, S64(0), S16(64), S16(80))
WGMMA(256, R0 R1 R2 R3 R4 R5 R6 R7, 128, 129, 130, 131, 132, S64(0), S64(64))
