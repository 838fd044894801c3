//! The one task that owns the scheduler and the pool. It never waits for a client.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use skein_model::Weights;
use skein_model::engine::Output;
use skein_proto::cluster::StepResult;
use skein_proto::v1::GetStatusResponse;
use skein_proto::v1::inference_service_server::SERVICE_NAME;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, MissedTickBehavior};
use tonic::Status;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::cluster::{Member, News, Pool};
use crate::scheduler::{Mismatch, Scheduler, SequenceId, Update, Work};
use crate::{Config, Error};

/// How often deadlines are checked, and how soon a client that left or caught up is noticed.
const TICK: Duration = Duration::from_millis(50);
/// Room in a paused reader's channel for the tokens in flight, and for the last word.
const READER_SLACK: usize = 8;

type Delivery = Result<Update, Box<Status>>;

/// A sequence's updates. Dropping this cancels the sequence.
pub(crate) type Updates = mpsc::Receiver<Delivery>;

pub(crate) struct Driver {
    config: Arc<Config>,
    calls: mpsc::Receiver<Call>,
    scheduler: Scheduler,
    pool: Pool,
    readers: HashMap<SequenceId, Reader>,
    next_id: SequenceId,
    unready_since: Option<Instant>,
    health: HealthReporter,
}

struct Reader {
    updates: mpsc::Sender<Delivery>,
    submitted: Instant,
    paused_since: Option<Instant>,
}

enum Call {
    Submit(Work, oneshot::Sender<Result<Updates, Status>>),
    Join(Box<Member>, oneshot::Sender<Result<(), Status>>),
    Status(oneshot::Sender<Result<GetStatusResponse, Status>>),
}

impl Driver {
    pub(crate) async fn new(config: Arc<Config>, health: HealthReporter) -> (Self, Handle) {
        let (sender, calls) = mpsc::channel(1024);
        let mut driver = Self {
            calls,
            scheduler: Scheduler::new(config.prefill_chunk),
            pool: Pool::new(config.clone()),
            readers: HashMap::new(),
            next_id: 0,
            unready_since: None,
            health,
            config,
        };
        driver.set_ready(false).await;
        (driver, Handle(sender))
    }

    /// Returns only if a fixed pool cannot run the model.
    pub(crate) async fn run(mut self) -> Error {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut calls = Vec::new();
        loop {
            let news = tokio::select! {
                news = self.pool.next() => Some(news),
                _ = ticks.tick() => self.handle_tick(Instant::now()),
                1.. = self.calls.recv_many(&mut calls, 1024) => {
                    calls.drain(..).for_each(|call| self.handle_call(call));
                    None
                }
            };
            if let Some(news) = news
                && let Err(error) = self.handle_news(news).await
            {
                return error;
            }
            while let Some(step) = self.scheduler.poll_step() {
                self.pool.send(step);
            }
        }
    }

    async fn handle_news(&mut self, news: News) -> Result<(), Error> {
        match news {
            News::Ready { stages, capacity } => {
                self.scheduler.handle_ready(stages, capacity);
                self.set_ready(true).await;
            }
            News::Result(result) => {
                if let Err(mismatch) = self.handle_result(&result) {
                    self.pool.handle_failure(format!("the last stage failed: {mismatch}"));
                    self.handle_loss().await;
                }
            }
            News::Lost => self.handle_loss().await,
            News::Unplaced if self.pool.is_complete() => return Err(Error::NoPipeline(self.pool.detail().to_owned())),
            News::Unplaced => {}
        }
        Ok(())
    }

    fn handle_result(&mut self, StepResult { tokens, logprobs, .. }: &StepResult) -> Result<(), Mismatch> {
        let vocab = self.config.model.shape().vocab;
        if tokens.iter().any(|&id| id as usize >= vocab && id != Output::NOT_FINITE) {
            return Err(Mismatch);
        }
        for (id, update) in self.scheduler.handle_result(tokens, logprobs)? {
            match (update, self.readers.get_mut(&id)) {
                (update @ Update::Token(_), Some(reader)) => {
                    if reader.updates.try_send(Ok(update)).is_err() {
                        self.end(id, None);
                    } else if reader.updates.capacity() < READER_SLACK {
                        reader.paused_since.get_or_insert_with(Instant::now);
                        self.scheduler.handle_pause(id, true);
                    }
                }
                (last, _) => self.end(id, Some(Ok(last))),
            }
        }
        Ok(())
    }

    async fn handle_loss(&mut self) {
        for id in self.scheduler.handle_loss() {
            let message = format!("the pipeline failed three times under this request; last, {}", self.pool.detail());
            self.end(id, Some(Err(Status::unavailable(message).into())));
        }
        self.set_ready(false).await;
    }

    fn handle_call(&mut self, call: Call) {
        match call {
            Call::Submit(work, reply) => drop(reply.send(self.submit(work))),
            Call::Join(member, reply) => drop(reply.send(self.pool.handle_join(*member))),
            Call::Status(reply) => {
                let (running, waiting) = (self.scheduler.running() as u32, self.scheduler.waiting().0 as u32);
                drop(reply.send(Ok(GetStatusResponse { running, waiting, ..self.pool.status() })));
            }
        }
    }

    fn submit(&mut self, work: Work) -> Result<Updates, Status> {
        let limits = &self.config.limits;
        let full = |limit: usize, unit: &str| {
            Status::resource_exhausted(format!(
                "the queue is at its limit of {limit} {unit} (--max-queued-{unit}); try again later"
            ))
        };
        let (requests, tokens) = self.scheduler.waiting();
        if requests >= limits.max_queued_requests {
            return Err(full(limits.max_queued_requests, "requests"));
        } else if tokens + work.prompt.len() > limits.max_queued_tokens {
            return Err(full(limits.max_queued_tokens, "tokens"));
        }
        let (updates, receiver) = mpsc::channel(limits.reader_buffer_bytes / size_of::<Delivery>() + READER_SLACK);
        self.readers.insert(self.next_id, Reader { updates, submitted: Instant::now(), paused_since: None });
        self.scheduler.handle_submit(self.next_id, work);
        self.scheduler.admit();
        self.next_id += 1;
        Ok(receiver)
    }

    fn handle_tick(&mut self, now: Instant) -> Option<News> {
        let limits = &self.config.limits;
        let mut ended = Vec::new();
        for (&id, reader) in &mut self.readers {
            if reader.updates.capacity() >= READER_SLACK && reader.paused_since.take().is_some() {
                self.scheduler.handle_pause(id, false);
            }
            if reader.updates.is_closed() {
                ended.push((id, None));
            } else if reader.paused_since.is_some_and(|since| now - since > limits.reader_timeout) {
                let message = format!("the client read nothing for {:?} (--reader-timeout)", limits.reader_timeout);
                ended.push((id, Some(Status::resource_exhausted(message))));
            } else if self
                .unready_since
                .is_some_and(|since| now - since.max(reader.submitted) > limits.pipeline_timeout)
            {
                let (timeout, detail) = (limits.pipeline_timeout, self.pool.detail());
                let message = format!("no pipeline was ready within {timeout:?} (--pipeline-timeout): {detail}");
                ended.push((id, Some(Status::unavailable(message))));
            }
        }
        for (id, status) in ended {
            self.end(id, status.map(|status| Err(status.into())));
        }
        self.pool.handle_tick(now)
    }

    fn end(&mut self, id: SequenceId, last_word: Option<Delivery>) {
        self.scheduler.handle_cancel(id);
        if let (Some(reader), Some(last_word)) = (self.readers.remove(&id), last_word) {
            let _ = reader.updates.try_send(last_word);
        }
    }

    /// The server as a whole is always live. The inference service is serving only while a pipeline is.
    async fn set_ready(&mut self, ready: bool) {
        self.unready_since = (!ready).then(Instant::now);
        let status = if ready { ServingStatus::Serving } else { ServingStatus::NotServing };
        self.health.set_service_status(SERVICE_NAME, status).await;
    }
}

/// How the services reach the driver.
#[derive(Clone)]
pub(crate) struct Handle(mpsc::Sender<Call>);

impl Handle {
    pub(crate) async fn submit(&self, work: Work) -> Result<Updates, Status> {
        self.call(|reply| Call::Submit(work, reply)).await
    }

    pub(crate) async fn join(&self, member: Member) -> Result<(), Status> {
        self.call(|reply| Call::Join(Box::new(member), reply)).await
    }

    pub(crate) async fn status(&self) -> Result<GetStatusResponse, Status> {
        self.call(Call::Status).await
    }

    async fn call<T>(&self, call: impl FnOnce(oneshot::Sender<Result<T, Status>>) -> Call) -> Result<T, Status> {
        let (reply, answer) = oneshot::channel();
        self.0.send(call(reply)).await.map_err(|_| stopping())?;
        answer.await.map_err(|_| stopping())?
    }
}

pub(crate) fn stopping() -> Status {
    Status::unavailable("the server is stopping")
}
