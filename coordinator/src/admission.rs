//! The door for clients' calls, gRPC and HTTP alike. The control plane admits a call once, before its body is read, and
//! the call holds its permit until the last byte of its response has been written.

use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll};

use axum::body::{Body, BodyDataStream, Bytes};
use axum::extract::{Request, State};
use axum::http::header::{CONNECTION, CONTENT_LENGTH};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, Version};
use axum::middleware::Next;
use axum::response::Response;
use futures_util::{FutureExt, StreamExt, stream};
use http_body::{Frame, SizeHint};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tonic::Status;

use crate::control::{CallId, Owner};
use crate::driver::{CallKind, CallPermit, Handle};
use crate::keys::{ClientGuard, PerOwner};
use crate::{Config, errors, http, telemetry};

/// The length of the queue is bound enough for bodies up to this size.
const SMALL_BODY: usize = 64 << 10;
/// Larger ones share a budget for each owner, as large as this many of the largest. Tokenizing one takes about eight times
/// its size.
const LARGE_BODIES_AT_ONCE: usize = 3;
/// Bodies that wait for that budget in memory have one as large as this many.
const LARGE_BODIES_WAITING: usize = 64;
/// A gRPC message comes after a flag byte and its length in four bytes.
const GRPC_PREFIX: usize = 5;
/// The connection writes a smaller frame at once, so it need not keep the call's permit.
const SMALL_FRAME: usize = 16 << 10;

tokio::task_local! {
    static CURRENT: Arc<Admitted>;
}

/// What a call holds while it lasts.
pub(crate) struct Admitted {
    permit: CallPermit,
    /// Its part of the budget for large bodies, until its body has become a job.
    body_budget: Mutex<Option<OwnedSemaphorePermit>>,
}

impl Admitted {
    /// The call that this task is answering.
    pub(crate) fn current() -> Option<Arc<Self>> {
        CURRENT.try_with(Arc::clone).ok()
    }

    pub(crate) fn call(&self) -> CallId {
        self.permit.call()
    }

    /// From here on, the queue counts the call's tokens.
    pub(crate) fn note_queued(&self) {
        *self.body_budget.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

pub(crate) struct Door {
    config: Arc<Config>,
    driver: Handle,
    clients: ClientGuard,
    body_budgets: PerOwner<BodyBudgets>,
}

/// Both count KiB.
struct BodyBudgets {
    tokenizing: Arc<Semaphore>,
    waiting: Semaphore,
}

/// Middleware. A call whose key is wrong is passed on without a permit, for its route to refuse.
pub(crate) async fn admit(State(door): State<Arc<Door>>, request: Request, next: Next) -> Response {
    let (head, body) = request.into_parts();
    let (Some(kind), Some(owner)) = (kind_of(&head), http::owner(&door.clients, &head.headers)) else {
        return next.run(Request::from_parts(head, body)).await;
    };
    let mut body = Upload { received: Vec::new(), bytes: 0, rest: body.into_data_stream(), has_ended: false };
    let admitted = match door.let_in(&head, owner, kind, &mut body).await {
        Ok(admitted) => Arc::new(admitted),
        Err(refusal) => {
            telemetry::Request::current().note_failure(&refusal);
            // An HTTP/1 client that is still sending would see a broken connection, and not the refusal.
            if head.version < Version::HTTP_2 && refusal.code() != tonic::Code::InvalidArgument {
                let _ = timeout(door.config.limits.reader_timeout, body.discard(door.config.limits.max_request_bytes))
                    .await;
            }
            let is_away = refusal.code() == tonic::Code::Unavailable;
            let response = http::refusal(&head, refusal);
            return if is_away { last_of_its_connection(&head, response) } else { response };
        }
    };
    let answer = CURRENT.scope(admitted.clone(), next.run(Request::from_parts(head.clone(), body.into_body())));
    let mut response = match AssertUnwindSafe(answer).catch_unwind().await {
        Ok(response) => response,
        Err(_) => http::refusal(&head, errors::panicked()),
    };
    admitted.note_queued();
    if admitted.permit.is_late {
        response = last_of_its_connection(&head, response);
    }
    response.map(|body| Body::new(Download { body, admitted }))
}

/// Has an HTTP/1 client connect anew for its next call, which a balancer can then give to another coordinator.
fn last_of_its_connection(head: &Parts, mut response: Response) -> Response {
    if head.version < Version::HTTP_2 {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

/// Probes, status, the live view, operators and workers need no permit. They are answered to the very end.
fn kind_of(head: &Parts) -> Option<CallKind> {
    let path = head.uri.path();
    if let Some(method) = path.strip_prefix("/skein.v1.InferenceService/") {
        (!matches!(method, "GetStatus" | "GetModel" | "ListModels")).then_some(CallKind::Work)
    } else if let Some(method) = path.strip_prefix("/skein.v1.StateService/") {
        Some(if method == "CreateState" { CallKind::Work } else { CallKind::Light })
    } else if path.starts_with("/v1/") || matches!(path, "/tokenize" | "/detokenize") {
        Some(if head.method == Method::POST { CallKind::Work } else { CallKind::Light })
    } else {
        None
    }
}

impl Door {
    pub(crate) fn new(config: Arc<Config>, driver: Handle, clients: ClientGuard) -> Arc<Self> {
        Arc::new(Self { config, driver, clients, body_budgets: PerOwner::new() })
    }

    fn body_budgets(&self, owner: Owner) -> Arc<BodyBudgets> {
        let largest = kibibytes(self.config.limits.max_request_bytes) as usize;
        self.body_budgets.get(owner, || BodyBudgets {
            tokenizing: Arc::new(Semaphore::new(LARGE_BODIES_AT_ONCE * largest)),
            waiting: Semaphore::new(LARGE_BODIES_WAITING * largest),
        })
    }

    /// Admits the call, and receives its body once there is room for that.
    async fn let_in(&self, head: &Parts, owner: Owner, kind: CallKind, body: &mut Upload) -> Result<Admitted, Status> {
        let permit = self.driver.admit(owner, kind).await?;
        let mut budget = None;
        if kind == CallKind::Work {
            let limit = self.config.limits.max_request_bytes;
            self.receive(body, SMALL_BODY).await?;
            let size = body.declared_size(head).unwrap_or(limit);
            // The route refuses a body that says it is too large, and gives the limit.
            if !body.has_ended && size <= limit {
                budget = Some(self.receive_large(head, owner, body, size).await?);
            }
        }
        Ok(Admitted { permit, body_budget: Mutex::new(budget) })
    }

    /// Gives the body's part of the budget for tokenizing.
    async fn receive_large(
        &self,
        head: &Parts,
        owner: Owner,
        body: &mut Upload,
        size: usize,
    ) -> Result<OwnedSemaphorePermit, Status> {
        if head.version < Version::HTTP_2 {
            let room = self.wait_for_room(owner, size).await?;
            self.receive(body, size).await?;
            return Ok(room);
        }
        // A stream that is not read uses up its connection's window, and then no other call on it could finish.
        let too_many = |_| Status::resource_exhausted("too many large requests are waiting already; try again later");
        let budgets = self.body_budgets(owner);
        let _waiting = budgets.waiting.try_acquire_many(kibibytes(size)).map_err(too_many)?;
        self.receive(body, size + GRPC_PREFIX).await?;
        self.wait_for_room(owner, size).await
    }

    async fn receive(&self, body: &mut Upload, bytes: usize) -> Result<(), Status> {
        let limit = self.config.limits.reader_timeout;
        let too_slow = || Status::invalid_argument(format!("the request took more than {limit:?} (--reader-timeout)"));
        timeout(limit, body.receive(bytes)).await.map_err(|_| too_slow())
    }

    async fn wait_for_room(&self, owner: Owner, bytes: usize) -> Result<OwnedSemaphorePermit, Status> {
        let limit = self.config.limits.queue_timeout;
        let room = self.body_budgets(owner).tokenizing.clone().acquire_many_owned(kibibytes(bytes));
        match timeout(limit, room).await {
            Ok(Ok(room)) => Ok(room),
            _ => Err(Status::resource_exhausted(format!(
                "other large requests kept this one waiting for {limit:?} (--queue-timeout); try again later"
            ))),
        }
    }
}

fn kibibytes(bytes: usize) -> u32 {
    bytes.div_ceil(1 << 10).try_into().unwrap_or(u32::MAX)
}

/// A request's body, of which a part has been received.
struct Upload {
    received: Vec<Result<Bytes, axum::Error>>,
    bytes: usize,
    rest: BodyDataStream,
    has_ended: bool,
}

impl Upload {
    /// Returns at the body's end, or with more than that many bytes in all.
    async fn receive(&mut self, bytes: usize) {
        while !self.has_ended && self.bytes <= bytes {
            match self.rest.next().await {
                Some(chunk) => {
                    self.bytes += chunk.as_ref().map_or(0, Bytes::len);
                    self.has_ended = chunk.is_err();
                    self.received.push(chunk);
                }
                None => self.has_ended = true,
            }
        }
    }

    async fn discard(&mut self, limit: usize) {
        while !self.has_ended && self.bytes <= limit {
            self.received.clear();
            self.receive(self.bytes).await;
        }
    }

    fn declared_size(&self, head: &Parts) -> Option<usize> {
        if !http::is_grpc(&head.headers) {
            return head.headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok();
        }
        let length = self.received.first()?.as_ref().ok()?.get(1..GRPC_PREFIX)?;
        Some(u32::from_be_bytes(length.try_into().ok()?) as usize)
    }

    fn into_body(self) -> Body {
        let received = stream::iter(self.received);
        if self.has_ended { Body::from_stream(received) } else { Body::from_stream(received.chain(self.rest)) }
    }
}

/// A response's body, which holds its call's permit. Jobs that it starts belong to that call too.
struct Download {
    body: Body,
    admitted: Arc<Admitted>,
}

/// The connection drops a body once it has taken the last frame, which it may need long to write.
struct LargeFrame {
    bytes: Bytes,
    _admitted: Arc<Admitted>,
}

impl AsRef<[u8]> for LargeFrame {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl http_body::Body for Download {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let Self { body, admitted } = &mut *self;
        let hold = |bytes: Bytes| match bytes.len() {
            ..SMALL_FRAME => bytes,
            _ => Bytes::from_owner(LargeFrame { bytes, _admitted: admitted.clone() }),
        };
        CURRENT.sync_scope(admitted.clone(), || Pin::new(body).poll_frame(cx)).map_ok(|frame| frame.map_data(hold))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
