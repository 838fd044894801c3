//! The worker's gRPC service.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use skein_model::engine::{Capacity, Plan};
use skein_model::{DType, Shape, Tensor, Weights};
use skein_proto::cluster::worker_service_client::WorkerServiceClient;
use skein_proto::cluster::worker_service_server::WorkerService;
use skein_proto::cluster::{
    self, AssignRequest, DescribeRequest, DescribeResponse, DiscardParkedRequest, DiscardParkedResponse,
    KeepWeightsRequest, KeepWeightsResponse, LoadAdapterRequest, LoadAdapterResponse, ModelShape, ParkStateRequest,
    ParkStateResponse, ParkedSource, PullStateRequest, PullStateResponse, ReadParkedRequest, ReadStateRequest,
    ReturnTokensRequest, ReturnTokensResponse, RunStepsRequest, RunStepsResponse, TensorChunk, Term,
    UnloadAdapterRequest, UnloadAdapterResponse, WriteStateRequest, WriteStateResponse, chunks, receive, status_of,
};
use skein_proto::transport::{Connection, Keepalive, cause};
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status, Streaming};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::assignment::{Answers, Assignment, Onward, broken_link, ended};
use crate::leader::Leader;
use crate::parking::Parking;
use crate::residents::Residents;
use crate::stage_thread::{StageSpec, WeightsSource};
use crate::telemetry::Telemetry;
use crate::weights::Remote;
use crate::{Cache, Config, Coordinator};

/// A step that starts many sequences again carries all that they have generated.
pub(crate) const MAX_MESSAGE_BYTES: usize = 64 << 20;
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Service {
    id: String,
    config: Config,
    cache: Option<Arc<Cache>>,
    residents: Arc<Residents>,
    telemetry: Arc<Telemetry>,
    duties: Mutex<Duties>,
    parking: Parking,
    /// Adapters load one at a time, so that no two count on the same free memory.
    loading_adapter: tokio::sync::Mutex<()>,
}

/// Whom the worker obeys, and what that leader has assigned it.
#[derive(Default)]
struct Duties {
    term: Term,
    leader: Option<Coordinator>,
    assignments: Vec<Weak<Assignment>>,
}

impl Duties {
    fn assignments(&self) -> impl Iterator<Item = Arc<Assignment>> {
        self.assignments.iter().filter_map(Weak::upgrade)
    }
}

impl Service {
    pub(crate) fn new(id: String, mut config: Config, residents: Arc<Residents>, telemetry: Arc<Telemetry>) -> Self {
        let cache = config.cache.take().map(Arc::new);
        Self {
            id,
            config,
            cache,
            residents,
            telemetry,
            duties: Mutex::default(),
            parking: Parking::default(),
            loading_adapter: Default::default(),
        }
    }

    /// Ends all that came before, so that no step of an earlier leader or an earlier membership is taken after this.
    pub(crate) fn obey(&self, leader: &Leader) {
        let mut duties = self.duties();
        for assignment in duties.assignments() {
            assignment.abort("the worker has turned to another leader");
        }
        *duties = Duties { term: leader.term, leader: Some(leader.client.clone()), assignments: Vec::new() };
        self.parking.clear();
    }

    fn duties(&self) -> MutexGuard<'_, Duties> {
        self.duties.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn assignment(&self, id: u64) -> Result<Arc<Assignment>, Status> {
        let found = self.duties().assignments().find(|assignment| assignment.id == id);
        found.ok_or_else(|| Status::failed_precondition(format!("this worker does not hold assignment {id:x}")))
    }

    fn weights(
        &self,
        shape: Shape,
        fingerprint: &[u8],
        leader: Option<&Coordinator>,
    ) -> Result<Arc<dyn Weights>, Status> {
        if let Some(local) = self.config.weights.as_ref().and_then(|find| find(fingerprint)) {
            return Ok(local);
        }
        let leader = leader.ok_or_else(|| Status::failed_precondition("this worker has not joined a coordinator"))?;
        Ok(Arc::new(Remote::new(shape, fingerprint.to_vec(), leader.clone(), self.cache.clone())))
    }

    /// Connects to another stage now, so that a pipeline with a broken link is never called ready.
    async fn reach(&self, address: &str) -> Result<Connection, Status> {
        let connection = self.config.link.connect_lazy(address, Keepalive::PATIENT)?;
        let mut health = HealthClient::new(connection.clone());
        let probe = tokio::time::timeout(PROBE_TIMEOUT, health.check(HealthCheckRequest::default())).await;
        let answer = probe.unwrap_or_else(|_| Err(Status::unavailable("no answer")));
        answer.map(|_| connection).map_err(|status| broken_link(&status))
    }

    async fn fetch_parked(&self, source: ParkedSource, budget: usize) -> Result<Vec<Tensor>, Status> {
        let mut holder = WorkerServiceClient::new(self.config.link.connect_lazy(&source.address, Keepalive::BRISK)?);
        receive(holder.read_parked(source.part.unwrap_or_default()).await?.into_inner(), budget).await
    }
}

#[tonic::async_trait]
impl WorkerService for Service {
    async fn describe(&self, request: Request<DescribeRequest>) -> Result<Response<DescribeResponse>, Status> {
        let request = request.into_inner();
        let shape = shape(&request.shape)?;
        let device = self.config.device.for_model(&shape);
        let source = weights_source(&request.fingerprint, request.quant(), request.state_dtype())?;
        let stored = request.matrix_dtype().known().unwrap_or(DType::F32);
        let footprint = device.footprint(shape, stored, source.quant, source.state_dtype).map_err(status_of)?;
        let layer_seconds =
            if request.measure { self.residents.layer_seconds(shape, source.quant, &footprint).await? } else { 0. };
        let held = self.residents.held(&source).unwrap_or_default();
        Ok(Response::new(DescribeResponse {
            layer_seconds,
            held_first_layer: held.start as u32,
            held_end_layer: held.end as u32,
            worker_id: self.id.clone(),
            backend: device.backend().to_owned(),
            device: device.name(),
            memory_bytes: self.config.memory,
            footprint: Some(footprint.into()),
            step_tokens: device.max_step().tokens as u32,
            step_logit_rows: device.max_step().logit_rows as u32,
        }))
    }

    type AssignStream = Answers;

    async fn assign(&self, request: Request<AssignRequest>) -> Result<Response<Self::AssignStream>, Status> {
        let request = request.into_inner();
        let shape = shape(&request.shape)?;
        let layers = request.first_layer as usize..request.end_layer as usize;
        if request.next.is_empty() != (layers.end == shape.layers) {
            return Err(Status::invalid_argument("every stage but the last needs a next stage, and the last has none"));
        }

        // The engine takes the device's largest step, so that it can stay when the other stages change.
        let capacity = Capacity { slots: request.slots as usize, ..self.config.device.for_model(&shape).max_step() };
        if request.step_tokens as usize > capacity.tokens || request.step_logit_rows as usize > capacity.logit_rows {
            return Err(Status::invalid_argument("the assignment's steps are larger than this worker described"));
        }
        let source = weights_source(&request.fingerprint, request.quant(), request.state_dtype())?;
        let plan = Plan::new(shape, layers, capacity).map_err(status_of)?.with_quant(source.quant);
        let onward = if !request.next.is_empty() {
            Onward::NextStage(self.reach(&request.next).await?)
        } else if !request.first.is_empty() {
            Onward::FirstStage(self.reach(&request.first).await?)
        } else {
            Onward::Nowhere
        };

        let mut duties = self.duties();
        let term = request.term.unwrap_or_default();
        if term != duties.term {
            let message = format!("this worker obeys the leader of epoch {}, not of {}", duties.term.epoch, term.epoch);
            return Err(Status::failed_precondition(message));
        }
        let weights = self.weights(shape, &source.fingerprint, duties.leader.as_ref())?;
        let stage = StageSpec { model: request.model, plan, bytes: request.bytes, source, weights };
        for replaced in duties.assignments().filter(|assignment| assignment.model == stage.model) {
            replaced.abort("the worker has a newer assignment");
        }
        duties.assignments.retain(|other| other.upgrade().is_some_and(|other| other.model != stage.model));
        let (assignment, answers) =
            Assignment::start(request.assignment, stage, self.residents.clone(), self.telemetry.clone(), onward);
        duties.assignments.push(assignment);
        Ok(Response::new(answers))
    }

    async fn run_steps(
        &self,
        request: Request<Streaming<RunStepsRequest>>,
    ) -> Result<Response<RunStepsResponse>, Status> {
        let mut parts = request.into_inner();
        let first = crate::assignment::next_step(&mut parts).await?;
        Err(self.assignment(first.assignment)?.run_steps(first, parts).await)
    }

    async fn return_tokens(
        &self,
        request: Request<Streaming<ReturnTokensRequest>>,
    ) -> Result<Response<ReturnTokensResponse>, Status> {
        let mut messages = request.into_inner();
        while let Some(message) = messages.message().await? {
            // Tokens come only for steps that the assignment has sent, so one that is gone has ended.
            self.assignment(message.assignment).map_err(|_| ended())?.accept_tokens(&message)?;
        }
        Ok(Response::new(ReturnTokensResponse {}))
    }

    type ReadStateStream = BoxStream<TensorChunk>;

    async fn read_state(&self, request: Request<ReadStateRequest>) -> Result<Response<Self::ReadStateStream>, Status> {
        let ReadStateRequest { assignment, slot } = request.into_inner();
        self.assignment(assignment)?.read_state(slot).await.map(stream_of)
    }

    async fn write_state(
        &self,
        request: Request<Streaming<WriteStateRequest>>,
    ) -> Result<Response<WriteStateResponse>, Status> {
        let mut parts = request.into_inner();
        let first = parts.message().await?.ok_or_else(|| Status::invalid_argument("the state is empty"))?;
        self.assignment(first.assignment)?.receive_state(first, parts).await?;
        Ok(Response::new(WriteStateResponse {}))
    }

    async fn park_state(&self, request: Request<ParkStateRequest>) -> Result<Response<ParkStateResponse>, Status> {
        let ParkStateRequest { assignment, slot, key } = request.into_inner();
        let assignment = self.assignment(assignment)?;
        let state = assignment.read_state(slot).await?;
        // The states of each model's last pipeline may still be here too.
        let limit =
            2 * self.duties().assignments().map(|assignment| assignment.plan.layout().capacity.slots).sum::<usize>();
        self.parking.park(key, assignment.plan.layers(), state, limit)?;
        Ok(Response::new(ParkStateResponse {}))
    }

    async fn pull_state(&self, request: Request<PullStateRequest>) -> Result<Response<PullStateResponse>, Status> {
        let PullStateRequest { assignment, slot, sources } = request.into_inner();
        let assignment = self.assignment(assignment)?;
        let mut state = Vec::<Tensor>::new();
        for source in sources {
            let budget = assignment.state_bytes() - state.iter().map(|tensor| tensor.bytes().len()).sum::<usize>();
            let fetched = self.fetch_parked(source, budget).await;
            state.extend(
                fetched.map_err(|status| Status::not_found(format!("cannot fetch the state: {}", cause(&status))))?,
            );
        }
        assignment.write_state(slot, state).await.map(|()| Response::new(PullStateResponse {}))
    }

    type ReadParkedStream = BoxStream<TensorChunk>;

    async fn read_parked(
        &self,
        request: Request<ReadParkedRequest>,
    ) -> Result<Response<Self::ReadParkedStream>, Status> {
        let ReadParkedRequest { key, first_layer, end_layer } = request.into_inner();
        self.parking.read(key, first_layer as usize..end_layer as usize).map(stream_of)
    }

    async fn discard_parked(
        &self,
        request: Request<DiscardParkedRequest>,
    ) -> Result<Response<DiscardParkedResponse>, Status> {
        self.parking.discard(request.get_ref().key);
        Ok(Response::new(DiscardParkedResponse {}))
    }

    async fn keep_weights(
        &self,
        request: Request<KeepWeightsRequest>,
    ) -> Result<Response<KeepWeightsResponse>, Status> {
        self.residents.keep_only(|fingerprint| request.get_ref().fingerprints.iter().any(|kept| kept == fingerprint));
        Ok(Response::new(KeepWeightsResponse {}))
    }

    async fn load_adapter(
        &self,
        request: Request<Streaming<LoadAdapterRequest>>,
    ) -> Result<Response<LoadAdapterResponse>, Status> {
        let mut parts = request.into_inner();
        let first = parts.message().await?.ok_or_else(|| Status::invalid_argument("the adapter is empty"))?;
        let assignment = self.assignment(first.assignment)?;
        if first.bytes > self.config.memory {
            return Err(Status::resource_exhausted(format!("{} bytes are more than its --memory", first.bytes)));
        }
        // A stream that waited unread would fill the window of the connection, which the steps share.
        let adapter = assignment.receive_adapter(first.bytes, parts).await?;
        let _alone = self.loading_adapter.lock().await;
        self.residents.make_room_for_adapter(first.bytes).await?;
        assignment.load_adapter(first.adapter, adapter).await?;
        Ok(Response::new(LoadAdapterResponse {}))
    }

    async fn unload_adapter(
        &self,
        request: Request<UnloadAdapterRequest>,
    ) -> Result<Response<UnloadAdapterResponse>, Status> {
        let UnloadAdapterRequest { assignment, adapter } = request.into_inner();
        self.assignment(assignment)?.unload_adapter(adapter).await?;
        Ok(Response::new(UnloadAdapterResponse {}))
    }
}

fn stream_of(tensors: Vec<Tensor>) -> Response<BoxStream<TensorChunk>> {
    Response::new(Box::pin(tokio_stream::iter(tensors.into_iter().flat_map(|tensor| chunks(&tensor)).map(Ok))))
}

fn shape(shape: &Option<ModelShape>) -> Result<Shape, Status> {
    shape.clone().ok_or_else(|| Status::invalid_argument("the request has no model shape"))?.try_into()
}

fn weights_source(fingerprint: &[u8], quant: cluster::Quant, state: cluster::DType) -> Result<WeightsSource, Status> {
    if state == cluster::DType::Bf16 {
        return Err(Status::invalid_argument("state is stored as f32 or f16, not bf16"));
    }
    Ok(WeightsSource { fingerprint: fingerprint.to_vec(), quant: quant.known(), state_dtype: state.known() })
}
