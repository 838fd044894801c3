//! The one task that owns the control plane, and does its I/O. It decides nothing, and never waits for a client or a
//! worker: it turns what they send into events, and carries out the actions that follow.

mod handle;
mod readers;
mod status;

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use skein_proto::cluster::Step;
use skein_proto::v1::inference_service_server::SERVICE_NAME;
use tokio::sync::mpsc;
use tokio::time::MissedTickBehavior;
use tonic::Status;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::cluster::{Contact, Presence, Wire};
use crate::control::{Action, CallId, Control, Event, Health, Job, Member, WorkerId};
use crate::telemetry::{Metrics, Request};
use crate::{Config, Error, errors};
use handle::Command;
pub(crate) use handle::{CallKind, CallPermit, Handle};
use readers::Readers;
pub(crate) use readers::Updates;
use status::Journal;
pub(crate) use status::pipeline_message;

/// How often deadlines are checked, and how soon a client that has left or caught up is noticed.
const TICK: Duration = Duration::from_millis(50);
/// How many commands, and how many events, may wait for the driver. Their senders wait beyond that.
const INBOX: usize = 1024;
const MAX_MEMBERS: usize = 1024;

pub(crate) struct Driver {
    config: Arc<Config>,
    metrics: Arc<Metrics>,
    control: Control,
    wire: Wire,
    readers: Readers,
    journal: Journal,
    commands: mpsc::Receiver<Command>,
    /// What the workers say.
    events: mpsc::Receiver<Event>,
    /// A [`CallPermit`] says here that it was dropped. It cannot wait for room, and each call says it only once.
    ended_calls: mpsc::UnboundedReceiver<CallId>,
    call_ended: mpsc::UnboundedSender<CallId>,
    next_worker: WorkerId,
}

impl Driver {
    pub(crate) fn new(config: Arc<Config>, metrics: Arc<Metrics>) -> (Self, Handle) {
        let (handle, commands) = mpsc::channel(INBOX);
        let (event_sender, events) = mpsc::channel(INBOX);
        let (call_ended, ended_calls) = mpsc::unbounded_channel();
        let driver = Self {
            control: Control::new(config.settings(), fastrand::u64(..), Instant::now()),
            wire: Wire::new(config.clone(), event_sender),
            readers: Readers::new(config.settings(), metrics.clone()),
            journal: Journal::default(),
            config,
            metrics,
            commands,
            events,
            ended_calls,
            call_ended,
            next_worker: 0,
        };
        (driver, Handle::new(handle))
    }

    /// After `shutdown`, admits no more calls, and returns when the last has ended or the time for that has.
    pub(crate) async fn run(
        mut self,
        reporter: HealthReporter,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut shutdown = pin!(shutdown);
        let mut commands = Vec::new();
        let mut ended_calls = Vec::new();
        let mut announced = None;
        loop {
            let health = self.control.health(Instant::now());
            match health {
                Health::Hopeless => return Err(Error::NoPipeline(self.control.detail().to_owned())),
                Health::Stopped => {
                    self.readers.note_stop();
                    return Ok(());
                }
                _ if announced != Some(health) => self.announce(health, &reporter).await,
                _ => {}
            }
            announced = Some(health);

            tokio::select! {
                Some(event) = self.events.recv() => self.handle(event),
                1.. = self.commands.recv_many(&mut commands, INBOX) => {
                    for command in commands.drain(..) {
                        self.handle_command(command);
                    }
                }
                1.. = self.ended_calls.recv_many(&mut ended_calls, INBOX) => {
                    for call in ended_calls.drain(..) {
                        self.handle(Event::CallEnded(call));
                    }
                }
                _ = ticks.tick() => {
                    for event in self.readers.check_some() {
                        self.handle(event);
                    }
                    self.handle(Event::Tick);
                }
                () = &mut shutdown, if health != Health::Stopping => self.handle(Event::Stop),
            }
            self.perform_actions();
        }
    }

    fn perform_actions(&mut self) {
        let now = Instant::now();
        while let Some(action) = self.control.poll(now) {
            match action {
                Action::Deliver(id, update) => {
                    if let Some(event) = self.readers.deliver(id, update, now) {
                        self.control.handle(event, now);
                    }
                }
                Action::Step { pipeline, number, step, sequences } => {
                    let traceparents = self.readers.note_step(pipeline, &sequences);
                    self.wire.send_step(Step { traceparents, ..Step::pack(pipeline, number, step) });
                }
                Action::Assign { pipeline, stages, stage, capacity } => {
                    self.wire.assign(pipeline, &stages, stage, capacity)
                }
                Action::Open { pipeline, stages } => self.wire.open(pipeline, &stages),
                Action::Close(pipeline) => self.wire.close(pipeline),
                Action::Transfer { pipeline, stages, id, slot, kind } => {
                    self.wire.transfer(pipeline, &stages, id, slot, kind)
                }
                Action::Discard(parked) => self.wire.discard(&parked),
                Action::Dismiss { worker, released } => self.wire.dismiss(worker, released),
                Action::Log { text, is_warning } => self.journal.log(&text, is_warning),
            }
        }
    }

    /// A caller that has left gets no answer. Dropping the answer undoes what it stands for.
    fn handle_command(&mut self, command: Command) {
        match command {
            Command::Admit { owner, kind, reply } => {
                let admitted = match kind {
                    CallKind::Work => self.control.admit(owner),
                    CallKind::Light => self.control.admit_light(owner),
                };
                let permit = admitted.map(|call| CallPermit::new(call, self.call_ended.clone()));
                let _ = reply.send(permit.map_err(errors::refused));
            }
            Command::Submit { job, request, reply } => _ = reply.send(self.submit(*job, request)),
            Command::Permit(id, permit) => self.handle(Event::Permit(id, permit)),
            Command::Join { member, contact, reply } => _ = reply.send(self.join(*member, *contact)),
            Command::Drain { worker, reply } => _ = reply.send(self.drain(&worker)),
            Command::Status(reply) => _ = reply.send(Ok(self.status())),
            Command::DryRun(reply) => {
                let planned = self.control.dry_run().map_err(|reason| Status::failed_precondition(reason.to_string()));
                let _ = reply.send(planned.map(|pipelines| pipelines.into_iter().map(pipeline_message).collect()));
            }
        }
    }

    fn handle(&mut self, event: Event) {
        self.control.handle(event, Instant::now());
    }

    fn submit(&mut self, job: Job, request: Arc<Request>) -> Result<Updates, Status> {
        request.log_prompt(|| String::from_utf8_lossy(&self.config.bytes(&job.prompt)).into_owned());
        let prompt_tokens = job.prompt.len();
        let window = self.readers.window(&job.task);
        match self.control.submit(job, Instant::now()) {
            Ok(id) => Ok(self.readers.add(id, window, prompt_tokens, request)),
            Err(refusal) => {
                let status = errors::refused(refusal);
                request.note_failure(&status);
                Err(status)
            }
        }
    }

    fn join(&mut self, member: Member, contact: Contact) -> Result<(), Status> {
        // Whoever had this name or address before is gone, though that may not have been noticed yet.
        let before =
            self.control.members().filter(|(_, known)| known.name == member.name || known.address == member.address);
        for id in before.map(|(id, _)| id).collect::<Vec<_>>() {
            self.handle(Event::Left(id));
        }
        if self.control.members().count() >= MAX_MEMBERS {
            return Err(Status::resource_exhausted(format!("the pool already has {MAX_MEMBERS} workers")));
        }
        self.next_worker += 1;
        self.wire.add(self.next_worker, contact);
        self.handle(Event::Joined(self.next_worker, member));
        Ok(())
    }

    fn drain(&mut self, worker: &str) -> Result<Presence, Status> {
        let id = self.find_worker(worker)?;
        let presence = self.wire.presence(id);
        self.handle(Event::Drain(id));
        Ok(presence)
    }

    /// The worker that has this id or address, or else the only one that was given this name.
    fn find_worker(&self, worker: &str) -> Result<WorkerId, Status> {
        if let Some((id, _)) =
            self.control.members().find(|(_, member)| member.name == worker || member.address == worker)
        {
            return Ok(id);
        }
        let is_named = |member: &Member| member.name.rsplit_once('-').is_some_and(|(given, _)| given == worker);
        let named: Vec<_> = self.control.members().filter(|(_, member)| is_named(member)).collect();
        match named[..] {
            [(id, _)] => Ok(id),
            [] => Err(Status::not_found(format!("there is no worker {worker:?}; `skein status` lists them"))),
            _ => Err(Status::invalid_argument(format!(
                "{} workers are named {worker:?}; give the id of one, as `skein status` lists it",
                named.len()
            ))),
        }
    }

    /// The server as a whole is always live. Its inference service is serving only while a pipeline is.
    async fn announce(&self, health: Health, reporter: &HealthReporter) {
        let readiness = match health {
            Health::Serving => Ok(()),
            Health::Stopping | Health::Stopped => Err("stopping"),
            Health::NoPipeline | Health::Hopeless => Err("no pipeline is ready"),
        };
        self.config.monitor.set_readiness(readiness);
        let status = if readiness.is_ok() { ServingStatus::Serving } else { ServingStatus::NotServing };
        reporter.set_service_status(SERVICE_NAME, status).await;
    }

    fn status(&self) -> skein_proto::v1::GetStatusResponse {
        status::message(&self.control, &self.journal, &self.metrics)
    }
}
