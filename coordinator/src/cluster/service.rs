//! The calls that workers make.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::stream;
use prometheus_client::metrics::counter::Counter;
use skein_model::{MatrixSource, Tensor, Weights};
use skein_proto::cluster::coordinator_service_server::CoordinatorService;
use skein_proto::cluster::{
    DescribeResponse, FetchWeightsRequest, HashWeightsResponse, LeaveRequest, LeaveResponse, OLDEST_PROTOCOL,
    RegisterRequest, RegisterResponse, TensorChunk, WatchLeaderRequest, WatchLeaderResponse, chunks, status_of,
};
use skein_proto::transport::{self, Connection, Keepalive};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::codegen::BoxStream;
use tonic::{Code, Request, Response, Status};

use super::Contact;
use super::describe::describe;
use crate::Config;
use crate::blocking::off_thread;
use crate::control::{Member, Role};
use crate::driver::Handle;
use crate::errors::stopping;

pub(crate) struct Service {
    pub(crate) config: Arc<Config>,
    pub(crate) driver: Handle,
    pub(crate) weight_bytes: Counter,
}

impl Service {
    /// Proves that the worker can be reached, and learns what it offers. One that can run no model is refused.
    async fn dial_back(&self, address: &str) -> Result<(Connection, Member), Status> {
        let Config { catalog, limits, link, .. } = &*self.config;
        let connection =
            link.connect_lazy(address, Keepalive { interval: limits.heartbeat, timeout: limits.eviction_timeout })?;
        let mut fits = BTreeMap::new();
        let mut answer = Err(Status::unavailable("it has no model that it can open"));
        for (model, _) in catalog.all().into_iter().filter(|(model, _)| model.adapted.is_none()) {
            match describe(connection.clone(), &model, &self.config).await {
                Ok((description, fit)) => {
                    fits.insert(model.id, Ok(fit));
                    answer = Ok(description);
                }
                Err(status) if status.code() == Code::InvalidArgument => {
                    fits.insert(model.id, Err(status.message().to_owned()));
                    answer = answer.or(Err(status));
                }
                Err(status) if status.code() == Code::Unauthenticated => return Err(status),
                Err(status) => {
                    let cause = transport::cause(&status);
                    let message =
                        format!("it cannot reach this worker at {address} ({cause}); check --listen and --advertise");
                    return Err(Status::unavailable(message));
                }
            }
        }
        let DescribeResponse { worker_id, backend, device, memory_bytes, .. } = answer?;
        let member = Member { name: worker_id, address: address.into(), backend, device, memory: memory_bytes, fits };
        Ok((connection, member))
    }

    /// Reads a piece on a thread that may block, and does `work` on it there.
    async fn read<T: Send + 'static>(&self, request: FetchWeightsRequest, work: fn(Tensor) -> T) -> Result<T, Status> {
        let FetchWeightsRequest { name, first_row, end_row, fingerprint } = request;
        let unknown =
            || Status::failed_precondition("the coordinator serves other weights than those that were asked for");
        let model = self.config.catalog.with_weights(&fingerprint).ok_or_else(unknown)?.checkpoint.clone();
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
    type WatchLeaderStream = BoxStream<WatchLeaderResponse>;

    async fn watch_leader(&self, _: Request<WatchLeaderRequest>) -> Result<Response<Self::WatchLeaderStream>, Status> {
        let mut leadership = self.driver.leadership();
        leadership.mark_changed();
        let news = stream::unfold(leadership, async |mut leadership| {
            leadership.changed().await.ok()?;
            let now = leadership.borrow_and_update().clone();
            let address = match &now.role {
                Role::Following(term) if term.address.is_empty() => return Some((Ok(Default::default()), leadership)),
                Role::Following(term) => term.address.clone(),
                Role::Leading(_) | Role::Searching => String::new(),
            };
            Some((Ok(WatchLeaderResponse { term: now.term(), address }), leadership))
        });
        Ok(Response::new(Box::pin(news)))
    }

    type RegisterStream = ReceiverStream<Result<RegisterResponse, Status>>;

    async fn register(&self, request: Request<RegisterRequest>) -> Result<Response<Self::RegisterStream>, Status> {
        let caller = request.remote_addr();
        let RegisterRequest { protocol, worker_id, address } = request.into_inner();
        if protocol < OLDEST_PROTOCOL {
            let message =
                format!("the worker speaks cluster protocol {protocol}, and the coordinator needs {OLDEST_PROTOCOL}");
            return Err(Status::failed_precondition(message));
        }
        if !self.driver.leadership().borrow().is_leading() {
            return Err(Status::unavailable("it does not lead its pool"));
        }
        let address = match (address.parse::<SocketAddr>(), caller) {
            (Ok(bound), Some(caller)) if bound.ip().is_unspecified() => {
                SocketAddr::new(caller.ip().to_canonical(), bound.port()).to_string()
            }
            _ => address,
        };
        let (connection, member) = self.dial_back(&address).await?;
        if member.name != worker_id {
            return Err(Status::failed_precondition(format!("another worker answers at {address}; check --advertise")));
        }

        let (membership, stream) = mpsc::channel(2);
        membership.send(Ok(RegisterResponse::default())).await.map_err(|_| stopping())?;
        self.driver.join(member, Contact { address, connection, membership }).await?;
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
