//! The three routes by which vLLM's clients, such as lm-eval, use the server's tokenizer. OpenAI has none like them.

use axum::Json;
use serde_json::{Value, json};
use skein_model::Tokenizer;
use skein_proto::v1::generate_request::Prompt;
use skein_proto::v1::{GenerateRequest, TokenIds};

use super::generation::END_OF_TEXT;
use super::{Call, Fields, Result};

pub(super) async fn info(call: Call) -> Json<Value> {
    Json(json!({ "eos_token": call.end_of_text().map(|_| END_OF_TEXT) }))
}

/// That token has no text, so a client learns its id by sending its name and nothing else.
pub(super) async fn tokenize(call: Call, mut fields: Fields) -> Result<Json<Value>> {
    let text: String = fields.need("prompt")?;
    fields.finish(&["model", "add_special_tokens"])?;
    let tokens = match call.end_of_text().filter(|_| text == END_OF_TEXT) {
        Some(id) => vec![id],
        None => call.api.tokenize(call.caller, text).await?,
    };
    Ok(Json(json!({ "count": tokens.len(), "tokens": tokens })))
}

pub(super) async fn detokenize(call: Call, mut fields: Fields) -> Result<Json<Value>> {
    let ids: Vec<u32> = fields.need("tokens")?;
    fields.finish(&["model"])?;
    let text = if ids.is_empty() {
        String::new()
    } else if ids.len() == 1 && call.end_of_text() == Some(ids[0]) {
        END_OF_TEXT.into()
    } else {
        let request = GenerateRequest { prompt: Some(Prompt::Tokens(TokenIds { ids })), ..Default::default() };
        call.api.render(call.caller, request).await?.text
    };
    Ok(Json(json!({ "prompt": text })))
}

impl Call {
    fn end_of_text(&self) -> Option<u32> {
        self.api.config.tokenizer.as_ref().and_then(Tokenizer::end_of_text)
    }
}
