//! The three routes by which vLLM's clients, such as lm-eval, use the server's tokenizer. OpenAI has none like them.

use axum::response::Response;
use skein_model::Tokenizer;
use skein_proto::v1::generate_request::Prompt;
use skein_proto::v1::{GenerateRequest, TokenIds};

use super::choices::END_OF_TEXT;
use crate::api::ModelApi;
use crate::blocking::off_thread;
use crate::http::json::{self, Object};
use crate::http::{Call, Fields, JsonBody, Result};

pub(super) async fn info(call: Call) -> Result<Response> {
    let api = choose(&call, Some(call.parameter("model"))).await?;
    json::respond(call.api.lease(), Object::new().with("eos_token", end_of_text(&api).map(|_| END_OF_TEXT)))
}

/// That token has no text, so a client learns its id by sending its name and nothing else.
pub(super) async fn tokenize(call: Call, body: JsonBody) -> Result<Response> {
    let translate = |mut fields: Fields| {
        let text = fields.need_text("prompt")?;
        let model = fields.text("model");
        fields.finish(&["model", "add_special_tokens"])?;
        Ok((text, model))
    };
    let (text, model) = call.read(body, translate).await?;
    let api = choose(&call, model).await?;
    let tokens = match end_of_text(&api) {
        Some(id) if text == END_OF_TEXT => vec![id],
        _ => api.tokenize(call.caller, text).await?,
    };
    let body = off_thread(move || Ok(Object::new().with("count", tokens.len()).with("tokens", tokens))).await?;
    json::respond(call.api.lease(), body)
}

pub(super) async fn detokenize(call: Call, body: JsonBody) -> Result<Response> {
    let translate = |mut fields: Fields| {
        let ids: Vec<u32> = fields.need("tokens")?;
        let model = fields.text("model");
        fields.finish(&["model"])?;
        Ok((ids, model))
    };
    let (ids, model) = call.read(body, translate).await?;
    let api = choose(&call, model).await?;
    let text = match ids[..] {
        [] => String::new(),
        [id] if end_of_text(&api) == Some(id) => END_OF_TEXT.into(),
        _ => {
            let request = GenerateRequest { prompt: Some(Prompt::Tokens(TokenIds { ids })), ..Default::default() };
            api.render(call.caller, request).await?.text
        }
    };
    let body = off_thread(move || Ok(Object::new().with("prompt", text))).await?;
    json::respond(call.api.lease(), body)
}

/// These routes take any name that is no model's for the default.
async fn choose(call: &Call, name: Option<String>) -> Result<ModelApi> {
    let name = name.filter(|name| call.api.config.catalog.knows(name)).unwrap_or_default();
    Ok(call.api.choose(call.caller, &name, "").await?)
}

fn end_of_text(api: &ModelApi) -> Option<u32> {
    api.model.tokenizer.as_deref().and_then(Tokenizer::end_of_text)
}
