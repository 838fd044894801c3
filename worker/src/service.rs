//! The worker's gRPC service.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use skein_model::engine::{Capacity, Plan};
use skein_model::{DType, Shape, Weights};
use skein_proto::cluster::coordinator_service_client::CoordinatorServiceClient;
use skein_proto::cluster::worker_service_server::WorkerService;
use skein_proto::cluster::{
    self, AssignRequest, AssignResponse, DescribeRequest, DescribeResponse, ModelShape, ReadStateRequest,
    RunStepsRequest, RunStepsResponse, TensorChunk, WriteStateRequest, WriteStateResponse, chunks, status_of,
};
use skein_proto::transport::{self, Keepalive};
use tokio_stream::wrappers::ReceiverStream;
use tonic::codegen::BoxStream;
use tonic::transport::Channel;
use tonic::{Request, Response, Status, Streaming};

use crate::Config;
use crate::assignment::Assignment;
use crate::runner::Load;
use crate::weights::Remote;

/// A step that starts many sequences again carries all that they have generated.
pub(crate) const MAX_MESSAGE_BYTES: usize = 64 << 20;

pub(crate) struct Service {
    id: String,
    config: Config,
    coordinator: CoordinatorServiceClient<Channel>,
    current: Mutex<Weak<Assignment>>,
    /// Held while an engine exists, so that a new one waits for the old one's memory.
    device_lock: Arc<Mutex<()>>,
}

impl Service {
    pub(crate) fn new(id: String, config: Config, coordinator: CoordinatorServiceClient<Channel>) -> Self {
        Self { id, config, coordinator, current: Mutex::default(), device_lock: Arc::default() }
    }

    fn current(&self) -> MutexGuard<'_, Weak<Assignment>> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn assignment(&self, id: u64) -> Result<Arc<Assignment>, Status> {
        let current = self.current().upgrade().filter(|assignment| assignment.id == id);
        current.ok_or_else(|| Status::failed_precondition(format!("this worker does not hold assignment {id:x}")))
    }

    fn weights(&self, shape: Shape) -> Arc<dyn Weights> {
        let local = self.config.weights.clone().filter(|weights| *weights.shape() == shape);
        local.unwrap_or_else(|| Arc::new(Remote::new(shape, self.coordinator.clone())))
    }
}

#[tonic::async_trait]
impl WorkerService for Service {
    async fn describe(&self, request: Request<DescribeRequest>) -> Result<Response<DescribeResponse>, Status> {
        let (request, device) = (request.into_inner(), &self.config.device);
        let stored = request.matrix_dtype().known().unwrap_or(DType::F32);
        let footprint = device.footprint(shape(request.shape)?, stored, state_dtype(request.state_dtype())?);
        Ok(Response::new(DescribeResponse {
            worker_id: self.id.clone(),
            backend: device.backend().to_owned(),
            device: device.name(),
            memory_bytes: self.config.memory,
            footprint: Some(footprint.map_err(status_of)?.into()),
            step_tokens: device.max_step().tokens as u32,
            step_picks: device.max_step().picks as u32,
        }))
    }

    type AssignStream = ReceiverStream<Result<AssignResponse, Status>>;

    async fn assign(&self, request: Request<AssignRequest>) -> Result<Response<Self::AssignStream>, Status> {
        let request = request.into_inner();
        let shape = shape(request.shape)?;
        let layers = request.first_layer as usize..request.end_layer as usize;
        if request.next.is_empty() != (layers.end == shape.layers) {
            return Err(Status::invalid_argument("every stage but the last needs a next stage, and the last has none"));
        }
        let next =
            (!request.next.is_empty()).then(|| transport::endpoint(&request.next, Keepalive::PATIENT)).transpose()?;
        let capacity = Capacity {
            slots: request.slots as usize,
            tokens: request.step_tokens as usize,
            picks: request.step_picks as usize,
        };
        let load = Load {
            plan: Plan::new(shape, layers, capacity).map_err(status_of)?,
            state_dtype: state_dtype(request.state_dtype())?,
            weights: self.weights(shape),
            device: self.config.device.clone(),
            device_lock: self.device_lock.clone(),
        };

        let (assignment, events) = Assignment::start(request.assignment, load, next)?;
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

    type ReadStateStream = BoxStream<TensorChunk>;

    async fn read_state(&self, request: Request<ReadStateRequest>) -> Result<Response<Self::ReadStateStream>, Status> {
        let ReadStateRequest { assignment, slot } = request.into_inner();
        let state = self.assignment(assignment)?.read_state(slot).await?;
        let chunks = state.into_iter().flat_map(|tensor| chunks(&tensor)).map(Ok);
        Ok(Response::new(Box::pin(tokio_stream::iter(chunks))))
    }

    async fn write_state(
        &self,
        request: Request<Streaming<WriteStateRequest>>,
    ) -> Result<Response<WriteStateResponse>, Status> {
        let mut parts = request.into_inner();
        let first = parts.message().await?.ok_or_else(|| Status::invalid_argument("the state is empty"))?;
        self.assignment(first.assignment)?.write_state(first, parts).await?;
        Ok(Response::new(WriteStateResponse {}))
    }
}

fn shape(shape: Option<ModelShape>) -> Result<Shape, Status> {
    shape.map(Shape::from).ok_or_else(|| Status::invalid_argument("the request has no model shape"))
}

fn state_dtype(dtype: cluster::DType) -> Result<Option<DType>, Status> {
    match dtype.known() {
        Some(DType::Bf16) => Err(Status::invalid_argument("state is stored as f32 or f16, not bf16")),
        dtype => Ok(dtype),
    }
}
