use bytemuck::{Pod, Zeroable};
use skein_model::engine::{Norm, NormKind, NormOutput, Per};
use skein_model::{Result, Switches};

use super::MAX_MIXES;
use crate::Wgpu;
use crate::recorder::Bound;
use crate::scratch::Rows;
use crate::slots::Bank;
use crate::tuning::NORM_THREADS;
use crate::wgsl::Shader;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Parameters {
    x: Rows,
    delta: Rows,
    sum: Rows,
    shift: Bank,
    weight: u32,
    bias: u32,
    is_rms: u32,
    is_per_logit_row: u32,
    first_logit_row: u32,
    mixes: [Mix; MAX_MIXES],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Mix {
    output: Rows,
    vector: u32,
}

pub(crate) fn norm(wgpu: &mut Wgpu, norm: &Norm<'_, Wgpu>) -> Result<()> {
    let mut parameters = Parameters {
        x: wgpu.scratch.rows(norm.x),
        delta: wgpu.scratch.rows(norm.delta),
        sum: wgpu.scratch.rows(norm.sum),
        weight: *norm.weight,
        bias: *norm.bias,
        is_rms: (norm.kind == NormKind::Rms).into(),
        ..Zeroable::zeroed()
    };
    let octets = norm.x.width / 8;
    let threads = wgpu.gpu.features.threads(octets, NORM_THREADS);
    let shader = Shader::new("norm").with([("THREADS", threads), ("OCTETS", octets.div_ceil(threads))]);
    let has_own_epsilon = norm.epsilon != Switches::RWKV.norm_epsilon;
    let shader = shader.with(has_own_epsilon.then_some(("EPSILON_BITS", norm.epsilon.to_bits() as usize)));
    let shader = |mixes| shader.with([("MIXES", mixes), ("MAX_MIXES", MAX_MIXES)]);
    let weights = Some(&wgpu.weights.vectors);

    match norm.output {
        NormOutput::Plain(output) => {
            parameters.mixes[0].output = wgpu.scratch.rows(output);
            if output.per == Per::LogitRow {
                parameters.is_per_logit_row = 1;
                parameters.first_logit_row = wgpu.tables.head_window.start as u32;
            }
            let grid = [wgpu.tables.count(output.per), 1, 1];
            wgpu.recorder.dispatch(&shader(0), &parameters, Bound { weights, states: None }, grid)
        }
        NormOutput::Mixed { shift, mixes } => {
            for (mix, &(vector, output)) in parameters.mixes.iter_mut().zip(mixes) {
                *mix = Mix { output: wgpu.scratch.rows(output), vector };
            }
            let (shader, grid) = (shader(mixes.len()), [wgpu.tables.tokens, 1, 1]);
            wgpu.slots.field(shift).try_for_each(|(states, bank)| {
                parameters.shift = bank;
                wgpu.recorder.dispatch(&shader, &parameters, Bound { weights, states: Some(states) }, grid)
            })
        }
    }
}
