//! The recurrences. Those with heads are compiled twice: for rows of one token, and for longer ones.

use bytemuck::{Pod, Zeroable};
use skein_model::engine::{Field, Gla, Precision, Wkv4, Wkv6, Wkv7};
use skein_model::{DType, Result};

use super::channels::over_channels;
use crate::Wgpu;
use crate::recorder::Bound;
use crate::scratch::Rows;
use crate::slots::Bank;
use crate::tuning;
use crate::wgsl::Shader;

/// Each shader's parameters are its buffers, its state and its vectors, in the order in which it names them.
#[repr(C, packed)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Parameters<const BUFFERS: usize, State, const VECTORS: usize>([Rows; BUFFERS], State, [u32; VECTORS]);

pub(crate) fn wkv4(wgpu: &mut Wgpu, &Wkv4 { state, r, k, v, w0, bonus, output }: &Wkv4<'_, Wgpu>) -> Result<()> {
    let (shader, grid) = over_channels("wkv4", r, wgpu.tables.rows);
    let buffers = [r, k, v, output].map(|buffer| wgpu.scratch.rows(buffer));
    let [aa, bb, pp] = state.map(|field| wgpu.slots.field(field));
    // The fields of a layer share their buffers.
    aa.zip(bb).zip(pp).try_for_each(|(((states, aa), (_, bb)), (_, pp))| {
        let bound = Bound { weights: Some(&wgpu.weights.vectors), states: Some(states) };
        wgpu.recorder.dispatch(&shader, &Parameters(buffers, [aa, bb, pp], [*w0, *bonus]), bound, grid)
    })
}

pub(crate) fn wkv6(wgpu: &mut Wgpu, wkv: &Wkv6<'_, Wgpu>) -> Result<()> {
    let buffers = [Some(wkv.r), Some(wkv.k), Some(wkv.v), wkv.w, wkv.g, Some(wkv.output)];
    let buffers = buffers.map(|buffer| wgpu.scratch.rows(buffer));
    let vectors = [*wkv.w0, *wkv.bonus, *wkv.norm_weight, *wkv.norm_bias];
    heads(wgpu, Shader::new("wkv6"), wkv.head_size, wkv.state, |bank| Parameters(buffers, bank, vectors))
}

pub(crate) fn wkv7(wgpu: &mut Wgpu, wkv: &Wkv7<'_, Wgpu>) -> Result<()> {
    let (v0, v_gate) = wkv.value_residual.unzip();
    let [r, k, v, w, a, v_first] = [wkv.r, wkv.k, wkv.v, wkv.w, wkv.a, wkv.v_first].map(Some);
    let buffers = [r, k, v, w, a, wkv.g, v_first, v_gate, Some(wkv.output)].map(|buffer| wgpu.scratch.rows(buffer));
    let [norm_weight, norm_bias] = wkv.norm.unwrap_or(&[0; 2]);
    let vectors = [wkv.w0, wkv.a0, v0.unwrap_or(&0), wkv.k_k, wkv.k_a, wkv.r_k, norm_weight, norm_bias];
    let shader = Shader::new("wkv7")
        .with((wkv.k.precision == Precision::Full).then_some(("F32_KEYS", 1)))
        .with(wkv.g.is_none().then_some(("NO_GATE", 1)))
        .with(wkv.norm.is_none().then_some(("NO_HEAD_NORM", 1)));
    heads(wgpu, shader, wkv.head_size, wkv.state, |bank| Parameters(buffers, bank, vectors.map(|vector| *vector)))
}

pub(crate) fn gla(wgpu: &mut Wgpu, gla: &Gla<'_, Wgpu>) -> Result<()> {
    let buffers = [gla.r, gla.k, gla.v, gla.w, gla.g, gla.output].map(|buffer| wgpu.scratch.rows(buffer));
    let [r_bias, k_bias, v_bias] = *gla.biases;
    let shader = Shader::new("gla").with([("NO_HEAD_NORM", 1)]);
    heads(wgpu, shader, gla.head_size, gla.state, |bank| Parameters(buffers, bank, [*gla.w0, r_bias, k_bias, v_bias]))
}

fn heads<P: Pod>(
    wgpu: &mut Wgpu,
    shader: Shader,
    size: usize,
    state: Field,
    parameters: impl Fn(Bank) -> P,
) -> Result<()> {
    let features = &wgpu.gpu.features;
    // For each kind of row that the step has, the threads that share a value's keys and the tokens of a chunk.
    let mut kinds = Vec::new();
    if wgpu.tables.has_single_tokens {
        kinds.push((1, 1));
    }
    if wgpu.tables.has_longer_rows {
        let lanes = tuning::prefill_lanes(size, features);
        kinds.push((lanes, tuning::prefill_chunk(size, lanes)));
    }
    let grid = [state.len / (size * size), wgpu.tables.rows, 1];
    for (lanes, chunk) in kinds {
        let shader = shader.clone().with([
            ("HEAD", size),
            ("LANES", lanes),
            ("CHUNK", chunk),
            ("OWN_OCTETS", size / 8 / lanes),
            ("QUADS", size / 4 / lanes),
            ("SUBGROUP_HOLDS_HEAD", (size / 8 <= features.subgroup).into()),
            ("F16_STATE", (wgpu.slots.wkv_dtype == DType::F16).into()),
        ]);
        for (states, bank) in wgpu.slots.field(state) {
            let bound = Bound { weights: Some(&wgpu.weights.vectors), states: Some(states) };
            wgpu.recorder.dispatch(&shader, &parameters(bank), bound, grid)?;
        }
    }
    Ok(())
}
