// RWKV-4's recurrence, as `Wkv4` in skein-model states it. A thread takes eight channels through all the tokens of a
// row. For each channel it moves 12 bytes of state each way, and for each token it reads r, k and v.

#include memory

struct Parameters { r: Rows, k: Rows, v: Rows, output: Rows, state: array<Bank, 3>, w0: u32, bonus: u32 }

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) index: vec3u) {
    let octet = index.x;
    let row = row_at(index.y);
    if octet >= p.r.octets || !holds(p.state[0], row.slot) { return; }
    let decay = exp8(load_vector(p.w0, octet));
    let bonus = load_vector(p.bonus, octet);
    var aa = load_state(place_in(p.state[0], row.slot) + 2 * octet);
    var bb = load_state(place_in(p.state[1], row.slot) + 2 * octet);
    var pp = load_state(place_in(p.state[2], row.slot) + 2 * octet);

    for (var token = row.first; token < row.first + row.len; token++) {
        let r = load_activation(p.r, token, octet);
        let k = load_f32(p.k, token, octet);
        let v = load_activation(p.v, token, octet);
        var output = Eight();
        each h in 2 {
            let past = select(pp[h], vec4f(-1e30), bb[h] == vec4f());
            let peak = max(past, bonus[h] + k[h]);
            let old = exp(past - peak);
            let fresh = exp(bonus[h] + k[h] - peak);
            output[h] = r[h] * (old * aa[h] + fresh * v[h]) / (old * bb[h] + fresh);

            pp[h] = max(past - decay[h], k[h]);
            let kept = exp(past - decay[h] - pp[h]);
            let added = exp(k[h] - pp[h]);
            aa[h] = kept * aa[h] + added * v[h];
            bb[h] = kept * bb[h] + added;
        }
        store_activation(p.output, token, octet, output);
    }

    store_state(place_in(p.state[0], row.slot) + 2 * octet, aa);
    store_state(place_in(p.state[1], row.slot) + 2 * octet, bb);
    store_state(place_in(p.state[2], row.slot) + 2 * octet, pp);
}
