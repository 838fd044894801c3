//! Carries out the actions that concern workers, and turns what these answer into events.

use std::collections::HashMap;
use std::error::Error;
use std::sync::Arc;

use skein_model::engine::{AdapterKey, Capacity, StepTime};
use skein_model::{Shape, Weights};
use skein_proto::cluster::assign_response::Event as Answer;
use skein_proto::cluster::run_steps_request::Part;
use skein_proto::cluster::worker_service_client::WorkerServiceClient;
use skein_proto::cluster::{
    self, AssignRequest, DType, DiscardParkedRequest, KeepWeightsRequest, Quant, RegisterResponse, RunStepsRequest,
    Step, UnloadAdapterRequest,
};
use skein_proto::transport::{Connection, cause};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use super::adapter::AdapterLoad;
use super::describe::describe;
use super::transfer::{Move, Peer};
use crate::Config;
use crate::control::{
    AdapterOutcome, Event, Fault, ModelId, Parked, PipelineId, Progress, Report, Stages, Transfer, WorkerId,
};
use crate::peers::Leadership;

type Membership = mpsc::Sender<Result<RegisterResponse, Status>>;

/// A worker that has been dialled back. Dropping this ends its membership.
pub(crate) struct Contact {
    pub(super) address: String,
    pub(super) connection: Connection,
    pub(super) membership: Membership,
}

/// Tells when a worker stops being a member.
pub(crate) struct Presence(Option<watch::Receiver<()>>);

impl Presence {
    pub(crate) async fn ended(self) {
        if let Some(mut presence) = self.0 {
            // Nothing is ever sent, so this returns when the sender is dropped.
            let _ = presence.changed().await;
        }
    }
}

pub(crate) struct Wire {
    config: Arc<Config>,
    leadership: watch::Receiver<Leadership>,
    events: mpsc::Sender<Event>,
    workers: HashMap<WorkerId, Worker>,
    pipelines: HashMap<PipelineId, Streams>,
}

struct Worker {
    contact: Contact,
    presence: watch::Sender<()>,
    tasks: JoinSet<()>,
}

/// Dropping this ends the pipeline's assignment on every stage.
struct Streams {
    shape: Shape,
    tasks: JoinSet<()>,
    /// The scheduler bounds the steps in flight, and so this channel.
    steps: Option<mpsc::UnboundedSender<RunStepsRequest>>,
}

impl Wire {
    pub(crate) fn new(
        config: Arc<Config>,
        leadership: watch::Receiver<Leadership>,
        events: mpsc::Sender<Event>,
    ) -> Self {
        Self { config, leadership, events, workers: HashMap::new(), pipelines: HashMap::new() }
    }

    pub(crate) fn add(&mut self, id: WorkerId, contact: Contact) {
        let mut tasks = JoinSet::new();
        tasks.spawn(watch_worker(id, contact.connection.clone(), contact.membership.clone(), self.events.clone()));
        self.workers.insert(id, Worker { contact, presence: watch::Sender::new(()), tasks });
    }

    pub(crate) fn presence(&self, id: WorkerId) -> Presence {
        Presence(self.workers.get(&id).map(|worker| worker.presence.subscribe()))
    }

    pub(crate) fn dismiss(&mut self, id: WorkerId, released: bool) {
        let Some(worker) = self.workers.remove(&id) else { return };
        if released {
            let _ = worker.contact.membership.try_send(Ok(RegisterResponse { released }));
        }
    }

    pub(crate) fn describe(&mut self, id: WorkerId, model: ModelId) {
        let (Some(worker), Some(served)) = (self.workers.get_mut(&id), self.config.catalog.by_id(model)) else {
            return;
        };
        let (connection, config, events) =
            (worker.contact.connection.clone(), self.config.clone(), self.events.clone());
        spawn(&mut worker.tasks, async move {
            let event = match describe(connection, &served, &config).await {
                Ok((_, fit)) => Event::Described { worker: id, model, fit: Ok(fit) },
                Err(status) if is_from_the_connection(&status) => Event::Left(id),
                Err(status) => {
                    Event::Described { worker: id, model, fit: Err(cause(&status).replace(char::is_control, " ")) }
                }
            };
            let _ = events.send(event).await;
        });
    }

    /// Has one worker, or else all, free the weights of all models but these.
    pub(crate) fn free_unserved_weights(&mut self, only: Option<WorkerId>, models: impl Iterator<Item = ModelId>) {
        let keys = models.filter_map(|id| Some(self.config.catalog.by_id(id)?.weights_key.to_vec().into()));
        let request = KeepWeightsRequest { fingerprints: keys.collect() };
        for (_, worker) in self.workers.iter_mut().filter(|(id, _)| only.is_none_or(|only| only == **id)) {
            let request = request.clone();
            let mut client = WorkerServiceClient::new(worker.contact.connection.clone());
            spawn(&mut worker.tasks, async move { drop(client.keep_weights(request).await) });
        }
    }

    pub(crate) fn assign(
        &mut self,
        pipeline: PipelineId,
        model: ModelId,
        stages: &Stages,
        stage: usize,
        capacity: Capacity,
        bytes: u64,
    ) {
        let Some(model) = self.config.catalog.by_id(model) else { return };
        let shape = *model.checkpoint.shape();
        let contact = |stage: usize| Some(&self.workers.get(&stages.get(stage)?.0)?.contact);
        let Some(worker) = contact(stage) else { return };
        let layers = &stages[stage].1;
        let closes_a_ring = stage > 0 && stage + 1 == stages.len();
        let request = AssignRequest {
            assignment: pipeline,
            term: self.leadership.borrow().term(),
            model: model.id,
            bytes,
            shape: Some(shape.into()),
            first_layer: layers.start as u32,
            end_layer: layers.end as u32,
            slots: capacity.slots as u32,
            step_tokens: capacity.tokens as u32,
            step_logit_rows: capacity.logit_rows as u32,
            state_dtype: DType::from(model.state_dtype).into(),
            quant: Quant::from(model.quant).into(),
            next: contact(stage + 1).map(|next| next.address.clone()).unwrap_or_default(),
            first: contact(0).filter(|_| closes_a_ring).map(|first| first.address.clone()).unwrap_or_default(),
            fingerprint: model.weights_key.to_vec().into(),
        };
        let task = follow_assignment(worker.connection.clone(), request, stage, self.events.clone());
        self.pipelines
            .entry(pipeline)
            .or_insert_with(|| Streams { shape, tasks: JoinSet::new(), steps: None })
            .tasks
            .spawn(task);
    }

    pub(crate) fn open(&mut self, pipeline: PipelineId, stages: &Stages) {
        let Some(mut first) = self.peers(stages).into_iter().next() else { return };
        let (steps, stream) = mpsc::unbounded_channel();
        let events = self.events.clone();
        let Some(streams) = self.pipelines.get_mut(&pipeline) else { return };
        streams.steps = Some(steps);
        streams.tasks.spawn(async move {
            // Any other end of this stream is reported by the stage, with its cause.
            if let Err(status) = first.client.run_steps(UnboundedReceiverStream::new(stream)).await
                && is_from_the_connection(&status)
            {
                let _ = events.send(Event::Report { pipeline, stage: 0, report: failure(&status) }).await;
            }
        });
    }

    /// A stream that has ended takes no step, and its end is reported by itself.
    pub(crate) fn send_step(&self, step: Step) {
        if let Some(steps) = self.pipelines.get(&step.assignment).and_then(|streams| streams.steps.as_ref()) {
            let _ = steps.send(RunStepsRequest { part: Some(Part::Step(step)) });
        }
    }

    pub(crate) fn close(&mut self, pipeline: PipelineId) {
        self.pipelines.remove(&pipeline);
    }

    pub(crate) fn transfer(&mut self, pipeline: PipelineId, stages: &Stages, id: u64, slot: u32, kind: Transfer) {
        let sources = match &kind {
            Transfer::Pull(parked) => self.peers(&parked.stages),
            _ => Vec::new(),
        };
        let peers = self.peers(stages);
        let Some(streams) = self.pipelines.get_mut(&pipeline) else { return };
        let moving = Move { pipeline, id, slot, kind, sources, shape: streams.shape }.run(peers);
        let events = self.events.clone();
        spawn(&mut streams.tasks, async move {
            let _ = events.send(Event::Transferred { pipeline, transfer: id, outcome: moving.await }).await;
        });
    }

    pub(crate) fn load_adapter(&mut self, pipeline: PipelineId, stages: &Stages, adapter: ModelId, key: AdapterKey) {
        let adapter =
            self.config.catalog.by_id(adapter).and_then(|model| Some(model.adapted.as_ref()?.adapter.clone()));
        let peers = self.peers(stages);
        let Some(Streams { shape, tasks, .. }) = self.pipelines.get_mut(&pipeline) else { return };
        let load = adapter.map(|adapter| AdapterLoad { pipeline, key, adapter, shape: *shape });
        let events = self.events.clone();
        spawn(tasks, async move {
            let outcome = match load {
                Some(load) => load.run(peers).await,
                None => AdapterOutcome::Refused("it is no longer served".into()),
            };
            let _ = events.send(Event::AdapterLoaded { pipeline, key, outcome }).await;
        });
    }

    /// A stage that does not answer has lost its assignment, and the adapter with it.
    pub(crate) fn unload_adapter(&mut self, pipeline: PipelineId, stages: &Stages, key: AdapterKey) {
        let request = UnloadAdapterRequest { assignment: pipeline, adapter: key };
        let peers = self.peers(stages);
        let Some(streams) = self.pipelines.get_mut(&pipeline) else { return };
        for mut stage in peers {
            spawn(&mut streams.tasks, async move { drop(stage.client.unload_adapter(request).await) });
        }
    }

    pub(crate) fn discard(&self, parked: &Parked) {
        let request = DiscardParkedRequest { key: parked.key };
        for mut holder in self.peers(&parked.stages) {
            tokio::spawn(async move { holder.client.discard_parked(request).await });
        }
    }

    /// The stages whose workers are still members.
    fn peers(&self, stages: &Stages) -> Vec<Peer> {
        let mut peers = Vec::new();
        for (id, layers) in stages.iter() {
            if let Some(Worker { contact, .. }) = self.workers.get(id) {
                let client = WorkerServiceClient::new(contact.connection.clone());
                peers.push(Peer { address: contact.address.clone(), client, layers: layers.clone() });
            }
        }
        peers
    }
}

fn spawn(tasks: &mut JoinSet<()>, task: impl Future<Output = ()> + Send + 'static) {
    // The set would otherwise keep every task that has ended.
    while tasks.try_join_next().is_some() {}
    tasks.spawn(task);
}

/// Reports when a worker leaves or stops answering. The open stream is what keeps the heartbeat's pings going.
async fn watch_worker(id: WorkerId, connection: Connection, membership: Membership, events: mpsc::Sender<Event>) {
    let answering = async {
        let mut changes = HealthClient::new(connection).watch(HealthCheckRequest::default()).await?.into_inner();
        while changes.message().await?.is_some() {}
        Ok::<_, Status>(())
    };
    tokio::select! {
        _ = answering => {}
        () = membership.closed() => {}
    }
    let _ = events.send(Event::Left(id)).await;
}

/// Assigns a stage, and passes on its reports.
async fn follow_assignment(connection: Connection, request: AssignRequest, stage: usize, events: mpsc::Sender<Event>) {
    let pipeline = request.assignment;
    let send = async |report| {
        // Without a driver, nobody needs to know.
        let _ = events.send(Event::Report { pipeline, stage, report }).await;
    };
    let relay = async {
        let mut answers = WorkerServiceClient::new(connection).assign(request).await?.into_inner();
        while let Some(answer) = answers.message().await? {
            if let Some(report) = answer.event.and_then(report_of) {
                send(report).await;
            }
        }
        Ok::<_, Status>(())
    };
    let status = relay.await.err().unwrap_or_else(|| Status::internal("it closed its stream"));
    send(failure(&status)).await;
}

fn report_of(answer: Answer) -> Option<Report> {
    match answer {
        Answer::Loaded(share) => Some(Report::Loaded(share)),
        Answer::Ready(ready) => Some(Report::Ready(StepTime::new(ready.token_seconds, ready.seconds_per_token))),
        Answer::Progress(cluster::Progress { received, finished, chunks, awaits_token, awaits_turn, busy }) => {
            Some(Report::Progress(Progress { received, finished, chunks, awaits_token, awaits_turn, busy }))
        }
        Answer::Result(result) => {
            Some(Report::Result { number: result.number, rows: result.rows.into_iter().map(Into::into).collect() })
        }
        Answer::Logits(_) => None,
    }
}

/// The codes are those that `Assign` promises in cluster.proto.
fn failure(status: &Status) -> Report {
    let fault = match status.code() {
        _ if is_from_the_connection(status) => Fault::Gone,
        Code::Unavailable => Fault::LinkAfter,
        Code::DataLoss => Fault::LinkBefore,
        _ => Fault::Own,
    };
    Report::Failed(fault, cause(status).replace(char::is_control, " "))
}

/// A status has a source only if the connection made it, and not the worker.
pub(super) fn is_from_the_connection(status: &Status) -> bool {
    status.source().is_some()
}
