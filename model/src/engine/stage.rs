//! A range of layers on a back end. Everything that comes from outside is checked here.

use std::collections::{BTreeMap, VecDeque};

use super::held::{Held, Holds};
use super::layer::{Embedding, Head, Layer};
use super::parts::Loader;
use super::sampled::row_outputs;
use super::{
    AdapterKey, Backend, Batch, Command, Engine, Field, Finished, Input, Output, OutputKind, Plan, Route, Row,
    RowOutput, Step,
};
use crate::error::{ensure, invalid};
use crate::sampling::Sampler;
use crate::{Adapter, DType, Result, Tensor, Weights};

pub struct Stage<B: Backend> {
    plan: Plan,
    embedding: Embedding<B>,
    layers: Vec<Layer<B>>,
    head: Option<Head<B>>,
    backend: B,
    /// The bytes of each adapter that is loaded.
    adapters: BTreeMap<AdapterKey, u64>,
    slot_adapters: Vec<Option<AdapterKey>>,
    held: Held,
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
    holds: Option<Holds>,
    /// The inputs that the next stage gets unchanged.
    passed_on: Vec<Tensor>,
}

impl Submitted {
    fn new(step: &Step) -> Self {
        Self { rows: step.rows.clone(), read_rows: 0, hidden_rows: Vec::new(), holds: None, passed_on: Vec::new() }
    }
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
            held: Held::new(plan.scratch.x_between, plan.layout.capacity.slots),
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
        if let Some(residual) = inputs.first() {
            ensure!(residual.desc().dtype == DType::F32, "tensor {} should be f32", residual.desc());
        }
        for input in inputs {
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

    fn start_layers(&mut self, step: &Step, tensors: &[Tensor]) -> Result<Submitted> {
        let scratch = &self.plan.scratch;
        let logit_rows = if self.head.is_some() { step.logit_rows() } else { Vec::new() };
        let read_rows = logit_rows.partition_point(|logit_row| logit_row.output == OutputKind::Logits);
        let mut submitted = Submitted { read_rows, holds: self.held.note_batch(step), ..Submitted::new(step) };

        let crossing = |residual| [residual].into_iter().chain(scratch.carried());
        let input = |(buffer, rows): (_, &Tensor)| Input { buffer, first_row: 0, rows: rows.clone() };
        let inputs: Vec<_> = crossing(scratch.x).zip(tensors).map(input).collect();
        let mut outputs = Vec::new();
        match scratch.head {
            Some(head) if read_rows > 0 => outputs.push((head.output, 0..read_rows)),
            Some(_) => {}
            None => {
                // Only the residual stream changes after the first stage, so the other tensors go on as they came.
                submitted.passed_on = tensors.iter().skip(1).cloned().collect();
                let made_here = self.plan.shape.crossing().len() - submitted.passed_on.len();
                outputs
                    .extend(crossing(scratch.x_between).take(made_here).map(|buffer| (buffer, 0..step.tokens.len())));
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
        if let Some(holds) = &submitted.holds {
            outputs.push((scratch.x_between, holds.rows.clone()));
        }
        let ends_in_sum = self.head.is_none() || submitted.holds.is_some();

        let pass = |backend: &mut B| {
            self.embedding.forward(backend, scratch)?;
            for (layer, index) in self.layers.iter().zip(self.plan.layers()) {
                layer.forward(backend, scratch, index > self.plan.layers.start)?;
                if tap == Some(index) {
                    backend.add(scratch.x, scratch.delta, scratch.tap)?;
                }
            }
            if ends_in_sum {
                backend.add(scratch.x, scratch.delta, scratch.x_between)?;
            }
            match &self.head {
                Some(head) if !logit_rows.is_empty() => head.forward(backend, scratch.x, Some(scratch.delta)),
                _ => Ok(()),
            }
        };
        let adapters = adapters_of(step, &self.slot_adapters);
        let route = Route::Layers { tap, ends_in_sum };
        let batch = Batch { step, logit_rows: &logit_rows, inputs: &inputs, outputs: &outputs, route, adapters };
        self.backend.start(&batch, &pass)?;
        Ok(submitted)
    }

    /// For a step that only samples.
    fn start_head(&mut self, step: &Step) -> Result<Submitted> {
        const { assert!(B::DEPTH <= 2, "an output from before the last batch must have reached the host") };
        let head = self.head.as_ref().ok_or_else(|| invalid!("only the last stage samples"))?;
        let (places, inputs) = self.held.places(step)?;
        self.held.note_batch(step);

        let rows = step.rows.iter().map(|&row| Row { len: 1, ..row }).collect();
        let step = &Step { rows, tokens: vec![0; places.len()], masks: step.masks.clone(), ..Step::default() };
        let mut logit_rows = step.logit_rows();
        for (logit_row, place) in logit_rows.iter_mut().zip(places) {
            logit_row.token = place as u32;
        }
        let adapters = adapters_of(step, &self.slot_adapters);
        let batch =
            Batch { step, logit_rows: &logit_rows, inputs: &inputs, outputs: &[], route: Route::Head, adapters };
        self.backend.start(&batch, &|backend| head.forward(backend, self.plan.scratch.x_between, None))?;
        Ok(Submitted::new(step))
    }

    fn unpack(&mut self, step: Submitted, Finished { sampled, mut outputs }: Finished) -> Output {
        if let Some(holds) = step.holds
            && let Some(rows) = outputs.pop()
        {
            self.held.keep(holds, &rows);
        }
        let hidden = outputs.split_off(outputs.len() - step.hidden_rows.len());
        let mut output = Output::default();
        if self.head.is_some() {
            let logits = outputs.first().map(Tensor::to_f32).unwrap_or_default();
            output.rows = row_outputs(&step.rows, &sampled[step.read_rows..], &logits, self.plan.shape.vocab);
        } else {
            output.rows.resize(step.rows.len(), RowOutput::Nothing);
            let tensors = outputs.into_iter().chain(step.passed_on).zip(self.plan.shape.crossing());
            output.activations = tensors.map(|(tensor, name)| tensor.named(name)).collect();
        }
        for (row, vector) in step.hidden_rows.into_iter().zip(hidden) {
            output.rows[row] = RowOutput::Hidden(vector.to_f32());
        }
        output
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
        self.held.check(step)?;
        step.commands.iter().try_for_each(|command| self.apply(command))?;

        let submitted = if step.rows.is_empty() {
            Submitted::new(step)
        } else if step.only_samples() {
            self.start_head(step)?
        } else {
            self.start_layers(step, inputs)?
        };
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
        Ok(self.in_flight.pop_front().map(|step| self.unpack(step, finished)))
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
        self.held = Held::new(self.plan.scratch.x_between, self.plan.layout.capacity.slots);
        (0..self.plan.layout.capacity.slots).try_for_each(|slot| self.backend.reset(slot))
    }

    fn with_slots(mut self: Box<Self>, slots: usize) -> Result<Box<dyn Engine>> {
        let plan = self.plan.with_slots(slots)?;
        self.unload_adapters()?;
        let backend = self.backend.with_slots(&plan)?;
        let held = Held::new(plan.scratch.x_between, slots);
        Ok(Box::new(Self { plan, backend, held, slot_adapters: vec![None; slots], ..*self }))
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

/// Each slot's adapter, or nothing if no row of the step has one.
fn adapters_of<'a>(step: &Step, slot_adapters: &'a [Option<AdapterKey>]) -> &'a [Option<AdapterKey>] {
    if step.rows.iter().any(|row| slot_adapters[row.slot as usize].is_some()) { slot_adapters } else { &[] }
}
