// output = input · (table + projected), where the last two are a square matrix for each token. A thread takes eight
// columns. A token's matrix is 1,024 values in f32, and as many activations.

#include memory

struct Parameters { input: Rows, table: Rows, projected: Rows, output: Rows }

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) index: vec3u) {
    if index.x >= p.output.octets { return; }
    let token = index.y;
    var sums = Eight();
    for (var octet = 0u; octet < p.input.octets; octet++) {
        let x = load_activation(p.input, token, octet);
        each c in 8 {
            let at = (8 * octet + c) * p.output.octets + index.x;
            sums += (load_f32(p.table, token, at) + load_activation(p.projected, token, at)) * x[c / 4][c % 4];
        }
    }
    store_activation(p.output, token, index.x, sums);
}
