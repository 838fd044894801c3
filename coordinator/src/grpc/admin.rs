//! Operations on the pool.

use skein_proto::v1::admin_service_server::AdminService;
use skein_proto::v1::{DrainWorkerRequest, DrainWorkerResponse, PlanPlacementRequest, PlanPlacementResponse};
use tonic::{Request, Response, Status};

use crate::driver::Handle;

pub(crate) struct Admin(pub(crate) Handle);

#[tonic::async_trait]
impl AdminService for Admin {
    /// The wait is bounded by `--drain-timeout`, after which the worker is released in any case.
    async fn drain_worker(
        &self,
        request: Request<DrainWorkerRequest>,
    ) -> Result<Response<DrainWorkerResponse>, Status> {
        self.0.drain(request.into_inner().worker).await?.ended().await;
        Ok(Response::new(DrainWorkerResponse {}))
    }

    async fn plan_placement(
        &self,
        _: Request<PlanPlacementRequest>,
    ) -> Result<Response<PlanPlacementResponse>, Status> {
        self.0.dry_run().await.map(|pipelines| Response::new(PlanPlacementResponse { pipelines }))
    }
}
