// RWKV6Qwen2's recurrence, as `Gla` in skein-model states it:  S = S · diag(decay) + value keyᵀ;  y = S r.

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
    r_bias: u32,
    k_bias: u32,
    v_bias: u32,
}

const R = 0u;
const KEY = 1u;
const DECAY = 2u;
const TERMS = 3u;

// The decay is never below exp(-5).
fn decay_of(w: vec4f) -> vec4f { return select(exp(-min(exp(w), vec4f(5))), w, is_nan(w)); }

fn prepare(token: u32, octet: u32, is_real: bool) -> Prepared {
    let heads_per_key = p.r.octets / p.k.octets;
    let key_octet = octet / OCTETS / heads_per_key * OCTETS + octet % OCTETS;
    let r = load_activation(p.r, token, octet) + load_vector(p.r_bias, octet);
    let k = load_activation(p.k, token, key_octet) + load_vector(p.k_bias, key_octet);
    let v = load_activation(p.v, token, key_octet) + load_vector(p.v_bias, key_octet);
    let w = load_activation(p.w, token, octet) + load_vector(p.w0, octet);
    let gate = load_activation(p.g, token, octet);
    let decay = Eight(decay_of(w[0]), decay_of(w[1]));
    share(R, r * inverseSqrt(f32(HEAD)));
    share(KEY, times(k, splat(1) - decay));
    share(DECAY, decay);
    return Prepared(v, gate, 0);
}

fn advance(t: u32, value: f32) -> f32 {
    var y = vec4f();
    each q in QUADS {
        state[q] = state[q] * term_at(t, DECAY, q) + value * term_at(t, KEY, q);
        y += state[q] * term_at(t, R, q);
    }
    return key_sum(y);
}
