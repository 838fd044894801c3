//! OpenAI's routes. Each turns its JSON into a request of `skein.v1`, and the answer back.

mod chat;
mod completions;
mod embeddings;
mod error;
mod fields;
mod generation;
mod models;
mod tokens;

use axum::Router;
use axum::body::to_bytes;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::routing::{get, post};
use skein_proto::security::Guard;
use tonic::metadata::MetadataMap;
use tonic::service::Interceptor;
use tonic::{Extensions, Status};

use crate::api::{Api, Caller};
pub(super) use error::Error;
use fields::Fields;

type Result<T> = std::result::Result<T, Error>;

pub(super) fn routes(api: Api, clients: Guard) -> Router {
    Router::new()
        .route("/v1/models", get(models::list))
        .route("/v1/models/{id}", get(models::retrieve))
        .route("/v1/chat/completions", post(chat::create))
        .route("/v1/completions", post(completions::create))
        .route("/v1/embeddings", post(embeddings::create))
        .route("/tokenizer_info", get(tokens::info))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .method_not_allowed_fallback(async || Error::wrong_method())
        .with_state(Server { api, clients })
}

#[derive(Clone)]
struct Server {
    api: Api,
    clients: Guard,
}

/// A call whose key is right.
struct Call {
    api: Api,
    caller: Caller,
}

impl FromRequestParts<Server> for Call {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, server: &Server) -> Result<Self> {
        let request =
            tonic::Request::from_parts(MetadataMap::from_headers(parts.headers.clone()), Extensions::new(), ());
        Ok(Self { api: server.api.clone(), caller: Caller::of(&server.clients.clone().call(request)?) })
    }
}

impl FromRequest<Server> for Fields {
    type Rejection = Error;

    async fn from_request(request: Request, server: &Server) -> Result<Self> {
        // Any web page can send the other types to this machine without asking.
        let kind = request.headers().get(CONTENT_TYPE).map(|kind| kind.as_bytes().to_ascii_lowercase());
        if !kind.is_some_and(|kind| kind.starts_with(b"application/json")) {
            return Err(
                Status::invalid_argument("the request needs the header `Content-Type: application/json`").into()
            );
        }
        let (limit, timeout) = (server.api.config.limits.max_request_bytes, server.api.config.limits.reader_timeout);
        let slow = |_| Status::invalid_argument(format!("the request took more than {timeout:?} (--reader-timeout)"));
        let body = tokio::time::timeout(timeout, to_bytes(request.into_body(), limit)).await.map_err(slow)?;
        let body = body.map_err(|_| crate::grpc::too_large(limit))?;
        let value = serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body));
        Fields::new("", value.map_err(|error| Status::invalid_argument(format!("the request is not JSON: {error}")))?)
    }
}
