// With TERM, output += (input · downᵀ) · up for the rows that have one adapter. Without it, output = activation(output)
// for all rows. A group takes a row, and reads all of both factors, which are f32 [rank, inputs] and [rank, outputs].
// `states` has each slot's adapter, as the number that `adapters.rs` has given it, or 0.

#include memory
#include activation

struct Parameters {
    input: Rows, output: Rows, adapter: u32, rank: u32, activation: u32, is_per_logit_row: u32, first_row: u32,
}

// Of an output with partial sums, this is the first.
fn load_output(row: u32, octet: u32) -> Eight {
    if F16 == 0 || p.output.is_f32 == 1 { return load_f32(p.output, row, octet); }
    return load_activation(p.output, row, octet);
}

#if TERM
// So many threads share a row of `down`.
const LANES = 8u;
var<workgroup> parts: array<array<f32, LANES>, MAX_RANK>;
var<workgroup> middle: array<f32, MAX_RANK>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group.x;
    var slot = token_at(row).slot;
    if p.is_per_logit_row == 1 { slot = logit_row_at(p.first_row + row).slot; }
    let rank = select(0u, p.rank, states[slot].x == p.adapter);

    for (var r = thread / LANES; r < rank; r += THREADS / LANES) {
        var sum = 0.0;
        for (var octet = thread % LANES; octet < p.input.octets; octet += LANES) {
            sum += dot8(load_vector(2 * r * p.input.octets, octet), load_activation(p.input, row, octet));
        }
        parts[r][thread % LANES] = sum;
    }
    workgroupBarrier();
    for (var r = thread; r < rank; r += THREADS) {
        var sum = 0.0;
        for (var lane = 0u; lane < LANES; lane++) { sum += parts[r][lane]; }
        middle[r] = sum;
    }
    workgroupBarrier();
    if rank == 0 { return; }

    let up = 2 * rank * p.input.octets;
    for (var octet = thread; octet < p.output.octets; octet += THREADS) {
        var sums = load_output(row, octet);
        for (var r = 0u; r < rank; r++) { sums += load_vector(up + 2 * r * p.output.octets, octet) * middle[r]; }
        store(p.output, row, octet, sums);
    }
}
#else
@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) index: vec3u) {
    if index.x >= p.output.octets { return; }
    let sums = load_output(index.y, index.x);
    store(p.output, index.y, index.x, Eight(activate(sums[0], p.activation), activate(sums[1], p.activation)));
}
#end
