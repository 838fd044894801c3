//! HTTP, on the same port as gRPC. Each dialect turns its JSON into a request of `skein.v1`, and the answer back.

mod anthropic;
mod blocks;
mod call;
mod conversation;
mod error;
mod events;
mod fields;
mod json;
mod models;
mod openai;
mod options;
mod responses;
mod states;
mod view;

use std::time::Duration;

use axum::http::header::{CONTENT_TYPE, RETRY_AFTER};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Router, middleware};
use tonic::Status;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::api::Api;
use crate::control::Owner;
use crate::keys::{ClientGuard, Identity};
use call::{Call, JsonBody, Server};
use error::Error;
use fields::Fields;

type Result<T> = std::result::Result<T, Error>;

pub(crate) fn routes(api: Api, clients: ClientGuard, grpc: Router) -> Router {
    let dialects = Router::new()
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*id}", get(models::retrieve))
        .merge(states::routes())
        .merge(openai::routes())
        .merge(responses::routes())
        .merge(anthropic::routes())
        .method_not_allowed_fallback(async || Error::wrong_method())
        .layer(middleware::from_fn(anthropic::reshape_errors))
        .with_state(Server { api: api.clone(), clients: clients.clone() });
    let probes = api.config.monitor.routes();
    grpc.merge(probes).merge(view::routes(api, clients)).merge(dialects).fallback(unknown)
}

/// Lets pages of these origins call the routes. Keys travel in headers that a page sets itself, so cookies are never
/// allowed.
pub(crate) fn allow_origins(routes: Router, origins: &[String]) -> Router {
    if origins.is_empty() {
        return routes;
    }
    let allowed = if origins.iter().any(|origin| origin == "*") {
        AllowOrigin::any()
    } else {
        AllowOrigin::list(origins.iter().filter_map(|origin| HeaderValue::from_str(origin).ok()))
    };
    let cors = CorsLayer::new()
        .allow_origin(allowed)
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        .allow_headers(AllowHeaders::mirror_request())
        .allow_private_network(true)
        .expose_headers([HeaderName::from_static("x-request-id"), error::SHOULD_RETRY, RETRY_AFTER])
        .max_age(Duration::from_secs(600));
    routes.layer(cors)
}

/// The answer to a call that failed before or outside its route, in the shape that its client expects.
pub(crate) fn refusal(head: &Parts, status: Status) -> Response {
    if is_grpc(&head.headers) { status.into_http() } else { in_callers_shape(head, status.into()) }
}

/// Whose key the headers carry, if it is one that opens the client routes. A call that gets no owner here gets no
/// permit, and so can run no job.
pub(crate) fn owner(clients: &ClientGuard, headers: &HeaderMap) -> Option<Owner> {
    let checked = call::check_key(clients, headers).ok()?;
    checked.extensions().get::<Identity>().map(|identity| identity.owner)
}

pub(crate) fn is_grpc(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

async fn unknown(head: Parts) -> Response {
    if is_grpc(&head.headers) {
        return Status::unimplemented("").into_http();
    }
    in_callers_shape(&head, Error::no_route())
}

fn in_callers_shape(head: &Parts, error: Error) -> Response {
    let response = error.into_response();
    if anthropic::is_its_call(&head.uri, &head.headers) { anthropic::reshape_error(response) } else { response }
}
