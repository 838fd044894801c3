//! Errors in OpenAI's shape.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use skein_proto::transport::is_worth_retrying;
use tonic::{Code, Status};

pub(crate) struct Error {
    status: StatusCode,
    code: &'static str,
    message: String,
    param: Option<String>,
    is_passing: bool,
}

impl Error {
    pub(super) fn field(name: String, fault: impl std::fmt::Display) -> Self {
        let message = format!("`{name}` {fault}").chars().take(500).collect::<String>();
        Self { param: Some(name.chars().take(200).collect()), ..Status::invalid_argument(message).into() }
    }

    pub(super) fn no_model(message: String) -> Self {
        Self { code: "model_not_found", param: Some("model".into()), ..Status::not_found(message).into() }
    }

    pub(crate) fn no_route() -> Self {
        Status::not_found(
            "there is no such route; see /v1/models, /v1/chat/completions, /v1/completions and /v1/embeddings",
        )
        .into()
    }

    pub(super) fn wrong_method() -> Self {
        Self {
            status: StatusCode::METHOD_NOT_ALLOWED,
            ..Status::invalid_argument("this route takes another method").into()
        }
    }

    pub(super) fn json(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": self.message, "type": kind, "param": self.param, "code": self.code } })
    }
}

impl From<Status> for Error {
    fn from(cause: Status) -> Self {
        let (status, code) = match cause.code() {
            Code::InvalidArgument => (StatusCode::BAD_REQUEST, "invalid_argument"),
            Code::FailedPrecondition => (StatusCode::BAD_REQUEST, "failed_precondition"),
            Code::Unauthenticated => (StatusCode::UNAUTHORIZED, "invalid_api_key"),
            Code::NotFound => (StatusCode::NOT_FOUND, "not_found"),
            Code::OutOfRange => (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large"),
            Code::ResourceExhausted => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded"),
            Code::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            Code::DataLoss => (StatusCode::INTERNAL_SERVER_ERROR, "data_loss"),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
        };
        Self { status, code, message: cause.message().into(), param: None, is_passing: is_worth_retrying(&cause) }
    }
}

impl IntoResponse for Error {
    /// OpenAI's own clients read this header.
    fn into_response(self) -> Response {
        (self.status, [("x-should-retry", self.is_passing.to_string())], Json(self.json())).into_response()
    }
}
