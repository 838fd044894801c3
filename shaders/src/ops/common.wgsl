// What every shader begins with. Values move eight at a time, an octet, which is 16 bytes of f16.

#if F16
enable f16;
#end
#if MATRIX
enable wgpu_cooperative_matrix;
#end

alias Eight = mat2x4f;

struct Token { id: u32, slot: u32, offset: u32, row_len: u32 }
// `argument` is a score's target, or the entry of the tables at which a sample's mask begins, or 0.
struct LogitRow { token: u32, slot: u32, output: u32, top_logprobs: u32, argument: u32 }
struct Row { first: u32, slot: u32, len: u32 }

// A scratch buffer of `octets` a row. One that is absent has none. Places count 16 bytes. A matmul may leave
// several partial sums in it, each with a row for every token of the step.
struct Rows { start: u32, stride: u32, octets: u32, is_f32: u32, partial_sums: u32 }

// One field of the slots whose state is bound.
struct Bank { start: u32, stride: u32, first_slot: u32, slots: u32 }

// Not a uniform, since lavapipe compiles a shader again for each new value of one.
@group(0) @binding(0) var<storage> p: Parameters;
@group(0) @binding(1) var<storage> tables: array<vec4u>;

fn token_at(index: u32) -> Token {
    let entry = tables[3 * index + 1];
    return Token(entry.x, entry.y, entry.z, entry.w);
}

fn logit_row_at(index: u32) -> LogitRow {
    let entry = tables[3 * index + 2];
    return LogitRow(entry.x, entry.y, entry.z & 0xffff, entry.z >> 16, entry.w);
}

fn row_at(index: u32) -> Row {
    let entry = tables[3 * index + 3];
    return Row(entry.x, entry.y, entry.z);
}

fn holds(bank: Bank, slot: u32) -> bool { return slot - bank.first_slot < bank.slots; }
fn place_in(bank: Bank, slot: u32) -> u32 { return bank.start + (slot - bank.first_slot) * bank.stride; }

fn splat(x: f32) -> Eight { return Eight(vec4f(x), vec4f(x)); }
fn times(a: Eight, b: Eight) -> Eight { return Eight(a[0] * b[0], a[1] * b[1]); }
fn dot8(a: Eight, b: Eight) -> f32 { return dot(a[0], b[0]) + dot(a[1], b[1]); }
fn sum8(x: Eight) -> f32 { return dot(x[0] + x[1], vec4f(1)); }
fn exp8(x: Eight) -> Eight { return Eight(exp(x[0]), exp(x[1])); }
fn sigmoid(x: Eight) -> Eight { return Eight(1 / (1 + exp(-x[0])), 1 / (1 + exp(-x[1]))); }

// A compiler may assume that no float is NaN, so all that concerns NaN works on bits.
const NAN_BITS = 0x7fc00000u;
fn is_nan(x: vec4f) -> vec4<bool> { return (bitcast<vec4u>(x) & vec4u(0x7fffffff)) > vec4u(0x7f800000); }

fn from_bits(low: vec4u, high: vec4u) -> Eight { return Eight(bitcast<vec4f>(low), bitcast<vec4f>(high)); }
fn unpack4(bits: vec2u) -> vec4f { return vec4f(unpack2x16float(bits.x), unpack2x16float(bits.y)); }
fn unpack8(bits: vec4u) -> Eight { return Eight(unpack4(bits.xy), unpack4(bits.zw)); }

// Saturates, and keeps NaN. It rounds to the nearest by itself: some drivers truncate, which would make a state decay.
fn pack4(x: vec4f) -> vec2u {
    let bits = bitcast<vec4u>(clamp(x, vec4f(-65504), vec4f(65504)));
    let nearest = (bits + 0xfff + ((bits >> vec4u(13)) & vec4u(1))) & vec4u(0xffffe000);
    let rounded = bitcast<vec4f>(select(nearest, bitcast<vec4u>(x), is_nan(x)));
    return vec2u(pack2x16float(rounded.xy), pack2x16float(rounded.zw));
}

fn pack8(x: Eight) -> vec4u { return vec4u(pack4(x[0]), pack4(x[1])); }

// The sum over each run of `lanes` threads, a power of two of at most SUBGROUP. Without subgroups, that is 1.
fn lane_sum(own: vec4f, lanes: u32) -> vec4f {
    var sum = own;
#if SUBGROUP_BITS
    each bit in SUBGROUP_BITS {
        if (1u << bit) < lanes { sum += subgroupShuffleXor(sum, 1u << bit); }
    }
#end
    return sum;
}
