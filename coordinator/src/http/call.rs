//! What every route begins with: the caller, and the request's JSON.

use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use bytes::Bytes;
use tonic::Status;
use tonic::service::Interceptor;

use super::{Error, Fields, Result};
use crate::api::{Api, Caller};
use crate::keys::ClientGuard;

#[derive(Clone)]
pub(super) struct Server {
    pub(super) api: Api,
    pub(super) clients: ClientGuard,
}

/// A call whose key is right.
pub(super) struct Call {
    pub(super) api: Api,
    pub(super) caller: Caller,
    query: String,
}

impl FromRequestParts<Server> for Call {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, server: &Server) -> Result<Self> {
        let caller = Caller::of(&check_key(&server.clients, &parts.headers)?);
        Ok(Self { api: server.api.clone(), caller, query: parts.uri.query().unwrap_or_default().to_owned() })
    }
}

/// A key may come as a bearer token, whose scheme has any case, or in Anthropic's header. Some clients send both, with
/// a placeholder in one.
pub(super) fn check_key(clients: &ClientGuard, headers: &HeaderMap) -> std::result::Result<tonic::Request<()>, Status> {
    let check = |key: Option<&str>| {
        let mut request = tonic::Request::new(());
        if let Some(header) = key.and_then(|key| format!("Bearer {}", key.trim()).parse().ok()) {
            request.metadata_mut().insert("authorization", header);
        }
        clients.clone().call(request)
    };
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let credentials = header("authorization").and_then(|value| value.split_once(' '));
    let token = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token);
    match header("x-api-key") {
        Some(key) => check(Some(key)).or_else(|_| check(token.or(Some(key)))),
        None => check(token),
    }
}

impl Call {
    /// A parameter in the URL. It is empty if it is not there.
    pub(super) fn parameter(&self, name: &str) -> String {
        form_urlencoded::parse(self.query.as_bytes()).find(|(key, _)| key == name).unwrap_or_default().1.into_owned()
    }

    /// Has `translate` take the body's fields, where a large body holds up no other call.
    pub(super) async fn read<T>(&self, body: JsonBody, translate: impl FnOnce(Fields) -> Result<T>) -> Result<T> {
        let json = body.0.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body.0);
        let parse = || match serde_json::from_slice(json) {
            Ok(value) => translate(Fields::new(String::new(), value)?),
            Err(error) => Err(Status::invalid_argument(format!("the request is not JSON: {error}")).into()),
        };
        self.api.parse(json.len(), parse).await
    }
}

/// A body that says that it is JSON.
pub(super) struct JsonBody(Bytes);

impl FromRequest<Server> for JsonBody {
    type Rejection = Error;

    async fn from_request(request: Request, server: &Server) -> Result<Self> {
        // Any web page can send the other types to this machine without asking.
        if !is_json(request.headers()) {
            let message = "the request needs the header `Content-Type: application/json`";
            return Err(Status::invalid_argument(message).into());
        }
        let mut encodings = request.headers().get_all(CONTENT_ENCODING).iter();
        if encodings.any(|encoding| !encoding.as_bytes().eq_ignore_ascii_case(b"identity")) {
            let message = "the request has a `Content-Encoding`; send it uncompressed";
            return Err(Error::with_status(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
        }
        Ok(Self(server.api.read_request(request.into_body(), 0).await?))
    }
}

fn is_json(headers: &HeaderMap) -> bool {
    let kind = headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
    let kind = kind.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
    kind.strip_prefix("application/").is_some_and(|subtype| subtype == "json" || subtype.ends_with("+json"))
}
