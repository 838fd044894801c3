// The recurrence of RWKV-5 and 6, as `Wkv6` in skein-model states it:  y = S r;  S = S · diag(decay) + value keyᵀ.

#include heads

struct Parameters {
    r: Rows,
    k: Rows,
    v: Rows,
    w: Rows,
    g: Rows,
    output: Rows,
    state: Bank,
    w0: u32,
    bonus: u32,
    norm_weight: u32,
    norm_bias: u32,
}

const BONUS_IS_NORMED = true;
const R = 0u;
const KEY = 1u;
const DECAY = 2u;
const TERMS = 3u;

fn prepare(token: u32, octet: u32, is_real: bool) -> Prepared {
    let r = load_activation(p.r, token, octet);
    let k = load_activation(p.k, token, octet);
    let v = load_activation(p.v, token, octet);
    let bonus = load_vector(p.bonus, octet);
    var w = load_vector(p.w0, octet);
    var gate = splat(1);
    if p.w.octets > 0 { w += load_activation(p.w, token, octet); }
    if p.g.octets > 0 { gate = load_activation(p.g, token, octet); }
    share(R, r);
    share(KEY, k);
    share(DECAY, exp8(exp8(w) * -1));
    return Prepared(v, gate, head_sum(vec2f(dot8(times(r, k), bonus), 0)).x);
}

fn advance(t: u32, value: f32) -> f32 {
    var y = vec4f();
    each q in QUADS {
        y += state[q] * term_at(t, R, q);
        state[q] = state[q] * term_at(t, DECAY, q) + value * term_at(t, KEY, q);
    }
    return key_sum(y);
}
