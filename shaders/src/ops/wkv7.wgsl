// RWKV-7's recurrence, as `Wkv7` in skein-model states it:
//
//   S = S · diag(decay) - (S κ) removalᵀ + value keyᵀ;  y = S r

#include heads

struct Parameters {
    r: Rows,
    k: Rows,
    v: Rows,
    w: Rows,
    a: Rows,
    g: Rows,
    v_first: Rows,
    v_gate: Rows,
    output: Rows,
    state: Bank,
    w0: u32,
    a0: u32,
    v0: u32,
    k_k: u32,
    k_a: u32,
    r_k: u32,
    norm_weight: u32,
    norm_bias: u32,
}

const BONUS_IS_NORMED = false;
const R = 0u;
const KEY = 1u;
const DECAY = 2u;
const KAPPA = 3u;
const REMOVAL = 4u;
const TERMS = 5u;

fn prepare(token: u32, octet: u32, is_real: bool) -> Prepared {
#if F32_KEYS
    let r = load_f32(p.r, token, octet);
    let k = load_f32(p.k, token, octet);
#else
    let r = load_activation(p.r, token, octet);
    let k = load_activation(p.k, token, octet);
#end
    var v = load_activation(p.v, token, octet);
#if NO_GATE
    let gate = splat(1);
#else
    let gate = load_activation(p.g, token, octet);
#end
    let rate = sigmoid(load_vector(p.a0, octet) + load_activation(p.a, token, octet));
    let decay = exp8(sigmoid(load_vector(p.w0, octet) + load_activation(p.w, token, octet)) * -0.60653066);
    let key = times(k, splat(1) + times(rate - splat(1), load_vector(p.k_a, octet)));
    var kappa = times(k, load_vector(p.k_k, octet));
    let bonus = dot8(times(r, key), load_vector(p.r_k, octet));
    if p.v_gate.octets > 0 {
        let first_share = sigmoid(load_vector(p.v0, octet) + load_activation(p.v_gate, token, octet));
        v += times(load_activation(p.v_first, token, octet) - v, first_share);
    } else if is_real {
        store_activation(p.v_first, token, octet, v);
    }

    let sums = head_sum(vec2f(dot8(kappa, kappa), bonus));
    kappa *= inverseSqrt(max(sums.x, 1e-24));
    share(R, r);
    share(KEY, key);
    share(DECAY, decay);
    share(KAPPA, kappa);
    share(REMOVAL, times(kappa, rate));
    return Prepared(v, gate, sums.y);
}

fn advance(t: u32, value: f32) -> f32 {
    var along = vec4f();
    each q in QUADS { along += state[q] * term_at(t, KAPPA, q); }
    let removed = key_sum(along);
    var y = vec4f();
    each q in QUADS {
        state[q] = state[q] * term_at(t, DECAY, q) + value * term_at(t, KEY, q) - removed * term_at(t, REMOVAL, q);
        y += state[q] * term_at(t, R, q);
    }
    return key_sum(y);
}
