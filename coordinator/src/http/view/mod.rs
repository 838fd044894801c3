//! The live view: a page that is built in, and the status that it draws.

use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use tonic::Extensions;
use tonic::metadata::MetadataMap;
use tonic::service::Interceptor;

use super::Error;
use crate::api::Api;
use crate::keys::ClientGuard;
use crate::report;

/// The browser runs and fetches only what this server sends, even if some text were taken for markup.
const POLICY: &str = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

const FILES: [(&str, &str, &str); 5] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/view/style.css", "text/css", include_str!("style.css")),
    ("/view/common.js", "text/javascript", include_str!("common.js")),
    ("/view/pool.js", "text/javascript", include_str!("pool.js")),
    ("/view/chat.js", "text/javascript", include_str!("chat.js")),
];

pub(super) fn routes(api: Api, clients: ClientGuard) -> Router {
    let status = Router::new().route("/view/status", get(status)).with_state((api, clients));
    FILES.into_iter().fold(status, |router, (path, kind, text)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((headers, text)))
    })
}

/// Takes the same keys as `GetStatus`.
async fn status(
    State((api, mut clients)): State<(Api, ClientGuard)>,
    headers: HeaderMap,
) -> Result<impl IntoResponse, Error> {
    clients.call(tonic::Request::from_parts(MetadataMap::from_headers(headers), Extensions::new(), ()))?;
    let status = report::status(&api.operations.status().await?);
    Ok(([(header::CACHE_CONTROL, "no-store")], Json(status)))
}
