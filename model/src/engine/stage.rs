//! A range of layers on a back end. Everything that comes from outside is checked here.

use std::collections::VecDeque;

use super::rwkv7::{Embedding, Head, Layer, Loader};
use super::{Backend, Buffer, Command, Engine, Field, Finished, Job, Output, Pick, Plan, Step, Want};
use crate::error::{ensure, invalid};
use crate::sampling::Sampler;
use crate::{DType, Result, Tensor, Weights};

/// The tensors that cross a cut between stages, in order. Each is f32 `[tokens, width]`, so a cut loses nothing.
pub const CROSSING: [&str; 2] = ["residual", "v_first"];

pub struct Stage<B: Backend> {
    plan: Plan,
    embedding: Option<Embedding<B>>,
    layers: Vec<Layer<B>>,
    head: Option<Head<B>>,
    backend: B,
    /// The picks of each step that was submitted and not yet polled.
    in_flight: VecDeque<Vec<Pick>>,
}

impl<B: Backend> Stage<B> {
    /// Loads the planned layers into a back end that was made for the plan's layout.
    pub fn load(plan: Plan, mut backend: B, weights: &dyn Weights) -> Result<Self> {
        let loader = &mut Loader { backend: &mut backend, weights };
        let embedding = plan.is_first().then(|| Embedding::load(loader)).transpose()?;
        let layers = (plan.layers.clone().zip(&plan.states))
            .map(|(index, state)| Layer::load(loader, index, &plan.scratch, *state))
            .collect::<Result<_>>()?;
        let head = plan.scratch.head.map(|path| Head::load(loader, path)).transpose()?;
        Ok(Self { plan, embedding, layers, head, backend, in_flight: VecDeque::new() })
    }

    fn check_inputs(&self, step: &Step, inputs: &[Tensor]) -> Result<()> {
        let expected = if self.plan.is_first() { &[][..] } else { &CROSSING };
        let names: Vec<&str> = inputs.iter().map(|input| input.desc().name.as_str()).collect();
        ensure!(names == expected, "this stage takes the tensors {expected:?}, not {names:?}");
        for input in inputs {
            ensure!(input.desc().dtype == DType::F32, "tensor {} should be f32", input.desc());
            input.expect_shape(&[step.tokens.len(), self.plan.shape.width])?;
        }
        Ok(())
    }

    fn apply(&mut self, command: &Command) -> Result<()> {
        match command {
            Command::Reset { slot } => self.backend.reset(*slot as usize),
            Command::SetSampler { slot, sampling, history } if self.head.is_some() => {
                self.backend.set_sampler(*slot as usize, Sampler::new(*sampling, history))
            }
            Command::SetSampler { .. } => Ok(()),
        }
    }

    fn outputs(&self, picks: &[Pick]) -> Vec<Buffer> {
        let scratch = &self.plan.scratch;
        match scratch.head {
            None => vec![scratch.x_between, scratch.v_first],
            Some(head) if picks.iter().any(|pick| pick.want == Want::Logits) => vec![head.output],
            Some(_) => Vec::new(),
        }
    }

    fn unpack(&self, picks: &[Pick], finished: Finished) -> Result<Output> {
        let matrix =
            |name: &str, width: usize, values: Vec<f32>| Tensor::from_f32(name, &[values.len() / width, width], values);
        let emitted = |want| picks.iter().zip(&finished.emitted).filter(move |(pick, _)| pick.want == want);
        let mut output = Output {
            tokens: emitted(Want::Sample).map(|(_, &id)| id).collect(),
            logprobs: emitted(Want::Score).map(|(_, &bits)| f32::from_bits(bits)).collect(),
            tensors: Vec::new(),
        };
        for (name, values) in CROSSING.into_iter().zip(finished.outputs) {
            output.tensors.push(if self.head.is_none() {
                matrix(name, self.plan.shape.width, values)?
            } else {
                let vocab = self.plan.shape.vocab;
                let wanted = values.chunks(vocab).zip(picks).filter(|(_, pick)| pick.want == Want::Logits);
                matrix("logits", vocab, wanted.flat_map(|(row, _)| row).copied().collect())?
            });
        }
        Ok(output)
    }

    fn state_tensors(&self) -> Vec<(Field, String, Vec<usize>)> {
        let layers = self.plan.layers.clone().zip(&self.plan.states);
        layers.flat_map(|(layer, state)| state.tensors(&self.plan.shape, layer)).collect()
    }
}

impl<B: Backend> Engine for Stage<B> {
    fn submit(&mut self, step: &Step, inputs: &[Tensor]) -> Result<()> {
        ensure!(self.has_room(), "the engine already has {} steps in flight", B::DEPTH);
        let whole_model = self.plan.is_first() && self.plan.is_last();
        step.validate(&self.plan.layout.capacity, self.plan.shape.vocab, whole_model)?;
        self.check_inputs(step, inputs)?;
        step.commands.iter().try_for_each(|command| self.apply(command))?;

        let scratch = &self.plan.scratch;
        let picks = if self.head.is_some() { step.picks() } else { Vec::new() };
        let inputs: Vec<_> = [scratch.x, scratch.v_first].into_iter().zip(inputs).collect();
        let job = Job { step, picks: &picks, inputs: &inputs, outputs: &self.outputs(&picks) };
        self.backend.start(&job, &|backend| {
            if let Some(embedding) = &self.embedding {
                embedding.forward(backend, scratch)?;
            }
            for (index, layer) in self.layers.iter().enumerate() {
                layer.forward(backend, scratch, index > 0)?;
            }
            match &self.head {
                Some(_) if picks.is_empty() => Ok(()),
                Some(head) => head.forward(backend, scratch),
                None => backend.add(scratch.x, scratch.delta, scratch.x_between),
            }
        })?;
        self.in_flight.push_back(picks);
        Ok(())
    }

    fn has_room(&self) -> bool {
        self.in_flight.len() < B::DEPTH
    }

    fn poll(&mut self) -> Result<Option<Output>> {
        let Some(finished) = self.backend.poll()? else { return Ok(None) };
        let picks = self.in_flight.pop_front().unwrap_or_default();
        self.unpack(&picks, finished).map(Some)
    }

    fn clear(&mut self) -> Result<()> {
        (0..self.plan.layout.capacity.slots).try_for_each(|slot| self.backend.reset(slot))
    }

    fn read_state(&mut self, slot: u32) -> Result<Vec<Tensor>> {
        self.plan.layout.capacity.check_slot(slot)?;
        (self.state_tensors().into_iter())
            .map(|(field, name, shape)| Tensor::from_f32(name, &shape, self.backend.read_field(slot as usize, field)?))
            .collect()
    }

    fn write_state(&mut self, slot: u32, state: &[Tensor]) -> Result<()> {
        self.plan.layout.capacity.check_slot(slot)?;
        let mut fields = Vec::new();
        for (field, name, shape) in self.state_tensors() {
            let tensor = state.iter().find(|tensor| tensor.desc().name == name);
            let tensor = tensor.ok_or_else(|| invalid!("the state has no tensor {name:?}"))?;
            tensor.expect_shape(&shape)?;
            fields.push((field, tensor));
        }
        let (layers, expected) = (&self.plan.layers, fields.len());
        ensure!(state.len() == expected, "layers {layers:?} have {expected} state tensors, not {}", state.len());
        fields.iter().try_for_each(|(field, tensor)| self.backend.write_field(slot as usize, *field, &tensor.to_f32()))
    }
}
