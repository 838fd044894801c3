// What the shaders for `output = activation(input · matrixᵀ)` share. One dispatch multiplies several pieces of
// matrices.

#include memory

// Some rows of a matrix, and the groups along y that multiply them. `output` has those rows' columns alone.
struct Part { input: Rows, output: Rows, start: u32, stride: u32, activation: u32, first_group: u32 }

struct Parameters { parts: array<Part, MAX_PARTS>, nf4_levels: array<f32, 16>, is_per_logit_row: u32 }

fn part_of(group: u32) -> Part {
    var index = 0u;
    each i in MAX_PARTS {
        if group >= p.parts[i].first_group { index = i; }
    }
    return p.parts[index];
}

fn token_count() -> u32 { return tables[0][p.is_per_logit_row]; }

// `fetch` loads eight weights of a row as they lie in memory. Only `decode` waits for them, and it makes zeros of
// zeros. A quantised row is its codes, and then an f16 scale for each eight octets.
#if INT8
@group(0) @binding(3) var<storage> codes: array<vec2u>;

fn prepare_decoding(thread: u32) {}

fn fetch(part: Part, row: u32, octet: u32) -> vec4u {
    let start = 2 * (part.start + row * part.stride);
    let scales = codes[start + (part.input.octets + 7) / 8 * 8 + octet / 32][octet / 16 % 2];
    return vec4u(codes[start + octet], scales, octet / 8 % 2 * 16);
}

fn decode(stored: vec4u) -> Eight {
    return Eight(unpack4x8snorm(stored.x), unpack4x8snorm(stored.y)) * unpack2x16float(stored.z >> stored.w).x;
}
#elif NF4
@group(0) @binding(3) var<storage> codes: array<u32>;
var<workgroup> levels: array<f32, 16>;

fn prepare_decoding(thread: u32) {
    if thread < 16 { levels[thread] = p.nf4_levels[thread]; }
    workgroupBarrier();
}

fn fetch(part: Part, row: u32, octet: u32) -> vec4u {
    let start = 4 * (part.start + row * part.stride);
    let scales = codes[start + (part.input.octets + 7) / 8 * 8 + octet / 16];
    return vec4u(codes[start + octet], 0, scales, octet / 8 % 2 * 16);
}

fn decode(stored: vec4u) -> Eight {
    var values = Eight();
    each i in 8 { values[i / 4][i % 4] = levels[(stored.x >> (4 * i)) & 15]; }
    return values * unpack2x16float(stored.z >> stored.w).x;
}
#else
fn prepare_decoding(thread: u32) {}
fn fetch(part: Part, row: u32, octet: u32) -> vec4u { return weights[part.start + row * part.stride + octet]; }
fn decode(stored: vec4u) -> Eight { return unpack8(stored); }
#end

#if QUANTISED
fn decode_to_f16(stored: vec4u) -> vec4u {
    let x = decode(stored);
    return vec4u(pack2x16float(x[0].xy), pack2x16float(x[0].zw), pack2x16float(x[1].xy), pack2x16float(x[1].zw));
}
#else
fn decode_to_f16(stored: vec4u) -> vec4u { return stored; }
#end

// The weights of one input in eight rows. Such a matrix lies [band, input, row of the band].
fn fetch_transposed(part: Part, input: u32, row_octet: u32) -> vec4u {
    const OCTETS = BAND / 8;
    return weights[part.start + row_octet / OCTETS * BAND * part.stride + input * OCTETS + row_octet % OCTETS];
}

#include activation

fn finish(part: Part, token: u32, octet: u32, sums: Eight) {
    if token < token_count() && octet < part.output.octets {
        store(part.output, token, octet, Eight(activate(sums[0], part.activation), activate(sums[1], part.activation)));
    }
}
