//! The calls that workers make.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use skein_model::engine::Capacity;
use skein_model::{MatrixSource, Tensor, Weights};
use skein_proto::cluster::coordinator_service_server::CoordinatorService;
use skein_proto::cluster::worker_service_client::WorkerServiceClient;
use skein_proto::cluster::{
    DType, DescribeRequest, DescribeResponse, FetchWeightsRequest, HashWeightsResponse, LeaveRequest, LeaveResponse,
    PROTOCOL, Quant, RegisterRequest, RegisterResponse, TensorChunk, chunks, status_of,
};
use skein_proto::transport::{self, Connection, Keepalive};
use tokio::sync::{OnceCell, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::codegen::BoxStream;
use tonic::{Code, Request, Response, Status};

use super::Contact;
use crate::Config;
use crate::blocking::off_thread;
use crate::control::Member;
use crate::control::planner::Offer;
use crate::driver::Handle;
use crate::errors::stopping;

/// A worker times a layer before it answers.
const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Service {
    config: Arc<Config>,
    driver: Handle,
    fingerprint: OnceCell<[u8; 32]>,
    weight_bytes: Counter,
}

impl Service {
    pub(crate) fn new(config: Arc<Config>, driver: Handle, weight_bytes: Counter) -> Self {
        Self { fingerprint: OnceCell::new_with(config.fingerprint), config, driver, weight_bytes }
    }

    async fn fingerprint(&self) -> Result<[u8; 32], Status> {
        let model = self.config.model.clone();
        let hash = || off_thread(move || model.fingerprint().map_err(status_of));
        self.fingerprint.get_or_try_init(hash).await.copied()
    }

    /// Proves that the worker can be reached, and learns what it offers.
    async fn dial_back(&self, address: &str, fingerprint: [u8; 32]) -> Result<(Connection, DescribeResponse), Status> {
        let Config { model, limits, state_dtype, link, .. } = &*self.config;
        let connection =
            link.connect_lazy(address, Keepalive { interval: limits.heartbeat, timeout: limits.eviction_timeout })?;
        let request = DescribeRequest {
            shape: Some((*model.shape()).into()),
            matrix_dtype: DType::from(Some(model.matrix_dtype())).into(),
            state_dtype: DType::from(*state_dtype).into(),
            quant: Quant::from(self.config.quant).into(),
            fingerprint: fingerprint.to_vec().into(),
            measure: self.config.fixed_pool != Some(1),
        };
        let unreachable = |cause: String| {
            Status::unavailable(format!(
                "it cannot reach this worker at {address} ({cause}); check --listen and --advertise"
            ))
        };
        match tokio::time::timeout(DESCRIBE_TIMEOUT, WorkerServiceClient::new(connection.clone()).describe(request))
            .await
        {
            Ok(Ok(description)) => Ok((connection, description.into_inner())),
            Ok(Err(status)) if matches!(status.code(), Code::InvalidArgument | Code::Unauthenticated) => Err(status),
            Ok(Err(status)) => Err(unreachable(transport::cause(&status))),
            Err(_) => Err(unreachable("no answer".into())),
        }
    }

    /// Reads a piece on a thread that may block, and does `work` on it there.
    async fn read<T: Send + 'static>(&self, request: FetchWeightsRequest, work: fn(Tensor) -> T) -> Result<T, Status> {
        let FetchWeightsRequest { name, first_row, end_row, fingerprint } = request;
        if fingerprint[..] != self.fingerprint().await? {
            return Err(Status::failed_precondition(
                "the coordinator serves other weights than those that were asked for",
            ));
        }
        let model = self.config.model.clone();
        let rows = first_row as usize..end_row as usize;
        let columns = model.shape().tensor(&name).map_err(status_of)?.get(1).copied().unwrap_or(1);
        if 4 * rows.len() * columns > MatrixSource::PIECE_BYTES {
            return Err(Status::invalid_argument(format!("rows {rows:?} of {name:?} are too many for one call")));
        }
        off_thread(move || model.read(&name, rows).map(work).map_err(status_of)).await
    }
}

#[tonic::async_trait]
impl CoordinatorService for Service {
    type RegisterStream = ReceiverStream<Result<RegisterResponse, Status>>;

    async fn register(&self, request: Request<RegisterRequest>) -> Result<Response<Self::RegisterStream>, Status> {
        let caller = request.remote_addr();
        let RegisterRequest { protocol, worker_id, address } = request.into_inner();
        if protocol != PROTOCOL {
            let message = format!("the worker speaks cluster protocol {protocol}, and the coordinator {PROTOCOL}");
            return Err(Status::failed_precondition(message));
        }
        let address = match (address.parse::<SocketAddr>(), caller) {
            (Ok(bound), Some(caller)) if bound.ip().is_unspecified() => {
                SocketAddr::new(caller.ip().to_canonical(), bound.port()).to_string()
            }
            _ => address,
        };
        let fingerprint = self.fingerprint().await?;
        let (connection, description) = self.dial_back(&address, fingerprint).await?;
        if description.worker_id != worker_id {
            return Err(Status::failed_precondition(format!("another worker answers at {address}; check --advertise")));
        }

        let member = member(address.clone(), description, self.config.model.shape().layers)?;
        let (membership, stream) = mpsc::channel(2);
        membership.send(Ok(RegisterResponse::default())).await.map_err(|_| stopping())?;
        self.driver.join(member, Contact { address, connection, membership, fingerprint }).await?;
        Ok(Response::new(ReceiverStream::new(stream)))
    }

    async fn leave(&self, request: Request<LeaveRequest>) -> Result<Response<LeaveResponse>, Status> {
        self.driver.drain(request.into_inner().worker_id).await?;
        Ok(Response::new(LeaveResponse {}))
    }

    async fn hash_weights(
        &self,
        request: Request<FetchWeightsRequest>,
    ) -> Result<Response<HashWeightsResponse>, Status> {
        let hash = |piece: Tensor| HashWeightsResponse {
            header: Some(piece.desc().into()),
            hash: piece.hash().to_vec().into(),
        };
        self.read(request.into_inner(), hash).await.map(Response::new)
    }

    type FetchWeightsStream = BoxStream<TensorChunk>;

    async fn fetch_weights(
        &self,
        request: Request<FetchWeightsRequest>,
    ) -> Result<Response<Self::FetchWeightsStream>, Status> {
        let piece = self.read(request.into_inner(), |piece| piece).await?;
        self.weight_bytes.inc_by(piece.bytes().len() as u64);
        Ok(Response::new(Box::pin(tokio_stream::iter(chunks(&piece).map(Ok)))))
    }
}

fn member(address: String, description: DescribeResponse, layers: usize) -> Result<Member, Status> {
    let DescribeResponse { worker_id, backend, device, step_tokens, step_logit_rows, layer_seconds, .. } = description;
    let is_plain = |text: &&String| (1..=128).contains(&text.len()) && !text.contains(char::is_control);
    let is_sound = [&worker_id, &backend, &device].iter().all(is_plain)
        && step_tokens.min(step_logit_rows) > 0
        && (0.0..1e3).contains(&layer_seconds);
    let footprint = description.footprint.filter(|_| is_sound);
    let footprint = footprint.ok_or_else(|| Status::invalid_argument("the worker's description is malformed"))?.into();
    let held = Some(description.held_first_layer as usize..description.held_end_layer as usize);
    let held = held.filter(|held| !held.is_empty() && held.end <= layers);
    let offer = Offer {
        worker: 0,
        device,
        memory: description.memory_bytes,
        footprint,
        layer_seconds: layer_seconds.into(),
        held,
        blame: 0,
    };
    let step = Capacity { slots: 1, tokens: step_tokens as usize, logit_rows: step_logit_rows as usize };
    Ok(Member { name: worker_id, address, backend, offer, step })
}
