//! Samples and scores by the plain rule, with a task for each logit row.

use std::mem;

use rayon::prelude::*;
use skein_model::engine::{Buffer, LogitRow, OutputKind, Sampled};
use skein_model::sampling::{Sampler, Sampling, top_logprobs};

use super::Cpu;

pub(super) fn run(cpu: &mut Cpu, logits: Buffer) {
    // A slot has at most one row that samples, which borrows its sampler.
    let mut samplers = Vec::new();
    for row in &cpu.logit_rows {
        let sampler = &mut cpu.slots[row.slot as usize].sampler;
        samplers.push(row.output.samples().then(|| mem::replace(sampler, Sampler::new(Sampling::GREEDY, &[]))));
    }
    let rows = cpu.read(logits).par_chunks(logits.width).zip(&cpu.logit_rows).zip(&mut samplers);
    cpu.sampled = rows.map(|((logits, row), sampler)| sample_row(cpu, row, logits, sampler.as_mut())).collect();

    for (row, sampler) in cpu.logit_rows.iter().zip(samplers) {
        if let Some(sampler) = sampler {
            cpu.slots[row.slot as usize].sampler = sampler;
        }
    }
}

fn sample_row(cpu: &Cpu, row: &LogitRow, logits: &[f32], sampler: Option<&mut Sampler>) -> Sampled {
    let mask = row.mask.map(|index| &*cpu.masks[index].1);
    let token = match sampler {
        Some(sampler) => sampler.sample(logits, mask).unwrap_or(Sampled::NOT_FINITE),
        None => row.target,
    };
    let has_logprobs = matches!(row.output, OutputKind::SampleWithLogprobs { .. } | OutputKind::Score { .. });
    Sampled::new(token, has_logprobs.then(|| top_logprobs(logits, token, row.output.top_logprobs())))
}
