// sum = x + delta;  normal = norm(sum) · weight + bias;  output[i] = normal + (before - normal) · mix[i]
//
// `norm` is LayerNorm or RMS, and `before` is the previous token's `normal`. Without mixes the output is `normal`, cast
// to its type. For each channel of a token this reads 8 bytes, twice, and writes 4 and an activation for each output.
//
// A group takes one token, and normalises a second beside it: the one before, or else the row's last. So the group that
// reads a slot's shift also replaces it, and no other can be too early.

#include memory

struct Mix { output: Rows, vector: u32 }

struct Parameters {
    x: Rows,
    delta: Rows,
    sum: Rows,
    shift: Bank,
    weight: u32,
    bias: u32,
    is_rms: u32,
    is_per_logit_row: u32,
    first_logit_row: u32,
    mixes: array<Mix, MAX_MIXES>,
}

const PARTS = THREADS / SUBGROUP;
const RUN = min(PARTS, 16u);
var<workgroup> parts: array<vec2f, 2 * PARTS>;

// The sum over the group, in every thread. Two calls in a row must take different turns, 0 and 1.
fn group_sum(own: vec2f, thread: u32, turn: u32) -> vec2f {
    let first = turn * PARTS;
    let part = lane_sum(vec4f(own, 0, 0), SUBGROUP).xy;
    if thread % SUBGROUP == 0 { parts[first + thread / SUBGROUP] = part; }
    workgroupBarrier();
    if PARTS > RUN {
        if thread < RUN {
            for (var i = thread + RUN; i < PARTS; i += RUN) { parts[first + thread] += parts[first + i]; }
        }
        workgroupBarrier();
    }
    var sum = vec2f();
    for (var i = 0u; i < RUN; i++) { sum += parts[first + i]; }
    return sum;
}

fn residual(token: u32, octet: u32) -> Eight {
    var sum = load_f32(p.x, token, octet);
    if p.delta.octets > 0 { sum += load_total(p.delta, token, octet); }
    return sum;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    var index = group.x;
    if MIXES == 0 && p.is_per_logit_row == 1 { index = logit_row_at(p.first_logit_row + group.x).token; }
    let token = token_at(index);
    if MIXES > 0 && !holds(p.shift, token.slot) { return; }
    let is_first = token.offset == 0;
    let shift = place_in(p.shift, token.slot);

    // Weights are loaded first, so that they arrive while the sums are made.
    var weight: array<Eight, OCTETS>;
    var bias: array<Eight, OCTETS>;
    var mixes: array<array<Eight, MAX_MIXES>, OCTETS>;
    var shifted: array<Eight, OCTETS>;
    each i in OCTETS {
        let octet = min(thread + i * THREADS, p.x.octets - 1);
        weight[i] = load_vector(p.weight, octet);
        bias[i] = load_vector(p.bias, octet);
        each m in MIXES { mixes[i][m] = load_vector(p.mixes[m].vector, octet); }
        if MIXES > 0 && is_first { shifted[i] = load_state(shift + 2 * octet); }
    }

    var own: array<Eight, OCTETS>;
    var other: array<Eight, OCTETS>;
    var totals = vec2f();
    each i in OCTETS {
        let octet = thread + i * THREADS;
        if octet < p.x.octets {
            own[i] = residual(index, octet);
            other[i] = own[i];
            if MIXES > 0 && token.row_len > 1 {
                other[i] = residual(index - 1 + select(0, token.row_len, is_first), octet);
            }
            if p.sum.octets > 0 { store_f32(p.sum, index, octet, own[i]); }
            totals += vec2f(sum8(own[i]), sum8(other[i]));
        }
    }
    let share = 1 / f32(8 * p.x.octets);
    let means = group_sum(select(totals, vec2f(), p.is_rms == 1), thread, 0) * share;
    var squares = vec2f();
    each i in OCTETS {
        if thread + i * THREADS < p.x.octets {
            own[i] -= splat(means.x);
            other[i] -= splat(means.y);
            squares += vec2f(dot8(own[i], own[i]), dot8(other[i], other[i]));
        }
    }
#if EPSILON_BITS
    let scales = inverseSqrt(group_sum(squares, thread, 1) * share + bitcast<f32>(EPSILON_BITS));
#else
    let scales = inverseSqrt(group_sum(squares, thread, 1) * share + 1e-5);
#end

    each i in OCTETS {
        let octet = thread + i * THREADS;
        if octet < p.x.octets {
            let normal = times(own[i] * scales.x, weight[i]) + bias[i];
            var before = times(other[i] * scales.y, weight[i]) + bias[i];
            if MIXES == 0 {
                store(p.mixes[0].output, group.x, octet, normal);
            } else if is_first {
                store_state(shift + 2 * octet, before);
                before = shifted[i];
            }
            each m in MIXES {
                store_activation(p.mixes[m].output, index, octet, normal + times(before - normal, mixes[i][m]));
            }
        }
    }
}
