//! RWKV6Qwen2's recurrence: see [`Gla`].

use skein_model::engine::Gla;

use super::Cpu;
use super::heads::{self, Head};
use super::math::exp;

pub(super) fn run(cpu: &mut Cpu, gla: &Gla<'_, Cpu>) {
    heads::run(
        cpu,
        gla.state,
        gla.head_size,
        gla.output,
        #[inline(always)]
        |head| scan(head, gla),
    );
}

#[inline(always)]
fn scan(head: &mut Head<'_>, gla: &Gla<'_, Cpu>) -> Vec<f32> {
    let size = head.size;
    let heads_per_key = gla.r.width / gla.k.width;
    let [r_bias, k_bias, v_bias] = gla.biases;
    let [w0, r_bias] = [gla.w0, r_bias].map(|all| head.of(all));
    let [k_bias, v_bias] = [k_bias, v_bias].map(|all| head.shared_of(all, heads_per_key));
    let scale = (size as f32).sqrt().recip();
    let [mut query, mut key, mut value, mut decay] = [(); 4].map(|()| vec![0f32; size]);
    let mut output = vec![0.; head.tokens.len() * size];

    for (token, y) in head.tokens.clone().zip(output.chunks_mut(size)) {
        let [r, w, g] = [gla.r, gla.w, gla.g].map(|buffer| head.read(buffer, token));
        let [k, v] = [gla.k, gla.v].map(|buffer| head.read_shared(buffer, token, heads_per_key));
        for c in 0..size {
            // Unlike `min`, `clamp` keeps NaN.
            decay[c] = exp(-exp(w0[c] + w[c]).clamp(0., 5.));
            query[c] = (r[c] + r_bias[c]) * scale;
            key[c] = (k[c] + k_bias[c]) * (1. - decay[c]);
            value[c] = v[c] + v_bias[c];
        }
        head.advance(&decay, [(&value, &key)]);
        head.multiply(&query, y);
        y.iter_mut().zip(g).for_each(|(y, g)| *y *= g);
    }
    output
}
