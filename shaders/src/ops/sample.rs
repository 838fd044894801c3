use bytemuck::{Pod, Zeroable};
use skein_model::Result;
use skein_model::engine::{Buffer, OutputKind, Sampled};
use skein_model::sampling::Sampler;

use crate::Wgpu;
use crate::recorder::Bound;
use crate::scratch::Rows;
use crate::slots::Bank;
use crate::tuning::{SAMPLE_LOADS, SAMPLE_THREADS};
use crate::wgsl::Shader;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Parameters {
    logits: Rows,
    bank: Bank,
    vocab: u32,
    first_row: u32,
    results: u32,
    last_sampled: u32,
    spare_row: u32,
}

pub(crate) fn sample(wgpu: &mut Wgpu, logits: Buffer) -> Result<()> {
    let shader = Shader::new("sample").with([
        ("THREADS", wgpu.gpu.features.threads(logits.width / SAMPLE_LOADS, SAMPLE_THREADS)),
        ("LOADS", SAMPLE_LOADS),
        ("RESULT_WORDS", size_of::<Sampled>() / 4),
        ("LOGITS", OutputKind::Logits.code() as usize),
        ("SAMPLE", OutputKind::Sample.code() as usize),
        ("SCORE", OutputKind::Score { top: 0 }.code() as usize),
    ]);
    wgpu.slots.samplers().try_for_each(|(samplers, bank)| {
        let parameters = Parameters {
            logits: wgpu.scratch.rows(logits),
            bank,
            vocab: logits.width as u32,
            first_row: wgpu.tables.head_window.start as u32,
            results: wgpu.scratch.results,
            last_sampled: wgpu.scratch.last_sampled,
            spare_row: Sampler::spare_row(logits.width) as u32,
        };
        let bound = Bound { weights: None, states: Some(samplers) };
        wgpu.recorder.dispatch(&shader, &parameters, bound, [wgpu.tables.head_window.len(), 1, 1])
    })
}
