//! Finishes matmuls that adapters change: a dispatch for each adapter of the step, and one for the activation.

use bytemuck::{Pod, Zeroable};
use skein_model::engine::{Activation, Adaptation, Per};
use skein_model::{Adapter, Result};

use super::ACTIVATIONS;
use super::channels::over_channels;
use crate::Wgpu;
use crate::recorder::Bound;
use crate::scratch::Rows;
use crate::tuning::ADAPTER_THREADS;
use crate::wgsl::Shader;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Parameters {
    input: Rows,
    output: Rows,
    adapter: u32,
    rank: u32,
    activation: u32,
    is_per_logit_row: u32,
    first_row: u32,
}

pub(crate) fn adapt(wgpu: &mut Wgpu, &Adaptation { target, input, activation, output }: &Adaptation) -> Result<()> {
    let rows = wgpu.tables.count(input.per);
    let is_per_logit_row = input.per == Per::LogitRow;
    let parameters = Parameters {
        input: wgpu.scratch.rows(input),
        output: wgpu.scratch.rows(output),
        adapter: 0,
        rank: 0,
        activation: activation as u32,
        is_per_logit_row: is_per_logit_row.into(),
        first_row: if is_per_logit_row { wgpu.tables.head_window.start as u32 } else { 0 },
    };
    let constants = [("TERM", 1), ("THREADS", ADAPTER_THREADS), ("MAX_RANK", Adapter::MAX_RANK)];
    let term = Shader::new("adapt").with(constants).with(ACTIVATIONS);
    for (adapter, pair) in wgpu.adapters.pairs(target) {
        let bound = Bound { weights: Some(&pair.memory), states: wgpu.adapters.of_slots.as_ref() };
        let parameters = Parameters { adapter, rank: pair.rank as u32, ..parameters };
        wgpu.recorder.dispatch(&term, &parameters, bound, [rows, 1, 1])?;
        wgpu.recorder.count_work(rows * pair.rank * (input.width + output.width));
    }
    if activation == Activation::None {
        return Ok(());
    }
    let (shader, grid) = over_channels("adapt", output, rows);
    wgpu.recorder.dispatch(&shader.with(ACTIVATIONS), &parameters, Bound::default(), grid)
}
