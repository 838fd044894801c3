//! Residual add, norm and token shift, shared among threads by tokens: see [`Norm`].

use std::mem;

use skein_model::engine::{Buffer, Field, Norm, NormKind, NormOutput, Per};

use super::math::{dot, sum};
use super::{Cpu, fill_rows};

pub(super) fn run(cpu: &mut Cpu, norm: &Norm<'_, Cpu>) {
    let width = norm.x.width;
    if let Some(sum) = norm.sum {
        let mut values = cpu.take(sum);
        fill_rows(&mut values, width, |token, row| add_up(cpu, norm, token, row));
        cpu.buffers[sum.id] = values;
    }
    let normalize_token = |cpu: &Cpu, token: usize, row: &mut [f32]| {
        add_up(cpu, norm, token, row);
        cpu.simd.vectorise(
            #[inline(always)]
            || normalize(row, norm.kind, norm.epsilon, norm.weight, norm.bias),
        );
    };

    match norm.output {
        NormOutput::Plain(output) => {
            let mut values = cpu.take(output);
            fill_rows(&mut values, width, |index, row| {
                let token = if output.per == Per::Token { index } else { cpu.logit_rows[index].token as usize };
                normalize_token(cpu, token, row);
            });
            cpu.buffers[output.id] = values;
        }
        NormOutput::Mixed { shift, mixes } => {
            let mut normal = mem::take(&mut cpu.normal);
            normal.resize(cpu.tokens.len() * width, 0.);
            fill_rows(&mut normal, width, |token, row| normalize_token(cpu, token, row));
            mix(cpu, shift, mixes, &normal);
            cpu.normal = normal;
        }
    }
}

#[inline(always)]
pub(super) fn normalize(values: &mut [f32], kind: NormKind, epsilon: f32, weight: &[f32], bias: &[f32]) {
    let count = values.len() as f32;
    if kind == NormKind::Layer {
        let mean = sum(values) / count;
        values.iter_mut().for_each(|value| *value -= mean);
    }
    let scale = (dot(values, values) / count + epsilon).sqrt().recip();
    for ((value, weight), bias) in values.iter_mut().zip(weight).zip(bias) {
        *value = *value * scale * weight + bias;
    }
}

/// `row = x + delta`, for one token.
fn add_up(cpu: &Cpu, norm: &Norm<'_, Cpu>, token: usize, row: &mut [f32]) {
    let start = token * row.len();
    row.copy_from_slice(&cpu.read(norm.x)[start..][..row.len()]);
    if let Some(delta) = norm.delta {
        for (value, delta) in row.iter_mut().zip(&cpu.read(delta)[start..]) {
            *value += delta;
        }
    }
}

fn mix(cpu: &mut Cpu, shift: Field, mixes: &[(Vec<f32>, Buffer)], normal: &[f32]) {
    let width = shift.len;
    // A row's first token follows the one in its slot, which gets the row's last token in exchange.
    let mut stored = vec![None; cpu.tokens.len()];
    let mut end = 0;
    for row in &cpu.rows {
        let slot = &mut cpu.slots[row.slot as usize];
        stored[end] = Some(slot.take(shift));
        end += row.len as usize;
        slot.put(shift, normal[(end - 1) * width..][..width].to_vec());
    }

    for (shares, output) in mixes {
        let mut values = cpu.take(*output);
        fill_rows(&mut values, width, |token, row| {
            let before = match &stored[token] {
                Some(before) => before,
                None => &normal[(token - 1) * width..],
            };
            let now = &normal[token * width..];
            for (((value, now), before), share) in row.iter_mut().zip(now).zip(before).zip(shares) {
                *value = now + (before - now) * share;
            }
        });
        cpu.buffers[output.id] = values;
    }
}
