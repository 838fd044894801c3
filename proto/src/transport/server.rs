//! Serves gRPC and HTTP/1.1 on one port, and decides which calls a connection may make.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Extension, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use http_body::{Frame, SizeHint};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{SemaphorePermit, oneshot};
use tokio_rustls::TlsAcceptor;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Code, Status};

use super::sockets::{self, Io, Peer, Socket, StallTimer};
use super::{FRAME_BYTES, Keepalive, Link, WINDOW_BYTES, Warning, cause, do_not_retry, tls};

const CLUSTER_CALLS: &str = "/skein.cluster.";
const PROBES: [&str; 5] = ["/livez", "/readyz", "/health", "/metrics", "/grpc.health.v1.Health/"];
/// How long a refused call may go on sending. Closing a socket with unread bytes resets it, and loses the answer.
const LINGER: Duration = Duration::from_millis(500);

impl Link {
    /// Fails if a server could not use this link.
    pub fn check_server(&self) -> Result<(), Status> {
        self.tls.as_ref().map(tls::acceptor).transpose().map(drop)
    }

    /// Serves until `stop` completes. Then it closes the port, asks the clients to leave, and serves until they have.
    ///
    /// A client's connection is closed when it has stalled for `patience`: before its first call, in the middle of a
    /// request's body, or without reading what is sent to it.
    pub async fn serve(
        &self,
        routes: Routes,
        listener: TcpListener,
        patience: Duration,
        stop: BoxFuture<'static, ()>,
    ) -> Result<(), Status> {
        let server = Server::builder()
            .accept_http1(true)
            .max_frame_size(FRAME_BYTES)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(2 * WINDOW_BYTES)
            .max_concurrent_streams(8192)
            .http2_keepalive_interval(Some(Keepalive::PATIENT.interval))
            .http2_keepalive_timeout(Some(Keepalive::PATIENT.timeout));
        let (closing, closed) = oneshot::channel();
        let port = Port { incoming: incoming(listener), stop, _closing: closing };
        let sockets = connections(port, self.tls.as_ref().map(tls::acceptor).transpose()?, patience);
        let router = routes.into_axum_router().layer(middleware::from_fn_with_state(patience, screen));
        let served =
            server.serve_with_incoming_shutdown(Routes::from(router).prepare(), sockets, closed.map(drop)).await;
        served.map_err(|error| Status::internal(cause(&error)))
    }
}

/// Dropping it closes the port, so that a client is refused and can try another server.
struct Port {
    incoming: TcpIncoming,
    stop: BoxFuture<'static, ()>,
    _closing: oneshot::Sender<()>,
}

fn incoming(listener: TcpListener) -> TcpIncoming {
    TcpIncoming::from(listener)
        // Without this, a 32 KiB message takes 44 ms.
        .with_nodelay(Some(true))
        // HTTP/1.1 has no pings, so only TCP's own find a client that has vanished.
        .with_keepalive(Some(Keepalive::PATIENT.interval))
        .with_keepalive_interval(Some(Keepalive::PATIENT.timeout / 3))
        .with_keepalive_retries(Some(3))
}

fn connections(
    port: Port,
    acceptor: Option<TlsAcceptor>,
    patience: Duration,
) -> BoxStream<'static, std::io::Result<Socket>> {
    let accepted = stream::unfold(port, |mut port| async {
        let accepted = tokio::select! {
            accepted = sockets::accept(&mut port.incoming) => accepted?,
            () = &mut port.stop => return None,
        };
        Some((accepted, port))
    });
    // The room for sockets bounds the handshakes too.
    accepted
        .map(move |(socket, permit)| open(socket, permit, acceptor.clone(), patience))
        .buffer_unordered(usize::MAX)
        .filter_map(|socket| std::future::ready(socket.map(Ok)))
        .boxed()
}

async fn open(
    socket: TcpStream,
    permit: SemaphorePermit<'static>,
    acceptor: Option<TlsAcceptor>,
    patience: Duration,
) -> Option<Socket> {
    let mut peer = Peer::new(&socket);
    let Some(acceptor) = acceptor else {
        return Some(Socket::new(Box::new(socket), peer, permit, patience));
    };
    let greeting = tokio::select! {
        greeting = tls::accept(&acceptor, socket) => greeting?,
        () = peer.clone().overstayed(patience) => return None,
    };
    let io: Box<dyn Io> = match greeting {
        tls::Greeting::Secure(stream) => stream,
        tls::Greeting::Plain(stream) => {
            peer.lacks_tls = true;
            Box::new(stream)
        }
    };
    Some(Socket::new(io, peer, permit, patience))
}

/// Every call passes here before it is routed.
async fn screen(
    State(patience): State<Duration>,
    Extension(peer): Extension<Peer>,
    mut request: Request,
    next: Next,
) -> Response {
    static FULL: Warning = Warning::new();
    if peer.lacks_tls {
        let message = "this coordinator or worker takes only TLS; pass --tls-ca, or begin its address with https://";
        return refuse(request, do_not_retry(Status::unavailable(message))).await;
    }

    let path = request.uri().path();
    let is_cluster_call = path.starts_with(CLUSTER_CALLS);
    let is_probe = PROBES.iter().any(|probe| path.starts_with(probe));
    peer.try_admit();
    if peer.is_stranger() && !is_cluster_call && !is_probe {
        let limit = sockets::limit();
        FULL.log(format_args!("refusing clients: they hold their share of the {limit} open files; raise `ulimit -Hn`"));
        let message = "the server has as many connections as its limit on open files allows; try again later";
        return refuse(request, Status::resource_exhausted(message)).await;
    }

    request.extensions_mut().insert(peer.addresses.clone());
    if !is_cluster_call {
        request = request.map(|body| Body::new(TimedBody { body, timer: StallTimer::new(patience) }));
    }
    let _call = peer.begin_call();
    let response = next.run(request).await;
    // A call that fails at once, as one without the cluster token does, has its status among the headers.
    if is_cluster_call && !response.headers().contains_key(Status::GRPC_STATUS) {
        peer.admit_as_worker();
    }
    response
}

/// The status's message goes into JSON as it is, so it must have no quotes.
async fn refuse(request: Request, status: Status) -> Response {
    let content_type = request.headers().get(header::CONTENT_TYPE);
    if content_type.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc")) {
        return status.into_http();
    }
    let _ = tokio::time::timeout(LINGER, request.into_body().into_data_stream().all(async |piece| piece.is_ok())).await;
    let (code, kind) = match status.code() {
        Code::ResourceExhausted => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_error"),
        _ => (StatusCode::BAD_REQUEST, "invalid_request_error"),
    };
    // OpenAI's clients and Anthropic's both understand this shape.
    let error = format!(r#"{{"type":"{kind}","message":"{}","param":null,"code":null}}"#, status.message());
    let headers = [(header::CONTENT_TYPE, "application/json"), (header::CONNECTION, "close")];
    (code, headers, format!(r#"{{"type":"error","error":{error}}}"#)).into_response()
}

/// A request's body that fails when its sender stalls.
struct TimedBody {
    body: Body,
    timer: StallTimer,
}

impl HttpBody for TimedBody {
    type Data = Bytes;
    type Error = axum::BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        if let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(context) {
            self.timer.reset();
            return Poll::Ready(frame.map(|frame| frame.map_err(axum::Error::into_inner)));
        }
        ready!(self.timer.poll_expired(context));
        let status = Status::deadline_exceeded("the rest of the request did not come in time (--reader-timeout)");
        Poll::Ready(Some(Err(status.into())))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
