//! The worker's gRPC service.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use skein_model::engine::{Capacity, Plan};
use skein_model::{DType, Shape, Tensor, Weights};
use skein_proto::cluster::worker_service_client::WorkerServiceClient;
use skein_proto::cluster::worker_service_server::WorkerService;
use skein_proto::cluster::{
    self, AssignRequest, AssignResponse, DescribeRequest, DescribeResponse, DiscardParkedRequest,
    DiscardParkedResponse, ModelShape, ParkStateRequest, ParkStateResponse, ParkedSource, PullStateRequest,
    PullStateResponse, ReadParkedRequest, ReadStateRequest, ReturnTokensRequest, ReturnTokensResponse, RunStepsRequest,
    RunStepsResponse, TensorChunk, WriteStateRequest, WriteStateResponse, chunks, receive, status_of,
};
use skein_proto::transport::{Connection, Keepalive, cause};
use tokio_stream::wrappers::ReceiverStream;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status, Streaming};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::assignment::{Assignment, Onward, broken_link};
use crate::device_thread::{DeviceThread, StageSpec, WeightsSource};
use crate::parking::Parking;
use crate::telemetry::Telemetry;
use crate::weights::Remote;
use crate::{Cache, Config, Coordinator};

/// A step that starts many sequences again carries all that they have generated.
pub(crate) const MAX_MESSAGE_BYTES: usize = 64 << 20;
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Service {
    id: String,
    config: Config,
    coordinator: Coordinator,
    cache: Option<Arc<Cache>>,
    device: DeviceThread,
    telemetry: Arc<Telemetry>,
    current: Mutex<Weak<Assignment>>,
    parking: Parking,
}

impl Service {
    pub(crate) fn new(
        id: String,
        mut config: Config,
        coordinator: Coordinator,
        device: DeviceThread,
        telemetry: Arc<Telemetry>,
    ) -> Self {
        let cache = config.cache.take().map(Arc::new);
        Self {
            id,
            config,
            coordinator,
            cache,
            device,
            telemetry,
            current: Mutex::default(),
            parking: Parking::default(),
        }
    }

    fn current(&self) -> MutexGuard<'_, Weak<Assignment>> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn assignment(&self, id: u64) -> Result<Arc<Assignment>, Status> {
        let current = self.current().upgrade().filter(|assignment| assignment.id == id);
        current.ok_or_else(|| Status::failed_precondition(format!("this worker does not hold assignment {id:x}")))
    }

    fn weights(&self, shape: Shape, fingerprint: &[u8]) -> Arc<dyn Weights> {
        match &self.config.weights {
            Some(local) if local.fingerprint == fingerprint => local.weights.clone(),
            _ => Arc::new(Remote::new(shape, fingerprint.to_vec(), self.coordinator.clone(), self.cache.clone())),
        }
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
        let layer_seconds = if request.measure { self.device.layer_seconds(shape, source.quant).await? } else { 0. };
        let held = self.device.held(&source).unwrap_or_default();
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

    type AssignStream = ReceiverStream<Result<AssignResponse, Status>>;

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
        let stage = StageSpec { plan, weights: self.weights(shape, &source.fingerprint), source };

        let onward = if !request.next.is_empty() {
            Onward::NextStage(self.reach(&request.next).await?)
        } else if !request.first.is_empty() {
            Onward::FirstStage(self.reach(&request.first).await?)
        } else {
            Onward::Nowhere
        };
        let (assignment, events) =
            Assignment::start(request.assignment, stage, &self.device, self.telemetry.clone(), onward)?;
        let replaced = std::mem::replace(&mut *self.current(), assignment).upgrade();
        if let Some(replaced) = replaced {
            tokio::spawn(async move { replaced.end(Status::aborted("the worker has a newer assignment")).await });
        }
        Ok(Response::new(ReceiverStream::new(events)))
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
            self.assignment(message.assignment)?.accept_tokens(&message)?;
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
        // The states of one earlier pipeline may still be here too.
        let limit = 2 * assignment.plan.layout().capacity.slots;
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
