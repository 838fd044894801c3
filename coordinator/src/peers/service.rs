//! The calls that followers make.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use skein_proto::cluster::follow_request::Says;
use skein_proto::cluster::leader_service_server::{LeaderService, LeaderServiceServer};
use skein_proto::cluster::{
    FollowModelsRequest, FollowModelsResponse, FollowRequest, FollowResponse, Hello, OLDEST_PROTOCOL,
};
use skein_proto::v1::{
    DrainWorkerRequest, DrainWorkerResponse, GetStatusRequest, GetStatusResponse, LoadModelRequest, LoadModelResponse,
    PlanPlacementRequest, PlanPlacementResponse, UnloadModelRequest, UnloadModelResponse,
};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::MAX_MESSAGE_BYTES;
use super::convert::{RequestReader, responses_of};
use crate::Config;
use crate::control::{CoordinatorId, Event, FollowerId};
use crate::driver::Handle;
use crate::operations::Operations;

const MAX_ADDRESS_BYTES: usize = 300;

pub(crate) struct Service {
    pub(crate) config: Arc<Config>,
    /// A coordinator that is alone has none.
    pub(crate) own_id: Option<CoordinatorId>,
    pub(crate) operations: Operations,
}

pub(crate) fn server(service: Service) -> LeaderServiceServer<Service> {
    LeaderServiceServer::new(service).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

impl Service {
    fn check(&self, hello: &Hello) -> Result<(), Status> {
        if self.own_id != Some(hello.leader) {
            return Err(Status::not_found("another process answers at the leader's address"));
        }
        let disagree = |reason| Err(Status::failed_precondition(reason));
        if hello.protocol < OLDEST_PROTOCOL {
            return disagree(format!(
                "it speaks cluster protocol {}, and the leader needs {OLDEST_PROTOCOL}",
                hello.protocol
            ));
        }
        if hello.address.len() > MAX_ADDRESS_BYTES || hello.address.contains(char::is_control) {
            return disagree("its --advertise is no address".into());
        }
        for (option, ours) in self.config.shared_settings() {
            if let Some(theirs) = hello.settings.get(option).filter(|theirs| **theirs != ours) {
                return disagree(format!("its --{option} is {theirs}, and the leader's is {ours}"));
            }
        }
        match self.operations.registry.disagreement(&hello.models) {
            Some(name) => disagree(format!(
                "its options do not give the model {name:?} the weights and settings that the leader's do; \
                 `skein model load` changes a pool's models"
            )),
            None => Ok(()),
        }
    }
}

#[tonic::async_trait]
impl LeaderService for Service {
    type FollowStream = BoxStream<'static, Result<FollowResponse, Status>>;

    async fn follow(&self, request: Request<Streaming<FollowRequest>>) -> Result<Response<Self::FollowStream>, Status> {
        let mut requests = request.into_inner();
        let first = timeout(self.config.limits.eviction_timeout, requests.message()).await;
        let Ok(Ok(Some(FollowRequest { says: Some(Says::Hello(hello)), .. }))) = first else {
            return Err(Status::invalid_argument("a follower must begin with its hello"));
        };
        self.check(&hello)?;

        // Each job's window bounds what is on this channel.
        let (sender, messages) = mpsc::unbounded_channel();
        let driver = self.operations.driver.clone();
        let config = self.config.clone();
        let follower = driver.add_follower(hello.epoch, hello.address, sender).await?;
        tokio::spawn(async move {
            if let Err(status) = listen(follower, requests, &driver, &config).await {
                tracing::debug!("a follower's link has ended: {}", status.message());
            }
            driver.tell(Event::FollowerLeft(follower)).await;
        });
        let responses = UnboundedReceiverStream::new(messages).flat_map(|message| stream::iter(responses_of(message)));
        Ok(Response::new(responses.map(Ok).boxed()))
    }

    type FollowModelsStream = BoxStream<'static, Result<FollowModelsResponse, Status>>;

    async fn follow_models(
        &self,
        request: Request<Streaming<FollowModelsRequest>>,
    ) -> Result<Response<Self::FollowModelsStream>, Status> {
        self.operations.check_leading()?;
        Ok(Response::new(self.operations.registry.clone().lead_follower(request.into_inner())))
    }

    async fn get_status(&self, _: Request<GetStatusRequest>) -> Result<Response<GetStatusResponse>, Status> {
        self.operations.check_leading()?;
        self.operations.driver.status().await.map(Response::new)
    }

    async fn drain_worker(
        &self,
        request: Request<DrainWorkerRequest>,
    ) -> Result<Response<DrainWorkerResponse>, Status> {
        self.operations.check_leading()?;
        self.operations.drain_worker(request.into_inner()).await
    }

    async fn plan_placement(
        &self,
        _: Request<PlanPlacementRequest>,
    ) -> Result<Response<PlanPlacementResponse>, Status> {
        self.operations.check_leading()?;
        self.operations.plan_placement().await
    }

    async fn load_model(&self, request: Request<LoadModelRequest>) -> Result<Response<LoadModelResponse>, Status> {
        self.operations.check_leading()?;
        self.operations.load_model(request.into_inner()).await
    }

    async fn unload_model(
        &self,
        request: Request<UnloadModelRequest>,
    ) -> Result<Response<UnloadModelResponse>, Status> {
        self.operations.check_leading()?;
        self.operations.unload_model(request.into_inner()).await
    }
}

/// Passes a follower's messages to the driver, until it falls silent or sends one that is malformed.
async fn listen(
    follower: FollowerId,
    mut requests: Streaming<FollowRequest>,
    driver: &Handle,
    config: &Config,
) -> Result<(), Status> {
    let mut reader = RequestReader::new(config.catalog.clone());
    let silent = |_| Status::unavailable("it is silent");
    while let Some(request) = timeout(config.limits.eviction_timeout, requests.message()).await.map_err(silent)?? {
        if let Some(message) = reader.read(request)? {
            driver.tell(Event::FromFollower(follower, message)).await;
        }
    }
    Ok(())
}
