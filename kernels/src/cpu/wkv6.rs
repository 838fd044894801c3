//! The recurrence of RWKV-5 and 6: see [`Wkv6`].

use skein_model::engine::{NormKind, Wkv6};

use super::Cpu;
use super::heads::{self, Head};
use super::math::{dot, exp};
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
    let size = wkv.head_size;
    let [w0, bonus, weight, bias] =
        [wkv.w0, wkv.bonus, wkv.norm_weight, wkv.norm_bias].map(|all| &all[head.channels.clone()]);
    let mut decay: Vec<f32> = w0.iter().map(|w0| exp(-exp(*w0))).collect();
    let mut output = vec![0.; head.tokens.len() * size];

    for (token, y) in head.tokens.clone().zip(output.chunks_mut(size)) {
        let [r, k, v] = [wkv.r, wkv.k, wkv.v].map(|buffer| head.read(buffer, token));
        if let Some(w) = wkv.w.map(|w| head.read(w, token)) {
            (0..size).for_each(|c| decay[c] = exp(-exp(w0[c] + w[c])));
        }
        let present: f32 = (0..size).map(|c| r[c] * k[c] * bonus[c]).sum();
        for ((row, y), v) in head.state.chunks_mut(size).zip(&mut *y).zip(v) {
            *y = dot(row, r) + present * v;
            row.iter_mut().zip(&decay).zip(k).for_each(|((s, decay), k)| *s = *s * decay + v * k);
        }
        normalize(y, NormKind::Layer, 64e-5, weight, bias);
        if let Some(g) = wkv.g {
            y.iter_mut().zip(head.read(g, token)).for_each(|(y, g)| *y *= g);
        }
    }
    output
}
