//! The calls that workers make.

use std::net::SocketAddr;
use std::sync::Arc;

use skein_model::{MatrixSource, Weights};
use skein_proto::cluster::coordinator_service_server::CoordinatorService;
use skein_proto::cluster::worker_service_client::WorkerServiceClient;
use skein_proto::cluster::{
    DType, DescribeRequest, DescribeResponse, FetchWeightsRequest, PROTOCOL, RegisterRequest, RegisterResponse,
    TensorChunk, chunks, status_of,
};
use skein_proto::transport::{self, Keepalive};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::codegen::BoxStream;
use tonic::transport::Channel;
use tonic::{Code, Request, Response, Status};

use super::Member;
use crate::Config;
use crate::driver::{Handle, stopping};

pub(crate) struct Service {
    config: Arc<Config>,
    driver: Handle,
}

impl Service {
    pub(crate) fn new(config: Arc<Config>, driver: Handle) -> Self {
        Self { config, driver }
    }

    /// Proves that the worker can be reached, and learns what it offers.
    async fn dial_back(&self, address: &str) -> Result<(WorkerServiceClient<Channel>, DescribeResponse), Status> {
        let Config { model, limits, state_dtype, .. } = &*self.config;
        let keepalive = Keepalive { interval: limits.heartbeat, timeout: limits.eviction_timeout };
        let mut client = WorkerServiceClient::new(transport::endpoint(address, keepalive)?.connect_lazy());
        let request = DescribeRequest {
            shape: Some((*model.shape()).into()),
            matrix_dtype: DType::from(Some(model.matrix_dtype())).into(),
            state_dtype: DType::from(*state_dtype).into(),
        };
        let unreachable = |cause: String| {
            Status::unavailable(format!(
                "it cannot reach this worker at {address} ({cause}); check --listen and --advertise"
            ))
        };
        match tokio::time::timeout(limits.eviction_timeout, client.describe(request)).await {
            Ok(Ok(description)) => Ok((client, description.into_inner())),
            Ok(Err(status)) if status.code() == Code::InvalidArgument => Err(status),
            Ok(Err(status)) => Err(unreachable(transport::cause(&status))),
            Err(_) => Err(unreachable("no answer".into())),
        }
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
        let (client, description) = self.dial_back(&address).await?;
        if description.worker_id != worker_id {
            return Err(Status::failed_precondition(format!("another worker answers at {address}; check --advertise")));
        }

        let (membership, stream) = mpsc::channel(1);
        membership.send(Ok(RegisterResponse {})).await.map_err(|_| stopping())?;
        self.driver.join(Member::new(address, client, description, membership)?).await?;
        Ok(Response::new(ReceiverStream::new(stream)))
    }

    type FetchWeightsStream = BoxStream<TensorChunk>;

    async fn fetch_weights(
        &self,
        request: Request<FetchWeightsRequest>,
    ) -> Result<Response<Self::FetchWeightsStream>, Status> {
        let FetchWeightsRequest { name, first_row, end_row } = request.into_inner();
        let (model, rows) = (self.config.model.clone(), first_row as usize..end_row as usize);
        let columns = model.shape().tensor(&name).map_err(status_of)?.get(1).copied().unwrap_or(1);
        if 4 * rows.len() * columns > MatrixSource::PIECE_BYTES {
            return Err(Status::invalid_argument(format!("rows {rows:?} of {name:?} are too many for one call")));
        }
        let read = tokio::task::spawn_blocking(move || model.read(&name, rows));
        let tensor = read.await.map_err(|_| stopping())?.map_err(status_of)?;
        Ok(Response::new(Box::pin(tokio_stream::iter(chunks(&tensor).map(Ok)))))
    }
}
