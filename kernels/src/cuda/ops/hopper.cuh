// Hopper's asynchronous machinery: barriers that count bytes, the tensor copy engine, and warp-group matmuls.

struct alignas(64) TensorMap {
    u64 opaque[16];
};

DEVICE void barrier_init(u64* barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

DEVICE void barrier_arrive(u64* barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Arrives at the same barrier of that block of the cluster.
DEVICE void barrier_arrive_at(u64* barrier, u32 block) {
    asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }"
                 :
                 : "r"(shared_address(barrier)), "r"(block)
                 : "memory");
}

// Arrives, and makes the phase also wait for this many bytes from the copy engine.
DEVICE void barrier_expect(u64* barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
                 : "memory");
}

DEVICE bool barrier_is_open(u64* barrier, u32 parity) {
    u32 is_open;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(is_open)
                 : "r"(shared_address(barrier)), "r"(parity)
                 : "memory");
    return is_open;
}

DEVICE void barrier_wait(u64* barrier, u32 parity) {
    for (u32 done = 0; !done;) {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(done)
                     : "r"(shared_address(barrier)), "r"(parity)
                     : "memory");
    }
}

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

DEVICE void products_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void products_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void products_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// sums[64, N] += a[64, 16] · b[N, 16]ᵀ, started by four warps together. PTX wants every register spelled out.
#define R0 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define R1 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define R2 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define R3 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define R4 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define R5 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define R6 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define R7 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define F4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define F16(i) F4(i), F4(i + 4), F4(i + 8), F4(i + 12)
#define F64(i) F16(i), F16(i + 16), F16(i + 32), F16(i + 48)
#define WGMMA(N, REGISTERS, A, B, TRANSPOSED, ...)                                                           \
    template <int A_TRANSPOSED> DEVICE void product_async(float (&sums)[N / 2], u64 a, u64 b) {              \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" REGISTERS "}, %" #A ", %" #B \
                     ", 1, 1, 1, %" #TRANSPOSED ", 0;"                                                       \
                     : __VA_ARGS__                                                                           \
                     : "l"(a), "l"(b), "n"(A_TRANSPOSED));                                                   \
    }
WGMMA(16, "%0,%1,%2,%3,%4,%5,%6,%7", 8, 9, 10, F4(0), F4(4))
WGMMA(32, R0, 16, 17, 18, F16(0))
WGMMA(64, R0 R1, 32, 33, 34, F16(0), F16(16))
WGMMA(128, R0 R1 R2 R3, 64, 65, 66, F64(0))
WGMMA(256, R0 R1 R2 R3 R4 R5 R6 R7, 128, 129, 130, F64(0), F64(64))
