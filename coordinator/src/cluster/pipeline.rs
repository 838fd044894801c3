//! One assignment of the model to workers: its streams, its progress and its deadlines. Dropping it ends them all.

use std::collections::VecDeque;
use std::error::Error;
use std::ops::Range;
use std::time::Duration;

use skein_model::Weights;
use skein_model::engine::{self, Capacity};
use skein_proto::cluster::assign_response::Event as Report;
use skein_proto::cluster::run_steps_request::Part;
use skein_proto::cluster::worker_service_client::WorkerServiceClient;
use skein_proto::cluster::{AssignRequest, DType, RunStepsRequest, Step, StepResult};
use skein_proto::transport::cause;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;
use tonic::transport::Channel;

use super::Member;
use crate::{Config, Limits};

/// A report from a stage, or the reason why its reports ended.
type Message = (usize, Result<Report, Status>);

pub(super) struct Pipeline {
    assignment: u64,
    pub(super) stages: Vec<Stage>,
    pub(super) capacity: Capacity,
    limits: Limits,
    messages: mpsc::Receiver<Message>,
    steps: mpsc::Sender<RunStepsRequest>,
    next_number: u64,
    /// The token count of each step that has no result yet.
    in_flight: VecDeque<usize>,
    last_progress: Instant,
    _tasks: JoinSet<()>,
}

pub(super) struct Stage {
    pub(super) worker: String,
    pub(super) layers: Range<usize>,
    loaded: f32,
    /// Known once the stage is ready.
    token_seconds: Option<f32>,
}

pub(super) enum Event {
    Ready,
    Result(StepResult),
    /// `gone` names a worker that no longer answers.
    Failed {
        cause: String,
        gone: Option<String>,
    },
}

impl Pipeline {
    pub(super) fn start(config: &Config, placed: &[(&Member, Range<usize>)], slots: usize) -> Self {
        let least = |limit: fn(&Member) -> u32| placed.iter().map(|(member, _)| limit(member)).min().unwrap_or(1);
        let (step_tokens, step_picks) = (least(|m| m.description.step_tokens), least(|m| m.description.step_picks));
        let assignment = fastrand::u64(..);
        let (sender, messages) = mpsc::channel(64);
        let mut tasks = JoinSet::new();
        for (index, (member, layers)) in placed.iter().enumerate() {
            let request = AssignRequest {
                assignment,
                shape: Some((*config.model.shape()).into()),
                first_layer: layers.start as u32,
                end_layer: layers.end as u32,
                slots: slots as u32,
                step_tokens,
                step_picks,
                state_dtype: DType::from(config.state_dtype).into(),
                next: placed.get(index + 1).map(|(next, _)| next.address.clone()).unwrap_or_default(),
            };
            tasks.spawn(attend(member.client.clone(), request, index, sender.clone()));
        }

        // The worker reads the stream from its first step on, which is sent when all are ready.
        let (steps, stream) = mpsc::channel(placed.len() + 1);
        let mut first = placed[0].0.client.clone();
        tasks.spawn(async move {
            let ended = first.run_steps(ReceiverStream::new(stream)).await.err().unwrap_or_else(closed);
            let _ = sender.send((0, Err(ended))).await;
        });

        let stage = |(member, layers): &(&Member, Range<usize>)| Stage {
            worker: member.id().to_owned(),
            layers: layers.clone(),
            loaded: 0.,
            token_seconds: None,
        };
        Self {
            assignment,
            stages: placed.iter().map(stage).collect(),
            capacity: Capacity { slots, tokens: step_tokens as usize, picks: step_picks as usize },
            limits: config.limits,
            messages,
            steps,
            next_number: 0,
            in_flight: VecDeque::new(),
            last_progress: Instant::now(),
            _tasks: tasks,
        }
    }

    /// The next event. Nothing is lost if this future is dropped.
    pub(super) async fn next(&mut self) -> Event {
        loop {
            let Some((index, report)) = self.messages.recv().await else { return self.failure(0, &closed()) };
            self.last_progress = Instant::now();
            let oldest = self.next_number - self.in_flight.len() as u64;
            let stage = &mut self.stages[index];
            match report {
                Ok(Report::Loaded(share)) => stage.loaded = share,
                Ok(Report::Ready(ready)) if stage.token_seconds.is_none() => {
                    (stage.loaded, stage.token_seconds) = (1., Some(ready.token_seconds));
                    if self.is_ready() {
                        return Event::Ready;
                    }
                }
                Ok(Report::Result(result)) if result.number == oldest && self.in_flight.pop_front().is_some() => {
                    return Event::Result(result);
                }
                Ok(_) => return self.failure(index, &Status::internal("it sent a report out of turn")),
                Err(status) => return self.failure(index, &status),
            }
        }
    }

    /// Sends a step. The channel has room for all that the scheduler keeps in flight. If it is closed, a failure is on
    /// its way.
    pub(super) fn send(&mut self, step: engine::Step) {
        if self.in_flight.is_empty() {
            self.last_progress = Instant::now();
        }
        self.in_flight.push_back(step.tokens.len());
        let step = Step::pack(self.assignment, self.next_number, step);
        self.next_number += 1;
        let _ = self.steps.try_send(RunStepsRequest { part: Some(Part::Step(step)) });
    }

    /// Says what is overdue, if anything is.
    pub(super) fn overdue(&self, now: Instant) -> Option<String> {
        let waited = now.saturating_duration_since(self.last_progress);
        if !self.is_ready() {
            let late = waited > self.limits.pipeline_timeout;
            return late.then(|| format!("loading made no progress for {waited:.0?} (--pipeline-timeout)"));
        }
        let token_seconds: f32 = self.stages.iter().filter_map(|stage| stage.token_seconds).sum();
        let tenfold = Duration::try_from_secs_f32(10. * token_seconds * *self.in_flight.front()? as f32);
        let late = waited > self.limits.step_timeout.max(tenfold.unwrap_or_default());
        late.then(|| format!("a step had no result after {waited:.0?} (--step-timeout)"))
    }

    pub(super) fn is_ready(&self) -> bool {
        self.stages.iter().all(|stage| stage.token_seconds.is_some())
    }

    pub(super) fn loaded(&self) -> f32 {
        self.stages.iter().map(|stage| stage.loaded).sum::<f32>() / self.stages.len() as f32
    }

    /// A status has a source only if the connection made it, and not the worker.
    fn failure(&self, index: usize, status: &Status) -> Event {
        let Stage { worker, layers, .. } = &self.stages[index];
        let cause = format!("worker {worker} (layers {layers:?}) failed: {}", cause(status));
        Event::Failed { cause, gone: status.source().map(|_| worker.clone()) }
    }
}

/// Assigns a stage, and passes on its reports.
async fn attend(
    mut worker: WorkerServiceClient<Channel>,
    request: AssignRequest,
    index: usize,
    messages: mpsc::Sender<Message>,
) {
    let relay = async {
        let mut reports = worker.assign(request).await?.into_inner();
        while let Some(response) = reports.message().await? {
            if let Some(report) = response.event {
                messages.send((index, Ok(report))).await.map_err(|_| closed())?;
            }
        }
        Ok(())
    };
    let ended = relay.await.err().unwrap_or_else(closed);
    let _ = messages.send((index, Err(ended))).await;
}

fn closed() -> Status {
    Status::unavailable("it closed its stream")
}
