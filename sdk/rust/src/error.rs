use skein_proto::transport;
use tonic::{Code, Status};

/// A call that failed. Its message names the cause.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    code: Code,
    message: String,
    is_retryable: bool,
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
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let (code, cause) = (status.code(), transport::cause(&status));
        let (code, message) = match std::error::Error::source(&status) {
            Some(_) => (Code::Unavailable, format!("lost the connection to the coordinator: {cause}")),
            None if cause.is_empty() && code == Code::Unimplemented => {
                (code, "the server at that address is not a Skein coordinator".into())
            }
            None if cause.is_empty() => (code, code.to_string()),
            None => (code, cause),
        };
        Self { code, message, is_retryable: transport::is_worth_retrying(&status) }
    }
}
