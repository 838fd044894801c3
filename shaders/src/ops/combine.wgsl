// output = x + other, or x · other if GATE. `x` and the output are f32, and so is `other` unless it is a gate.

#include memory

struct Parameters { x: Rows, other: Rows, output: Rows }

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) index: vec3u) {
    if index.x >= p.x.octets { return; }
    let x = load_total(p.x, index.y, index.x);
#if GATE
    store_f32(p.output, index.y, index.x, times(x, load_activation(p.other, index.y, index.x)));
#else
    store_f32(p.output, index.y, index.x, x + load_total(p.other, index.y, index.x));
#end
}
