//! The one task that owns the control plane, and does its I/O. It decides nothing, and never waits for a client, a
//! worker or a peer: it turns what they send into events, and carries out the actions that follow.

mod handle;
mod peers;
mod readers;
mod status;

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use skein_proto::cluster::Step;
use skein_proto::v1::GetStatusResponse;
use skein_proto::v1::inference_service_server::SERVICE_NAME;
use tokio::sync::{mpsc, oneshot};
use tokio::time::MissedTickBehavior;
use tonic::Status;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::cluster::{Contact, Presence, Wire};
use crate::control::{Action, CallId, Commitment, Control, Event, Health, Job, Member, ModelId, Trial, WorkerId};
use crate::models::Held;
use crate::peers::Epochs;
use crate::telemetry::{Metrics, Request};
use crate::{Config, Error, errors};
pub(crate) use handle::{CallKind, CallPermit, Handle};
use handle::{Command, Reply};
use peers::Peers;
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
    peers: Peers,
    readers: Readers,
    /// Who waits for the end of each model's trial.
    trials: HashMap<ModelId, Reply<Trial>>,
    journal: Journal,
    commands: mpsc::Receiver<Command>,
    /// What the workers and the store say.
    events: mpsc::Receiver<Event>,
    event_sender: mpsc::Sender<Event>,
    /// A [`CallPermit`] says here that it was dropped. It cannot wait for room, and each call says it only once.
    ended_calls: mpsc::UnboundedReceiver<CallId>,
    call_ended: mpsc::UnboundedSender<CallId>,
    next_worker: WorkerId,
}

impl Driver {
    /// A coordinator that shares its pool has `epochs`.
    pub(crate) fn new(config: Arc<Config>, epochs: Option<Arc<Epochs>>, metrics: Arc<Metrics>) -> (Self, Handle) {
        let (command_sender, commands) = mpsc::channel(INBOX);
        let (event_sender, events) = mpsc::channel(INBOX);
        let (call_ended, ended_calls) = mpsc::unbounded_channel();
        let own_id = epochs.as_ref().map(|epochs| epochs.own_id());
        let control = Control::new(config.settings(), own_id, fastrand::u64(..), Instant::now());
        let peers = Peers::new(config.clone(), epochs, control.role().clone());
        let handle = Handle {
            commands: command_sender,
            leadership: peers.leadership.subscribe(),
            is_linked: peers.is_linked.clone(),
        };
        let driver = Self {
            wire: Wire::new(config.clone(), handle.leadership(), event_sender.clone()),
            readers: Readers::new(config.settings(), metrics.clone()),
            journal: Journal::default(),
            trials: HashMap::new(),
            control,
            peers,
            config,
            metrics,
            commands,
            events,
            event_sender,
            ended_calls,
            call_ended,
            next_worker: 0,
        };
        (driver, handle)
    }

    /// After `shutdown`, finishes the calls, and returns when the last has ended or the time for that has. It drops
    /// `port` when that is to be closed. `models` are the ids of the options' models, for the leader to compare.
    pub(crate) async fn run(
        mut self,
        models: HashMap<String, ModelId>,
        reporter: HealthReporter,
        port: oneshot::Sender<()>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        self.peers.hello.models = models;
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut shutdown = pin!(shutdown);
        let mut keys = self.config.keys.clone();
        keys.mark_changed();
        let mut port = Some(port);
        let mut commands = Vec::new();
        let mut events = Vec::new();
        let mut ended_calls = Vec::new();
        let mut announced = None;
        let mut lacks_a_model = false;
        loop {
            let health = self.control.health(Instant::now());
            let readiness = match health {
                Health::Hopeless => return Err(Error::NoPipeline(self.control.detail())),
                Health::Stopped => {
                    self.readers.note_stop();
                    return Ok(());
                }
                Health::Serving if lacks_a_model => Err("a model of the pool cannot be opened here"),
                Health::Serving => Ok(()),
                Health::NoPipeline => Err("no pipeline is ready"),
                Health::Stopping | Health::Closing => Err("stopping"),
            };
            if announced.replace(readiness) != Some(readiness) {
                self.announce(readiness, &reporter).await;
            }
            if health == Health::Closing {
                drop(port.take());
            }

            tokio::select! {
                Some(event) = self.events.recv() => self.handle(event),
                () = self.peers.receive(&mut events, INBOX) => {
                    // A reader's backlog must be known before its next token is acknowledged.
                    for event in events.drain(..) {
                        self.handle(event);
                        self.perform_actions();
                    }
                }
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
                    lacks_a_model = !self.peers.leadership.borrow().is_leading() && !self.config.catalog.missing().is_empty();
                    let lost = self.peers.lost_followers().into_iter().map(Event::FollowerLeft);
                    for event in self.readers.check_some().into_iter().chain(lost) {
                        self.handle(event);
                    }
                    self.handle(Event::Tick);
                }
                Ok(()) = keys.changed() => {
                    let owners = keys.borrow_and_update().owners();
                    self.handle(Event::Owners(owners));
                }
                () = &mut shutdown, if !is_stopping(health) => self.handle(Event::Stop),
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
                Action::Describe { worker, model } => self.wire.describe(worker, model),
                Action::Assign { pipeline, model, bytes, stages, stage, capacity } => {
                    self.wire.assign(pipeline, model, &stages, stage, capacity, bytes)
                }
                Action::Open { pipeline, stages } => self.wire.open(pipeline, &stages),
                Action::Close(pipeline) => self.wire.close(pipeline),
                Action::Transfer { pipeline, stages, id, slot, kind } => {
                    self.wire.transfer(pipeline, &stages, id, slot, kind)
                }
                Action::LoadAdapter { pipeline, stages, adapter, key } => {
                    self.wire.load_adapter(pipeline, &stages, adapter, key)
                }
                Action::UnloadAdapter { pipeline, stages, key } => self.wire.unload_adapter(pipeline, &stages, key),
                Action::Discard(parked) => self.wire.discard(&parked),
                Action::Dismiss { worker, released } => self.wire.dismiss(worker, released),
                Action::Tried(model, trial) => {
                    if let Some(reply) = self.trials.remove(&model) {
                        let _ = reply.send(Ok(trial));
                    }
                }
                Action::Store(call) => self.peers.call_store(call, self.event_sender.clone()),
                Action::Become(role) => self.peers.change_role(role),
                Action::ToLeader(message) => self.peers.send_to_leader(message),
                Action::ToFollower(follower, message) => self.peers.send_to_follower(follower, message),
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
                let is_late = is_stopping(self.control.health(Instant::now()));
                let permit = admitted.map(|call| CallPermit::new(call, is_late, self.call_ended.clone()));
                let _ = reply.send(permit.map_err(errors::refused));
            }
            Command::Submit { call, job, held, request, reply } => {
                _ = reply.send(self.submit(call, *job, held, request))
            }
            Command::Tell(event) => self.handle(*event),
            Command::TryModel { reply, .. } if !self.peers.leadership.borrow().is_leading() => {
                let _ = reply.send(Ok(Trial::Failed("another coordinator has taken the lead".into())));
            }
            Command::TryModel { model, settings, replaces, reply } => {
                self.trials.insert(model, reply);
                self.handle(Event::AddModel(model, settings, Commitment::Trial { replaces }));
            }
            Command::AddFollower { epoch, address, messages, reply } => {
                let added = self.peers.add_follower(epoch, address, messages);
                if let Ok(follower) = added {
                    self.handle(Event::FollowerJoined(follower));
                }
                let _ = reply.send(added);
            }
            Command::Join { member, contact, reply } => _ = reply.send(self.join(*member, *contact)),
            Command::Drain { worker, reply } => _ = reply.send(self.drain(&worker)),
            Command::Status(reply) => _ = reply.send(Ok(self.status())),
            Command::DryRun(reply) => {
                let planned = self.control.dry_run().map_err(Status::failed_precondition);
                let _ = reply.send(planned.map(|pipelines| pipelines.into_iter().map(pipeline_message).collect()));
            }
        }
    }

    fn handle(&mut self, event: Event) {
        if let Event::FollowerLeft(follower) = event {
            self.peers.remove_follower(follower);
        }
        let removes_a_model = matches!(event, Event::RemoveModel(_));
        self.control.handle(event, Instant::now());
        if removes_a_model {
            self.wire.free_unserved_weights(None, self.control.models());
        }
    }

    fn submit(&mut self, call: CallId, job: Job, held: Option<Held>, request: Arc<Request>) -> Result<Updates, Status> {
        let prompt_tokens = job.prompt.len();
        let window = self.readers.window(&job.task);
        match self.control.submit(call, job, Instant::now()) {
            Ok(submitted) => Ok(self.readers.add(submitted, window, prompt_tokens, held, request)),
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
        self.wire.free_unserved_weights(Some(self.next_worker), self.control.models());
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
    async fn announce(&self, readiness: Result<(), &'static str>, reporter: &HealthReporter) {
        self.config.monitor.set_readiness(readiness);
        let status = if readiness.is_ok() { ServingStatus::Serving } else { ServingStatus::NotServing };
        reporter.set_service_status(SERVICE_NAME, status).await;
    }

    fn status(&self) -> GetStatusResponse {
        GetStatusResponse {
            coordinators: self.peers.coordinators(),
            epoch: self.peers.leadership.borrow().term().map_or(0, |term| term.epoch),
            ..status::message(
                &self.control,
                &self.config.catalog,
                &self.journal,
                &self.metrics,
                self.peers.followers_tokens,
            )
        }
    }
}

fn is_stopping(health: Health) -> bool {
    matches!(health, Health::Stopping | Health::Closing | Health::Stopped)
}
