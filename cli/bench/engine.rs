//! The engine alone: the steps that the scheduler would send, with no coordinator and no network.

use anyhow::{Result, ensure};
use skein_model::engine::{Capacity, Command, Engine, Output, OutputKind, Plan, Row, RowOutput, Step};
use skein_model::sampling::Sampling;
use skein_model::{Checkpoint, DType, Quant, Weights};
use skein_worker::Device;

use super::runs::{Figure, Meter, Runs};
use super::{Case, SAMPLING, prompt};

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
    /// The weights have the model's shape.
    pub(super) fn load(&self, weights: &dyn Weights) -> Result<Box<dyn Engine>> {
        let shape = *self.model.shape();
        let plan = Plan::new(shape, 0..shape.layers, Capacity { slots: self.slots, ..self.device.max_step() })?;
        Ok(self.device.load(plan.with_quant(self.quant), self.state_dtype, weights)?)
    }

    /// In tokens a second.
    pub(super) fn time(&self, engine: &mut dyn Engine, case: Case, runs: Runs) -> Result<Figure> {
        let meter = match case {
            Case::Decode(streams) => self.time_decode(engine, streams, runs)?,
            Case::Prefill(tokens) => self.time_prefill(engine, tokens, runs)?,
        };
        Ok(Figure::of(meter.rates()))
    }

    /// The engine stays full from one run to the next, so the clock covers neither filling it nor draining it.
    fn time_decode(&self, engine: &mut dyn Engine, streams: usize, runs: Runs) -> Result<Meter> {
        run(engine, &self.first_decode_steps(streams), |_| false)?;
        let steps = self.decode_steps(streams, |_| Step::LAST_SAMPLED, |_| OutputKind::Sample);
        let mut meter = Meter::start(runs);
        run(engine, &steps, |output| {
            meter.count(output.rows.len());
            !meter.is_done()
        })?;
        Ok(meter)
    }

    /// Each prompt is finished before the next begins.
    fn time_prefill(&self, engine: &mut dyn Engine, tokens: usize, runs: Runs) -> Result<Meter> {
        let steps = self.prefill_steps(&prompt(0, tokens, self.model.shape().vocab));
        let mut meter = Meter::start(runs);
        while !meter.is_done() {
            run(engine, &steps, |_| false)?;
            meter.count(tokens);
        }
        Ok(meter)
    }

    /// Each stream begins with a token of its own.
    pub(super) fn first_decode_steps(&self, streams: usize) -> Vec<Step> {
        let vocab = self.model.shape().vocab;
        let mut steps = self.decode_steps(streams, |slot| prompt(slot, 1, vocab)[0], |_| OutputKind::Sample);
        steps[0].commands = (0..streams).flat_map(begin).collect();
        steps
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

pub(super) fn sampling(slot: usize) -> Sampling {
    Sampling { seed: slot as u64, ..SAMPLING }
}

pub(super) fn begin(slot: usize) -> [Command; 2] {
    let sampling = sampling(slot);
    let slot = slot as u32;
    [
        Command::Reset { slot },
        Command::SetSampler { slot, sampling, biases: Default::default(), prompt_ids: Vec::new(), history: Vec::new() },
    ]
}

/// Runs the steps, and keeps the engine full. `take` gets each output, and says whether to go round the steps again.
pub(super) fn run(engine: &mut dyn Engine, steps: &[Step], mut take: impl FnMut(Output) -> bool) -> Result<()> {
    let mut submitted = 0;
    let mut finished = 0;
    let mut again = false;
    loop {
        let has_more = again || submitted == 0 || submitted % steps.len() != 0;
        if has_more && engine.has_room() {
            engine.submit(&steps[submitted % steps.len()], &[])?;
            submitted += 1;
        } else if finished == submitted {
            return Ok(());
        } else if let Some(output) = engine.poll()? {
            ensure!(!output.rows.contains(&RowOutput::NotFinite), "the model's logits are not finite");
            finished += 1;
            again = take(output);
        }
    }
}
