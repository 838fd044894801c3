//! The simulated workers and network. Steps take their time stage by stage, and transfers overtake them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use skein_model::engine::{Capacity, Command, Footprint, Output, Step, OutputKind};

use super::solo::{advance, draw, permit, state_of, value_of};
use crate::control::planner::Offer;
use crate::control::*;

/// A token that crashes whichever worker reads it first.
pub(super) const POISON: u32 = 99;
const TICK: Duration = Duration::from_millis(50);
const EVICTION: Duration = Duration::from_secs(6);

/// Ways in which the world can misbehave, to show that the checks notice.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Bug {
    SkipsResets,
    RestoresAStaleState,
    KeepsParkedStates,
    SkipsCopies,
}

pub(super) struct World {
    pub(super) control: Control,
    pub(super) requests: Vec<Request>,
    pub(super) bug: Option<Bug>,
    /// How many stages were assigned layers that their worker did not hold.
    pub(super) loads: usize,
    /// Requests that began from the prefix cache.
    pub(super) hits: u64,
    now: Instant,
    rng: Rng,
    agenda: BTreeMap<(Instant, u64), Happening>,
    scheduled: u64,
    workers: Vec<Worker>,
    /// Each open pipeline, and when its last step will have finished.
    pipelines: BTreeMap<PipelineId, (Stages, Capacity, Instant)>,
}

pub(super) struct Request {
    pub(super) work: Job,
    pub(super) updates: Vec<Update>,
    pub(super) is_cancelled: bool,
}

#[derive(Default)]
struct Worker {
    is_down: bool,
    assignment: Option<(PipelineId, std::ops::Range<usize>)>,
    slots: BTreeMap<u32, Slot>,
    parked: BTreeMap<u64, u32>,
}

#[derive(Clone, Copy)]
struct Slot {
    state: u32,
    samples: usize,
    last: u32,
}

const UNKNOWN: Slot = Slot { state: 77, samples: 77, last: 77 };

enum Happening {
    Event(Event),
    Step(PipelineId, u64, Step),
    Transfer(PipelineId, u64, u32, Transfer),
}

impl World {
    pub(super) fn new(settings: Settings, seed: u64) -> Self {
        let (now, (requests, agenda, workers, pipelines)) = (Instant::now(), Default::default());
        let (control, rng) = (Control::new(settings, 0, now), Rng::with_seed(!seed));
        let mut world = Self {
            control,
            requests,
            bug: None,
            loads: 0,
            hits: 0,
            now,
            rng,
            agenda,
            scheduled: 0,
            workers,
            pipelines,
        };
        world.schedule(TICK, Happening::Event(Event::Tick));
        world
    }

    /// The model takes 600 bytes, and a slot 6.
    pub(super) fn join(&mut self, memory: u64, layer_seconds: f64) -> WorkerId {
        let worker = self.workers.len() as u64;
        self.workers.push(Worker::default());
        let footprint = Footprint { embedding: 0, layer: 100, head: 0, layer_state: 1, sampler: 0, scratch: 0 };
        let offer =
            Offer { worker, device: worker.to_string(), memory, footprint, layer_seconds, held: None, blame: 0 };
        let step = Capacity { slots: 1, tokens: self.rng.usize(8..32), logit_rows: self.rng.usize(2..8) };
        let member = Member { name: worker.to_string(), address: String::new(), backend: String::new(), offer, step };
        self.send(Event::Joined(worker, member));
        worker
    }

    pub(super) fn living(&self) -> Vec<WorkerId> {
        (0..self.workers.len() as u64).filter(|&id| !self.workers[id as usize].is_down).collect()
    }

    pub(super) fn crash(&mut self, worker: WorkerId) {
        self.workers[worker as usize].is_down = true;
        self.soon(Happening::Event(Event::Left(worker)));
    }

    pub(super) fn hang(&mut self, worker: WorkerId) {
        self.workers[worker as usize].is_down = true;
        self.schedule(EVICTION, Happening::Event(Event::Left(worker)));
    }

    pub(super) fn submit(&mut self, work: Job) {
        self.requests.push(Request { work: work.clone(), updates: Vec::new(), is_cancelled: false });
        self.send(Event::Submit(self.requests.len() as u64 - 1, work));
    }

    pub(super) fn cancel(&mut self, id: SequenceId) {
        if let Some(request) = self.requests.get_mut(id as usize) {
            request.is_cancelled = true;
            self.send(Event::Cancel(id));
        }
    }

    pub(super) fn send(&mut self, event: Event) {
        self.control.handle(event, self.now);
        while let Some(action) = self.control.poll(self.now) {
            self.perform(action);
        }
    }

    pub(super) fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(next) = self.agenda.first_entry().filter(|next| next.key().0 <= end) {
            let ((time, _), happening) = next.remove_entry();
            self.now = time;
            let event = match happening {
                Happening::Event(Event::Tick) => {
                    self.schedule(TICK, Happening::Event(Event::Tick));
                    Some(Event::Tick)
                }
                Happening::Event(event) => Some(event),
                Happening::Step(pipeline, number, step) => self.run_step(pipeline, number, &step),
                Happening::Transfer(pipeline, id, slot, kind) => self.run_transfer(pipeline, id, slot, kind),
            };
            event.into_iter().for_each(|event| self.send(event));
        }
        self.now = end;
    }

    pub(super) fn is_clean(&self) -> bool {
        self.control.scheduler.is_empty()
            && self.control.pool.draining(self.now).is_empty()
            && self.workers.iter().all(|worker| worker.is_down || worker.parked.is_empty())
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::Assign { pipeline, stages, stage, capacity } => {
                let (id, layers) = stages[stage].clone();
                let worker = &mut self.workers[id as usize];
                let before = worker.assignment.replace((pipeline, layers.clone()));
                assert!(
                    before.as_ref().is_none_or(|(old, _)| !self.pipelines.contains_key(old)),
                    "a worker was in use"
                );
                let must_load = before.is_none_or(|(_, held)| held != layers);
                worker.slots.clear();
                self.loads += usize::from(must_load);
                if !worker.is_down {
                    let (ready, time) =
                        (Report::Ready { token_seconds: 0.001 }, self.rng.u64(..if must_load { 500 } else { 10 }));
                    self.schedule(
                        Duration::from_millis(time),
                        Happening::Event(Event::Report { pipeline, stage, report: ready }),
                    );
                }
                self.pipelines.insert(pipeline, (stages, capacity, self.now));
            }
            Action::Open { .. } => {}
            Action::Step { pipeline, number, step } => {
                let (stages, capacity, done) = self.pipelines.get_mut(&pipeline).unwrap();
                step.validate(capacity, 100, stages.len() == 1).unwrap();
                *done = self.now.max(*done) + Duration::from_millis(self.rng.u64(1..30));
                let wait = *done - self.now;
                self.schedule(wait, Happening::Step(pipeline, number, step));
            }
            Action::Close(pipeline) => drop(self.pipelines.remove(&pipeline)),
            Action::Transfer { pipeline, id, slot, kind, .. } => {
                self.soon(Happening::Transfer(pipeline, id, slot, kind))
            }
            Action::Discard(_) if self.bug == Some(Bug::KeepsParkedStates) => {}
            Action::Discard(Parked { key, stages }) => {
                stages.iter().for_each(|(id, _)| _ = self.workers[*id as usize].parked.remove(&key))
            }
            Action::Dismiss { worker, .. } => self.workers[worker as usize].is_down = true,
            Action::Deliver(_, Update::Cached(_)) => self.hits += 1,
            Action::Deliver(id, update) => {
                let request = &mut self.requests[id as usize];
                request.updates.push(update);
                if matches!(&request.job.task, Task::Generate(params) if params.permit.mask.is_some()) {
                    let next = permit(request.updates.len());
                    self.soon(Happening::Event(Event::Permit(id, next)));
                }
            }
        }
    }

    /// The workers of a pipeline that is open, if they all work.
    fn stages(&self, pipeline: PipelineId) -> Option<Vec<usize>> {
        let stages = self.pipelines.get(&pipeline)?.0.iter().map(|(id, _)| *id as usize);
        stages.map(|id| (!self.workers[id].is_down).then_some(id)).collect()
    }

    fn run_step(&mut self, pipeline: PipelineId, number: u64, step: &Step) -> Option<Event> {
        let stages = self.stages(pipeline)?;
        if step.tokens.contains(&POISON) {
            self.crash(stages[0] as u64);
            return None;
        }
        let mut outputs = Vec::new();
        for &id in &stages {
            let slots = &mut self.workers[id].slots;
            for command in &step.commands {
                match command {
                    Command::Reset { .. } if self.bug == Some(Bug::SkipsResets) && number > 9 => {}
                    Command::Reset { slot } => slots.entry(*slot).or_insert(UNKNOWN).state = 0,
                    Command::Copy { .. } if self.bug == Some(Bug::SkipsCopies) => {}
                    Command::Copy { slot, from } => {
                        slots.entry(*slot).or_insert(UNKNOWN).state = slots.get(from).unwrap_or(&UNKNOWN).state
                    }
                    Command::SetSampler { slot, history, .. } => {
                        slots.entry(*slot).or_insert(UNKNOWN).samples = history.len()
                    }
                }
            }
            let (mut tokens, mut targets, mut output) = (step.tokens.iter(), step.targets.iter(), Output::default());
            for row in &step.rows {
                let slot = slots.entry(row.slot).or_insert(UNKNOWN);
                let mut scored = Vec::new();
                for &token in tokens.by_ref().take(row.len as usize) {
                    slot.state = advance(slot.state, if token == Step::LAST_SAMPLED { slot.last } else { token });
                    scored.extend(row.output.scores().then(|| (slot.state, *targets.next().unwrap())));
                }
                if row.output.samples() {
                    let mask = step.masks.iter().find(|(masked, _)| *masked == row.slot).map(|(_, mask)| &**mask);
                    (slot.last, slot.samples) =
                        (*output.tokens.push_mut(draw(slot.state, slot.samples, mask)), slot.samples + 1);
                    scored.extend(row.output.ranks().then_some((slot.state, slot.last)));
                }
                for (state, token) in scored {
                    output.logprobs.push((state ^ token) as f32);
                    output.ranks.extend([(state, 0.); Output::RANKS].iter().filter(|_| row.output.ranks()));
                }
                output.hidden.extend((row.output == OutputKind::Hidden).then_some((slot.state ^ step.hidden_layer) as f32));
            }
            outputs.push(output);
        }
        outputs.dedup();
        assert_eq!(outputs.len(), 1, "the stages disagree");
        let report = Report::Result { number, output: outputs.pop()? };
        Some(Event::Report { pipeline, stage: stages.len() - 1, report })
    }

    fn run_transfer(&mut self, pipeline: PipelineId, transfer: u64, slot: u32, kind: Transfer) -> Option<Event> {
        let Some(stages) = self.stages(pipeline) else {
            return Some(Event::Transferred { pipeline, transfer, outcome: Outcome::Unknown });
        };
        let current = self.workers[stages[0]].slots.get(&slot).unwrap_or(&UNKNOWN).state;
        let incoming = match &kind {
            Transfer::Park | Transfer::Snapshot => Some(current),
            Transfer::Restore(_) if self.bug == Some(Bug::RestoresAStaleState) => Some(current),
            Transfer::Restore(state) => Some(value_of(state)),
            Transfer::Pull(Parked { key, stages }) => {
                let holders = stages.iter().map(|(id, _)| &self.workers[*id as usize]);
                holders
                    .map(|holder| holder.parked.get(key).copied().filter(|_| !holder.is_down))
                    .collect::<Option<Vec<_>>>()
                    .map(|parts| parts[0])
            }
        };
        // A refusal may come after some of the stages have acted.
        let is_refused = incoming.is_none() || self.rng.u8(..40) == 0;
        for id in stages.into_iter().skip(usize::from(is_refused)) {
            let (worker, state) = (&mut self.workers[id], incoming.unwrap_or(5));
            worker.slots.entry(slot).or_insert(UNKNOWN).state = state;
            worker.parked.extend(matches!(kind, Transfer::Park).then_some((transfer, state)));
        }
        let snapshot = matches!(kind, Transfer::Snapshot).then(|| state_of(current));
        Some(Event::Transferred {
            pipeline,
            transfer,
            outcome: if is_refused { Outcome::Refused } else { Outcome::Done(snapshot) },
        })
    }

    fn soon(&mut self, happening: Happening) {
        let delay = Duration::from_millis(self.rng.u64(..20));
        self.schedule(delay, happening);
    }

    fn schedule(&mut self, delay: Duration, happening: Happening) {
        self.scheduled += 1;
        self.agenda.insert((self.now + delay, self.scheduled), happening);
    }
}
