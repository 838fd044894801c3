// Matmuls of many tokens. A group makes a tile of TOKENS × ROWS outputs, and brings DEPTH inputs at a time into its
// own memory, with the weights decoded. The next loads are in flight while it multiplies. So a weight is read once for
// TOKENS tokens, and an input once for ROWS rows.
//
// With cooperative matrices, each of the group's subgroups has a block of the tile. Without, a thread has 4 × 8
// outputs.

#include matmul

#if F16
alias Quad = vec4<f16>;
#else
alias Quad = vec4f;
#end

// A line of `inputs` is a token. A line of `matrix` is a row, or an input if the matrix is transposed. Each is padded,
// so that neighbouring lines lie in different banks.
#if MATRIX
const PADDING = 2u;
#else
const PADDING = 1u;
#end
const INPUT_STRIDE = DEPTH / 4 + PADDING;
const LINE = select(DEPTH, ROWS, TRANSPOSED == 1);
const LINE_STRIDE = LINE / 4 + PADDING;
var<workgroup> inputs: array<Quad, TOKENS * INPUT_STRIDE>;
var<workgroup> matrix: array<Quad, ROWS * DEPTH / LINE * LINE_STRIDE>;

struct Loads { inputs: array<Stored, INPUT_LOADS>, weights: array<vec4u, WEIGHT_LOADS> }

// What lies beyond an edge is a copy of the edge, except for inputs beyond the last, which are zero.
fn load(part: Part, corner: vec2u, first_octet: u32, thread: u32) -> Loads {
    var loads: Loads;
    let octets = part.input.octets;
    each i in INPUT_LOADS {
        let index = thread + i * THREADS;
        let token = min(corner.x + index / (DEPTH / 8), token_count() - 1);
        let octet = first_octet + index % (DEPTH / 8);
        if octet < octets { loads.inputs[i] = fetch_activation(part.input, token, octet); }
    }
    each i in WEIGHT_LOADS {
        let line = (thread + i * THREADS) / (LINE / 8);
        let octet = (thread + i * THREADS) % (LINE / 8);
#if TRANSPOSED
        let row_octet = min(corner.y / 8 + octet, part.output.octets - 1);
        loads.weights[i] = fetch_transposed(part, min(8 * first_octet + line, 8 * octets - 1), row_octet);
#else
        let row = min(corner.y + line, 8 * part.output.octets - 1);
        loads.weights[i] = fetch(part, row, min(first_octet + octet, octets - 1));
#end
    }
    return loads;
}

fn share(loads: Loads, thread: u32) {
    each i in INPUT_LOADS {
        let index = thread + i * THREADS;
        let values = widen(loads.inputs[i]);
        each h in 2 { inputs[index / (DEPTH / 8) * INPUT_STRIDE + index % (DEPTH / 8) * 2 + h] = Quad(values[h]); }
    }
    each i in WEIGHT_LOADS {
        let index = thread + i * THREADS;
        let values = decode(loads.weights[i]);
        each h in 2 { matrix[index / (LINE / 8) * LINE_STRIDE + index % (LINE / 8) * 2 + h] = Quad(values[h]); }
    }
}

#if MATRIX
#include cooperative
#else
var<private> sums: array<Eight, 4>;

fn accumulate(thread: u32) {
    let octet = thread / (TOKENS / 4);
    for (var quad = 0u; quad < DEPTH / 4; quad++) {
        var block: array<mat4x4f, 2>;
        each h in 2 {
#if TRANSPOSED
            each k in 4 { block[h][k] = vec4f(matrix[(4 * quad + k) * LINE_STRIDE + 2 * octet + h]); }
#else
            each r in 4 { block[h][r] = vec4f(matrix[(8 * octet + 4 * h + r) * LINE_STRIDE + quad]); }
            block[h] = transpose(block[h]);
#end
        }
        each t in 4 {
            let x = vec4f(inputs[(thread % (TOKENS / 4) + t * TOKENS / 4) * INPUT_STRIDE + quad]);
            each h in 2 {
                each k in 4 { sums[t][h] += block[h][k] * x[k]; }
            }
        }
    }
}

fn finish_tile(part: Part, corner: vec2u, thread: u32) {
    for (var t = 0u; t < 4; t++) {
        finish(part, corner.x + thread % (TOKENS / 4) + t * TOKENS / 4, corner.y / 8 + thread / (TOKENS / 4), sums[0]);
        each i in 3 { sums[i] = sums[i + 1]; }
    }
}
#end

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let part = part_of(group.y);
    let corner = vec2u(group.x * TOKENS, (group.y - part.first_group) * ROWS);
    var loads = load(part, corner, 0, thread);
    prepare_decoding(thread);
    for (var next = DEPTH / 8; next < part.input.octets + DEPTH / 8; next += DEPTH / 8) {
        share(loads, thread);
        workgroupBarrier();
        if next < part.input.octets { loads = load(part, corner, next, thread); }
        accumulate(thread);
        workgroupBarrier();
    }
    finish_tile(part, corner, thread);
}
