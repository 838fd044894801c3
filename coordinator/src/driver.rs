//! The one task that owns the state machine, and joins it to clients and workers. It never waits for either.

use std::collections::{HashMap, VecDeque};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use skein_monitor::journal;
use skein_proto::cluster::Step;
use skein_proto::transport::do_not_retry;
use skein_proto::v1::inference_service_server::SERVICE_NAME;
use skein_proto::v1::{GetStatusResponse, Pipeline, PoolEvent};
use tokio::sync::{mpsc, oneshot};
use tokio::time::MissedTickBehavior;
use tonic::Status;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::cluster::{Contact, Wire};
use crate::control::{Action, Control, Event, Failure, Job, Member, Permit, SequenceId, Update};
use crate::telemetry::{self, Metrics, Request};
use crate::{Config, Error};

/// How often deadlines are checked, and how soon a client that left or caught up is noticed.
const TICK: Duration = Duration::from_millis(50);
/// Room in a paused reader's channel for the tokens in flight, and for the last word.
const READER_SLACK: usize = 8;
const READERS_PER_TICK: usize = 1024;
const MAX_MEMBERS: usize = 1024;

pub(crate) type Delivery = Result<Update, Box<Status>>;
type Call = Box<dyn FnOnce(&mut Driver) + Send>;

/// A sequence's updates. Dropping this cancels the sequence.
pub(crate) struct Updates {
    pub(crate) id: SequenceId,
    pub(crate) deliveries: mpsc::Receiver<Delivery>,
}

impl Updates {
    pub(crate) async fn recv(&mut self) -> Result<Update, Status> {
        self.deliveries.recv().await.ok_or_else(stopping)?.map_err(|status| *status)
    }
}

pub(crate) struct Driver {
    config: Arc<Config>,
    control: Control,
    wire: Wire,
    metrics: Arc<Metrics>,
    calls: mpsc::Receiver<Call>,
    events: mpsc::Receiver<Event>,
    readers: HashMap<SequenceId, Reader>,
    /// The order in which readers are looked at. It may still name some that have gone.
    rounds: VecDeque<SequenceId>,
    /// How many readers' sequences are traced.
    traced: usize,
    /// For sequences and workers alike.
    next_id: u64,
    stopping_since: Option<Instant>,
}

struct Reader {
    updates: mpsc::Sender<Delivery>,
    paused_since: Option<Instant>,
    telemetry: telemetry::Sequence,
}

impl Driver {
    pub(crate) fn new(config: Arc<Config>, metrics: Arc<Metrics>) -> (Self, Handle) {
        let ((handle, calls), (sender, events)) = (mpsc::channel(1024), mpsc::channel(1024));
        let (control, wire) =
            (Control::new(config.settings(), fastrand::u64(..), Instant::now()), Wire::new(config.clone(), sender));
        (
            Self {
                config,
                control,
                wire,
                metrics,
                calls,
                events,
                readers: HashMap::new(),
                rounds: VecDeque::new(),
                traced: 0,
                next_id: 0,
                stopping_since: None,
            },
            Handle(handle),
        )
    }

    /// After `shutdown`, takes no more requests, and returns when the last has ended or the time for draining has.
    pub(crate) async fn run(mut self, health: HealthReporter, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut shutdown, mut calls, mut announced) = (pin!(shutdown), Vec::new(), None);
        loop {
            // The server as a whole is always live. The inference service is serving only while a pipeline is.
            let readiness = self.readiness();
            if announced.replace(readiness) != Some(readiness) {
                self.config.monitor.set_readiness(readiness);
                let status = if readiness.is_ok() { ServingStatus::Serving } else { ServingStatus::NotServing };
                health.set_service_status(SERVICE_NAME, status).await;
            }
            tokio::select! {
                Some(event) = self.events.recv() => self.handle(event),
                _ = ticks.tick() => self.handle_tick(Instant::now()),
                1.. = self.calls.recv_many(&mut calls, 1024) => calls.drain(..).for_each(|call| call(&mut self)),
                () = &mut shutdown, if self.stopping_since.is_none() => self.stopping_since = Some(Instant::now()),
            }
            while let now = Instant::now()
                && let Some(action) = self.control.poll(now)
            {
                match action {
                    Action::Deliver(id, update) => self.deliver(id, update, now),
                    Action::Step { pipeline, number, step } => self.send_step(Step::pack(pipeline, number, step)),
                    action => self.wire.perform(action),
                }
            }
            if self.control.is_hopeless() {
                return Err(Error::NoPipeline(self.control.detail().to_owned()));
            }
            if self
                .stopping_since
                .is_some_and(|since| self.readers.is_empty() || since.elapsed() > self.config.limits.drain_timeout)
            {
                self.readers.values().for_each(|reader| reader.telemetry.request.note_failure(&stopping()));
                return Ok(());
            }
        }
    }

    fn handle(&mut self, event: Event) {
        self.control.handle(event, Instant::now());
    }

    fn readiness(&self) -> Result<(), &'static str> {
        match (self.stopping_since, self.control.is_ready()) {
            (Some(_), _) => Err("stopping"),
            (None, false) => Err("no pipeline is ready"),
            (None, true) => Ok(()),
        }
    }

    fn send_step(&mut self, mut step: Step) {
        if self.traced > 0 {
            let traceparent = |id| self.readers.get_mut(&id)?.telemetry.note_step(step.assignment);
            step.traceparents =
                self.control.sequences_in(step.assignment, step.number).filter_map(traceparent).collect();
        }
        self.wire.send_step(step);
    }

    fn deliver(&mut self, id: SequenceId, update: Update, now: Instant) {
        match (update, self.readers.get_mut(&id)) {
            (update @ (Update::Token(..) | Update::Cached(_)), Some(reader)) => {
                reader.telemetry.note(&update, now, &self.metrics);
                if reader.updates.try_send(Ok(update)).is_err() {
                    self.end(id, None);
                } else if reader.updates.capacity() < READER_SLACK {
                    reader.paused_since.get_or_insert(now);
                    self.handle(Event::Pause(id, true));
                }
            }
            (Update::Failed(failure), _) => self.end(id, Some(Err(self.explain(failure).into()))),
            (last, _) => self.end(id, Some(Ok(last))),
        }
    }

    fn explain(&self, failure: Failure) -> Status {
        let (timeout, detail) = (self.config.limits.pipeline_timeout, self.control.detail());
        match failure {
            Failure::NotFinite => {
                Status::internal("the model's logits are not finite for this request; its weights may be damaged")
            }
            Failure::Crashed => {
                do_not_retry(Status::unavailable(format!("three pipelines failed under this request; last, {detail}")))
            }
            Failure::NoPipeline => {
                Status::unavailable(format!("no pipeline was ready within {timeout:?} (--pipeline-timeout): {detail}"))
            }
            Failure::StateRefused => Status::unavailable("the workers kept refusing to move this request's state"),
        }
    }

    /// Each key has an equal share of the queue.
    fn submit(&mut self, job: Job, request: Arc<Request>) -> Result<Updates, Status> {
        let (limits, keys) = (&self.config.limits, self.config.api_keys.len().max(1));
        let (requests, tokens) = self.control.waiting(job.owner);
        let full = |limit: usize, unit: &str| {
            let whose = if keys > 1 { "this key's share of the queue" } else { "the queue" };
            Status::resource_exhausted(format!(
                "{whose} is at its limit of {limit} {unit} (--max-queued-{unit}); try again later"
            ))
        };
        let (max_requests, max_tokens) =
            (limits.max_queued_requests.div_ceil(keys), limits.max_queued_tokens.div_ceil(keys));
        let refusal = if self.stopping_since.is_some() {
            Some(stopping())
        } else if requests >= max_requests {
            Some(full(max_requests, "requests"))
        } else {
            (requests > 0 && tokens + job.prompt.len() > max_tokens).then(|| full(max_tokens, "tokens"))
        };
        if let Some(refusal) = refusal {
            request.note_failure(&refusal);
            return Err(refusal);
        }
        let (updates, deliveries) =
            mpsc::channel(limits.reader_buffer_bytes / (size_of::<Delivery>() + job.task.score_bytes()) + READER_SLACK);
        request.log_prompt(|| String::from_utf8_lossy(&self.config.bytes(&job.prompt)).into_owned());
        let telemetry = telemetry::Sequence::start(request, job.prompt.len(), &self.metrics);
        self.traced += usize::from(telemetry.is_traced());
        self.next_id += 1;
        self.readers.insert(self.next_id, Reader { updates, paused_since: None, telemetry });
        self.rounds.push_back(self.next_id);
        self.handle(Event::Submit(self.next_id, job));
        Ok(Updates { id: self.next_id, deliveries })
    }

    fn join(&mut self, member: Member, contact: Contact) -> Result<(), Status> {
        // Whoever had this name or address before is gone, though that may not have been noticed yet.
        for id in [&member.name, &member.address].map(|known| self.control.find_worker(known)).into_iter().flatten() {
            self.handle(Event::Left(id));
        }
        if self.wire.members() >= MAX_MEMBERS {
            return Err(Status::resource_exhausted(format!("the pool already has {MAX_MEMBERS} workers")));
        }
        self.next_id += 1;
        self.wire.add(self.next_id, contact);
        self.handle(Event::Joined(self.next_id, member));
        Ok(())
    }

    /// Looks at a few readers in turn. One that has left is also noticed at its next token.
    fn handle_tick(&mut self, now: Instant) {
        let timeout = self.config.limits.reader_timeout;
        for _ in 0..self.rounds.len().min(READERS_PER_TICK) {
            let Some((id, reader)) = self.rounds.pop_front().and_then(|id| Some((id, self.readers.get_mut(&id)?)))
            else {
                continue;
            };
            self.rounds.push_back(id);
            if reader.paused_since.take_if(|_| reader.updates.capacity() >= READER_SLACK).is_some() {
                self.control.handle(Event::Pause(id, false), now);
            }
            if reader.updates.is_closed() {
                self.end(id, None);
            } else if reader.paused_since.is_some_and(|since| now - since > timeout) {
                self.end(id, Some(Err(slow_reader(timeout).into())));
            }
        }
        if self.rounds.len() > 2 * self.readers.len() + READERS_PER_TICK {
            self.rounds.retain(|id| self.readers.contains_key(id));
        }
        self.handle(Event::Tick);
    }

    fn end(&mut self, id: SequenceId, last_word: Option<Delivery>) {
        self.handle(Event::Cancel(id));
        let Some(reader) = self.readers.remove(&id) else { return };
        self.traced -= usize::from(reader.telemetry.is_traced());
        if let Some(Err(status)) = &last_word {
            reader.telemetry.request.note_failure(status);
        }
        if let Some(last_word) = last_word {
            let _ = reader.updates.try_send(last_word);
        }
    }

    fn status(&self) -> GetStatusResponse {
        let mut status = self.control.status();
        if self.stopping_since.is_some() {
            (status.ready, status.detail) = (false, stopping().message().into());
        }
        let totals = status.totals.get_or_insert_default();
        totals.generated_tokens = self.metrics.generated_tokens.get();
        totals.weight_bytes = self.metrics.weight_bytes.get();
        let event = |journal::Entry { time, text, is_warning }| {
            let time = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
            PoolEvent { time, text, is_warning }
        };
        GetStatusResponse { events: journal::recent().into_iter().map(event).collect(), ..status }
    }
}

/// How the services reach the driver.
#[derive(Clone)]
pub(crate) struct Handle(mpsc::Sender<Call>);

impl Handle {
    pub(crate) async fn submit(&self, job: Job) -> Result<Updates, Status> {
        let request = Request::current();
        self.call(|driver| driver.submit(job, request)).await
    }

    /// Lets a sequence sample further. This does not wait for the driver.
    pub(crate) async fn permit(&self, id: SequenceId, permit: Permit) -> Result<(), Status> {
        self.0.send(Box::new(move |driver| driver.handle(Event::Permit(id, permit)))).await.map_err(|_| stopping())
    }

    pub(crate) async fn join(&self, member: Member, contact: Contact) -> Result<(), Status> {
        self.call(|driver| driver.join(member, contact)).await
    }

    /// Begins to drain the worker that has this id or address.
    pub(crate) async fn drain(&self, worker: String) -> Result<(), Status> {
        self.call(move |driver| {
            let unknown = || Status::not_found(format!("there is no worker {worker:?}; `skein status` lists them"));
            driver.control.find_worker(&worker).ok_or_else(unknown).map(|id| driver.handle(Event::Drain(id)))
        })
        .await
    }

    pub(crate) async fn status(&self) -> Result<GetStatusResponse, Status> {
        self.call(|driver| Ok(driver.status())).await
    }

    pub(crate) async fn dry_run(&self) -> Result<Vec<Pipeline>, Status> {
        self.call(|driver| driver.control.dry_run().map_err(|reason| Status::failed_precondition(reason.to_string())))
            .await
    }

    async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Driver) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        let (reply, answer) = oneshot::channel();
        self.0.send(Box::new(|driver| drop(reply.send(call(driver))))).await.map_err(|_| stopping())?;
        answer.await.map_err(|_| stopping())?
    }
}

pub(crate) fn stopping() -> Status {
    Status::unavailable("the server is stopping")
}

pub(crate) fn slow_reader(timeout: Duration) -> Status {
    Status::resource_exhausted(format!("the client read nothing for {timeout:?} (--reader-timeout)"))
}

/// For work, such as tokenizing a long text, that would hold up every stream on this thread.
pub(crate) async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Status> + Send + 'static,
) -> Result<T, Status> {
    tokio::task::spawn_blocking(work).await.map_err(|_| stopping())?
}
