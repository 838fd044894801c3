// output = now + (before - now) · (mix + offset), for the part at z. It reads three activations and writes one.

#include memory

struct Part { offset: Rows, output: Rows, vector: u32 }
struct Parameters { now: Rows, before: Rows, parts: array<Part, MAX_MIXES> }

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) index: vec3u) {
    if index.x >= p.now.octets { return; }
    let part = p.parts[index.z];
    let now = load_activation(p.now, index.y, index.x);
    let before = load_activation(p.before, index.y, index.x);
    let share = load_vector(part.vector, index.x) + load_activation(part.offset, index.y, index.x);
    store_activation(part.output, index.y, index.x, now + times(before - now, share));
}
