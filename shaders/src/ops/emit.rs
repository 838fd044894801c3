use bytemuck::{Pod, Zeroable};
use skein_model::Result;
use skein_model::engine::Buffer;

use crate::Wgpu;
use crate::recorder::Bound;
use crate::scratch::Rows;
use crate::slots::Bank;
use crate::tables::{READ, SAMPLE};
use crate::tuning::{EMIT_LOADS, EMIT_THREADS};
use crate::wgsl::Shader;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Parameters {
    logits: Rows,
    bank: Bank,
    vocab: u32,
    emitted: u32,
    last_sampled: u32,
}

pub(crate) fn emit(wgpu: &mut Wgpu, logits: Buffer) -> Result<()> {
    let shader = Shader::new("emit").with([
        ("THREADS", wgpu.gpu.features.threads(logits.width / EMIT_LOADS, EMIT_THREADS)),
        ("LOADS", EMIT_LOADS),
        ("READ", READ as usize),
        ("SAMPLE", SAMPLE as usize),
    ]);
    wgpu.slots.samplers().try_for_each(|(samplers, bank)| {
        let parameters = Parameters {
            logits: wgpu.scratch.rows(logits),
            bank,
            vocab: logits.width as u32,
            emitted: wgpu.scratch.emitted,
            last_sampled: wgpu.scratch.last_sampled,
        };
        let bound = Bound { weights: None, states: Some(samplers) };
        wgpu.recorder.dispatch(&shader, &parameters, bound, [wgpu.tables.logit_rows, 1, 1])
    })
}
