//! The operations in which a thread takes eight channels of one token.

use bytemuck::{Pod, Zeroable};
use skein_model::Result;
use skein_model::engine::{Blend, Buffer, DeepEmbed, Factor};

use super::MAX_MIXES;
use crate::Wgpu;
use crate::recorder::Bound;
use crate::scratch::Rows;
use crate::tuning::CHANNEL_THREADS;
use crate::weights::Matrix;
use crate::wgsl::Shader;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Embed {
    output: Rows,
    start: u32,
    first_id: u32,
    ids: u32,
    vocab: u32,
    last_sampled: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct BlendParameters {
    now: Rows,
    before: Rows,
    parts: [BlendPart; MAX_MIXES],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct BlendPart {
    offset: Rows,
    output: Rows,
    vector: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Scale {
    values: Rows,
    factors: Rows,
    bias: u32,
}

pub(crate) fn embed(wgpu: &mut Wgpu, table: &Matrix, output: Buffer) -> Result<()> {
    let (shader, grid) = over_channels("embed", output, wgpu.tables.tokens);
    table.pieces.iter().try_for_each(|piece| {
        let parameters = Embed {
            output: wgpu.scratch.rows(output),
            start: piece.start,
            first_id: piece.rows.start as u32,
            ids: piece.rows.len() as u32,
            vocab: table.rows as u32,
            last_sampled: wgpu.scratch.last_sampled,
        };
        wgpu.recorder.dispatch(&shader, &parameters, Bound { weights: Some(&piece.page), states: None }, grid)
    })
}

pub(crate) fn add(wgpu: &mut Wgpu, x: Buffer, delta: Buffer, sum: Buffer) -> Result<()> {
    combine(wgpu, [x, delta, sum], false)
}

pub(crate) fn gate(wgpu: &mut Wgpu, delta: Buffer, gate: Buffer) -> Result<()> {
    combine(wgpu, [delta, gate, delta], true)
}

fn combine(wgpu: &mut Wgpu, buffers: [Buffer; 3], is_gate: bool) -> Result<()> {
    let (shader, grid) = over_channels("combine", buffers[0], wgpu.tables.tokens);
    let parameters = buffers.map(|buffer| wgpu.scratch.rows(buffer));
    wgpu.scratch.set_partial_sums(buffers[2], 1);
    wgpu.recorder.dispatch(&shader.with([("GATE", is_gate.into())]), &parameters, Bound::default(), grid)
}

pub(crate) fn scale(wgpu: &mut Wgpu, values: Buffer, factors: Buffer, factor: Factor<'_, Wgpu>) -> Result<()> {
    let bias = if let Factor::Plus(&bias) = factor { Some(bias) } else { None };
    let (shader, grid) = over_channels("scale", values, wgpu.tables.tokens);
    let parameters =
        Scale { values: wgpu.scratch.rows(values), factors: wgpu.scratch.rows(factors), bias: bias.unwrap_or(0) };
    let bound = Bound { weights: Some(&wgpu.weights.vectors), states: None };
    wgpu.recorder.dispatch(&shader.with([("BIAS", bias.is_some().into())]), &parameters, bound, grid)
}

pub(crate) fn deep_embed(wgpu: &mut Wgpu, &DeepEmbed { input, table, projected, output }: &DeepEmbed) -> Result<()> {
    let (shader, grid) = over_channels("deep_embed", output, wgpu.tables.tokens);
    let parameters = [input, table, projected, output].map(|buffer| wgpu.scratch.rows(buffer));
    wgpu.recorder.dispatch(&shader, &parameters, Bound::default(), grid)
}

pub(crate) fn blend(wgpu: &mut Wgpu, &Blend { now, before, parts }: &Blend<'_, Wgpu>) -> Result<()> {
    let rows = |buffer| wgpu.scratch.rows(buffer);
    let mut parameters = BlendParameters { now: rows(now), before: rows(before), parts: Zeroable::zeroed() };
    for (part, &(vector, offset, output)) in parameters.parts.iter_mut().zip(parts) {
        *part = BlendPart { offset: rows(offset), output: rows(output), vector };
    }
    let (shader, [x, y, _]) = over_channels("blend", now, wgpu.tables.tokens);
    let bound = Bound { weights: Some(&wgpu.weights.vectors), states: None };
    wgpu.recorder.dispatch(&shader.with([("MAX_MIXES", MAX_MIXES)]), &parameters, bound, [x, y, parts.len()])
}

/// A shader with a thread for each octet of the buffer along x and a group for each of `rows` along y, and its grid.
pub(super) fn over_channels(name: &'static str, buffer: Buffer, rows: usize) -> (Shader, [usize; 3]) {
    (Shader::new(name).with([("THREADS", CHANNEL_THREADS)]), [buffer.width.div_ceil(8 * CHANNEL_THREADS), rows, 1])
}
