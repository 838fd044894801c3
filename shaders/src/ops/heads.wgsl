// What the recurrences with a matrix for each head share. The shader that includes this says, in `prepare`, what a
// token does to the state, and does that to a thread's share of it in `advance`.
//
// A group takes one head of one row of the step, and keeps S[value, key] in registers from the first token to the last.
// So the state moves once each way, 2 or 4 bytes a value. It lies [key / 8, value, key % 8], which lets neighbouring
// threads move neighbouring bytes. LANES threads share the keys of each value.
//
// The work before and after is done for CHUNK tokens at once, and there a thread has eight channels of one token. With
// a CHUNK of 1 the shader takes the rows of one token, and otherwise the longer ones.

#include memory

const OCTETS = HEAD / 8;
const THREADS = HEAD * LANES;
const CHUNK_THREADS = CHUNK * OCTETS;

// The vectors that `advance` needs of each token. `values` holds a token's values, and then what it reads of the state.
var<workgroup> terms: array<array<array<vec4f, 2 * OCTETS>, TERMS>, CHUNK>;
var<workgroup> values: array<f32, CHUNK * HEAD>;
var<workgroup> parts: array<vec2f, THREADS>;
// A thread has every LANES-th octet of keys.
var<private> state: array<vec4f, QUADS>;
var<private> thread: u32;

struct Prepared { value: Eight, gate: Eight, bonus: f32 }

// Neighbouring lanes find their quads side by side, in different banks.
fn share(term: u32, x: Eight) {
    if thread >= CHUNK_THREADS { return; }
    let octet = thread % OCTETS;
    each h in 2 { terms[thread / OCTETS][term][(octet / LANES * 2 + h) * LANES + octet % LANES] = x[h]; }
}

// The four keys of a token's term that belong to that quad of this thread's state.
fn term_at(t: u32, term: u32, quad: u32) -> vec4f { return terms[t][term][quad * LANES + thread % LANES]; }

// The sum over all the keys of this thread's value.
fn key_sum(own: vec4f) -> f32 { return lane_sum(vec4f(dot(own, vec4f(1)), 0, 0, 0), LANES).x; }

// The sum over a token's channels of this head, in each of their threads. The whole group calls this.
fn head_sum(own: vec2f) -> vec2f {
#if SUBGROUP_HOLDS_HEAD
    return lane_sum(vec4f(own, 0, 0), OCTETS).xy;
#else
    parts[thread] = own;
    workgroupBarrier();
    var sum = vec2f();
    for (var i = 0u; i < OCTETS; i++) { sum += parts[thread / OCTETS * OCTETS + i]; }
    workgroupBarrier();
    return sum;
#end
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    let row = row_at(group.y);
    if !holds(p.state, row.slot) || (row.len == 1) != (CHUNK == 1) { return; }
    thread = index;
    const SIZE = 2 - F16_STATE;
    let value = thread / LANES;
    let place = place_in(p.state, row.slot) + ((group.x * OCTETS + thread % LANES) * HEAD + value) * SIZE;
    each i in OWN_OCTETS {
#if F16_STATE
        let loaded = unpack8(states[place + i * LANES * HEAD]);
#else
        let loaded = load_state(place + i * LANES * HEAD * SIZE);
#end
        each h in 2 { state[2 * i + h] = loaded[h]; }
    }

    let octet = group.x * OCTETS + thread % OCTETS;
#if NO_HEAD_NORM
#else
    let norm_weight = load_vector(p.norm_weight, octet);
    let norm_bias = load_vector(p.norm_bias, octet);
#end
    // A length that the compiler knows leaves it no loop, and so fewer registers to keep.
    let len = select(row.len, 1, CHUNK == 1);
    for (var done = 0u; done < len; done += CHUNK) {
        // Threads beyond the row's end repeat its last token, and store nothing.
        let count = min(len - done, CHUNK);
        let token = row.first + done + min(thread / OCTETS, count - 1);
        let is_real = thread / OCTETS < count;
        let prepared = prepare(token, octet, is_real);
        if thread < CHUNK_THREADS {
            each c in 8 { values[8 * thread + c] = prepared.value[c / 4][c % 4]; }
        }
        workgroupBarrier();
        for (var t = 0u; t < count; t++) {
            // The lanes meet in `advance`, so all have read their value before the first replaces it.
            let read = advance(t, values[t * HEAD + value]);
            if thread % LANES == 0 { values[t * HEAD + value] = read; }
        }
        workgroupBarrier();

        var y = Eight();
        each c in 8 { y[c / 4][c % 4] = values[8 * (thread % CHUNK_THREADS) + c]; }
        let bonus = prepared.value * prepared.bonus;
#if NO_HEAD_NORM
        y += bonus;
#else
        if BONUS_IS_NORMED { y += bonus; }
        y -= splat(head_sum(vec2f(sum8(y), 0)).x / f32(HEAD));
        y *= inverseSqrt(head_sum(vec2f(dot8(y, y), 0)).x / f32(HEAD) + 64e-5);
        y = times(y, norm_weight) + norm_bias;
        if !BONUS_IS_NORMED { y += bonus; }
#end
        if is_real { store_activation(p.output, token, octet, times(y, prepared.gate)); }
    }

    each i in OWN_OCTETS {
        let stored = Eight(state[2 * i], state[2 * i + 1]);
#if F16_STATE
        states[place + i * LANES * HEAD] = pack8(stored);
#else
        store_state(place + i * LANES * HEAD * SIZE, stored);
#end
    }
}
