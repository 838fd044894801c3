//! A device that computes nothing and takes a fixed time, for measuring and testing all that lies around an engine.
//!
//! A slot's state is a hash of the tokens that it has read, and a sample follows from that. So its replies mean nothing,
//! but a token that is lost or repeated still changes them.

use std::collections::{HashMap, VecDeque};
use std::str::FromStr;
use std::thread;
use std::time::{Duration, Instant};

use skein_model::engine::{AdapterKey, Command, Engine, Logprobs, Output, OutputKind, Plan, Row, RowOutput, Step};
use skein_model::sampling::mix;
use skein_model::{Adapter, Error, Result, Tensor};

/// Parsed from a list such as `layer=0.002,load=3,fail=7,hang=9`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Simulation {
    /// The time that a step of any size takes in each layer.
    pub(crate) layer: Duration,
    /// The time that loading a stage takes, with no progress to report.
    load: Duration,
    /// Token ids at which the device fails, and at which it hangs.
    fail: Option<u32>,
    hang: Option<u32>,
}

impl FromStr for Simulation {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut simulation = Self::default();
        let seconds = |value: &str| {
            value.parse().ok().filter(|seconds| (0.0..1e3).contains(seconds)).map(Duration::from_secs_f64)
        };
        for part in text.split(',') {
            let parsed = part.split_once('=').and_then(|(name, value)| match name {
                "layer" => seconds(value).map(|time| simulation.layer = time),
                "load" => seconds(value).map(|time| simulation.load = time),
                "fail" => value.parse().ok().map(|id| simulation.fail = Some(id)),
                "hang" => value.parse().ok().map(|id| simulation.hang = Some(id)),
                _ => None,
            });
            parsed.ok_or("expected a list of layer=SECONDS, load=SECONDS, fail=ID and hang=ID")?;
        }
        Ok(simulation)
    }
}

pub(crate) struct Simulated {
    simulation: Simulation,
    plan: Plan,
    /// Each slot's hash and last sample.
    slots: Vec<(u32, u32)>,
    /// The hash of each adapter that is loaded, and the adapter of each slot that has one.
    adapters: HashMap<AdapterKey, u32>,
    slot_adapters: HashMap<u32, AdapterKey>,
    /// Each step's output, and when it is due.
    in_flight: VecDeque<(Instant, Output)>,
}

impl Simulated {
    pub(crate) fn load(simulation: Simulation, plan: Plan) -> Self {
        if plan.is_first() || plan.is_last() {
            thread::sleep(simulation.load);
        }
        Self {
            simulation,
            slots: vec![(0, 0); plan.layout().capacity.slots],
            plan,
            adapters: HashMap::new(),
            slot_adapters: HashMap::new(),
            in_flight: VecDeque::new(),
        }
    }

    fn compute(&mut self, step: &Step) -> Output {
        for command in &step.commands {
            match *command {
                Command::Reset { slot } => self.slots[slot as usize].0 = 0,
                Command::Copy { slot, from } => self.slots[slot as usize].0 = self.slots[from as usize].0,
                Command::SetSampler { .. } => {}
                Command::SetAdapter { slot, adapter: Some(key) } => _ = self.slot_adapters.insert(slot, key),
                Command::SetAdapter { slot, adapter: None } => _ = self.slot_adapters.remove(&slot),
            }
        }
        let mut tokens = step.tokens.iter();
        let mut output = Output::default();
        for row in &step.rows {
            let adapter = self.slot_adapters.get(&row.slot).and_then(|key| self.adapters.get(key)).unwrap_or(&0);
            let (hash, last) = &mut self.slots[row.slot as usize];
            for &token in tokens.by_ref().take(row.len as usize) {
                // It must fit an f32.
                *hash = mix(*hash << 8 ^ if token == Step::LAST_SAMPLED { *last } else { token } ^ 1 ^ adapter) >> 8;
            }
            if row.output.samples() {
                // The lower half of the vocabulary is left for prompts, and for the ids of faults.
                let vocab = self.plan.shape().vocab as u32;
                *last = vocab - 1 - *hash % vocab.div_ceil(2);
            }
            output.rows.push(self.output_of(row, step.hidden_layer as usize));
        }
        output
    }

    fn output_of(&self, row: &Row, hidden_layer: usize) -> RowOutput {
        let shape = self.plan.shape();
        let token = self.slots[row.slot as usize].1;
        let logprobs = || Logprobs { logprob: -1., top: vec![(0, -1.); row.output.top_logprobs().min(shape.vocab)] };
        match row.output {
            OutputKind::Hidden if self.plan.layers().contains(&hidden_layer) => {
                RowOutput::Hidden(vec![1.; shape.width])
            }
            _ if !self.plan.is_last() => RowOutput::Nothing,
            OutputKind::Sample => RowOutput::Sampled(token, None),
            OutputKind::SampleWithLogprobs { .. } => RowOutput::Sampled(token, Some(logprobs().into())),
            OutputKind::Score { .. } => RowOutput::Scored(vec![logprobs(); row.len as usize]),
            _ => RowOutput::Nothing,
        }
    }
}

impl Engine for Simulated {
    fn submit(&mut self, step: &Step, _: &[Tensor]) -> Result<()> {
        step.validate(&self.plan.layout().capacity, self.plan.shape().vocab, true)?;
        let meets = |id: Option<u32>| id.is_some_and(|id| step.tokens.contains(&id));
        if meets(self.simulation.fail) {
            return Err(Error::Failed("the simulated device failed".into()));
        }
        while meets(self.simulation.hang) {
            thread::park();
        }
        let mut output = self.compute(step);
        if !self.plan.is_last() && !step.tokens.is_empty() {
            let shape = [step.tokens.len(), self.plan.shape().width];
            let tensors = self
                .plan
                .shape()
                .crossing()
                .iter()
                .map(|&name| Tensor::from_f32(name, &shape, vec![0.; shape[0] * shape[1]]));
            output.activations = tensors.collect::<Result<_>>()?;
        }
        let start = self.in_flight.back().map_or(Instant::now(), |(due, _)| *due.max(&Instant::now()));
        let layers = if step.only_samples() { 0 } else { self.plan.layers().len() };
        self.in_flight.push_back((start + self.simulation.layer * layers as u32, output));
        Ok(())
    }

    fn has_room(&self) -> bool {
        self.in_flight.len() < 2
    }

    /// Naps a little, so that many simulated devices can share a few cores.
    fn poll(&mut self) -> Result<Option<Output>> {
        if let Some((due, _)) = self.in_flight.front() {
            thread::sleep(due.saturating_duration_since(Instant::now()).min(Duration::from_micros(200)));
        }
        Ok(self.in_flight.pop_front_if(|(due, _)| *due <= Instant::now()).map(|(_, output)| output))
    }

    /// Only the last stage's hash shows, so any split gives the same if an adapter counts by the last layer.
    fn load_adapter(&mut self, key: AdapterKey, adapter: &Adapter) -> Result<()> {
        let shape = self.plan.shape();
        let tensors = adapter.tensors(shape, shape.layers - 1..shape.layers);
        let bytes = tensors.iter().flat_map(Tensor::hash);
        self.adapters.insert(key, bytes.fold(1, |hash, byte| mix(hash ^ u32::from(byte))));
        Ok(())
    }

    fn unload_adapter(&mut self, key: AdapterKey) -> Result<()> {
        self.adapters.remove(&key);
        Ok(())
    }

    fn adapter_bytes(&self) -> u64 {
        0
    }

    fn clear(&mut self) -> Result<()> {
        self.adapters.clear();
        self.slot_adapters.clear();
        self.slots.fill((0, 0));
        Ok(())
    }

    fn with_slots(self: Box<Self>, slots: usize) -> Result<Box<dyn Engine>> {
        let mut engine = Self { plan: self.plan.with_slots(slots)?, slots: vec![(0, 0); slots], ..*self };
        engine.clear()?;
        Ok(Box::new(engine))
    }

    fn read_state(&mut self, slot: u32, layer: usize) -> Result<Vec<Tensor>> {
        self.plan.layout().capacity.check_slot(slot)?;
        let hash = self.slots[slot as usize].0 as f32;
        let tensor =
            |(name, shape): (String, Vec<usize>)| Tensor::from_f32(name, &shape, vec![hash; shape.iter().product()]);
        self.plan.shape().state_tensors(layer).into_iter().map(tensor).collect()
    }

    fn write_state(&mut self, slot: u32, _: usize, state: &[Tensor]) -> Result<()> {
        self.plan.layout().capacity.check_slot(slot)?;
        self.slots[slot as usize].0 = state.iter().flat_map(Tensor::to_f32).next().unwrap_or(0.) as u32;
        Ok(())
    }
}
