//! Carries out the actions that concern workers, and turns what these answer into events.

use std::collections::HashMap;
use std::error::Error;
use std::sync::Arc;

use skein_model::Weights;
use skein_proto::cluster::assign_response::Event as Answer;
use skein_proto::cluster::run_steps_request::Part;
use skein_proto::cluster::worker_service_client::WorkerServiceClient;
use skein_proto::cluster::{
    AssignRequest, DType, DiscardParkedRequest, Progress, Quant, RegisterResponse, RunStepsRequest, Step,
};
use skein_proto::transport::{Connection, cause};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use super::transfer::{self, Peer};
use crate::Config;
use crate::control::{Action, Event, Fault, PipelineId, Report, Stages, WorkerId};

type Membership = mpsc::Sender<Result<RegisterResponse, Status>>;

/// A worker that has been dialled back. Dropping this ends its membership.
pub(crate) struct Contact {
    pub(super) address: String,
    pub(super) connection: Connection,
    pub(super) membership: Membership,
    pub(super) fingerprint: Vec<u8>,
}

pub(crate) struct Wire {
    config: Arc<Config>,
    events: mpsc::Sender<Event>,
    /// Each with the task that watches it.
    workers: HashMap<WorkerId, (Contact, JoinSet<()>)>,
    pipelines: HashMap<PipelineId, Streams>,
}

/// Dropping this ends the pipeline's assignment on every stage.
#[derive(Default)]
struct Streams {
    tasks: JoinSet<()>,
    steps: Option<mpsc::Sender<RunStepsRequest>>,
}

impl Wire {
    pub(crate) fn new(config: Arc<Config>, events: mpsc::Sender<Event>) -> Self {
        Self { config, events, workers: HashMap::new(), pipelines: HashMap::new() }
    }

    pub(crate) fn members(&self) -> usize {
        self.workers.len()
    }

    pub(crate) fn add(&mut self, id: WorkerId, contact: Contact) {
        let mut task = JoinSet::new();
        task.spawn(watch(id, contact.connection.clone(), contact.membership.clone(), self.events.clone()));
        self.workers.insert(id, (contact, task));
    }

    pub(crate) fn perform(&mut self, action: Action) {
        let events = self.events.clone();
        match action {
            Action::Assign { pipeline, stages, stage, capacity } => {
                let contact = |stage: usize| Some(&self.workers.get(&stages.get(stage)?.0)?.0);
                let (Some(worker), layers) = (contact(stage), &stages[stage].1) else { return };
                let request = AssignRequest {
                    assignment: pipeline,
                    shape: Some((*self.config.model.shape()).into()),
                    first_layer: layers.start as u32,
                    end_layer: layers.end as u32,
                    slots: capacity.slots as u32,
                    step_tokens: capacity.tokens as u32,
                    step_logit_rows: capacity.logit_rows as u32,
                    state_dtype: DType::from(self.config.state_dtype).into(),
                    quant: Quant::from(self.config.quant).into(),
                    next: contact(stage + 1).map(|next| next.address.clone()).unwrap_or_default(),
                    fingerprint: worker.fingerprint.clone().into(),
                };
                let task = attend(worker.connection.clone(), request, stage, events);
                self.pipelines.entry(pipeline).or_default().tasks.spawn(task);
            }
            Action::Open { pipeline, stages } => {
                let Some(mut first) = self.peers(&stages).into_iter().next() else { return };
                // There is room for all that the scheduler keeps in flight.
                let (steps, stream) = mpsc::channel(stages.len() + 1);
                let streams = self.pipelines.entry(pipeline).or_default();
                streams.steps = Some(steps);
                streams.tasks.spawn(async move {
                    // Any other end of this stream is reported by the stage, with its cause.
                    if let Err(status) = first.client.run_steps(ReceiverStream::new(stream)).await
                        && status.source().is_some()
                    {
                        let _ = events.send(Event::Report { pipeline, stage: 0, report: failure(&status) }).await;
                    }
                });
            }
            Action::Close(pipeline) => drop(self.pipelines.remove(&pipeline)),
            Action::Transfer { pipeline, stages, id, slot, kind } => {
                let sources = if let crate::control::Transfer::Pull(parked) = &kind {
                    self.peers(&parked.stages)
                } else {
                    Vec::new()
                };
                let job = transfer::Job { pipeline, id, slot, kind, sources, shape: *self.config.model.shape() };
                let (peers, tasks) = (self.peers(&stages), &mut self.pipelines.entry(pipeline).or_default().tasks);
                while tasks.try_join_next().is_some() {}
                tasks.spawn(async move {
                    let _ =
                        events.send(Event::Transferred { pipeline, transfer: id, outcome: job.run(peers).await }).await;
                });
            }
            Action::Discard(parked) => {
                for mut holder in self.peers(&parked.stages) {
                    tokio::spawn(async move {
                        holder.client.discard_parked(DiscardParkedRequest { key: parked.key }).await
                    });
                }
            }
            Action::Dismiss { worker, released } => {
                if let Some((contact, _)) = self.workers.remove(&worker).filter(|_| released) {
                    let _ = contact.membership.try_send(Ok(RegisterResponse { released }));
                }
            }
            // The driver adds to these, and sends them itself.
            Action::Step { .. } | Action::Deliver(..) => {}
        }
    }

    pub(crate) fn send_step(&self, step: Step) {
        if let Some(steps) = self.pipelines.get(&step.assignment).and_then(|streams| streams.steps.as_ref()) {
            let _ = steps.try_send(RunStepsRequest { part: Some(Part::Step(step)) });
        }
    }

    /// The stages whose workers are still members.
    fn peers(&self, stages: &Stages) -> Vec<Peer> {
        let peer = |(id, layers): &(WorkerId, std::ops::Range<usize>)| {
            let (Contact { address, connection, .. }, _) = self.workers.get(id)?;
            Some(Peer {
                address: address.clone(),
                client: WorkerServiceClient::new(connection.clone()),
                layers: layers.clone(),
            })
        };
        stages.iter().filter_map(peer).collect()
    }
}

/// Reports when a worker leaves or stops answering. The open stream is what keeps the heartbeat's pings going.
async fn watch(id: WorkerId, connection: Connection, membership: Membership, events: mpsc::Sender<Event>) {
    let answering = async {
        let mut changes = HealthClient::new(connection).watch(HealthCheckRequest::default()).await.ok()?.into_inner();
        while changes.message().await.ok()?.is_some() {}
        Some(())
    };
    tokio::select! {
        _ = answering => {}
        () = membership.closed() => {}
    }
    let _ = events.send(Event::Left(id)).await;
}

/// Assigns a stage, and passes on its reports.
async fn attend(connection: Connection, request: AssignRequest, stage: usize, events: mpsc::Sender<Event>) {
    let pipeline = request.assignment;
    let send = async |report| drop(events.send(Event::Report { pipeline, stage, report }).await);
    let relay = async {
        let mut answers = WorkerServiceClient::new(connection).assign(request).await?.into_inner();
        while let Some(answer) = answers.message().await? {
            send(match answer.event {
                Some(Answer::Loaded(share)) => Report::Loaded(share),
                Some(Answer::Ready(ready)) => Report::Ready { token_seconds: ready.token_seconds },
                Some(Answer::Progress(Progress { received, finished, busy })) => {
                    Report::Progress { received, finished, busy }
                }
                Some(Answer::Result(result)) => {
                    Report::Result { number: result.number, rows: result.rows.into_iter().map(Into::into).collect() }
                }
                Some(Answer::Logits(_)) | None => continue,
            })
            .await;
        }
        Ok(())
    };
    let ended: Result<(), Status> = relay.await;
    send(failure(&ended.err().unwrap_or_else(|| Status::internal("it closed its stream")))).await;
}

fn failure(status: &Status) -> Report {
    let fault = match status.code() {
        // A status has a source only if the connection made it, and not the worker.
        _ if status.source().is_some() => Fault::Gone,
        Code::Unavailable => Fault::LinkAfter,
        Code::DataLoss => Fault::LinkBefore,
        _ => Fault::Own,
    };
    Report::Failed(fault, cause(status).replace(char::is_control, " "))
}
