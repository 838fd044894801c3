//! HTTP, on the same port as gRPC.

mod openai;
mod view;

use axum::Router;
use axum::extract::Request;
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use skein_proto::security::{Guard, Owner};
use tonic::metadata::MetadataMap;
use tonic::service::Interceptor;
use tonic::{Extensions, Status};

use crate::api::Api;

pub(crate) fn routes(api: Api, clients: Guard, grpc: Router) -> Router {
    let probes = api.config.monitor.routes();
    grpc.merge(probes)
        .merge(view::routes(api.clone(), clients.clone()))
        .merge(openai::routes(api, clients))
        .fallback(unknown)
}

/// Each kind of client is told in its own way.
async fn unknown(request: Request) -> Response {
    if is_grpc(request.headers()) {
        return Status::unimplemented("").into_http();
    }
    openai::Error::no_route().into_response()
}

/// The answer to a call that failed before or outside its route, in the shape that its client expects.
pub(crate) fn refusal(head: &Parts, status: Status) -> Response {
    if is_grpc(&head.headers) { status.into_http() } else { openai::Error::from(status).into_response() }
}

/// Whose key the headers carry, if it is one that opens the client routes. A call that gets no owner here gets no
/// permit, and so can run no job.
pub(crate) fn owner(clients: &Guard, headers: &HeaderMap) -> Option<Owner> {
    let request = tonic::Request::from_parts(MetadataMap::from_headers(headers.clone()), Extensions::new(), ());
    let checked = clients.clone().call(request).ok()?;
    Some(checked.extensions().get().copied().unwrap_or_default())
}

pub(crate) fn is_grpc(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}
