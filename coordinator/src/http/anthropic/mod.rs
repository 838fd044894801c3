//! Anthropic's Messages API.

mod reply;
mod request;

use axum::Router;
use axum::extract::Request;
use axum::http::header::CONTENT_LENGTH;
use axum::http::{HeaderMap, Uri};
use axum::middleware::Next;
use axum::response::Response;
use axum::routing::post;

use super::blocks::Blocks;
use super::json::{self, Object};
use super::{Call, Error, JsonBody, Result, Server, events};
use reply::Reply;
use request::Asked;

pub(super) fn routes() -> Router<Server> {
    Router::new().route("/v1/messages", post(create)).route("/v1/messages/count_tokens", post(count_tokens))
}

/// Anthropic's clients send this header with every call.
pub(super) fn is_its_client(headers: &HeaderMap) -> bool {
    headers.contains_key("anthropic-version")
}

pub(super) fn is_its_call(uri: &Uri, headers: &HeaderMap) -> bool {
    uri.path().starts_with("/v1/messages") || is_its_client(headers)
}

/// Middleware that gives an error Anthropic's shape, on these routes and for its clients on any other.
pub(super) async fn reshape_errors(request: Request, next: Next) -> Response {
    let is_its_call = is_its_call(request.uri(), request.headers());
    let response = next.run(request).await;
    if is_its_call { reshape_error(response) } else { response }
}

/// Leaves a response alone that is no error.
pub(super) fn reshape_error(mut response: Response) -> Response {
    if let Some(error) = response.extensions_mut().remove::<Error>() {
        response.headers_mut().remove(CONTENT_LENGTH);
        *response.body_mut() = error.for_anthropic().to_string().into();
    }
    response
}

async fn create(call: Call, body: JsonBody) -> Result<Response> {
    let Asked { model, mut request, is_stream } = call.read(body, |fields| Asked::take(&call, fields)).await?;
    let (api, model) = call.resolve(model, &mut request.state).await?;
    let replies = api.generate(call.caller, request).await?;
    let mut reply = Reply::new(model, api.model.fingerprint.clone(), replies.prompt_tokens);
    if is_stream {
        return Ok(events::respond(replies, reply));
    }
    let mut lease = call.api.lease();
    reply.blocks = Blocks::gather(replies, &mut lease).await?;
    json::respond(lease, reply.message())
}

async fn count_tokens(call: Call, body: JsonBody) -> Result<Response> {
    let Asked { model, mut request, .. } = call.read(body, |fields| Asked::take(&call, fields)).await?;
    let (api, _) = call.resolve(model, &mut request.state).await?;
    let count = api.count_tokens(call.caller, request).await?;
    json::respond(call.api.lease(), Object::new().with("input_tokens", count))
}
