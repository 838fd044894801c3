//! The calls of `AdminService`.

use skein_proto::v1::admin_service_server::AdminService;
use skein_proto::v1::*;
use tonic::{Request, Response, Status};

use crate::api::Api;

pub(crate) struct Admin(pub(crate) Api);

#[tonic::async_trait]
impl AdminService for Admin {
    async fn drain_worker(
        &self,
        request: Request<DrainWorkerRequest>,
    ) -> Result<Response<DrainWorkerResponse>, Status> {
        self.0.operations.drain_worker(request.into_inner()).await
    }

    async fn plan_placement(
        &self,
        _: Request<PlanPlacementRequest>,
    ) -> Result<Response<PlanPlacementResponse>, Status> {
        self.0.operations.plan_placement().await
    }

    async fn load_model(&self, request: Request<LoadModelRequest>) -> Result<Response<LoadModelResponse>, Status> {
        self.0.operations.load_model(request.into_inner()).await
    }

    async fn unload_model(
        &self,
        request: Request<UnloadModelRequest>,
    ) -> Result<Response<UnloadModelResponse>, Status> {
        self.0.operations.unload_model(request.into_inner()).await
    }

    async fn list_owners(&self, _: Request<ListOwnersRequest>) -> Result<Response<ListOwnersResponse>, Status> {
        Ok(Response::new(ListOwnersResponse { owners: self.0.states.owners().await? }))
    }
}
