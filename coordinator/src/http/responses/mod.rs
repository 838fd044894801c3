//! OpenAI's Responses API.

mod input;
mod output;
mod request;

use axum::Router;
use axum::extract::Path;
use axum::response::Response;
use axum::routing::{get, post};
use skein_proto::v1::{GenerateRequest, Role};

use super::blocks::Blocks;
use super::conversation::{self, Message};
use super::json::{self, Object};
use super::{Call, Error, JsonBody, Result, Server, events};
use crate::api::ModelApi;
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
    let (api, request, form, items) = translate(&call, body).await?;
    let replies = api.generate(call.caller, request).await?;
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
    let (api, request, _, _) = translate(&call, body).await?;
    let count = api.count_tokens(call.caller, request).await?;
    json::respond(call.api.lease(), Object::new().with("object", "response.input_tokens").with("input_tokens", count))
}

async fn retrieve(call: Call, Path(id): Path<String>) -> Result<Response> {
    if call.parameter("stream") == "true" {
        return Err(Error::field("stream".into(), "is not supported for a stored response"));
    }
    let stored = call.api.responses.get(call.caller.identity, &id).await?;
    json::respond(call.api.lease(), stored.response)
}

async fn delete(call: Call, Path(id): Path<String>) -> Result<Response> {
    call.api.responses.delete(call.caller.identity, &id).await?;
    json::respond(call.api.lease(), Object::new().with("id", id).with("object", "response").with("deleted", true))
}

/// Gives the model, the request, the form of its response, and all the items of the conversation so far.
async fn translate(call: &Call, body: JsonBody) -> Result<(ModelApi, GenerateRequest, Form, Vec<Item>)> {
    let Asked { model, mut request, chat, instructions, input, mut form } =
        call.read(body, |fields| Asked::take(call, fields)).await?;
    let (api, name) = call.resolve(model, &mut request.state).await?;
    form.settings.set("model", name);
    form.settings.set("system_fingerprint", &api.model.fingerprint);
    request::echo_sampling(&mut form.settings, &request, &api.model.default_sampling);

    let is_only_previous = input.is_only_previous();
    let items = input.load(call).await?;
    let bytes = items.iter().map(|item| item.get().len()).sum();
    let mut messages = vec![Message::new(Role::System, instructions)];
    messages.extend(call.api.parse(bytes, || input::messages(&items)).await?);
    if is_only_previous {
        // An empty message from the user ends an answer that would be continued.
        messages.push(Message::new(Role::User, String::new()));
    }
    conversation::set_prompt(&mut request, chat, messages);
    Ok((api, request, form, items))
}
