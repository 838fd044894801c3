//! Joins the coordinator, and joins again whenever the connection ends.

use std::convert::Infallible;
use std::time::Duration;

use skein_proto::cluster::RegisterRequest;
use skein_proto::cluster::coordinator_service_client::CoordinatorServiceClient;
use skein_proto::transport::cause;
use tonic::transport::Channel;
use tonic::{Code, Status};

use crate::Error;

const RETRY_AFTER: Duration = Duration::from_millis(500);

/// Returns only if the coordinator refuses this worker for good.
pub(crate) async fn stay_joined(mut coordinator: CoordinatorServiceClient<Channel>, request: RegisterRequest) -> Error {
    let mut failures = 0u64;
    loop {
        let Err(status) = attend(&mut coordinator, &request, &mut failures).await;
        if matches!(status.code(), Code::FailedPrecondition | Code::InvalidArgument | Code::Unimplemented) {
            return Error::Refused(if status.message().is_empty() {
                "that address is not a Skein coordinator".into()
            } else {
                cause(&status)
            });
        }
        // One failure is no news: the coordinator may be starting, or stopping together with this worker.
        failures += 1;
        if failures == 2 {
            tracing::warn!("waiting for the coordinator: {}", cause(&status));
        }
        tokio::time::sleep(RETRY_AFTER).await;
    }
}

async fn attend(
    coordinator: &mut CoordinatorServiceClient<Channel>,
    request: &RegisterRequest,
    failures: &mut u64,
) -> Result<Infallible, Status> {
    let mut membership = coordinator.register(request.clone()).await?.into_inner();
    while membership.message().await?.is_some() {
        tracing::info!("joined the coordinator as worker {}", request.worker_id);
        *failures = 0;
    }
    Err(Status::unavailable("it ended this worker's membership"))
}
