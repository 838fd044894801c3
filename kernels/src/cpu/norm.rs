//! Residual add, norm and token shift: see [`Norm`].

use skein_model::engine::{Field, Norm, NormKind, NormOutput, Per};

use super::Cpu;
use super::math::{dot, sum};

pub(super) fn run(cpu: &mut Cpu, norm: &Norm<'_, Cpu>) {
    let width = norm.x.width;
    let mut normal = norm.delta.map_or_else(|| cpu.read(norm.x).to_vec(), |delta| cpu.sum(norm.x, delta));
    if let Some(sum) = norm.sum {
        cpu.buffers[sum.id].clone_from(&normal);
    }
    for row in normal.chunks_mut(width) {
        normalize(row, norm.kind, 1e-5, norm.weight, norm.bias);
    }

    match norm.output {
        NormOutput::Plain(output) if output.per == Per::LogitRow => {
            let rows = cpu.logit_rows.iter().flat_map(|logit_row| &normal[logit_row.token as usize * width..][..width]);
            cpu.buffers[output.id] = rows.copied().collect();
        }
        NormOutput::Plain(output) => cpu.buffers[output.id] = normal,
        NormOutput::Mixed { shift, mixes } => {
            let before = shifted(cpu, shift, &normal);
            for (mix, output) in mixes {
                let values = &mut cpu.buffers[output.id];
                values.clear();
                for (normal, before) in normal.chunks(width).zip(before.chunks(width)) {
                    values.extend(normal.iter().zip(before).zip(mix).map(|((x, before), mix)| x + (before - x) * mix));
                }
            }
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

/// Each token's predecessor. A row's first comes from its slot, which gets the row's last token in exchange.
fn shifted(cpu: &mut Cpu, shift: Field, mut normal: &[f32]) -> Vec<f32> {
    let mut before = Vec::with_capacity(normal.len() + shift.len);
    for row in &cpu.rows {
        let (tokens, rest) = normal.split_at(row.len as usize * shift.len);
        let slot = &mut cpu.slots[row.slot as usize];
        before.extend(slot.take(shift));
        before.extend_from_slice(tokens);
        slot.put(shift, before.split_off(before.len() - shift.len));
        normal = rest;
    }
    before
}
