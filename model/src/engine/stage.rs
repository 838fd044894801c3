//! A range of layers on a back end. Everything that comes from outside is checked here.

use std::collections::VecDeque;

use super::layer::{Embedding, Head, Layer};
use super::parts::Loader;
use super::{Backend, Command, Emit, Engine, Field, Finished, Job, Output, Plan, Row, Step, Want, outputs};
use crate::error::{ensure, invalid};
use crate::sampling::Sampler;
use crate::{DType, Result, Tensor, Weights};

pub struct Stage<B: Backend> {
    plan: Plan,
    embedding: Option<Embedding<B>>,
    layers: Vec<Layer<B>>,
    head: Option<Head<B>>,
    backend: B,
    in_flight: VecDeque<Submitted>,
}

/// What it takes to make sense of a step's results.
struct Submitted {
    rows: Vec<Row>,
    targets: Vec<u32>,
    /// How many picks have their logits read.
    read_picks: usize,
    /// The tokens whose hidden vectors this stage gives.
    hidden: Vec<usize>,
}

impl<B: Backend> Stage<B> {
    /// Loads the planned layers into a back end that was made for the plan's layout.
    pub fn load(plan: Plan, mut backend: B, weights: &dyn Weights) -> Result<Self> {
        let loader = &mut Loader { backend: &mut backend, weights, quant: plan.quant, prefix: String::new() };
        let embedding = plan.is_first().then(|| Embedding::load(loader)).transpose()?;
        let layers = (plan.layers.clone().zip(&plan.states))
            .map(|(index, state)| Layer::load(loader, index, &plan.scratch, state))
            .collect::<Result<_>>()?;
        let head = plan.scratch.head.map(|path| Head::load(loader, path)).transpose()?;
        Ok(Self { plan, embedding, layers, head, backend, in_flight: VecDeque::new() })
    }

    fn check_inputs(&self, step: &Step, inputs: &[Tensor]) -> Result<()> {
        let expected = if self.plan.is_first() || step.rows.is_empty() { &[][..] } else { self.plan.shape.crossing() };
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
            Command::Copy { slot, from } => self.backend.copy(*slot as usize, *from as usize),
            Command::SetSampler { slot, sampling, biases, history } if self.head.is_some() => {
                let sampler = Sampler { biases: biases.clone(), ..Sampler::new(*sampling, history) };
                self.backend.set_sampler(*slot as usize, sampler)
            }
            Command::SetSampler { .. } => Ok(()),
        }
    }

    fn start(&mut self, step: &Step, inputs: &[Tensor]) -> Result<Submitted> {
        let (scratch, tokens, layer) = (&self.plan.scratch, step.tokens.len(), step.hidden_layer as usize);
        let hidden =
            step.rows_with_ends().filter(|(row, _)| row.want == Want::Hidden && self.plan.layers.contains(&layer));
        let hidden: Vec<_> = hidden.map(|(_, end)| end as usize - 1).collect();
        let tap = (!hidden.is_empty()).then_some(layer);
        let picks = if self.head.is_some() { step.picks() } else { Vec::new() };
        let read_picks = picks.partition_point(|pick| pick.emit == Emit::Logits);
        let submitted = Submitted { rows: step.rows.clone(), targets: step.targets.clone(), read_picks, hidden };
        if step.rows.is_empty() {
            return Ok(submitted);
        }

        let inputs: Vec<_> = [scratch.x].into_iter().chain(scratch.v_first()).zip(inputs).collect();
        let mut outputs = match scratch.head {
            None => [scratch.x_between].into_iter().chain(scratch.v_first()).map(|buffer| (buffer, tokens)).collect(),
            Some(head) => Vec::from_iter((read_picks > 0).then_some((head.output, read_picks))),
        };
        outputs.extend(tap.map(|_| (scratch.tap, tokens)));
        self.backend.start(&Job { step, picks: &picks, inputs: &inputs, outputs: &outputs, tap }, &|backend| {
            if let Some(embedding) = &self.embedding {
                embedding.forward(backend, scratch)?;
            }
            for (layer, index) in self.layers.iter().zip(self.plan.layers()) {
                layer.forward(backend, scratch, index > self.plan.layers.start)?;
                if tap == Some(index) {
                    backend.add(scratch.x, scratch.delta, scratch.tap)?;
                }
            }
            match &self.head {
                Some(_) if picks.is_empty() => Ok(()),
                Some(head) => head.forward(backend, scratch),
                None => backend.add(scratch.x, scratch.delta, scratch.x_between),
            }
        })?;
        Ok(submitted)
    }

    fn unpack(&self, step: Submitted, Finished { emitted, mut outputs }: Finished) -> Result<Output> {
        let (width, vocab) = (self.plan.shape.width, self.plan.shape.vocab);
        let tapped = outputs.pop_if(|_| !step.hidden.is_empty()).unwrap_or_default();
        let hidden = step.hidden.iter().flat_map(|token| &tapped[token * width..][..width]).copied().collect();
        if self.head.is_some() {
            let (emitted, logits) = (&emitted[step.read_picks..], outputs.pop().unwrap_or_default());
            return Ok(Output { hidden, ..outputs::collect(&step.rows, &step.targets, emitted, &logits, vocab)? });
        }
        let tensor = |(name, values): (&str, Vec<f32>)| Tensor::from_f32(name, &[values.len() / width, width], values);
        let tensors = self.plan.shape.crossing().iter().copied().zip(outputs).map(tensor).collect::<Result<_>>()?;
        Ok(Output { hidden, tensors, ..Output::default() })
    }

    fn state_tensors(&self) -> Vec<(Field, String, Vec<usize>)> {
        let tensors = self.plan.layers().flat_map(|layer| self.plan.shape.state_tensors(layer));
        self.plan.layout.fields.iter().zip(tensors).map(|(&field, (name, shape))| (field, name, shape)).collect()
    }
}

impl<B: Backend> Engine for Stage<B> {
    fn submit(&mut self, step: &Step, inputs: &[Tensor]) -> Result<()> {
        ensure!(self.has_room(), "the engine already has {} steps in flight", B::DEPTH);
        let whole_model = self.plan.is_first() && self.plan.is_last();
        step.validate(&self.plan.layout.capacity, self.plan.shape.vocab, whole_model)?;
        self.check_inputs(step, inputs)?;
        step.commands.iter().try_for_each(|command| self.apply(command))?;

        let submitted = self.start(step, inputs)?;
        self.in_flight.push_back(submitted);
        Ok(())
    }

    fn has_room(&self) -> bool {
        self.in_flight.len() < B::DEPTH
    }

    fn poll(&mut self) -> Result<Option<Output>> {
        if self.in_flight.pop_front_if(|step| step.rows.is_empty()).is_some() {
            return Ok(Some(Output::default()));
        }
        let Some(finished) = self.backend.poll()? else { return Ok(None) };
        self.in_flight.pop_front().map(|step| self.unpack(step, finished)).transpose()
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
