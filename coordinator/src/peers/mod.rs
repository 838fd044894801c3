//! The I/O between a pool's coordinators. The control plane decides who leads, and what is sent.

mod convert;
mod epochs;
mod link;
mod service;

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::stream::{BoxStream, Stream, StreamExt};
use skein_proto::cluster::Term;
use skein_proto::cluster::leader_service_client::LeaderServiceClient;
use skein_proto::transport::Connection;

use crate::control::Role;
pub(crate) use epochs::Epochs;
pub(crate) use link::Link;
pub(crate) use service::{Service, server};

/// How soon a follower tries its leader again.
pub(crate) const REDIAL: Duration = Duration::from_millis(100);
/// The longest prompt, with every token's top logprobs, fits in this.
pub(crate) const MAX_MESSAGE_BYTES: usize = 256 << 20;

pub(crate) type LeaderClient = LeaderServiceClient<Connection>;

/// Where this coordinator stands in its pool.
#[derive(Clone)]
pub(crate) struct Leadership {
    pub(crate) role: Role,
    /// The pool's random id, which is 0 for a coordinator that is alone.
    pub(crate) pool: u64,
    /// A follower has this, unless the leader's address is malformed.
    pub(crate) leader: Option<LeaderClient>,
}

impl Leadership {
    /// As workers know it.
    pub(crate) fn term(&self) -> Option<Term> {
        match &self.role {
            Role::Searching => None,
            Role::Following(term) => Some(Term { pool: self.pool, epoch: term.epoch }),
            Role::Leading(epoch) => Some(Term { pool: self.pool, epoch: *epoch }),
        }
    }

    pub(crate) fn is_leading(&self) -> bool {
        matches!(self.role, Role::Leading(_))
    }
}

/// A call's stream of requests. With a bare `BoxStream` there, the compiler cannot prove that the call is `Send`.
pub(crate) struct Outgoing<T>(pub(crate) BoxStream<'static, T>);

impl<T> Stream for Outgoing<T> {
    type Item = T;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<T>> {
        self.0.poll_next_unpin(context)
    }
}
