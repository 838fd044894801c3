//! The statuses that many parts of the coordinator answer with. Clients try again after `UNAVAILABLE` and
//! `RESOURCE_EXHAUSTED`, so those are only for what may pass.

use std::time::Duration;

use skein_proto::transport::do_not_retry;
use tokio::task::JoinError;
use tonic::Status;

use crate::control::{Failure, Refusal};

pub(crate) fn refused(refusal: Refusal) -> Status {
    let message = refusal.to_string();
    match refusal {
        Refusal::Stopping | Refusal::Outside | Refusal::CutOff => Status::unavailable(message),
        Refusal::QueueFull { .. } => Status::resource_exhausted(message),
        Refusal::CallEnded => Status::cancelled(message),
    }
}

pub(crate) fn failed(failure: &Failure) -> Status {
    let message = failure.to_string();
    match failure {
        Failure::NotFinite => Status::internal(message),
        Failure::Crashed(_) => do_not_retry(Status::unavailable(message)),
        Failure::NoPipeline { .. } | Failure::StateRefused | Failure::ModelGone | Failure::AdapterRefused(_) => {
            Status::unavailable(message)
        }
        Failure::NoSlot(_) | Failure::SlowReader(_) => Status::resource_exhausted(message),
        Failure::Refused(refusal) => refused(*refusal),
        Failure::AtLeader { code, is_temporary: true, .. } => Status::new((*code).into(), message),
        Failure::AtLeader { code, .. } => do_not_retry(Status::new((*code).into(), message)),
    }
}

pub(crate) fn stopping() -> Status {
    refused(Refusal::Stopping)
}

pub(crate) fn slow_reader(timeout: Duration) -> Status {
    failed(&Failure::SlowReader(timeout))
}

pub(crate) fn panicked() -> Status {
    Status::internal("the server met a bug while it worked on this request; its log has the details")
}

/// For a task that gave no result. Only a runtime that is shutting down cancels one.
pub(crate) fn task_failed(error: JoinError) -> Status {
    if error.is_panic() { panicked() } else { stopping() }
}
