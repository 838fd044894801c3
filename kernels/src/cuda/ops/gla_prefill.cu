// RWKV6Qwen2's recurrence for rows of many tokens: the scan of scan.cuh, with the terms of gla.cuh.

#include "gla.cuh"
#include "scan.cuh"

template <int HEAD, typename State> DEVICE void gla(const Decaying& p) { scan<HEAD, State, GlaChannels>(p); }

KERNEL __launch_bounds__(MAX_THREADS, 1) gla_prefill_64_f16(const __grid_constant__ Decaying p) { gla<64, f16>(p); }
KERNEL __launch_bounds__(MAX_THREADS, 1) gla_prefill_64_f32(const __grid_constant__ Decaying p) { gla<64, float>(p); }
KERNEL __launch_bounds__(MAX_THREADS, 1) gla_prefill_128_f16(const __grid_constant__ Decaying p) { gla<128, f16>(p); }
KERNEL __launch_bounds__(MAX_THREADS, 1) gla_prefill_128_f32(const __grid_constant__ Decaying p) { gla<128, float>(p); }
