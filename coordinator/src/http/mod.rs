//! HTTP, on the same port as gRPC.

mod openai;
mod view;

use axum::Router;
use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use skein_proto::security::Guard;
use tonic::Status;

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
    if request.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc")) {
        return Status::unimplemented("").into_http();
    }
    openai::Error::no_route().into_response()
}
