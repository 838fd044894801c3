//! OpenAI's Responses API.

mod input;
mod output;
mod request;

use axum::Router;
use axum::extract::Path;
use axum::http::Uri;
use axum::response::Response;
use axum::routing::{get, post};
use skein_proto::v1::{GenerateRequest, Role};

use super::blocks::Blocks;
use super::conversation::{self, Message};
use super::json::{self, Object};
use super::{Call, Error, JsonBody, Result, Server, events};
use crate::responses::Item;
use output::{Form, Output};
use request::Asked;

pub(super) fn routes() -> Router<Server> {
    Router::new()
        .route("/v1/responses", post(create))
        .route("/v1/responses/input_tokens", post(count_tokens))
        .route("/v1/responses/{id}", get(retrieve).delete(delete))
}

async fn create(call: Call, body: JsonBody) -> Result<Response> {
    let (request, form, items) = translate(&call, body).await?;
    let replies = call.api.generate(call.caller, request).await?;
    let is_stream = form.is_stream;
    let mut lease = call.api.lease();
    let mut output = Output::new(call, form, items);
    if is_stream {
        return Ok(events::respond(replies, output));
    }
    output.blocks = Blocks::gather(replies, &mut lease).await?;
    json::respond(lease, output.complete().await)
}

async fn count_tokens(call: Call, body: JsonBody) -> Result<Response> {
    let (request, _, _) = translate(&call, body).await?;
    let count = call.api.count_tokens(call.caller, request).await?;
    json::respond(call.api.lease(), Object::new().with("object", "response.input_tokens").with("input_tokens", count))
}

async fn retrieve(call: Call, Path(id): Path<String>, uri: Uri) -> Result<Response> {
    if uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "stream=true")) {
        return Err(Error::field("stream".into(), "is not supported for a stored response"));
    }
    let stored = call.api.responses.get(call.caller.owner, &id).await?;
    json::respond(call.api.lease(), stored.response)
}

async fn delete(call: Call, Path(id): Path<String>) -> Result<Response> {
    call.api.responses.delete(call.caller.owner, &id).await?;
    json::respond(call.api.lease(), Object::new().with("id", id).with("object", "response").with("deleted", true))
}

/// Gives the request, the form of its response, and all the items of the conversation so far.
async fn translate(call: &Call, body: JsonBody) -> Result<(GenerateRequest, Form, Vec<Item>)> {
    let Asked { model, mut request, chat, instructions, input, mut form } =
        call.read(body, |fields| Asked::take(call, fields)).await?;
    form.settings.set("model", call.resolve(model, &mut request.state).await?);

    let items = input.load(call).await?;
    let bytes = items.iter().map(|item| item.get().len()).sum();
    let mut messages = vec![Message::new(Role::System, instructions)];
    messages.extend(call.api.parse(bytes, || input::messages(&items)).await?);
    conversation::set_prompt(&mut request, chat, messages);
    Ok((request, form, items))
}
