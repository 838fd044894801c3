//! RWKV-7's recurrence, one task for each head of each row: see [`Wkv7`].

use std::ops::Range;

use rayon::prelude::*;
use skein_model::engine::{Buffer, NormKind, Wkv7};

use super::dot::dot;
use super::matmul::sigmoid;
use super::norm::normalize;
use super::{Cpu, items_per_task};

pub(super) fn run(cpu: &mut Cpu, wkv: &Wkv7<'_, Cpu>) {
    let (width, size) = (wkv.r.width, wkv.head_size);
    if wkv.value_residual.is_none() {
        cpu.buffers[wkv.v_first.id] = cpu.read(wkv.v).to_vec();
    }
    let mut output = cpu.take(wkv.output);
    let mut states: Vec<_> = cpu.rows.iter().map(|row| cpu.slots[row.slot as usize].take(wkv.state)).collect();

    let mut heads = Vec::new();
    let mut end = 0;
    for (row, state) in cpu.rows.iter().zip(&mut states) {
        let tokens = end..end + row.len as usize;
        end = tokens.end;
        for (state, first) in state.chunks_mut(size * size).zip((0..).step_by(size)) {
            heads.push(Head { state, tokens: tokens.clone(), channels: first..first + size });
        }
    }
    let work = 8 * size * size * cpu.tokens.len() / cpu.rows.len();
    let results: Vec<_> =
        heads.par_iter_mut().with_min_len(items_per_task(work)).map(|head| head.scan(cpu, wkv)).collect();
    for (head, result) in heads.iter().zip(results) {
        for (token, y) in head.tokens.clone().zip(result.chunks(size)) {
            output[token * width..][head.channels.clone()].copy_from_slice(y);
        }
    }

    cpu.buffers[wkv.output.id] = output;
    for (row, state) in cpu.rows.iter().zip(states) {
        cpu.slots[row.slot as usize].put(wkv.state, state);
    }
}

struct Head<'a> {
    state: &'a mut [f32],
    tokens: Range<usize>,
    channels: Range<usize>,
}

impl Head<'_> {
    /// Advances the state, and gives the output of each token.
    fn scan(&mut self, cpu: &Cpu, wkv: &Wkv7<'_, Cpu>) -> Vec<f32> {
        let size = wkv.head_size;
        let [w0, a0, k_k, k_a, r_k, weight, bias] =
            [wkv.w0, wkv.a0, wkv.k_k, wkv.k_a, wkv.r_k, wkv.norm_weight, wkv.norm_bias]
                .map(|all| &all[self.channels.clone()]);
        let [mut decay, mut kappa, mut removal, mut key, mut value] = [(); 5].map(|()| vec![0f32; size]);
        let mut output = vec![0.; self.tokens.len() * size];

        for (token, y) in self.tokens.clone().zip(output.chunks_mut(size)) {
            let read = |buffer: Buffer| &cpu.read(buffer)[token * buffer.width..][self.channels.clone()];
            let [r, k, v, w, a, g, v_first] = [wkv.r, wkv.k, wkv.v, wkv.w, wkv.a, wkv.g, wkv.v_first].map(read);

            (0..size).for_each(|c| kappa[c] = k[c] * k_k[c]);
            let length = dot(&kappa, &kappa).sqrt().max(1e-12);
            let mut bonus = 0.;
            for c in 0..size {
                let rate = sigmoid(a0[c] + a[c]);
                decay[c] = (-(-0.5f32).exp() * sigmoid(w0[c] + w[c])).exp();
                kappa[c] /= length;
                removal[c] = kappa[c] * rate;
                key[c] = k[c] * (1. + (rate - 1.) * k_a[c]);
                bonus += r[c] * key[c] * r_k[c];
            }
            value.copy_from_slice(v);
            if let Some((v0, gate)) = wkv.value_residual {
                let (v0, gate) = (&v0[self.channels.clone()], read(gate));
                (0..size).for_each(|c| value[c] += (v_first[c] - v[c]) * sigmoid(v0[c] + gate[c]));
            }

            for ((row, y), value) in self.state.chunks_mut(size).zip(&mut *y).zip(&value) {
                let removed = dot(row, &kappa);
                for (((s, decay), removal), key) in row.iter_mut().zip(&decay).zip(&removal).zip(&key) {
                    *s = *s * decay - removed * removal + value * key;
                }
                *y = dot(row, r);
            }
            normalize(y, NormKind::Layer, 64e-5, weight, bias);
            (0..size).for_each(|c| y[c] = (y[c] + bonus * value[c]) * g[c]);
        }
        output
    }
}
