// Matmuls of many tokens. A group makes a tile of TOKENS × ROWS outputs. In each round it brings DEPTH inputs into its
// own memory, with the weights decoded, and the loads of the next round are in flight while it multiplies. So a weight
// is read once for TOKENS tokens, and an input once for ROWS rows.
//
// The groups along z share the rounds, and each writes a partial sum. That gives a short matrix enough groups.
//
// `cooperative.wgsl` or `scalar.wgsl` keeps the tile and its sums.

#include matmul

// A line of the inputs is a token. A line of the weights is a row, or an input if the matrix is transposed.
const INPUT_OCTETS = DEPTH / 8;
const WEIGHT_OCTETS = select(DEPTH, ROWS, TRANSPOSED == 1) / 8;
const WEIGHT_LINES = select(ROWS, DEPTH, TRANSPOSED == 1);

#if MATRIX
#include cooperative
#else
#include scalar
#end

struct Loads { inputs: array<Stored, INPUT_LOADS>, weights: array<vec4u, WEIGHT_LOADS> }

// The line and the octet of a thread's load of that index.
fn place_of(thread: u32, index: u32, octets: u32) -> vec2u {
    return vec2u(thread / octets + index * (THREADS / octets), thread % octets);
}

// What lies beyond an edge is a copy of the edge.
fn load(part: Part, corner: vec2u, last_token: u32, round: u32, thread: u32) -> Loads {
    var loads: Loads;
    let octet = min(round * INPUT_OCTETS + thread % INPUT_OCTETS, part.input.octets - 1);
    each i in WEIGHT_LOADS {
        let place = place_of(thread, i, WEIGHT_OCTETS);
#if TRANSPOSED
        let row_octet = min(corner.y / 8 + place.y, part.output.octets - 1);
        loads.weights[i] = fetch_transposed(part, min(round * DEPTH + place.x, 8 * part.input.octets - 1), row_octet);
#else
        loads.weights[i] = fetch(part, min(corner.y + place.x, 8 * part.output.octets - 1), octet);
#end
    }
    each i in INPUT_LOADS {
        let token = min(corner.x + place_of(thread, i, INPUT_OCTETS).x, last_token);
        loads.inputs[i] = fetch_activation(part.input, token, octet);
    }
    return loads;
}

// Puts a round's loads into the group's memory. Inputs beyond the last become zeros.
fn share(part: Part, loads: Loads, round: u32, thread: u32) {
    let is_real = round * INPUT_OCTETS + thread % INPUT_OCTETS < part.input.octets;
    each i in WEIGHT_LOADS { share_weights(place_of(thread, i, WEIGHT_OCTETS), loads.weights[i]); }
    each i in INPUT_LOADS { share_inputs(place_of(thread, i, INPUT_OCTETS), loads.inputs[i], is_real); }
    workgroupBarrier();
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    var part = part_of(group.y);
    let last_token = token_count() - 1;
    part.output.start += group.z * token_count() * part.output.stride;
    let corner = vec2u(group.x * TOKENS, (group.y - part.first_group) * ROWS);
    let rounds = (part.input.octets + INPUT_OCTETS - 1) / INPUT_OCTETS;
    let start = group.z * rounds / part.output.partial_sums;
    let end = (group.z + 1) * rounds / part.output.partial_sums;

    prepare_decoding(thread);
    share(part, load(part, corner, last_token, start, thread), start, thread);
    // No load is under a branch, or lasts into the next iteration. NVIDIA's compiler would copy its registers at once,
    // and so wait for it before multiplying.
    for (var round = start + 1; round < end; round++) {
        let loads = load(part, corner, last_token, round, thread);
        accumulate(thread);
        workgroupBarrier();
        share(part, loads, round, thread);
    }
    accumulate(thread);
    finish_tile(part, corner, thread);
}
