// values = values · silu(factors), or with BIAS, values · (factors + bias). It reads two activations and writes one.

#include memory

struct Parameters { values: Rows, factors: Rows, bias: u32 }

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) index: vec3u) {
    if index.x >= p.values.octets { return; }
    var factors = load_activation(p.factors, index.y, index.x);
#if BIAS
    factors += load_vector(p.bias, index.x);
#else
    factors = times(factors, sigmoid(factors));
#end
    store_activation(p.values, index.y, index.x, times(load_activation(p.values, index.y, index.x), factors));
}
