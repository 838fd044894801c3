// A matmul of one token whose inputs are mostly zero, with a transposed matrix. The weights of zeros are never read.
//
// A group takes a band of rows, whose weights for one input are 64 bytes in a row. It marks the inputs that are not
// zero, and then each team of four threads walks its share of the marks, with LOADS loads in flight. The order of the
// sums depends on the inputs alone.

#include matmul

const LANES = BAND / 8;
const TEAMS = THREADS / LANES;
var<workgroup> marks: array<u32, MAX_INPUTS / 32>;
var<workgroup> totals: array<Eight, THREADS>;

fn marks_of(x: vec4f) -> u32 {
    return dot(select(vec4u(), vec4u(1, 2, 4, 8), (bitcast<vec4u>(x) << vec4u(1)) != vec4u()), vec4u(1));
}

// The word of a token's inputs that holds one of them, and that input.
#if F16
fn fetch_input(start: u32, input: u32) -> u32 { return scratch[start + input / 8][input / 2 % 4]; }
fn input_in(word: u32, input: u32) -> f32 { return unpack2x16float(word >> (input % 2 * 16)).x; }
#else
fn fetch_input(start: u32, input: u32) -> u32 { return scratch[start + input / 4][input % 4]; }
fn input_in(word: u32, input: u32) -> f32 { return bitcast<f32>(word); }
#end

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let part = part_of(group.y);
    let token = group.x;
    let octets = part.input.octets;
    let words = (octets + 3) / 4;
    for (var word = thread; word < words; word += THREADS) {
        var bits = 0u;
        each i in 4 {
            let x = load_activation(part.input, token, min(4 * word + i, octets - 1));
            bits |= select(0, marks_of(x[0]) | (marks_of(x[1]) << 4), 4 * word + i < octets) << (8 * i);
        }
        marks[word] = bits;
    }
    workgroupBarrier();

    let row_octet = (group.y - part.first_group) * LANES + thread % LANES;
    let inputs = part.input.start + token * part.input.stride;
    var sums = Eight();
    var next_word = thread / LANES;
    var bits = 0u;
    while bits != 0 || next_word < words {
        var stored: array<vec4u, LOADS>;
        var found: array<vec2u, LOADS>;
        each i in LOADS {
            for (; bits == 0 && next_word < words; next_word += TEAMS) { bits = marks[next_word]; }
            if bits != 0 {
                let input = 32 * (next_word - TEAMS) + firstTrailingBit(bits);
                bits &= bits - 1;
                stored[i] = fetch_transposed(part, input, row_octet);
                found[i] = vec2u(fetch_input(inputs, input), input);
            }
        }
        each i in LOADS { sums += unpack8(stored[i]) * input_in(found[i].x, found[i].y); }
    }

    totals[thread] = sums;
    for (var half = THREADS / 2; half >= LANES; half /= 2) {
        workgroupBarrier();
        if thread < half { totals[thread] += totals[thread + half]; }
    }
    if thread < LANES { finish(part, token, row_octet, totals[thread]); }
}
