//! Joins the state machine to the simulated workers and clients, as the driver joins it to real ones.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use skein_model::engine::Step;

use super::clients::Clients;
use super::workers::{LinkFault, Workers};
use crate::{Action, Control, Event, Health, Job, Owner, PipelineId, Settings, Transfer, WorkerId};

const TICK: Duration = Duration::from_millis(50);
/// How long a frozen worker stays a member.
const EVICTION: Duration = Duration::from_secs(6);

pub(super) struct World {
    pub(super) control: Control,
    pub(super) agenda: Agenda,
    pub(super) workers: Workers,
    pub(super) clients: Clients,
}

/// The virtual clock, and what is to happen when.
pub(super) struct Agenda {
    pub(super) now: Instant,
    pub(super) rng: Rng,
    happenings: BTreeMap<(Instant, u64), Happening>,
    count: u64,
}

pub(super) enum Happening {
    Event(Event),
    /// A step has been through all its stages.
    Step(PipelineId, u64, Step),
    Transfer {
        pipeline: PipelineId,
        id: u64,
        slot: u32,
        kind: Transfer,
    },
    /// The call with this index has its next job ready.
    NextJob(usize),
    /// The request with this index has a reader again.
    ReaderWakes(usize),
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

impl World {
    pub(super) fn new(settings: Settings, seed: u64) -> Self {
        let now = Instant::now();
        let mut agenda = Agenda { now, rng: Rng::with_seed(!seed), happenings: BTreeMap::new(), count: 0 };
        agenda.after(TICK, Happening::Event(Event::Tick));
        Self {
            control: Control::new(settings.clone(), 0, now),
            agenda,
            workers: Workers::new(settings.clone(), now),
            clients: Clients::new(settings),
        }
    }

    pub(super) fn join(&mut self, memory: u64, layer_seconds: f64) -> WorkerId {
        let (id, member) = self.workers.add(memory, layer_seconds, &mut self.agenda.rng);
        self.send(Event::Joined(id, member));
        id
    }

    pub(super) fn crash(&mut self, worker: WorkerId) {
        self.workers.take_down(worker);
        self.agenda.soon(Happening::Event(Event::Left(worker)));
    }

    pub(super) fn freeze(&mut self, worker: WorkerId) {
        self.workers.take_down(worker);
        self.agenda.after(EVICTION, Happening::Event(Event::Left(worker)));
    }

    pub(super) fn drain(&mut self, worker: WorkerId) {
        self.workers.note_drain(worker, self.agenda.now);
        self.send(Event::Drain(worker));
    }

    /// Breaks the link by which the worker gets its steps, if it serves.
    pub(super) fn break_link(&mut self, worker: WorkerId, fault: LinkFault) {
        self.workers.break_link(worker, fault, &mut self.agenda);
    }

    /// Makes a call whose jobs run one after the other, as a reply and its save do.
    pub(super) fn call(&mut self, owner: Owner, jobs: Vec<Job>) {
        self.clients.call(owner, jobs, &mut self.control, &mut self.agenda);
    }

    pub(super) fn cancel(&mut self, request: usize) {
        if let Some(id) = self.clients.cancel(request, &mut self.agenda) {
            self.send(Event::Cancel(id));
        }
    }

    pub(super) fn stall_reader(&mut self, request: usize, time: Duration) {
        self.clients.stall_reader(request, time, &mut self.agenda);
    }

    pub(super) fn stop(&mut self) {
        self.clients.stopped_at = Some(self.agenda.now);
        self.send(Event::Stop);
    }

    pub(super) fn run_for(&mut self, time: Duration) {
        let end = self.agenda.now + time;
        while let Some(happening) = self.agenda.next_before(end) {
            let event = match happening {
                Happening::Event(Event::Tick) => {
                    self.agenda.after(TICK, Happening::Event(Event::Tick));
                    self.workers.handle_tick(&mut self.agenda);
                    if self.control.health(self.agenda.now) == Health::Stopped {
                        self.clients.check_the_stop(self.agenda.now);
                    }
                    Some(Event::Tick)
                }
                Happening::Event(event) => Some(event),
                Happening::Step(pipeline, number, step) => {
                    self.workers.run_step(pipeline, number, &step, &mut self.agenda)
                }
                Happening::Transfer { pipeline, id, slot, kind } => {
                    Some(self.workers.run_transfer(pipeline, id, slot, kind, &mut self.agenda.rng))
                }
                Happening::NextJob(call) => {
                    self.clients.next_job(call, &self.workers, &mut self.control, self.agenda.now)
                }
                Happening::ReaderWakes(request) => Some(self.clients.wake_reader(request)),
            };
            match event {
                Some(event) => self.send(event),
                None => self.perform_all(),
            }
        }
        self.agenda.now = end;
    }

    /// Every request has ended rightly, and no slot, state, call or drain is left over.
    pub(super) fn check_the_end(&self) {
        self.clients.check_the_end();
        assert!(self.control.scheduler.is_idle(), "the scheduler still holds something");
        assert!(self.control.admission.is_empty(), "a call is still admitted");
        assert_eq!(self.control.pool.members().draining(), []);
        assert!(!self.workers.has_parked_states(), "a state is still parked");
    }

    fn send(&mut self, event: Event) {
        self.control.handle(event, self.agenda.now);
        self.perform_all();
    }

    fn perform_all(&mut self) {
        while let Some(action) = self.control.poll(self.agenda.now) {
            if let Action::Deliver(id, update) = action {
                if let Some(backlog) = self.clients.deliver(id, update, &self.workers, &mut self.agenda) {
                    self.control.handle(backlog, self.agenda.now);
                }
            } else {
                self.workers.perform(action, &mut self.agenda);
            }
        }
    }
}
