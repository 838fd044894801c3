//! The HTTP/2 settings that every Skein connection shares.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tonic::Status;
use tonic::service::Routes;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};

use crate::security::{Bearer, Secret, Tls};

/// With the default 16 KiB frames, activations cross a cut at less than half the speed.
const FRAME_BYTES: u32 = 1 << 20;
/// A step of 1,024 tokens at 7.2b fits without waiting for a window update.
const WINDOW_BYTES: u32 = 32 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const HANDSHAKES_AT_ONCE: usize = 1024;
/// The standard trailer by which a server tells a client when to try again.
const PUSHBACK: &str = "grpc-retry-pushback-ms";

/// How a dead peer is noticed: it is pinged at an interval, and dropped when it has not answered for a while.
#[derive(Debug, Clone, Copy)]
pub struct Keepalive {
    pub interval: Duration,
    pub timeout: Duration,
}

impl Keepalive {
    /// Patient enough for a client on a bad network, and for a peer that is not the one to decide.
    pub const PATIENT: Self = Self { interval: Duration::from_secs(30), timeout: Duration::from_secs(30) };
    /// For a call that others wait on.
    pub const BRISK: Self = Self { interval: Duration::from_secs(1), timeout: Duration::from_secs(5) };
}

/// A connection whose calls carry a key.
pub type Connection = InterceptedService<Channel, Bearer>;

/// How a process talks to others: with or without TLS, and with which key.
#[derive(Debug, Clone, Default)]
pub struct Link {
    pub tls: Option<Tls>,
    pub key: Option<Secret>,
}

impl Link {
    /// A connection to `HOST:PORT` that is made at its first call, and again whenever it has broken.
    pub fn connect_lazy(&self, address: &str, keepalive: Keepalive) -> Result<Connection, Status> {
        Ok(InterceptedService::new(self.endpoint(address, keepalive)?.connect_lazy(), Bearer::new(self.key.as_ref())))
    }

    pub async fn connect(&self, address: &str, keepalive: Keepalive) -> Result<Connection, Status> {
        let channel =
            self.endpoint(address, keepalive)?.connect().await.map_err(|error| Status::unavailable(cause(&error)))?;
        Ok(InterceptedService::new(channel, Bearer::new(self.key.as_ref())))
    }

    /// Fails if a server could not use this link.
    pub fn check_server(&self) -> Result<(), Status> {
        self.acceptor().map(drop)
    }

    /// Serves gRPC and HTTP/1.1 until `stop` completes, and then until the connections have closed.
    pub async fn serve(&self, routes: Routes, listener: TcpListener, stop: BoxFuture<'_, ()>) -> Result<(), Status> {
        let server = Server::builder()
            .accept_http1(true)
            .max_frame_size(FRAME_BYTES)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(2 * WINDOW_BYTES)
            .max_concurrent_streams(8192)
            .http2_keepalive_interval(Some(Keepalive::PATIENT.interval))
            .http2_keepalive_timeout(Some(Keepalive::PATIENT.timeout));
        // Without TCP_NODELAY, a 32 KiB message takes 44 ms.
        let sockets = TcpIncoming::from(listener).with_nodelay(Some(true));
        let served = match self.acceptor()? {
            None => server.serve_with_incoming_shutdown(routes.prepare(), sockets, stop).await,
            Some(acceptor) => {
                let greet = |socket: std::io::Result<_>| {
                    let handshake = socket.map(|socket| tokio::time::timeout(CONNECT_TIMEOUT, acceptor.accept(socket)));
                    async { handshake?.await? }
                };
                let sockets = sockets
                    .map(greet)
                    .buffer_unordered(HANDSHAKES_AT_ONCE)
                    .filter(|socket| std::future::ready(socket.is_ok()));
                server.serve_with_incoming_shutdown(routes.prepare(), sockets, stop).await
            }
        };
        served.map_err(|error| Status::internal(cause(&error)))
    }

    fn acceptor(&self) -> Result<Option<TlsAcceptor>, Status> {
        let config = self.tls.as_ref().map(Tls::server).transpose().map_err(|error| bad_tls(&*error))?;
        Ok(config.map(|config| Arc::new(config).into()))
    }

    fn endpoint(&self, address: &str, keepalive: Keepalive) -> Result<Endpoint, Status> {
        let scheme = if self.tls.is_some() { "https://" } else { "http://" };
        let authority = address.strip_prefix(scheme).unwrap_or(address).trim_end_matches('/');
        let endpoint = Endpoint::from_shared(format!("{scheme}{authority}"))
            .ok()
            .filter(|endpoint| endpoint.uri().port().is_some() && endpoint.uri().path() == "/")
            .ok_or_else(|| Status::invalid_argument(format!("the address {address:?} is not HOST:PORT")))?
            .tcp_nodelay(true)
            .connect_timeout(CONNECT_TIMEOUT)
            .max_frame_size(FRAME_BYTES)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(2 * WINDOW_BYTES)
            .http2_keep_alive_interval(keepalive.interval)
            .keep_alive_timeout(keepalive.timeout);
        let Some(tls) = &self.tls else { return Ok(endpoint) };
        endpoint.tls_config(tls.client().timeout(CONNECT_TIMEOUT)).map_err(|error| bad_tls(&error))
    }
}

fn bad_tls(error: &(dyn Error + 'static)) -> Status {
    Status::invalid_argument(format!("the TLS certificate, key or name cannot be used: {}", cause(error)))
}

/// What a failed call comes down to: the server's own words, or else the innermost cause, such as "Connection
/// refused". The layers between say only "transport error".
pub fn cause(mut error: &(dyn Error + 'static)) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.downcast_ref::<Status>().map_or_else(|| error.to_string(), |status| status.message().to_owned())
}

/// Tells the client that trying again will not help, whatever the code suggests.
pub fn do_not_retry(mut status: Status) -> Status {
    status.metadata_mut().insert(PUSHBACK, (-1).into());
    status
}

pub fn is_worth_retrying(status: &Status) -> bool {
    let is_passing = matches!(status.code(), tonic::Code::Unavailable | tonic::Code::ResourceExhausted);
    status.source().is_some() || (is_passing && status.metadata().get(PUSHBACK).is_none_or(|wait| wait != "-1"))
}
