// S₀ = (S₀ + Σ u bᵀ + value kᵀ) · diag(D) in every layer, for slots whose state is wanted by something other than
// wkv7_deferred.cu.
//
// One warp a head. Reads the state and its log, and writes the state.

#include "wkv7_log.cuh"

constexpr int MAX_SLOTS = 256;

struct Wkv7Merge {
    Slots states, logs;  // Of the first layer.
    u64 state_layer_stride, log_layer_stride;
    struct {
        unsigned short slot, logged;
    } slots[MAX_SLOTS];
};

KERNEL __launch_bounds__(32) wkv7_merge(const __grid_constant__ Wkv7Merge p) {
    auto [slot, logged] = p.slots[blockIdx.z];
    f16* state = (f16*)(p.states.at<char>(slot) + blockIdx.y * p.state_layer_stride) + blockIdx.x * HEAD * HEAD;
    const Log* logs = (const Log*)(p.logs.at<char>(slot) + blockIdx.y * p.log_layer_stride);
    Head(state, logs[blockIdx.x], logged).merge(state);
}
