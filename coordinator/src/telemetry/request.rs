//! Follows a client's call, gRPC or HTTP, from its arrival to the end of its response.

use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use axum::body::{Body, Bytes};
use axum::extract::{self, State};
use axum::http::header::CONTENT_LENGTH;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use http_body::{Frame, SizeHint};
use opentelemetry::KeyValue;
use opentelemetry::trace::{self as otel, SpanBuilder, SpanKind, TraceContextExt};
use skein_monitor::trace;
use tonic::{Code, Status};

use super::Metrics;

const ID_HEADER: &str = "x-request-id";
const MAX_TEXT: usize = 128;

tokio::task_local! {
    static CURRENT: Arc<Request>;
}

/// What the sequences of one call share.
pub(crate) struct Request {
    pub(super) id: String,
    pub(super) arrived: Instant,
    pub(super) trace: opentelemetry::Context,
    pub(super) prompt_tokens: AtomicU64,
    pub(super) cached_tokens: AtomicU64,
    pub(super) generated_tokens: AtomicU64,
    /// Only the driver's own errors are kept. Others may quote the client.
    failure: OnceLock<Status>,
}

impl Request {
    /// The call that this task is answering.
    pub(crate) fn current() -> Arc<Self> {
        CURRENT.try_with(Arc::clone).unwrap_or_else(|_| Self::new(None, opentelemetry::Context::new()))
    }

    /// Makes this the current call while `work` runs, for a task that it has spawned.
    pub(crate) fn scope<F: Future>(self: Arc<Self>, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, work)
    }

    fn new(id: Option<&str>, trace: opentelemetry::Context) -> Arc<Self> {
        let is_plain = |id: &&str| (1..=MAX_TEXT).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic());
        let id = id.filter(is_plain).map_or_else(|| format!("{:016x}", fastrand::u64(..)), str::to_owned);
        let (prompt_tokens, cached_tokens, generated_tokens, failure) = Default::default();
        Arc::new(Self { id, arrived: Instant::now(), trace, prompt_tokens, cached_tokens, generated_tokens, failure })
    }

    pub(crate) fn note_failure(&self, status: &Status) {
        self.failure.get_or_init(|| status.clone());
    }

    /// Does nothing without `--log-prompts`.
    pub(crate) fn log_prompt(&self, text: impl FnOnce() -> String) {
        tracing::info!(target: "prompts", request_id = self.id, prompt = text(), "a prompt");
    }
}

/// Middleware. It leaves alone the workers' calls, and those that are polled.
pub(crate) async fn observe(State(metrics): State<Arc<Metrics>>, call: extract::Request, next: Next) -> Response {
    let path = call.uri().path();
    let is_polled = ["/GetStatus", "/GetModel", "/ListModels"].iter().any(|method| path.ends_with(method));
    let is_work = call.method() == Method::POST
        && matches!(
            path,
            "/v1/chat/completions" | "/v1/completions" | "/v1/embeddings" | "/v1/responses" | "/v1/messages"
        );
    if is_polled || !(is_work || path.starts_with("/skein.v1.")) {
        return next.run(call).await;
    }
    let route: String = format!("{} {path}", call.method()).chars().take(MAX_TEXT).collect();
    let headers = call.headers();
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let span = SpanBuilder::from_name(route.clone()).with_kind(SpanKind::Server);
    let request = Request::new(header(ID_HEADER), trace::start(span, &trace::remote(header)));
    let mut watched =
        Watched { body: Body::empty(), unsent: None, request, route, metrics, outcome: None, code: String::new() };

    let (mut head, body) = CURRENT.scope(watched.request.clone(), next.run(call)).await.into_parts();
    if let Ok(id) = HeaderValue::from_str(&watched.request.id) {
        head.headers.insert(ID_HEADER, id);
    }
    watched.body = body;
    watched.unsent = head.headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    watched.code = head.status.as_str().to_owned();
    watched.outcome = Outcome::of_http(head.status);
    watched.read_grpc_status(&head.headers);
    watched.note_end(false);
    Response::from_parts(head, Body::new(watched))
}

/// A response's body. The call is over, and is reported, when this is dropped.
struct Watched {
    body: Body,
    /// If the response gave its length, what is left of that. The connection asks for nothing after the last byte.
    unsent: Option<usize>,
    request: Arc<Request>,
    route: String,
    metrics: Arc<Metrics>,
    /// If it is never known, the client left.
    outcome: Option<Outcome>,
    code: String,
}

impl Watched {
    fn read_grpc_status(&mut self, headers: &HeaderMap) {
        if let Some(code) = headers.get("grpc-status").map(|code| Code::from_bytes(code.as_bytes())) {
            (self.outcome, self.code) = (Some(Outcome::of_grpc(code)), format!("{code:?}"));
        }
    }

    fn note_end(&mut self, has_ended: bool) {
        if has_ended || self.unsent == Some(0) || http_body::Body::is_end_stream(&self.body) {
            // A stream of events has already said 200 when it fails.
            let code = self.request.failure.get().map_or(Code::Ok, Status::code);
            self.outcome.get_or_insert(Outcome::of_grpc(code));
        }
    }
}

impl http_body::Body for Watched {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(CURRENT.sync_scope(self.request.clone(), || Pin::new(&mut self.body).poll_frame(cx)));
        if let Some(Ok(frame)) = &frame {
            let sent = frame.data_ref().map_or(0, Bytes::len);
            self.unsent = self.unsent.map(|unsent| unsent.saturating_sub(sent));
            if let Some(trailers) = frame.trailers_ref() {
                self.read_grpc_status(trailers);
            }
        }
        self.note_end(frame.is_none());
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        let (request, outcome) = (&self.request, self.outcome.unwrap_or(Outcome::Cancelled));
        let (seconds, cause) = (request.arrived.elapsed().as_secs_f64(), request.failure.get().map(Status::message));
        self.metrics.requests(outcome).inc();
        self.metrics.request_seconds.observe(seconds);

        let span = request.trace.span();
        tracing::info!(
            request_id = request.id,
            route = self.route,
            outcome = outcome.name(),
            code = Some(self.code.as_str()).filter(|code| !code.is_empty()),
            seconds = (seconds * 1e4).round() / 1e4,
            prompt_tokens = request.prompt_tokens.load(Relaxed),
            cached_tokens = request.cached_tokens.load(Relaxed),
            generated_tokens = request.generated_tokens.load(Relaxed),
            trace_id = span.is_recording().then(|| span.span_context().trace_id().to_string()),
            cause,
            "a request ended"
        );
        span.set_attribute(KeyValue::new("skein.request.id", request.id.clone()));
        span.set_attribute(KeyValue::new("skein.request.outcome", outcome.name()));
        if matches!(outcome, Outcome::Refused | Outcome::Failed) {
            span.set_status(otel::Status::error(cause.unwrap_or(&self.code).to_owned()));
        }
        span.end();
    }
}

#[derive(Clone, Copy)]
pub(super) enum Outcome {
    Completed,
    /// The client left, or its deadline passed.
    Cancelled,
    /// The client's fault, such as a wrong key.
    Invalid,
    /// For want of room.
    Refused,
    Failed,
}

impl Outcome {
    pub(super) const ALL: [Self; 5] = [Self::Completed, Self::Cancelled, Self::Invalid, Self::Refused, Self::Failed];

    pub(super) fn name(self) -> &'static str {
        ["completed", "cancelled", "invalid", "refused", "failed"][self as usize]
    }

    fn of_http(status: StatusCode) -> Option<Self> {
        match status.as_u16() {
            429 => Some(Self::Refused),
            400..500 => Some(Self::Invalid),
            500.. => Some(Self::Failed),
            _ => None,
        }
    }

    fn of_grpc(code: Code) -> Self {
        match code {
            Code::Ok => Self::Completed,
            Code::Cancelled | Code::DeadlineExceeded => Self::Cancelled,
            Code::ResourceExhausted => Self::Refused,
            Code::Unknown | Code::Internal | Code::Unavailable | Code::DataLoss | Code::Aborted => Self::Failed,
            _ => Self::Invalid,
        }
    }
}
