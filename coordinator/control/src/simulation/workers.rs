//! The simulated workers and their links. Steps take their time, and transfers overtake them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use fastrand::Rng;
use skein_model::engine::{AdapterKey, Capacity, Footprint, Step, StepTime};

use super::solo::{state_of, value_of};
use super::stage::{Stage, UNKNOWN};
use super::world::{Agenda, Happening, Node, node_of};
use super::{Bug, is_planted};
use crate::{
    Action, AdapterOutcome, Event, Fault, Fit, Member, ModelId, Outcome, Parked, PipelineId, Progress, Report,
    SequenceId, Settings, Stages, Transfer, WorkerId,
};

/// A token that crashes the first worker that it reaches.
pub(super) const POISON: u32 = 99;

/// What can go wrong where a stage gets its steps, and on the link that closes the ring.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum LinkFault {
    SenderNotices,
    ReceiverNotices,
    /// Steps vanish on the link, and nobody reports it.
    Dark,
    /// Steps arrive, but the device never finishes one. The worker still answers.
    HungDevice,
    /// The last stage cannot send its tokens to the first, and says so.
    ReturnBreaks,
    /// Those tokens vanish. Only a step that runs ahead is held up by that.
    ReturnDark,
}

impl LinkFault {
    pub(super) const ALL: [Self; 6] = [
        Self::SenderNotices,
        Self::ReceiverNotices,
        Self::Dark,
        Self::HungDevice,
        Self::ReturnBreaks,
        Self::ReturnDark,
    ];
}

pub(super) struct Workers {
    settings: Settings,
    workers: Vec<Worker>,
    pipelines: BTreeMap<PipelineId, Pipeline>,
    /// The pipeline that was closed last, which a warning may then be about.
    closed: Option<(PipelineId, Pipeline)>,
    records: BTreeMap<SequenceId, Record>,
    /// Whether some loads take longer than `pipeline_timeout`, and some never end.
    pub(super) has_bad_loads: bool,
    /// How many stages were assigned layers that their worker did not hold.
    pub(super) loads: usize,
    pub(super) refusals: u64,
    /// The pipelines that have ended with a step in flight.
    pub(super) crashes: u64,
    /// When each model last had an open pipeline with no worker that drains.
    last_usable: BTreeMap<ModelId, Instant>,
    /// The base of each adapter that has been sent to a pipeline.
    bases: BTreeMap<ModelId, ModelId>,
    started: Instant,
    pub(super) seen: BTreeMap<&'static str, u64>,
}

/// What the workers have seen of one sequence.
#[derive(Clone, Copy, Default)]
pub(super) struct Record {
    pub(super) rows: usize,
    /// The pipelines that ended with a row of it in flight, and whether the last had no other's.
    pub(super) crashes: usize,
    pub(super) crashed_alone: bool,
}

struct Worker {
    /// It has no fits.
    member: Member,
    step: Capacity,
    layer_seconds: f64,
    is_down: bool,
    draining_since: Option<Instant>,
    /// The coordinator that it is a member of, and the highest epoch that it has seen.
    leader: Option<Node>,
    epoch: u64,
    /// The highest epoch of any step that it has taken.
    step_epoch: u64,
    stages: BTreeMap<ModelId, Stage>,
    parked: BTreeMap<u64, u32>,
}

struct Pipeline {
    model: ModelId,
    epoch: u64,
    stages: Stages,
    capacity: Capacity,
    is_open: bool,
    has_stalled_load: bool,
    /// The stage that gets no steps through, and why.
    fault: Option<(usize, LinkFault)>,
    in_flight: VecDeque<Vec<SequenceId>>,
    /// Whether a step has been lost to that fault, and so all that follow it.
    is_stuck: bool,
    finished: u64,
    /// When its last step will have finished.
    busy_until: Instant,
}

impl Workers {
    pub(super) fn new(settings: Settings, now: Instant) -> Self {
        Self {
            settings,
            workers: Vec::new(),
            pipelines: BTreeMap::new(),
            closed: None,
            records: BTreeMap::new(),
            has_bad_loads: false,
            loads: 0,
            refusals: 0,
            crashes: 0,
            last_usable: BTreeMap::new(),
            bases: BTreeMap::new(),
            started: now,
            seen: BTreeMap::new(),
        }
    }

    pub(super) fn add(&mut self, memory: u64, layer_seconds: f64, rng: &mut Rng) -> WorkerId {
        let id = self.workers.len() as u64;
        let member = Member {
            name: id.to_string(),
            address: String::new(),
            backend: String::new(),
            device: id.to_string(),
            memory,
            fits: BTreeMap::new(),
        };
        self.workers.push(Worker {
            member,
            step: Capacity { slots: 1, tokens: rng.usize(8..32), logit_rows: rng.usize(3..8) },
            layer_seconds,
            is_down: false,
            draining_since: None,
            leader: None,
            epoch: 0,
            step_epoch: 0,
            stages: BTreeMap::new(),
            parked: BTreeMap::new(),
        });
        id
    }

    /// Has every worker join that leader, unless it knows a higher epoch. Gives what the coordinators hear of that.
    pub(super) fn follow(&mut self, leader: Node, epoch: u64) -> Vec<(Node, Event)> {
        let mut events = Vec::new();
        for (worker, id) in self.workers.iter_mut().zip(0..) {
            let is_stale = epoch < worker.epoch && !is_planted(Bug::ObeysOldEpochs);
            if worker.is_down || worker.leader == Some(leader) || is_stale {
                continue;
            }
            events.extend(worker.leave().map(|old| (old, Event::Left(id))));
            worker.leader = Some(leader);
            worker.epoch = epoch;
            let fits = [(0, Ok(worker.fit(0)))].into();
            events.push((leader, Event::Joined(id, Member { fits, ..worker.member.clone() })));
        }
        events
    }

    /// Gives the workers that were its members.
    pub(super) fn lose_leader(&mut self, node: Node) -> Vec<WorkerId> {
        let members = self.workers.iter_mut().zip(0..).filter(|(worker, _)| worker.leader == Some(node));
        members.filter_map(|(worker, id)| worker.leave().map(|_| id)).collect()
    }

    pub(super) fn last_usable(&self, model: ModelId) -> Instant {
        self.last_usable.get(self.bases.get(&model).unwrap_or(&model)).copied().unwrap_or(self.started)
    }

    pub(super) fn living(&self) -> Vec<WorkerId> {
        (0..self.workers.len() as u64).filter(|&id| !self.workers[id as usize].is_down).collect()
    }

    /// Gives the coordinator that it was a member of.
    pub(super) fn take_down(&mut self, worker: WorkerId) -> Option<Node> {
        self.workers[worker as usize].is_down = true;
        self.workers[worker as usize].leader
    }

    pub(super) fn note_drain(&mut self, worker: WorkerId, now: Instant) {
        self.workers[worker as usize].draining_since.get_or_insert(now);
    }

    pub(super) fn break_link(&mut self, worker: WorkerId, fault: LinkFault, agenda: &mut Agenda) {
        for (&id, pipeline) in
            self.pipelines.iter_mut().filter(|(_, pipeline)| pipeline.is_open && pipeline.fault.is_none())
        {
            let Some(stage) = pipeline.stages.iter().position(|(member, _)| *member == worker) else { continue };
            let last = pipeline.stages.len() - 1;
            pipeline.fault = match fault {
                LinkFault::ReturnBreaks | LinkFault::ReturnDark if last == 0 => return,
                LinkFault::ReturnBreaks | LinkFault::ReturnDark => Some((last, fault)),
                _ => Some((stage, fault)),
            };
            match fault {
                LinkFault::ReturnBreaks => agenda.soon(failed(id, last, Fault::LinkAfter)),
                LinkFault::SenderNotices if stage > 0 => agenda.soon(failed(id, stage - 1, Fault::LinkAfter)),
                LinkFault::SenderNotices | LinkFault::ReceiverNotices => {
                    agenda.soon(failed(id, stage, Fault::LinkBefore))
                }
                LinkFault::Dark | LinkFault::HungDevice | LinkFault::ReturnDark => {}
            }
        }
    }

    /// A fault under an idle pipeline would never show. This has those stages report it.
    pub(super) fn mend_links(&self, agenda: &mut Agenda) {
        for (&id, pipeline) in self.pipelines.iter().filter(|(_, pipeline)| pipeline.in_flight.is_empty()) {
            if let Some((stage, _)) = pipeline.fault {
                agenda.soon(failed(id, stage, Fault::Own));
            }
        }
    }

    pub(super) fn record_of(&self, id: SequenceId) -> Record {
        self.records.get(&id).copied().unwrap_or_default()
    }

    pub(super) fn has_parked_states(&self) -> bool {
        self.workers.iter().any(|worker| !worker.is_down && !worker.parked.is_empty())
    }

    /// The stages of a stuck pipeline report how far they have got.
    pub(super) fn handle_tick(&mut self, agenda: &mut Agenda) {
        for (&id, pipeline) in self.pipelines.iter().filter(|(_, pipeline)| pipeline.is_open) {
            if self.workers_of(pipeline).all(|worker| worker.draining_since.is_none()) {
                self.last_usable.insert(pipeline.model, agenda.now);
            }
            let Some((stuck, fault)) = pipeline.fault else { continue };
            let sent = pipeline.finished + pipeline.in_flight.len() as u64;
            for stage in 0..pipeline.stages.len() {
                let mut progress =
                    Progress { received: pipeline.finished, finished: pipeline.finished, ..Progress::default() };
                match fault {
                    LinkFault::ReturnDark if stage == 0 && pipeline.is_stuck => {
                        progress.received += 1;
                        progress.awaits_token = true;
                    }
                    LinkFault::ReturnDark => {}
                    LinkFault::HungDevice if stage == stuck => {
                        progress.received = sent;
                        // A step behind the stuck one may be waiting for its token.
                        progress.awaits_token = stage == 0 && pipeline.in_flight.len() > 1;
                    }
                    _ if stage < stuck => progress = Progress { received: sent, finished: sent, ..progress },
                    _ => {}
                }
                let report = Report::Progress(progress);
                agenda.soon(reported(id, stage, report));
            }
        }
    }

    pub(super) fn perform(&mut self, node: Node, action: Action, agenda: &mut Agenda) {
        match action {
            Action::Describe { worker, model } => {
                let fit = Ok(self.workers[worker as usize].fit(model));
                if !self.workers[worker as usize].is_down {
                    agenda.soon(Happening::Event(node, Event::Described { worker, model, fit }));
                }
            }
            Action::Assign { pipeline, model, bytes, stages, stage, capacity } => {
                self.pipelines.entry(pipeline).or_insert(Pipeline {
                    model,
                    epoch: self.workers[stages[stage].0 as usize].epoch,
                    stages,
                    capacity,
                    is_open: false,
                    has_stalled_load: false,
                    fault: None,
                    is_stuck: false,
                    in_flight: VecDeque::new(),
                    finished: 0,
                    busy_until: agenda.now,
                });
                self.assign(pipeline, stage, bytes, agenda);
            }
            Action::Open { pipeline, .. } => self.pipelines.get_mut(&pipeline).unwrap().is_open = true,
            Action::Step { pipeline: id, number, step, sequences } => {
                let pipeline = self.pipelines.get_mut(&id).unwrap();
                step.validate(&pipeline.capacity, 100, true).unwrap();
                for sequence in &sequences {
                    self.records.entry(*sequence).or_default().rows += 1;
                }
                pipeline.in_flight.push_back(sequences);
                // A whole model may have a step that only samples before each of the others.
                let most = if pipeline.stages.len() == 1 { 4 } else { pipeline.stages.len() + 1 };
                assert!(pipeline.in_flight.len() <= most, "too many steps are in flight");
                pipeline.busy_until =
                    agenda.now.max(pipeline.busy_until) + Duration::from_millis(agenda.rng.u64(1..30));
                agenda.after(pipeline.busy_until - agenda.now, Happening::Step(id, number, step));
            }
            Action::Close(id) => {
                self.closed = self.pipelines.remove_entry(&id);
                let in_flight = self.closed.iter().flat_map(|(_, pipeline)| pipeline.in_flight.iter().flatten());
                let in_flight: BTreeSet<_> = in_flight.collect();
                self.crashes += u64::from(!in_flight.is_empty());
                for sequence in &in_flight {
                    let record = self.records.entry(**sequence).or_default();
                    record.crashes += 1;
                    record.crashed_alone = in_flight.len() == 1;
                }
            }
            Action::Transfer { pipeline, id, slot, kind, .. } => {
                agenda.soon(Happening::Transfer { pipeline, id, slot, kind })
            }
            Action::LoadAdapter { pipeline, adapter, key, .. } => {
                self.bases.insert(adapter, self.pipelines[&pipeline].model);
                let time = Duration::from_millis(agenda.rng.u64(..200));
                agenda.after(time, Happening::LoadAdapter(pipeline, adapter, key));
            }
            Action::UnloadAdapter { pipeline, key, .. } => {
                for worker in self.working_stages(pipeline).unwrap_or_default() {
                    self.workers[worker]
                        .stages
                        .get_mut(&self.pipelines[&pipeline].model)
                        .unwrap()
                        .adapters
                        .remove(&key);
                }
            }
            Action::Discard(_) if is_planted(Bug::KeepsParkedStates) => {}
            Action::Discard(Parked { key, stages }) => {
                for (id, _) in stages.iter() {
                    self.workers[*id as usize].parked.remove(&key);
                }
            }
            Action::Dismiss { worker, released: true } => _ = self.take_down(worker),
            Action::Dismiss { worker, released: false } => {
                let worker = &mut self.workers[worker as usize];
                if worker.leader == Some(node) {
                    worker.leave();
                }
            }
            Action::Log { text, is_warning: true } => self.check_failure(&text, agenda.now),
            _ => {}
        }
    }

    /// A pipeline may fail only for a fault that it really had, and the watchdog must name the right worker.
    fn check_failure(&mut self, warning: &str, now: Instant) {
        // One that no worker has heard of yet can only have lost a member.
        let Some((id, pipeline)) = self.closed.take() else {
            return assert!(!warning.contains("timeout"), "{warning}");
        };
        let is_lost = self.workers_of(&pipeline).any(|worker| {
            let has_left = worker.stages.get(&pipeline.model).is_none_or(|stage| stage.assignment != Some(id));
            worker.is_down
                || (has_left && pipeline.epoch > 0)
                || worker.draining_since.is_some_and(|since| now - since > self.settings.drain_timeout)
        });
        assert!(is_lost || pipeline.has_stalled_load || pipeline.fault.is_some(), "nothing was wrong, but {warning}");
        if let Some((stage, fault)) = pipeline.fault
            && !is_lost
            && warning.contains("--step-timeout")
        {
            assert!(warning.contains(&format!("worker {} (", pipeline.stages[stage].0)), "{warning}");
            self.note(if fault == LinkFault::ReturnDark { "dark return" } else { "located stall" });
        }
    }

    /// A worker refuses any coordinator but its own.
    fn assign(&mut self, id: PipelineId, stage: usize, bytes: u64, agenda: &mut Agenda) {
        let model = self.pipelines[&id].model;
        let (worker, layers) = self.pipelines[&id].stages[stage].clone();
        let worker = &mut self.workers[worker as usize];
        if worker.leader != Some(node_of(id)) && !worker.is_down {
            return agenda.soon(failed(id, stage, Fault::Own));
        }
        let before = worker.stages.remove(&model);
        let is_in_use = |stage: &&Stage| stage.assignment.is_some_and(|id| self.pipelines.contains_key(&id));
        assert!(before.as_ref().filter(is_in_use).is_none(), "a worker was in use");
        let used: u64 = worker.stages.values().filter(is_in_use).map(|stage| stage.bytes).sum();
        assert!(used + bytes <= worker.member.memory, "a worker was given more than its memory holds");
        let must_load = before.is_none_or(|before| before.layers != layers);
        worker.stages.insert(
            model,
            Stage { assignment: Some(id), layers, bytes, slots: BTreeMap::new(), adapters: BTreeMap::new() },
        );
        let is_down = worker.is_down;
        self.loads += usize::from(must_load);

        let pipeline = self.pipelines.get_mut(&id).unwrap();
        let report = |report| reported(id, stage, report);
        let ready = report(Report::Ready(StepTime::new(0.001, 0.000_1)));
        match agenda.rng.u8(..40) {
            _ if is_down => {}
            0 if must_load && self.has_bad_loads => {
                pipeline.has_stalled_load = true;
                self.note("stalled load");
            }
            1 if must_load && self.has_bad_loads => {
                let time = self.settings.pipeline_timeout * 3 / 2;
                for tenth in 1..10 {
                    agenda.after(time * tenth / 10, report(Report::Loaded(tenth as f32 / 10.)));
                }
                agenda.after(time, ready);
                self.note("slow load");
            }
            _ => {
                let time = Duration::from_millis(agenda.rng.u64(..if must_load { 500 } else { 10 }));
                agenda.after(time, ready);
            }
        }
    }

    pub(super) fn run_step(&mut self, id: PipelineId, number: u64, step: &Step, agenda: &mut Agenda) -> Option<Event> {
        let stages = self.working_stages(id)?;
        let pipeline = self.pipelines.get_mut(&id)?;
        pipeline.is_stuck |= match pipeline.fault {
            Some((_, LinkFault::ReturnDark)) => step.tokens.contains(&Step::LAST_SAMPLED),
            fault => fault.is_some(),
        };
        if pipeline.is_stuck {
            return None;
        }
        if step.tokens.contains(&POISON) {
            self.take_down(stages[0] as u64);
            agenda.soon(Happening::Event(node_of(id), Event::Left(stages[0] as u64)));
            return None;
        }
        pipeline.in_flight.pop_front();
        pipeline.finished += 1;
        let (model, epoch) = (pipeline.model, pipeline.epoch);
        let mut outputs = Vec::new();
        for &worker in &stages {
            let worker = &mut self.workers[worker];
            assert!(epoch >= worker.step_epoch, "a worker went back to an older epoch");
            worker.step_epoch = epoch;
            outputs.push(worker.stages.get_mut(&model)?.compute(model, number, step));
        }
        let slots = &self.workers[stages[0]].stages[&model].slots;
        if step.rows.iter().any(|row| slots[&row.slot].adapter.is_some()) {
            self.note("adapter row");
        }
        if step.only_samples() {
            assert_eq!(stages.len(), 1, "a split pipeline held an output");
            self.note("held output");
        }
        outputs.dedup();
        assert_eq!(outputs.len(), 1, "the stages disagree");
        let report = Report::Result { number, rows: outputs.pop()? };
        Some(Event::Report { pipeline: id, stage: stages.len() - 1, report })
    }

    pub(super) fn run_transfer(
        &mut self,
        pipeline: PipelineId,
        transfer: u64,
        slot: u32,
        kind: Transfer,
        rng: &mut Rng,
    ) -> Event {
        let Some(stages) = self.working_stages(pipeline) else {
            return Event::Transferred { pipeline, transfer, outcome: Outcome::Unknown };
        };
        let model = self.pipelines[&pipeline].model;
        let current = self.workers[stages[0]].stages[&model].slots.get(&slot).unwrap_or(&UNKNOWN).state;
        let incoming = match &kind {
            Transfer::Park | Transfer::Snapshot => Some(current),
            Transfer::Restore(_) if is_planted(Bug::RestoresAStaleState) => Some(current),
            Transfer::Restore(state) => Some(value_of(state)),
            Transfer::Pull(Parked { key, stages }) => {
                let holders = stages.iter().map(|(id, _)| &self.workers[*id as usize]);
                let parts = holders.map(|holder| holder.parked.get(key).copied().filter(|_| !holder.is_down));
                parts.collect::<Option<Vec<_>>>().map(|parts| parts[0])
            }
        };
        // A refusal may come after some of the stages have acted.
        let is_refused = incoming.is_none() || rng.u8(..40) == 0;
        for id in stages.into_iter().skip(usize::from(is_refused)) {
            let worker = &mut self.workers[id];
            let state = incoming.unwrap_or(5);
            worker.stages.get_mut(&model).unwrap().slot(slot).state = state;
            if matches!(kind, Transfer::Park) {
                worker.parked.insert(transfer, state);
            }
        }
        self.refusals += u64::from(is_refused);
        let snapshot = matches!(kind, Transfer::Snapshot).then(|| state_of(current));
        let outcome = if is_refused { Outcome::Refused } else { Outcome::Done(snapshot) };
        Event::Transferred { pipeline, transfer, outcome }
    }

    /// A refusal may come after some of the stages have loaded it.
    pub(super) fn load_adapter(
        &mut self,
        pipeline: PipelineId,
        adapter: ModelId,
        key: AdapterKey,
        rng: &mut Rng,
    ) -> AdapterOutcome {
        let Some(stages) = self.working_stages(pipeline) else { return AdapterOutcome::Broken };
        let is_refused = rng.u8(..15) == 0;
        for worker in stages.into_iter().skip(usize::from(is_refused)) {
            self.workers[worker]
                .stages
                .get_mut(&self.pipelines[&pipeline].model)
                .unwrap()
                .adapters
                .insert(key, adapter);
        }
        if is_refused {
            self.note("refused adapter");
            return AdapterOutcome::Refused("it is out of memory".into());
        }
        AdapterOutcome::Loaded
    }

    /// The workers of a pipeline that has not been closed, if they are all up and still hold its assignment.
    fn working_stages(&self, id: PipelineId) -> Option<Vec<usize>> {
        let pipeline = self.pipelines.get(&id)?;
        let holds =
            |worker: &Worker| worker.stages.get(&pipeline.model).is_some_and(|stage| stage.assignment == Some(id));
        let is_whole = self.workers_of(pipeline).all(|worker| !worker.is_down && holds(worker));
        is_whole.then(|| pipeline.stages.iter().map(|(worker, _)| *worker as usize).collect())
    }

    fn workers_of(&self, pipeline: &Pipeline) -> impl Iterator<Item = &Worker> {
        pipeline.stages.iter().map(|(id, _)| &self.workers[*id as usize])
    }

    fn note(&mut self, what: &'static str) {
        *self.seen.entry(what).or_default() += 1;
    }
}

fn failed(pipeline: PipelineId, stage: usize, fault: Fault) -> Happening {
    reported(pipeline, stage, Report::Failed(fault, "its link broke".into()))
}

fn reported(pipeline: PipelineId, stage: usize, report: Report) -> Happening {
    Happening::Event(node_of(pipeline), Event::Report { pipeline, stage, report })
}

impl Worker {
    /// A layer takes 100 bytes, and 1 more for each slot.
    fn fit(&self, model: ModelId) -> Fit {
        Fit {
            footprint: Footprint { embedding: 0, layer: 100, head: 0, layer_state: 1, sampler: 0, scratch: 0 },
            step: self.step,
            layer_seconds: self.layer_seconds,
            held: self.stages.get(&model).map(|stage| stage.layers.clone()),
        }
    }

    /// Ends its assignments and its membership, and gives the coordinator that it has left.
    fn leave(&mut self) -> Option<Node> {
        for stage in self.stages.values_mut() {
            stage.assignment = None;
        }
        self.parked.clear();
        self.leader.take()
    }
}
