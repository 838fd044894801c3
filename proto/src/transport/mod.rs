//! How Skein's processes connect, and the HTTP/2 settings that every connection shares.

mod server;
mod sockets;
mod tls;

use std::error::Error;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};
use std::{fmt, io};

use axum::BoxError;
use axum::http::uri::Authority;
use futures_util::future::BoxFuture;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioIo;
use tonic::Status;
use tonic::codegen::Service;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint, Uri};

use crate::security::{Bearer, Secret};
use sockets::Io;
pub use tls::Tls;

/// With the default 16 KiB frames, activations cross a cut at less than half the speed.
const FRAME_BYTES: u32 = 1 << 20;
/// A step of 1,024 tokens at 7.2b fits without waiting for a window update.
const WINDOW_BYTES: u32 = 32 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);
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
    /// A connection that is made at its first call, and again whenever it has broken. The address is `HOST:PORT`, or a
    /// URL without a path. With `https://` and no TLS settings, the system's certificates are trusted.
    pub fn connect_lazy(&self, address: &str, keepalive: Keepalive) -> Result<Connection, Status> {
        let dialler = Dialler::new(address, self.tls.as_ref())?;
        let channel = dialler.endpoint(keepalive)?.connect_with_connector_lazy(dialler);
        Ok(InterceptedService::new(channel, Bearer::new(self.key.as_ref())))
    }

    pub async fn connect(&self, address: &str, keepalive: Keepalive) -> Result<Connection, Status> {
        let dialler = Dialler::new(address, self.tls.as_ref())?;
        let channel = dialler.endpoint(keepalive)?.connect_with_connector(dialler).await;
        let channel = channel.map_err(|error| Status::unavailable(cause(&error)))?;
        Ok(InterceptedService::new(channel, Bearer::new(self.key.as_ref())))
    }

    /// Each server that a `HOST:PORT` stands for, with a link that still expects that host's certificate. A URL, or a
    /// name that cannot be looked up now, stands for itself.
    pub async fn resolve(&self, address: &str) -> Vec<(String, Self)> {
        let Ok(Ok(found)) = tokio::time::timeout(CONNECT_TIMEOUT, tokio::net::lookup_host(address)).await else {
            return vec![(address.to_owned(), self.clone())];
        };
        let mut link = self.clone();
        if let (Some(tls), Some((host, _))) = (&mut link.tls, address.rsplit_once(':')) {
            tls.name.get_or_insert_with(|| host.trim_matches(['[', ']']).to_owned());
        }
        found.map(|socket| (socket.to_string(), link.clone())).collect()
    }
}

/// Opens sockets to one server. It does the TLS in tonic's stead, so that it can say why a handshake failed.
#[derive(Clone)]
struct Dialler {
    /// The host and the port.
    authority: String,
    tls: Option<tls::Connector>,
}

impl Dialler {
    fn new(address: &str, tls: Option<&Tls>) -> Result<Self, Status> {
        let malformed =
            || Status::invalid_argument(format!("the address {address:?} is not HOST:PORT or https://HOST"));
        let (scheme, authority) = address.split_once("://").unwrap_or(("", address));
        let authority = authority.trim_end_matches('/');
        let system_tls = Tls::default();
        let (tls, usual_port) = match (scheme, tls) {
            ("", tls) => (tls, None),
            ("https", tls) => (Some(tls.unwrap_or(&system_tls)), Some(443)),
            ("http", None) => (None, Some(80)),
            ("http", Some(_)) => {
                return Err(Status::invalid_argument(format!(
                    "the address {address:?} has no TLS, but --tls-ca is given"
                )));
            }
            _ => return Err(malformed()),
        };

        let parsed: Authority = authority.parse().map_err(|_| malformed())?;
        let port = if parsed.host() == authority { usual_port } else { parsed.port_u16() };
        let port = port.ok_or_else(malformed)?;
        let name = parsed.host().trim_matches(['[', ']']);
        let tls = tls.map(|tls| tls::Connector::new(tls, name)).transpose()?;
        Ok(Self { authority: format!("{}:{port}", parsed.host()), tls })
    }

    fn endpoint(&self, keepalive: Keepalive) -> Result<Endpoint, Status> {
        let uri = |scheme| {
            let uri = Uri::builder().scheme(scheme).authority(&*self.authority).path_and_query("/").build();
            uri.map_err(|error| Status::invalid_argument(error.to_string()))
        };
        // tonic would add TLS of its own to an https endpoint. Requests take their scheme from the origin.
        Ok(Endpoint::from(uri("http")?)
            .origin(uri(if self.tls.is_some() { "https" } else { "http" })?)
            .max_frame_size(FRAME_BYTES)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(2 * WINDOW_BYTES)
            .http2_keep_alive_interval(keepalive.interval)
            .keep_alive_timeout(keepalive.timeout))
    }

    async fn dial(self, uri: Uri) -> Result<TokioIo<Box<dyn Io>>, BoxError> {
        let mut tcp = HttpConnector::new();
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let socket = tcp.call(uri).await?.into_inner();
        let Some(tls) = &self.tls else { return Ok(TokioIo::new(Box::new(socket))) };
        match tokio::time::timeout(CONNECT_TIMEOUT, tls.connect(socket)).await {
            Ok(stream) => Ok(TokioIo::new(Box::new(stream?))),
            Err(_) => Err(format!("no answer to the TLS handshake in {CONNECT_TIMEOUT:?}").into()),
        }
    }
}

impl Service<Uri> for Dialler {
    type Response = TokioIo<Box<dyn Io>>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        Box::pin(self.clone().dial(uri))
    }
}

/// A warning that callers can cause at will, so it is logged only once in a while.
struct Warning(Mutex<Option<Instant>>);

impl Warning {
    const fn new() -> Self {
        Self(Mutex::new(None))
    }

    fn log(&self, text: fmt::Arguments<'_>) {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if last.is_none_or(|last| last.elapsed() >= WARNING_INTERVAL) {
            *last = Some(Instant::now());
            tracing::warn!("{text}");
        }
    }
}

/// What a failed call comes down to: the server's own words, or else the innermost cause, such as "Connection
/// refused". The layers between say only "transport error".
pub fn cause(mut error: &(dyn Error + 'static)) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.downcast_ref::<Status>().map_or_else(|| error.to_string(), |status| status.message().to_owned())
}

/// Whether the call failed because nothing listens at its address.
pub fn was_refused(status: &Status) -> bool {
    let mut causes = std::iter::successors(status.source(), |&error| error.source());
    causes.any(|cause| {
        cause.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    })
}

/// Tells the client that trying again will not help, whatever the code suggests.
pub fn do_not_retry(mut status: Status) -> Status {
    status.metadata_mut().insert(PUSHBACK, (-1).into());
    status
}

pub fn is_worth_retrying(status: &Status) -> bool {
    let is_temporary = matches!(status.code(), tonic::Code::Unavailable | tonic::Code::ResourceExhausted);
    status.source().is_some() || (is_temporary && status.metadata().get(PUSHBACK).is_none_or(|wait| wait != "-1"))
}
