//! The engine alone: the steps that the scheduler would send, with no coordinator and no network.

use std::time::Instant;

use anyhow::{Result, ensure};
use skein_model::engine::{Capacity, Command, Engine, OutputKind, Plan, Row, RowOutput, Step};
use skein_model::sampling::Sampling;
use skein_model::{Checkpoint, DType, Quant, Weights};
use skein_worker::Device;

use super::{Case, RUN_TIME, SAMPLING, prompt};

/// A whole model on one device.
#[derive(Clone)]
pub(crate) struct Rig {
    pub(crate) device: Device,
    pub(crate) model: Checkpoint,
    pub(crate) quant: Option<Quant>,
    pub(crate) state_dtype: Option<DType>,
    pub(crate) slots: usize,
}

impl Rig {
    pub(super) fn load(&self) -> Result<Box<dyn Engine>> {
        let shape = *self.model.shape();
        let plan = Plan::new(shape, 0..shape.layers, Capacity { slots: self.slots, ..self.device.max_step() })?;
        Ok(self.device.load(plan.with_quant(self.quant), self.state_dtype, &self.model)?)
    }

    /// The tokens a second of each run, after one to warm up.
    pub(super) fn time(&self, engine: &mut dyn Engine, case: Case, runs: usize) -> Result<Vec<f64>> {
        let vocab = self.model.shape().vocab;
        let (steps, least_time) = match case {
            Case::Decode(streams) => {
                let mut first = self.decode_steps(streams, |slot| prompt(slot, 1, vocab)[0], |_| OutputKind::Sample);
                first[0].commands = (0..streams).flat_map(begin).collect();
                run(engine, &first, |_| false)?;
                (self.decode_steps(streams, |_| Step::LAST_SAMPLED, |_| OutputKind::Sample), RUN_TIME)
            }
            Case::Prefill(tokens) => (self.prefill_steps(&prompt(0, tokens, vocab)), Default::default()),
        };
        let mut rates = Vec::new();
        for _ in 0..=runs {
            let started = Instant::now();
            let tokens = run(engine, &steps, |now| now - started < least_time)?;
            rates.push(tokens as f64 / started.elapsed().as_secs_f64());
        }
        Ok(rates.split_off(1))
    }

    /// One token for each stream, in as few steps as hold them.
    pub(super) fn decode_steps(
        &self,
        streams: usize,
        token: impl Fn(usize) -> u32,
        output: impl Fn(usize) -> OutputKind,
    ) -> Vec<Step> {
        let step = |slots: &[usize]| Step {
            rows: slots.iter().map(|&slot| Row { slot: slot as u32, len: 1, output: output(slot) }).collect(),
            tokens: slots.iter().map(|&slot| token(slot)).collect(),
            ..Default::default()
        };
        (0..streams).collect::<Vec<_>>().chunks(self.device.max_step().logit_rows).map(step).collect()
    }

    fn prefill_steps(&self, prompt: &[u32]) -> Vec<Step> {
        let chunks = prompt.chunks(self.device.max_step().tokens);
        let last = chunks.len() - 1;
        let step = |(index, chunk): (usize, &[u32])| Step {
            commands: if index == 0 { begin(0).into() } else { Vec::new() },
            rows: vec![Row {
                slot: 0,
                len: chunk.len() as u32,
                output: if index == last { OutputKind::Sample } else { OutputKind::Nothing },
            }],
            tokens: chunk.to_vec(),
            ..Default::default()
        };
        chunks.enumerate().map(step).collect()
    }
}

pub(super) fn begin(slot: usize) -> [Command; 2] {
    let (slot, sampling) = (slot as u32, Sampling { seed: slot as u64, ..SAMPLING });
    [
        Command::Reset { slot },
        Command::SetSampler { slot, sampling, biases: Default::default(), prompt_ids: Vec::new(), history: Vec::new() },
    ]
}

/// Runs the steps once, and again while `again` holds, keeping the engine full. Returns how many tokens that was.
fn run(engine: &mut dyn Engine, steps: &[Step], again: impl Fn(Instant) -> bool) -> Result<usize> {
    let (mut submitted, mut finished, mut tokens) = (0, 0, 0);
    loop {
        let more = submitted == 0 || submitted % steps.len() != 0 || again(Instant::now());
        if more && engine.has_room() {
            let step = &steps[submitted % steps.len()];
            engine.submit(step, &[])?;
            (submitted, tokens) = (submitted + 1, tokens + step.tokens.len());
        } else if finished == submitted {
            return Ok(tokens);
        } else if let Some(output) = engine.poll()? {
            ensure!(!output.rows.contains(&RowOutput::NotFinite), "the model's logits are not finite");
            finished += 1;
        }
    }
}
