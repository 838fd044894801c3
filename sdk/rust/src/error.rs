use skein_proto::transport;
use tonic::{Code, Status};

/// A call that failed. Its message names the cause.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    code: Code,
    message: String,
    is_retryable: bool,
    origin: Origin,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Origin {
    Server,
    /// The server may or may not have got the call.
    LostConnection,
    RefusedConnection,
}

impl Error {
    /// The gRPC code.
    pub fn code(&self) -> Code {
        self.code
    }

    /// Whether the same call may succeed later.
    pub fn is_retryable(&self) -> bool {
        self.is_retryable
    }

    pub(crate) fn is_connection_lost(&self) -> bool {
        self.origin != Origin::Server
    }

    pub(crate) fn may_have_had_effect(&self) -> bool {
        self.origin == Origin::LostConnection
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let code = status.code();
        let cause = transport::cause(&status);
        let (code, message) = match std::error::Error::source(&status) {
            // This is how an answer in another protocol looks to HTTP/2.
            Some(_) if cause.contains("frame with invalid size") => {
                (Code::Unavailable, "the server is no coordinator, or it takes only TLS (https://, or --tls-ca)".into())
            }
            Some(_) => (Code::Unavailable, format!("lost the connection to the coordinator: {cause}")),
            None if cause.is_empty() && code == Code::Unimplemented => {
                (code, "the server at that address is not a Skein coordinator".into())
            }
            None if cause.is_empty() => (code, code.to_string()),
            None => (code, cause),
        };
        let origin = match std::error::Error::source(&status) {
            Some(_) if transport::was_refused(&status) => Origin::RefusedConnection,
            Some(_) => Origin::LostConnection,
            None => Origin::Server,
        };
        Self { code, message, origin, is_retryable: transport::is_worth_retrying(&status) }
    }
}
