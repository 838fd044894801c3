//! Who makes a call, and until when they will wait.

use std::time::Duration;

use tokio::time::Instant;
use tonic::{Request, Status};

use crate::admission::Admitted;
use crate::control::CallId;
use crate::keys::Identity;

/// tonic ends a unary call at its deadline as `CANCELLED`. Being a little earlier gives the right code.
const LEAD: Duration = Duration::from_millis(5);

#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub(crate) identity: Identity,
    /// What the call was admitted as. No call has the id 0.
    pub(crate) call: CallId,
    deadline: Option<Instant>,
}

impl Caller {
    pub(crate) fn of<T>(request: &Request<T>) -> Self {
        let timeout = request.metadata().get("grpc-timeout").and_then(|header| parse_timeout(header.to_str().ok()?));
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout.saturating_sub(LEAD)));
        let call = Admitted::current().map_or(0, |admitted| admitted.call());
        Self { identity: request.extensions().get().copied().unwrap_or_default(), call, deadline }
    }

    pub(crate) async fn in_time<T>(self, work: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
        match self.deadline {
            Some(deadline) => tokio::time::timeout_at(deadline, work).await.unwrap_or_else(|_| Err(too_late())),
            None => work.await,
        }
    }
}

fn too_late() -> Status {
    Status::deadline_exceeded("the call's deadline has passed")
}

fn parse_timeout(text: &str) -> Option<Duration> {
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let units = [
        ("H", 3_600_000_000_000),
        ("M", 60_000_000_000),
        ("S", 1_000_000_000),
        ("m", 1_000_000),
        ("u", 1000),
        ("n", 1),
    ];
    Duration::from_nanos(units.iter().find(|(name, _)| *name == unit)?.1).checked_mul(count.parse().ok()?)
}
