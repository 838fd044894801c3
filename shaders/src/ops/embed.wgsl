// output[token] = table[id], for the ids of one piece of the table. It reads 2 bytes a channel, and writes 4.

#include memory

struct Parameters { output: Rows, start: u32, first_id: u32, ids: u32, vocab: u32, last_sampled: u32 }

const LAST_SAMPLED = 0xffffffffu;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) index: vec3u) {
    let octet = index.x;
    let token = token_at(index.y);
    var id = token.id;
    if id == LAST_SAMPLED { id = scratch[p.last_sampled + token.slot].x; }
    if octet >= p.output.octets { return; }

    if id >= p.vocab {
        let nan = vec4u(NAN_BITS | (id & 1));  // A constant NaN does not compile.
        store_f32(p.output, index.y, octet, from_bits(nan, nan));
    } else if id - p.first_id < p.ids {
        let row = p.start + (id - p.first_id) * p.output.octets;
        store_f32(p.output, index.y, octet, unpack8(weights[row + octet]));
    }
}
