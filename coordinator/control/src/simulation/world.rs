//! Joins the state machines to the simulated workers, clients and store, as their drivers join them to real ones.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use skein_model::engine::{AdapterKey, Step};

use super::clients::Clients;
use super::network::Network;
use super::operator::Operator;
use super::workers::{LinkFault, Workers};
use crate::{
    Action, Commitment, Control, Event, Health, Job, ModelId, ModelSettings, Owner, PipelineId, Role, Settings,
    StoreCall, Transfer, WorkerId,
};

const TICK: Duration = Duration::from_millis(50);

/// A coordinator's place in [`World::coordinators`]. It is its id and its address too.
pub(super) type Node = usize;

pub(super) struct World {
    settings: Settings,
    pub(super) coordinators: Vec<Coordinator>,
    pub(super) agenda: Agenda,
    pub(super) workers: Workers,
    pub(super) clients: Clients,
    pub(super) network: Network,
    pub(super) operator: Operator,
}

pub(super) struct Coordinator {
    pub(super) control: Control,
    pub(super) is_dead: bool,
    /// While it is frozen, what happens to it waits.
    frozen: Option<(Instant, Vec<Happening>)>,
    stopped_at: Option<Instant>,
}

/// The virtual clock, and what is to happen when.
pub(super) struct Agenda {
    pub(super) now: Instant,
    pub(super) rng: Rng,
    happenings: BTreeMap<(Instant, u64), Happening>,
    count: u64,
}

pub(super) enum Happening {
    Tick,
    Event(Node, Event),
    /// A step has been through all its stages.
    Step(PipelineId, u64, Step),
    Transfer {
        pipeline: PipelineId,
        id: u64,
        slot: u32,
        kind: Transfer,
    },
    LoadAdapter(PipelineId, ModelId, AdapterKey),
    /// That call has its next job ready.
    NextJob(Node, usize),
    /// That request has a reader again.
    ReaderWakes(Node, usize),
    Store(Node, StoreCall),
    /// The links between coordinators carry what is on them.
    Traffic,
}

impl Agenda {
    pub(super) fn after(&mut self, delay: Duration, happening: Happening) {
        self.count += 1;
        self.happenings.insert((self.now + delay, self.count), happening);
    }

    pub(super) fn soon(&mut self, happening: Happening) {
        let delay = Duration::from_millis(self.rng.u64(..20));
        self.after(delay, happening);
    }

    fn next_before(&mut self, end: Instant) -> Option<Happening> {
        let next = self.happenings.first_entry().filter(|next| next.key().0 <= end)?;
        self.now = next.key().0;
        Some(next.remove())
    }
}

impl Coordinator {
    pub(super) fn is_running(&self) -> bool {
        !self.is_dead && self.frozen.is_none()
    }

    /// The epoch that it believes itself to lead.
    pub(super) fn epoch(&self) -> Option<u64> {
        match self.control.role() {
            Role::Leading(epoch) if !self.is_dead => Some(*epoch),
            _ => None,
        }
    }
}

impl World {
    /// With one coordinator, which is alone.
    pub(super) fn new(settings: Settings, model: ModelSettings, seed: u64) -> Self {
        let mut world = Self::empty(settings, model, seed);
        world.start(false);
        world
    }

    pub(super) fn empty(settings: Settings, model: ModelSettings, seed: u64) -> Self {
        let now = Instant::now();
        let mut agenda = Agenda { now, rng: Rng::with_seed(!seed), happenings: BTreeMap::new(), count: 0 };
        agenda.after(TICK, Happening::Tick);
        Self {
            coordinators: Vec::new(),
            agenda,
            workers: Workers::new(settings.clone(), now),
            clients: Clients::new(settings.clone()),
            network: Network::new(settings.eviction_timeout),
            operator: Operator::new(model),
            settings,
        }
    }

    /// The first coordinator.
    pub(super) fn control(&self) -> &Control {
        &self.coordinators[0].control
    }

    pub(super) fn start(&mut self, is_in_pool: bool) -> Node {
        let node = self.coordinators.len();
        let own_id = is_in_pool.then_some(node as u64);
        let control = Control::new(self.settings.clone(), own_id, (node as u64) << 32, self.agenda.now);
        self.coordinators.push(Coordinator { control, is_dead: false, frozen: None, stopped_at: None });
        self.network.add_node();
        self.send(node, Event::Owners(Clients::OWNERS));
        self.send(node, Event::AddModel(0, self.operator.first_model(), Commitment::Kept));
        node
    }

    pub(super) fn kill(&mut self, node: Node) {
        self.coordinators[node].is_dead = true;
        self.clients.lose_calls(node, self.agenda.now);
        self.workers.lose_leader(node);
    }

    pub(super) fn freeze_coordinator(&mut self, node: Node, time: Duration) {
        self.coordinators[node].frozen.get_or_insert((self.agenda.now + time, Vec::new()));
    }

    pub(super) fn stop(&mut self, node: Node) {
        self.coordinators[node].stopped_at.get_or_insert(self.agenda.now);
        self.clients.stopping.insert(node);
        self.send(node, Event::Stop);
    }

    pub(super) fn join(&mut self, memory: u64, layer_seconds: f64) -> WorkerId {
        let id = self.workers.add(memory, layer_seconds, &mut self.agenda.rng);
        self.gather_workers();
        id
    }

    pub(super) fn crash(&mut self, worker: WorkerId) {
        if let Some(leader) = self.workers.take_down(worker) {
            self.agenda.soon(Happening::Event(leader, Event::Left(worker)));
        }
    }

    pub(super) fn freeze(&mut self, worker: WorkerId) {
        if let Some(leader) = self.workers.take_down(worker) {
            self.agenda.after(self.settings.eviction_timeout, Happening::Event(leader, Event::Left(worker)));
        }
    }

    pub(super) fn drain(&mut self, worker: WorkerId) {
        self.workers.note_drain(worker, self.agenda.now);
        self.send(0, Event::Drain(worker));
    }

    /// Breaks the link by which the worker gets its steps, if it serves.
    pub(super) fn break_link(&mut self, worker: WorkerId, fault: LinkFault) {
        self.workers.break_link(worker, fault, &mut self.agenda);
    }

    /// Makes a call whose jobs run one after the other, as a reply and its save do.
    pub(super) fn call(&mut self, node: Node, owner: Owner, jobs: Vec<Job>) {
        let unheard_for = self.network.leader_unheard_for(node, self.agenda.now);
        self.clients.call(node, owner, jobs, unheard_for, &mut self.coordinators[node].control, &mut self.agenda);
    }

    pub(super) fn cancel(&mut self, request: usize) {
        if let Some((node, id)) = self.clients.cancel(request, &mut self.agenda) {
            self.send(node, Event::Cancel(id));
        }
    }

    pub(super) fn stall_reader(&mut self, request: usize, time: Duration) {
        self.clients.stall_reader(request, time, &mut self.agenda);
    }

    pub(super) fn run_for(&mut self, time: Duration) {
        let end = self.agenda.now + time;
        while let Some(happening) = self.agenda.next_before(end) {
            self.happen(happening);
        }
        self.agenda.now = end;
    }

    /// Every request has ended rightly, and no slot, state, call or drain is left over.
    pub(super) fn check_the_end(&self) {
        self.clients.check_the_end();
        for Coordinator { control, .. } in self.coordinators.iter().filter(|coordinator| !coordinator.is_dead) {
            assert!(control.serving.schedulers.is_idle(), "a scheduler still holds something");
            assert!(control.admission.is_empty() && control.forwarding.is_empty(), "a call is still open");
            assert_eq!(control.serving.pool.members().draining(), []);
        }
        assert!(!self.workers.has_parked_states(), "a state is still parked");
    }

    pub(super) fn send(&mut self, node: Node, event: Event) {
        self.happen(Happening::Event(node, event));
    }

    fn happen(&mut self, happening: Happening) {
        if let Happening::Event(node, _) | Happening::NextJob(node, _) | Happening::ReaderWakes(node, _) = happening {
            let coordinator = &mut self.coordinators[node];
            if coordinator.is_dead {
                return;
            }
            if let Some((_, waiting)) = &mut coordinator.frozen {
                return waiting.push(happening);
            }
        }
        let now = self.agenda.now;
        match happening {
            Happening::Tick => self.tick(),
            Happening::Event(node, event) => {
                self.coordinators[node].control.handle(event, now);
                self.perform_all(node);
            }
            Happening::Step(pipeline, number, step) => {
                if let Some(event) = self.workers.run_step(pipeline, number, &step, &mut self.agenda) {
                    self.send(node_of(pipeline), event);
                }
            }
            Happening::Transfer { pipeline, id, slot, kind } => {
                let event = self.workers.run_transfer(pipeline, id, slot, kind, &mut self.agenda.rng);
                self.send(node_of(pipeline), event);
            }
            Happening::LoadAdapter(pipeline, adapter, key) => {
                let outcome = self.workers.load_adapter(pipeline, adapter, key, &mut self.agenda.rng);
                self.send(node_of(pipeline), Event::AdapterLoaded { pipeline, key, outcome });
            }
            Happening::NextJob(node, call) => {
                self.clients.next_job(call, &self.workers, &mut self.coordinators[node].control, now);
                self.perform_all(node);
            }
            Happening::ReaderWakes(node, request) => {
                let event = self.clients.wake_reader(request);
                self.send(node, event);
            }
            Happening::Store(node, call) => {
                let reading = self.network.call_store(node, call, &mut self.agenda);
                self.agenda.soon(Happening::Event(node, Event::StoreRead(reading)));
            }
            Happening::Traffic => {
                while let Some((node, event)) = self.network.next_event(&self.coordinators, now) {
                    self.send(node, event);
                }
            }
        }
    }

    fn tick(&mut self) {
        let now = self.agenda.now;
        self.agenda.after(TICK, Happening::Tick);
        self.workers.handle_tick(&mut self.agenda);
        self.happen(Happening::Traffic);
        self.gather_workers();
        for event in self.operator.advance(&self.clients) {
            self.send(0, event);
        }
        for node in 0..self.coordinators.len() {
            if let Some((_, waiting)) = self.coordinators[node].frozen.take_if(|(until, _)| *until <= now) {
                waiting.into_iter().for_each(|happening| self.happen(happening));
            }
            let coordinator = &self.coordinators[node];
            if !coordinator.is_running() {
                continue;
            }
            if coordinator.control.health(now) == Health::Stopped {
                let is_late = coordinator.stopped_at.is_some_and(|since| now - since > self.settings.drain_timeout);
                assert!(is_late || !self.clients.has_calls_at(node), "it stopped with a call unfinished");
                // A lone one stays, to show that it has left nothing behind.
                if coordinator.epoch() != Some(0) {
                    self.kill(node);
                }
            }
            self.send(node, Event::Tick);
        }
    }

    /// Each worker turns to the highest epoch that it can reach.
    fn gather_workers(&mut self) {
        let mut leaders = Vec::new();
        for (node, coordinator) in self.coordinators.iter().enumerate() {
            let is_reachable = coordinator.is_running() && self.network.reaches_workers(node, self.agenda.now);
            leaders.extend(coordinator.epoch().filter(|_| is_reachable).map(|epoch| (epoch, node)));
            if !coordinator.is_dead && !self.network.reaches_workers(node, self.agenda.now) {
                for worker in self.workers.lose_leader(node) {
                    self.agenda.soon(Happening::Event(node, Event::Left(worker)));
                }
            }
        }
        let Some((epoch, leader)) = leaders.into_iter().max() else { return };
        for (node, event) in self.workers.follow(leader, epoch) {
            self.send(node, event);
        }
    }

    fn perform_all(&mut self, node: Node) {
        while let Some(action) = self.coordinators[node].control.poll(self.agenda.now) {
            match action {
                Action::Deliver(id, update) => {
                    if let Some(backlog) = self.clients.deliver(node, id, update, &self.workers, &mut self.agenda) {
                        self.coordinators[node].control.handle(backlog, self.agenda.now);
                    }
                }
                Action::Tried(model, trial) => self.operator.handle_trial(model, trial),
                Action::Store(call) => self.agenda.soon(Happening::Store(node, call)),
                Action::Become(role) => self.network.change_role(node, role, self.agenda.now),
                Action::ToLeader(message) => self.network.send_to_leader(node, message, &mut self.agenda),
                Action::ToFollower(link, message) => self.network.send_to_follower(link, message, &mut self.agenda),
                action => self.workers.perform(node, action, &mut self.agenda),
            }
        }
    }
}

/// The coordinator that made a pipeline.
pub(super) fn node_of(pipeline: PipelineId) -> Node {
    (pipeline >> 32) as Node
}
