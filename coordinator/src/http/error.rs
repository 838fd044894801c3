//! A call's failure, and its shape in OpenAI's dialect and in Anthropic's.

use std::fmt::Display;

use axum::Json;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderName, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use skein_proto::transport::is_worth_retrying;
use tonic::{Code, Status};

/// OpenAI's and Anthropic's own clients read this header.
pub(super) const SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");

#[derive(Clone)]
pub(crate) struct Error {
    pub(super) status: StatusCode,
    pub(super) message: String,
    code: &'static str,
    param: Option<String>,
    is_temporary: bool,
}

impl Error {
    pub(super) fn field(name: String, fault: impl Display) -> Self {
        let message: String = format!("`{name}` {fault}").chars().take(500).collect();
        Self { param: Some(name.chars().take(200).collect()), ..Status::invalid_argument(message).into() }
    }

    /// For what a field names, and the caller does not have.
    pub(super) fn not_found(code: &'static str, field: &str, message: String) -> Self {
        Self { code, param: Some(field.into()), ..Status::not_found(message).into() }
    }

    pub(super) fn with_status(status: StatusCode, message: &str) -> Self {
        Self { status, ..Status::invalid_argument(message).into() }
    }

    pub(super) fn no_route() -> Self {
        let routes =
            "/v1/models, /v1/chat/completions, /v1/responses, /v1/messages, /v1/completions and /v1/embeddings";
        Status::not_found(format!("there is no such route; see {routes}")).into()
    }

    pub(super) fn wrong_method() -> Self {
        Self::with_status(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method")
    }

    pub(super) fn for_openai(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": self.message, "type": kind, "param": self.param, "code": self.code } })
    }

    pub(super) fn for_anthropic(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        json!({ "type": "error", "error": { "type": kind, "message": self.message } })
    }
}

impl From<Status> for Error {
    fn from(cause: Status) -> Self {
        let (status, code) = match cause.code() {
            Code::InvalidArgument => (StatusCode::BAD_REQUEST, "invalid_argument"),
            Code::FailedPrecondition => (StatusCode::BAD_REQUEST, "failed_precondition"),
            Code::Unauthenticated => (StatusCode::UNAUTHORIZED, "invalid_api_key"),
            Code::PermissionDenied => (StatusCode::FORBIDDEN, "permission_denied"),
            Code::NotFound => (StatusCode::NOT_FOUND, "not_found"),
            Code::OutOfRange => (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large"),
            Code::ResourceExhausted => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded"),
            Code::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            Code::DataLoss => (StatusCode::INTERNAL_SERVER_ERROR, "data_loss"),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
        };
        Self { status, code, message: cause.message().into(), param: None, is_temporary: is_worth_retrying(&cause) }
    }
}

/// The response has OpenAI's shape. It carries the error as an extension, so that it can be given another.
impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let retry = [(SHOULD_RETRY, self.is_temporary.to_string())];
        let mut response = (self.status, retry, Json(self.for_openai())).into_response();
        if self.is_temporary {
            response.headers_mut().insert(RETRY_AFTER, 1.into());
        }
        if self.status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response.extensions_mut().insert(self);
        response
    }
}
