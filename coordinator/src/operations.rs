//! What operators ask of the pool. Only the leader can answer, so a follower passes each call on.

use std::sync::Arc;
use std::time::Duration;

use skein_proto::transport::cause;
use skein_proto::v1::{
    DrainWorkerRequest, DrainWorkerResponse, GetStatusRequest, GetStatusResponse, LoadModelRequest, LoadModelResponse,
    PlanPlacementRequest, PlanPlacementResponse, UnloadModelRequest, UnloadModelResponse,
};
use tonic::{Response, Status};

use crate::driver::Handle;
use crate::models::Registry;
use crate::peers::LeaderClient;

/// If the leader has not given its status by then, a follower gives its own.
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) struct Operations {
    pub(crate) driver: Handle,
    pub(crate) registry: Arc<Registry>,
}

impl Operations {
    /// Whether the pool is ready is said for this coordinator, which may be stopping, or may have no link to its leader.
    pub(crate) async fn status(&self) -> Result<GetStatusResponse, Status> {
        let own = self.driver.status().await?;
        if let Ok(Some(mut leader)) = self.leader()
            && self.driver.is_linked()
            && let Ok(Ok(answer)) = tokio::time::timeout(STATUS_TIMEOUT, leader.get_status(GetStatusRequest {})).await
        {
            let pool = answer.into_inner();
            let detail = if pool.ready || own.ready { own.detail } else { pool.detail };
            return Ok(GetStatusResponse { ready: own.ready, detail, ..pool });
        }
        Ok(own)
    }

    /// The wait is bounded by `--drain-timeout`, after which the worker is released in any case.
    pub(crate) async fn drain_worker(
        &self,
        request: DrainWorkerRequest,
    ) -> Result<Response<DrainWorkerResponse>, Status> {
        if let Some(mut leader) = self.leader()? {
            return leader.drain_worker(request).await.map_err(relayed);
        }
        self.driver.drain(request.worker).await?.ended().await;
        Ok(Response::new(DrainWorkerResponse {}))
    }

    pub(crate) async fn plan_placement(&self) -> Result<Response<PlanPlacementResponse>, Status> {
        if let Some(mut leader) = self.leader()? {
            return leader.plan_placement(PlanPlacementRequest {}).await.map_err(relayed);
        }
        self.driver.dry_run().await.map(|pipelines| Response::new(PlanPlacementResponse { pipelines }))
    }

    pub(crate) async fn load_model(&self, request: LoadModelRequest) -> Result<Response<LoadModelResponse>, Status> {
        if let Some(mut leader) = self.leader()? {
            return leader.load_model(request).await.map_err(relayed);
        }
        let model = self.registry.clone().load(request.try_into()?).await?;
        Ok(Response::new(LoadModelResponse { model: Some(model.describe()) }))
    }

    pub(crate) async fn unload_model(
        &self,
        request: UnloadModelRequest,
    ) -> Result<Response<UnloadModelResponse>, Status> {
        if let Some(mut leader) = self.leader()? {
            return leader.unload_model(request).await.map_err(relayed);
        }
        self.registry.clone().unload(request.name).await.map(|()| Response::new(UnloadModelResponse {}))
    }

    pub(crate) fn check_leading(&self) -> Result<(), Status> {
        match self.leader()? {
            None => Ok(()),
            Some(_) => Err(no_leader()),
        }
    }

    /// There is none to call if this coordinator leads.
    fn leader(&self) -> Result<Option<LeaderClient>, Status> {
        let leadership = self.driver.leadership().borrow().clone();
        if leadership.is_leading() { Ok(None) } else { leadership.leader.map(Some).ok_or_else(no_leader) }
    }
}

fn no_leader() -> Status {
    Status::unavailable("the pool is changing its leader; try again")
}

/// A broken link to the leader is no fault of the client's own connection.
fn relayed(status: Status) -> Status {
    match std::error::Error::source(&status) {
        Some(_) => Status::unavailable(format!("the leading coordinator does not answer: {}", cause(&status))),
        None => status,
    }
}
