//! Joins the coordinator, joins again whenever the connection ends, and leaves in good order.

use std::pin::{Pin, pin};
use std::time::Duration;

use skein_proto::cluster::{LeaveRequest, RegisterRequest, RegisterResponse};
use skein_proto::transport::cause;
use tonic::{Code, Status, Streaming};

use crate::telemetry::Telemetry;
use crate::{Coordinator, Error};

/// The longest wait stays below the time that a restarted coordinator gives its old workers to return.
const FIRST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_millis(1500);

/// Returns when the worker is released or has nobody to hand over to, or if the coordinator refuses it for good.
pub(crate) async fn stay_joined(
    mut coordinator: Coordinator,
    request: RegisterRequest,
    telemetry: &Telemetry,
    leave: impl Future<Output = ()>,
) -> Result<(), Error> {
    let mut leave = pin!(async {
        leave.await;
        telemetry.update(|readiness| readiness.is_draining = true);
    });
    let mut wait = Duration::ZERO;
    let mut failures = 0u64;
    loop {
        let register = async {
            tokio::time::sleep(wait.mul_f32(0.5 + 0.5 * fastrand::f32())).await;
            coordinator.register(request.clone()).await
        };
        let status = tokio::select! {
            () = &mut leave => return Ok(()),
            registered = register => match registered {
                Ok(membership) => {
                    tracing::info!("joined the coordinator as worker {}", request.worker_id);
                    telemetry.update(|readiness| readiness.is_member = true);
                    wait = Duration::ZERO;
                    failures = 0;
                    match attend(&mut coordinator, &request.worker_id, membership.into_inner(), leave.as_mut()).await {
                        Ok(()) => return Ok(()),
                        Err(status) => status,
                    }
                }
                Err(status) => status,
            },
        };
        telemetry.update(|readiness| readiness.is_member = false);
        match status.code() {
            Code::Unimplemented => return Err(Error::Refused("that address is not a Skein coordinator".into())),
            Code::FailedPrecondition | Code::InvalidArgument | Code::Unauthenticated => {
                return Err(Error::Refused(cause(&status)));
            }
            _ => {}
        }
        wait = (2 * wait).clamp(FIRST_WAIT, LONGEST_WAIT);
        failures += 1;
        // The first failures are no news: the coordinator may be starting, or stopping together with this worker.
        if failures == 4 {
            tracing::warn!("waiting for the coordinator: {}", cause(&status));
        }
    }
}

async fn attend(
    coordinator: &mut Coordinator,
    id: &str,
    mut membership: Streaming<RegisterResponse>,
    leave: Pin<&mut impl Future<Output = ()>>,
) -> Result<(), Status> {
    let mut released = pin!(async {
        while let Some(message) = membership.message().await? {
            if message.released {
                tracing::info!("drained");
                return Ok(());
            }
        }
        Err(Status::unavailable("it ended this worker's membership"))
    });
    tokio::select! {
        outcome = &mut released => return outcome,
        () = leave => tracing::info!("draining"),
    }
    // The coordinator bounds a drain. If it goes away, nothing is left to hand over.
    if coordinator.leave(LeaveRequest { worker_id: id.to_owned() }).await.is_ok() {
        let _ = released.await;
    }
    Ok(())
}
