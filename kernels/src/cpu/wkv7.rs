//! RWKV-7's recurrence: see [`Wkv7`].

use skein_model::engine::{NormKind, Wkv7};

use super::Cpu;
use super::heads::{self, Head};
use super::math::{dot, exp, sigmoid, sum};
use super::norm::normalize;

pub(super) fn run(cpu: &mut Cpu, wkv: &Wkv7<'_, Cpu>) {
    if wkv.value_residual.is_none() {
        cpu.buffers[wkv.v_first.id] = cpu.read(wkv.v).to_vec();
    }
    heads::run(
        cpu,
        wkv.state,
        wkv.head_size,
        wkv.output,
        #[inline(always)]
        |head| scan(head, wkv),
    );
}

#[inline(always)]
fn scan(head: &mut Head<'_>, wkv: &Wkv7<'_, Cpu>) -> Vec<f32> {
    let size = head.size;
    let [w0, a0, k_k, k_a, r_k] = [wkv.w0, wkv.a0, wkv.k_k, wkv.k_a, wkv.r_k].map(|all| head.of(all));
    let norm = wkv.norm.map(|[weight, bias]| (head.of(weight), head.of(bias)));
    let [mut decay, mut kappa, mut removal, mut key, mut value, mut bonus] = [(); 6].map(|()| vec![0f32; size]);
    let mut output = vec![0.; head.tokens.len() * size];

    for (token, y) in head.tokens.clone().zip(output.chunks_mut(size)) {
        let read = |buffer| head.read(buffer, token);
        let [r, k, v, w, a, v_first] = [wkv.r, wkv.k, wkv.v, wkv.w, wkv.a, wkv.v_first].map(read);
        let g = wkv.g.map(read);

        for c in 0..size {
            kappa[c] = k[c] * k_k[c];
        }
        let length = dot(&kappa, &kappa).sqrt().max(1e-12);
        for c in 0..size {
            let rate = sigmoid(a0[c] + a[c]);
            decay[c] = exp(-(-0.5f32).exp() * sigmoid(w0[c] + w[c]));
            kappa[c] /= length;
            removal[c] = -kappa[c] * rate;
            key[c] = k[c] * (1. + (rate - 1.) * k_a[c]);
            bonus[c] = r[c] * key[c] * r_k[c];
        }
        let bonus = sum(&bonus);
        value.copy_from_slice(v);
        if let Some((v0, gate)) = wkv.value_residual {
            let (v0, gate) = (head.of(v0), read(gate));
            for c in 0..size {
                value[c] += (v_first[c] - v[c]) * sigmoid(v0[c] + gate[c]);
            }
        }

        head.multiply(&kappa, y);
        head.advance(&decay, [(y, &removal), (&value, &key)]);
        head.multiply(r, y);
        if let Some((weight, bias)) = norm {
            normalize(y, NormKind::Layer, 64e-5, weight, bias);
        }
        y.iter_mut().zip(&value).for_each(|(y, value)| *y += bonus * value);
        if let Some(g) = g {
            y.iter_mut().zip(g).for_each(|(y, g)| *y *= g);
        }
    }
    output
}
