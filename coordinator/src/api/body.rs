//! Takes a request's body in, and has it parsed where that holds up no other call.

use bytes::Bytes;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use skein_proto::transport::cause;
use tonic::Status;

use super::Api;
use crate::grpc::too_large;

/// A request of up to this size is parsed in about the time that it takes to hand a thread's other tasks over.
const SMALL_REQUEST_BYTES: usize = 64 << 10;

impl Api {
    /// `framing` is how many of the body's bytes are not the request itself.
    pub(crate) async fn read_request<B>(&self, body: B, framing: usize) -> Result<Bytes, Status>
    where
        B: http_body::Body<Error: std::error::Error + Send + Sync + 'static>,
    {
        let limit = self.config.limits.max_request_bytes;
        let timeout = self.config.limits.reader_timeout;
        match tokio::time::timeout(timeout, Limited::new(body, limit.saturating_add(framing)).collect()).await {
            Ok(Ok(collected)) => Ok(collected.to_bytes()),
            Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large(limit)),
            Ok(Err(error)) => Err(Status::invalid_argument(format!("the request broke off: {}", cause(&*error)))),
            Err(_) => {
                Err(Status::invalid_argument(format!("the request took more than {timeout:?} (--reader-timeout)")))
            }
        }
    }

    /// Parses a request of that many bytes. Large ones take turns, on threads that have handed their tasks over.
    pub(crate) async fn parse<T>(&self, bytes: usize, parse: impl FnOnce() -> T) -> T {
        if bytes <= SMALL_REQUEST_BYTES {
            return parse();
        }
        let _turn = self.parsing.acquire().await;
        tokio::task::block_in_place(parse)
    }
}
