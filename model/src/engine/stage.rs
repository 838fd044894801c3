//! A range of layers on a back end. Everything that comes from outside is checked here.

use std::collections::{BTreeMap, VecDeque};

use super::layer::{Embedding, Head, Layer};
use super::parts::Loader;
use super::sampled::row_outputs;
use super::{
    AdapterKey, Backend, Batch, Command, Engine, Field, Finished, Output, OutputKind, Plan, Row, RowOutput, Step,
};
use crate::error::{ensure, invalid};
use crate::sampling::Sampler;
use crate::{Adapter, DType, Result, Shape, Tensor, Weights};

pub struct Stage<B: Backend> {
    plan: Plan,
    embedding: Embedding<B>,
    layers: Vec<Layer<B>>,
    head: Option<Head<B>>,
    backend: B,
    /// The bytes of each adapter that is loaded.
    adapters: BTreeMap<AdapterKey, u64>,
    slot_adapters: Vec<Option<AdapterKey>>,
    in_flight: VecDeque<Submitted>,
}

/// The name of a tensor, and its axes.
type NamedShape = (String, Vec<usize>);

/// What it takes to make sense of a step's results.
struct Submitted {
    rows: Vec<Row>,
    /// How many logit rows have their logits read.
    read_rows: usize,
    /// The rows whose hidden vectors this stage gives.
    hidden_rows: Vec<usize>,
}

impl<B: Backend> Stage<B> {
    /// Loads the planned layers into a back end that was made for the plan's layout.
    pub fn load(plan: Plan, mut backend: B, weights: &dyn Weights) -> Result<Self> {
        let targets: Vec<_> = Adapter::targets(&plan.shape, plan.layers()).into_iter().map(|(name, _)| name).collect();
        let loader =
            &mut Loader { backend: &mut backend, weights, quant: plan.quant, targets: &targets, prefix: String::new() };
        let embedding = Embedding::load(loader, &plan)?;
        let layers = (plan.layers.clone().zip(&plan.states))
            .map(|(index, state)| Layer::load(loader, index, &plan.scratch, state))
            .collect::<Result<_>>()?;
        let head = plan.scratch.head.map(|path| Head::load(loader, path)).transpose()?;
        let slot_adapters = vec![None; plan.layout.capacity.slots];
        Ok(Self {
            plan,
            embedding,
            layers,
            head,
            backend,
            adapters: BTreeMap::new(),
            slot_adapters,
            in_flight: VecDeque::new(),
        })
    }

    /// Each row's adapter, as the step's commands will leave it, must be loaded.
    fn check_adapters(&self, step: &Step) -> Result<()> {
        let mut changed = BTreeMap::new();
        for command in &step.commands {
            if let Command::SetAdapter { slot, adapter } = *command {
                changed.insert(slot, adapter);
            }
        }
        for &Row { slot, .. } in &step.rows {
            if let Some(key) = changed.get(&slot).unwrap_or(&self.slot_adapters[slot as usize]) {
                ensure!(self.adapters.contains_key(key), "slot {slot} has the adapter {key:x}, which is not loaded");
            }
        }
        Ok(())
    }

    fn unload_adapters(&mut self) -> Result<()> {
        self.slot_adapters.fill(None);
        std::mem::take(&mut self.adapters).into_keys().try_for_each(|key| self.backend.unload_adapter(key))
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
            Command::SetSampler { slot, sampling, biases, prompt_ids, history } if self.head.is_some() => {
                let sampler = Sampler::new(*sampling, history).with_prompt(prompt_ids).with_biases(biases.clone());
                self.backend.set_sampler(*slot as usize, sampler)
            }
            Command::SetSampler { .. } => Ok(()),
            Command::SetAdapter { slot, adapter } => {
                self.slot_adapters[*slot as usize] = *adapter;
                Ok(())
            }
        }
    }

    fn start(&mut self, step: &Step, inputs: &[Tensor]) -> Result<Submitted> {
        let scratch = &self.plan.scratch;
        let logit_rows = if self.head.is_some() { step.logit_rows() } else { Vec::new() };
        let read_rows = logit_rows.partition_point(|logit_row| logit_row.output == OutputKind::Logits);
        let mut submitted = Submitted { rows: step.rows.clone(), read_rows, hidden_rows: Vec::new() };
        if step.rows.is_empty() {
            return Ok(submitted);
        }

        let inputs: Vec<_> = [scratch.x].into_iter().chain(scratch.carried()).zip(inputs).collect();
        let mut outputs = Vec::new();
        match scratch.head {
            Some(head) if read_rows > 0 => outputs.push((head.output, 0..read_rows)),
            Some(_) => {}
            None => {
                let crossing = [scratch.x_between].into_iter().chain(scratch.carried());
                outputs.extend(crossing.map(|buffer| (buffer, 0..step.tokens.len())));
            }
        }
        let hidden_layer = step.hidden_layer as usize;
        let mut tap = None;
        for (index, (row, end)) in step.rows_with_ends().enumerate() {
            if row.output == OutputKind::Hidden && self.plan.layers.contains(&hidden_layer) {
                tap = Some(hidden_layer);
                submitted.hidden_rows.push(index);
                outputs.push((scratch.tap, end as usize - 1..end as usize));
            }
        }

        let pass = |backend: &mut B| {
            self.embedding.forward(backend, scratch)?;
            for (layer, index) in self.layers.iter().zip(self.plan.layers()) {
                layer.forward(backend, scratch, index > self.plan.layers.start)?;
                if tap == Some(index) {
                    backend.add(scratch.x, scratch.delta, scratch.tap)?;
                }
            }
            match &self.head {
                Some(_) if logit_rows.is_empty() => Ok(()),
                Some(head) => head.forward(backend, scratch),
                None => backend.add(scratch.x, scratch.delta, scratch.x_between),
            }
        };
        let has_adapters = step.rows.iter().any(|row| self.slot_adapters[row.slot as usize].is_some());
        let adapters = if has_adapters { &self.slot_adapters[..] } else { &[] };
        let batch = Batch { step, logit_rows: &logit_rows, inputs: &inputs, outputs: &outputs, tap, adapters };
        self.backend.start(&batch, &pass)?;
        Ok(submitted)
    }

    fn unpack(&self, step: Submitted, Finished { sampled, mut outputs }: Finished) -> Result<Output> {
        let Shape { width, vocab, .. } = self.plan.shape;
        let hidden = outputs.split_off(outputs.len() - step.hidden_rows.len());
        let mut output = Output::default();
        if self.head.is_some() {
            let logits = outputs.pop().unwrap_or_default();
            output.rows = row_outputs(&step.rows, &sampled[step.read_rows..], &logits, vocab);
        } else {
            output.rows.resize(step.rows.len(), RowOutput::Nothing);
            for (&name, values) in self.plan.shape.crossing().iter().zip(outputs) {
                output.activations.push(Tensor::from_f32(name, &[values.len() / width, width], values)?);
            }
        }
        for (row, values) in step.hidden_rows.into_iter().zip(hidden) {
            output.rows[row] = RowOutput::Hidden(values);
        }
        Ok(output)
    }

    /// The fields of one layer's state, each with its tensor's name and shape.
    fn state_fields(&self, slot: u32, layer: usize) -> Result<Vec<(Field, NamedShape)>> {
        self.plan.layout.capacity.check_slot(slot)?;
        let fields = layer.checked_sub(self.plan.layers.start).and_then(|index| self.plan.states.get(index));
        let fields = fields.ok_or_else(|| invalid!("the stage has no layer {layer}"))?;
        Ok(fields.iter().copied().zip(self.plan.shape.state_tensors(layer)).collect())
    }
}

impl<B: Backend> Engine for Stage<B> {
    fn submit(&mut self, step: &Step, inputs: &[Tensor]) -> Result<()> {
        ensure!(self.has_room(), "the engine already has {} steps in flight", B::DEPTH);
        let whole_model = self.plan.is_first() && self.plan.is_last();
        step.validate(&self.plan.layout.capacity, self.plan.shape.vocab, whole_model)?;
        self.check_inputs(step, inputs)?;
        self.check_adapters(step)?;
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

    fn load_adapter(&mut self, key: AdapterKey, adapter: &Adapter) -> Result<()> {
        ensure!(!self.adapters.contains_key(&key), "the adapter {key:x} is loaded already");
        let mut factors = Vec::new();
        for (name, [outputs, inputs]) in Adapter::targets(&self.plan.shape, self.plan.layers()) {
            let own = adapter.factors(&name);
            if let Some(own) = own {
                own.down.expect_shape(&[own.rank(), inputs])?;
                own.up.expect_shape(&[own.rank(), outputs])?;
            }
            factors.push(own);
        }
        self.backend.load_adapter(key, &factors)?;
        self.adapters.insert(key, factors.iter().flatten().map(|own| own.bytes()).sum());
        Ok(())
    }

    fn unload_adapter(&mut self, key: AdapterKey) -> Result<()> {
        match self.adapters.remove(&key) {
            Some(_) => self.backend.unload_adapter(key),
            None => Ok(()),
        }
    }

    fn adapter_bytes(&self) -> u64 {
        self.adapters.values().sum()
    }

    fn clear(&mut self) -> Result<()> {
        self.unload_adapters()?;
        (0..self.plan.layout.capacity.slots).try_for_each(|slot| self.backend.reset(slot))
    }

    fn with_slots(mut self: Box<Self>, slots: usize) -> Result<Box<dyn Engine>> {
        let plan = self.plan.with_slots(slots)?;
        self.unload_adapters()?;
        let backend = self.backend.with_slots(&plan)?;
        Ok(Box::new(Self { plan, backend, slot_adapters: vec![None; slots], ..*self }))
    }

    fn read_state(&mut self, slot: u32, layer: usize) -> Result<Vec<Tensor>> {
        let mut state = Vec::new();
        for (field, (name, shape)) in self.state_fields(slot, layer)? {
            let values = self.backend.read_field(slot as usize, field)?;
            state.push(Tensor::from_f32(name, &shape, values)?);
        }
        Ok(state)
    }

    fn write_state(&mut self, slot: u32, layer: usize, state: &[Tensor]) -> Result<()> {
        let fields = self.state_fields(slot, layer)?;
        ensure!(state.len() == fields.len(), "a layer has {} state tensors, not {}", fields.len(), state.len());
        for ((_, (_, shape)), tensor) in fields.iter().zip(state) {
            tensor.expect_shape(shape)?;
        }
        for ((field, _), tensor) in fields.iter().zip(state) {
            self.backend.write_field(slot as usize, *field, &tensor.to_f32())?;
        }
        Ok(())
    }
}
