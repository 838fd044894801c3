// Barriers in shared memory, which count arrivals and the copy engine's bytes. They need compute capability 9.0.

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
