//! The recurrence of RWKV-5 and 6: see [`Wkv6`].

use skein_model::engine::{NormKind, Wkv6};

use super::Cpu;
use super::heads::{self, Head};
use super::math::exp;
use super::norm::normalize;

pub(super) fn run(cpu: &mut Cpu, wkv: &Wkv6<'_, Cpu>) {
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
fn scan(head: &mut Head<'_>, wkv: &Wkv6<'_, Cpu>) -> Vec<f32> {
    let size = head.size;
    let [w0, bonus, weight, bias] = [wkv.w0, wkv.bonus, wkv.norm_weight, wkv.norm_bias].map(|all| head.of(all));
    let mut decay: Vec<f32> = w0.iter().map(|w0| exp(-exp(*w0))).collect();
    let mut output = vec![0.; head.tokens.len() * size];

    for (token, y) in head.tokens.clone().zip(output.chunks_mut(size)) {
        let [r, k, v] = [wkv.r, wkv.k, wkv.v].map(|buffer| head.read(buffer, token));
        if let Some(w) = wkv.w.map(|w| head.read(w, token)) {
            for c in 0..size {
                decay[c] = exp(-exp(w0[c] + w[c]));
            }
        }
        let present: f32 = (0..size).map(|c| r[c] * k[c] * bonus[c]).sum();
        head.multiply(r, y);
        head.advance(&decay, [(v, k)]);
        y.iter_mut().zip(v).for_each(|(y, v)| *y += present * v);
        normalize(y, NormKind::Layer, 64e-5, weight, bias);
        if let Some(g) = wkv.g {
            y.iter_mut().zip(head.read(g, token)).for_each(|(y, g)| *y *= g);
        }
    }
    output
}
