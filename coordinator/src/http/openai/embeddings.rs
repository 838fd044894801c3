//! `/v1/embeddings`.

use axum::Json;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use skein_model::Weights;
use skein_proto::v1::{EmbedInput, EmbedRequest, Embedding, TokenIds, embed_input};

use super::fields::{Input, Inputs};
use super::{Call, Fields, Result};

#[derive(serde::Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Float,
    Base64,
}

pub(super) async fn create(call: Call, mut fields: Fields) -> Result<Json<Value>> {
    let (model, state) = call.model(&mut fields).await?;
    let input = |input| EmbedInput {
        input: Some(match input {
            Input::Text(text) => embed_input::Input::Text(text),
            Input::Tokens(ids) => embed_input::Input::Tokens(TokenIds { ids }),
        }),
    };
    let inputs = fields.need::<Inputs>("input")?.list().into_iter().map(input).collect();
    let request = EmbedRequest { inputs, layer: fields.take("layer")?, normalize: true, state };
    let encoding = fields.take("encoding_format")?.unwrap_or(Encoding::Float);
    fields.only("dimensions", call.api.config.model.shape().width)?;
    fields.finish(&["user"])?;

    let response = call.api.embed(call.caller, request).await?;
    let entry = |(index, Embedding { values })| {
        let embedding: Value = match encoding {
            Encoding::Float => values.into(),
            Encoding::Base64 => {
                BASE64_STANDARD.encode(Vec::from_iter(values.into_iter().flat_map(f32::to_le_bytes))).into()
            }
        };
        json!({ "object": "embedding", "index": index, "embedding": embedding })
    };
    let data: Value = response.embeddings.into_iter().enumerate().map(entry).collect();
    let tokens = response.usage.unwrap_or_default().prompt_tokens;
    let mut body =
        json!({ "object": "list", "model": model, "usage": { "prompt_tokens": tokens, "total_tokens": tokens } });
    body["data"] = data;
    Ok(Json(body))
}
