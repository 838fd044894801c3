//! The HTTP/2 settings that every Skein connection shares.

use std::error::Error;
use std::time::Duration;

use tonic::Status;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint, Server};

use crate::security::{Bearer, Secret, Tls};

/// With the default 16 KiB frames, activations cross a cut at less than half the speed.
const FRAME_BYTES: u32 = 1 << 20;
/// A step of 1,024 tokens at 7.2b fits without waiting for a window update.
const WINDOW_BYTES: u32 = 32 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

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

    /// A server builder. Its listener must also set `TCP_NODELAY`, without which a 32 KiB message takes 44 ms.
    pub fn server(&self) -> Result<Server, Status> {
        let server = Server::builder()
            .max_frame_size(FRAME_BYTES)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(2 * WINDOW_BYTES)
            .max_concurrent_streams(8192)
            .http2_keepalive_interval(Some(Keepalive::PATIENT.interval))
            .http2_keepalive_timeout(Some(Keepalive::PATIENT.timeout));
        let Some(tls) = &self.tls else { return Ok(server) };
        server.tls_config(tls.server()?.timeout(CONNECT_TIMEOUT)).map_err(bad_tls)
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
        endpoint.tls_config(tls.client().timeout(CONNECT_TIMEOUT)).map_err(bad_tls)
    }
}

fn bad_tls(error: tonic::transport::Error) -> Status {
    Status::invalid_argument(format!("the TLS certificate, key or name cannot be used: {}", cause(&error)))
}

/// What a failed call comes down to: the server's own words, or else the innermost cause, such as "Connection
/// refused". The layers between say only "transport error".
pub fn cause(mut error: &(dyn Error + 'static)) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.downcast_ref::<Status>().map_or_else(|| error.to_string(), |status| status.message().to_owned())
}
