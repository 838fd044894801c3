//! Joins the leader, joins again whenever the connection ends or another leads, and leaves in good order.

use std::pin::{Pin, pin};
use std::time::{Duration, Instant};

use skein_proto::cluster::{LeaveRequest, RegisterRequest, RegisterResponse, Term};
use skein_proto::transport::cause;
use tokio::sync::watch;
use tonic::{Code, Status, Streaming};

use crate::leader::{self, FIRST_WAIT, LONGEST_WAIT, News};
use crate::service::Service;
use crate::telemetry::Telemetry;
use crate::{Coordinator, Error};

/// A shorter absence is no news: the coordinator may be starting, or stopping together with this worker.
const WARN_AFTER: Duration = Duration::from_secs(1);

pub(crate) struct Membership<'a> {
    pub(crate) request: RegisterRequest,
    pub(crate) news: watch::Receiver<News>,
    pub(crate) service: &'a Service,
    pub(crate) telemetry: &'a Telemetry,
}

impl Membership<'_> {
    /// Returns when the worker is released or has nobody to hand over to, or if the coordinators refuse it for good.
    pub(crate) async fn stay_joined(mut self, leave: impl Future<Output = ()>) -> Result<(), Error> {
        let telemetry = self.telemetry;
        let mut leave = pin!(async {
            leave.await;
            telemetry.update(|readiness| readiness.is_draining = true);
        });
        let mut term = Term::default();
        let mut wait = FIRST_WAIT;
        let mut warn_at = Some(Instant::now() + WARN_AFTER);
        loop {
            let chosen = leader::choose(&self.news.borrow_and_update(), term).cloned();
            let status = match chosen {
                Some(leader) => {
                    term = leader.term;
                    self.service.obey(&leader);
                    let mut client = leader.client;
                    let registered = tokio::select! {
                        () = &mut leave => return Ok(()),
                        () = superseded(&mut self.news, term) => continue,
                        registered = client.register(self.request.clone()) => registered,
                    };
                    match registered {
                        Ok(membership) => {
                            let Err(status) = self.attend(client, term, membership.into_inner(), leave.as_mut()).await
                            else {
                                return Ok(());
                            };
                            wait = Duration::ZERO;
                            warn_at = Some(Instant::now() + WARN_AFTER);
                            status
                        }
                        Err(status) => status,
                    }
                }
                None => self.silence(),
            };
            if let Some(reason) = refusal(&status) {
                return Err(Error::Refused(reason));
            }
            if warn_at.is_some_and(|time| time < Instant::now()) {
                warn_at = None;
                tracing::warn!("waiting for the coordinator: {}", cause(&status));
            }
            tokio::select! {
                () = &mut leave => return Ok(()),
                _ = tokio::time::timeout(wait, self.news.changed()) => wait = (2 * wait).clamp(FIRST_WAIT, LONGEST_WAIT),
            }
        }
    }

    /// Why no leader is known. A refusal is final only if no other address has answered at all.
    fn silence(&self) -> Status {
        let news = self.news.borrow();
        let Ok(errors) = news.values().map(|said| said.as_ref().err().ok_or(())).collect::<Result<Vec<_>, _>>() else {
            return Status::unavailable("none leads");
        };
        let telling = errors.iter().find(|status| refusal(status).is_some()).or(errors.first());
        telling.map_or_else(|| Status::unavailable("no answer"), |status| (*status).clone())
    }

    /// Ends well if the worker is to exit.
    async fn attend(
        &mut self,
        mut leader: Coordinator,
        term: Term,
        mut membership: Streaming<RegisterResponse>,
        leave: Pin<&mut impl Future<Output = ()>>,
    ) -> Result<(), Status> {
        tracing::info!("joined the coordinator as worker {}", self.request.worker_id);
        self.telemetry.update(|readiness| readiness.is_member = true);
        let released = async {
            while let Some(message) = membership.message().await? {
                if message.released {
                    tracing::info!("drained");
                    return Ok(());
                }
            }
            Err(Status::unavailable("it ended this worker's membership"))
        };
        let mut ended = pin!(async {
            tokio::select! {
                outcome = released => outcome,
                () = superseded(&mut self.news, term) => Err(Status::unavailable("another one leads")),
            }
        });
        tokio::select! {
            outcome = &mut ended => {
                self.telemetry.update(|readiness| readiness.is_member = false);
                return outcome;
            }
            () = leave => tracing::info!("draining"),
        }
        // The leader bounds a drain. If it goes away, nothing is left to hand over.
        if leader.leave(LeaveRequest { worker_id: self.request.worker_id.clone() }).await.is_ok() {
            let _ = ended.await;
        }
        Ok(())
    }
}

/// Completes when a higher epoch of the pool has begun.
async fn superseded(news: &mut watch::Receiver<News>, term: Term) {
    let is_newer = |leader: &leader::Leader| leader.term.pool == term.pool && leader.term.epoch > term.epoch;
    let _ = news.wait_for(|news| leader::choose(news, term).is_some_and(is_newer)).await;
}

/// Why it is no use to try again, if it is not.
fn refusal(status: &Status) -> Option<String> {
    match status.code() {
        Code::Unimplemented => Some("that address is not a Skein coordinator, or one of too old a release".into()),
        Code::FailedPrecondition | Code::InvalidArgument | Code::Unauthenticated => Some(cause(status)),
        _ => None,
    }
}
