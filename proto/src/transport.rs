//! The HTTP/2 settings that every Skein connection shares.

use std::error::Error;
use std::time::Duration;

use tonic::Status;
use tonic::transport::{Endpoint, Server};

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
}

/// An endpoint for `HOST:PORT`, with or without `http://`.
pub fn endpoint(address: &str, keepalive: Keepalive) -> Result<Endpoint, Status> {
    let authority = address.strip_prefix("http://").unwrap_or(address).trim_end_matches('/');
    let endpoint = Endpoint::from_shared(format!("http://{authority}"))
        .ok()
        .filter(|endpoint| endpoint.uri().port().is_some() && endpoint.uri().path() == "/")
        .ok_or_else(|| Status::invalid_argument(format!("the address {address:?} is not HOST:PORT")))?;
    Ok(endpoint
        .tcp_nodelay(true)
        .connect_timeout(CONNECT_TIMEOUT)
        .max_frame_size(FRAME_BYTES)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(2 * WINDOW_BYTES)
        .http2_keep_alive_interval(keepalive.interval)
        .keep_alive_timeout(keepalive.timeout))
}

/// A server builder. Its listener must also set `TCP_NODELAY`, without which a 32 KiB message takes 44 ms.
pub fn server() -> Server {
    Server::builder()
        .max_frame_size(FRAME_BYTES)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(2 * WINDOW_BYTES)
        .max_concurrent_streams(8192)
        .http2_keepalive_interval(Some(Keepalive::PATIENT.interval))
        .http2_keepalive_timeout(Some(Keepalive::PATIENT.timeout))
}

/// What a failed call comes down to: the server's own words, or else the innermost cause, such as "Connection
/// refused". The layers between say only "transport error".
pub fn cause(mut error: &(dyn Error + 'static)) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.downcast_ref::<Status>().map_or_else(|| error.to_string(), |status| status.message().to_owned())
}
