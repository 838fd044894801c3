// What the recurrences with a matrix for each head share. The shader that includes this says, in `prepare`, what a
// token does to the state, and does that to one of its rows in `advance`.
//
// A group takes one head of one row of the step. A thread keeps a row of S[value, key] in registers from the first
// token to the last, so the state moves once each way, 2 or 4 bytes a value. It lies [key / 8, value, key % 8], which
// lets neighbouring threads move neighbouring bytes. The work before and after is done for eight tokens at once, and
// there a thread has eight channels of one token.

#include memory

// The vectors that `advance` needs of each token. `values` holds a token's values, and then what it reads of the state.
var<workgroup> terms: array<array<array<vec4f, QUADS>, TERMS>, 8>;
var<workgroup> values: array<f32, 8 * HEAD>;
var<workgroup> parts: array<vec2f, HEAD>;
var<private> state: array<vec4f, QUADS>;
var<private> thread: u32;

struct Prepared { value: Eight, gate: Eight, bonus: f32 }

fn share(term: u32, x: Eight) {
    each h in 2 { terms[thread / OCTETS][term][thread % OCTETS * 2 + h] = x[h]; }
}

// The sum over a token's channels of this head, in each of their threads. The whole group calls this.
fn head_sum(own: vec2f) -> vec2f {
    if OCTETS <= SUBGROUP { return lane_sum(vec4f(own, 0, 0), OCTETS).xy; }
    parts[thread] = own;
    workgroupBarrier();
    var sum = vec2f();
    each i in OCTETS { sum += parts[thread / OCTETS * OCTETS + i]; }
    workgroupBarrier();
    return sum;
}

@compute @workgroup_size(HEAD)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    let row = row_at(group.y);
    if !holds(p.state, row.slot) { return; }
    thread = index;
    const SIZE = 2 - F16_STATE;
    let place = place_in(p.state, row.slot) + (group.x * OCTETS * HEAD + thread) * SIZE;
    each i in OCTETS {
#if F16_STATE
        let loaded = unpack8(states[place + i * HEAD]);
#else
        let loaded = load_state(place + i * HEAD * SIZE);
#end
        each h in 2 { state[2 * i + h] = loaded[h]; }
    }

    let octet = group.x * OCTETS + thread % OCTETS;
    let norm_weight = load_vector(p.norm_weight, octet);
    let norm_bias = load_vector(p.norm_bias, octet);
    for (var done = 0u; done < row.len; done += 8) {
        // Threads beyond the row's end repeat its last token, and store nothing.
        let count = min(row.len - done, 8u);
        let token = row.first + done + min(thread / OCTETS, count - 1);
        let is_real = thread / OCTETS < count;
        let prepared = prepare(token, octet, is_real);
        each c in 8 { values[8 * thread + c] = prepared.value[c / 4][c % 4]; }
        workgroupBarrier();
        for (var t = 0u; t < count; t++) { values[t * HEAD + thread] = advance(t, values[t * HEAD + thread]); }
        workgroupBarrier();

        var y = Eight();
        each c in 8 { y[c / 4][c % 4] = values[8 * thread + c]; }
        let bonus = prepared.value * prepared.bonus;
        if BONUS_IS_NORMED { y += bonus; }
        y -= splat(head_sum(vec2f(sum8(y), 0)).x / f32(HEAD));
        y *= inverseSqrt(head_sum(vec2f(dot8(y, y), 0)).x / f32(HEAD) + 64e-5);
        y = times(y, norm_weight) + norm_bias;
        if !BONUS_IS_NORMED { y += bonus; }
        if is_real { store_activation(p.output, token, octet, times(y, prepared.gate)); }
    }

    each i in OCTETS {
#if F16_STATE
        states[place + i * HEAD] = pack8(Eight(state[2 * i], state[2 * i + 1]));
#else
        store_state(place + i * HEAD * SIZE, Eight(state[2 * i], state[2 * i + 1]));
#end
    }
}
