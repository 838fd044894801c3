//! `/v1/embeddings`.

use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use skein_model::Weights;
use skein_proto::v1::{EmbedInput, EmbedRequest, TokenIds, embed_input};

use crate::api::Input;
use crate::http::json::{self, List, Object};
use crate::http::models::AskedModel;
use crate::http::{Call, Error, Fields, JsonBody, Result};

#[derive(serde::Deserialize, Clone, Copy)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Float,
    Base64,
}

pub(super) async fn create(call: Call, body: JsonBody) -> Result<Response> {
    let translate = |mut fields: Fields| {
        let model = AskedModel::take(&mut fields)?;
        let inputs = fields.inputs("input")?.into_iter().map(input).collect();
        let request = EmbedRequest { inputs, layer: fields.take("layer")?, normalize: true, ..Default::default() };
        let encoding = fields.take("encoding_format")?.unwrap_or(Encoding::Float);
        let dimensions = fields.take::<usize>("dimensions")?;
        fields.finish(&["user", "add_special_tokens", "priority", "request_id"])?;
        Ok((model, request, encoding, dimensions))
    };
    let (model, mut request, encoding, dimensions) = call.read(body, translate).await?;
    let (api, model) = call.resolve(model, &mut request.state).await?;
    let width = api.model.checkpoint.shape().width;
    if dimensions.is_some_and(|dimensions| dimensions != width) {
        return Err(Error::field("dimensions".into(), format_args!("can only be {width}")));
    }

    let mut lease = call.api.lease();
    let mut data = List::default();
    let mut index = 0;
    let add = |values: Vec<f32>| {
        let entry = Object::new().with("object", "embedding").with("index", index);
        data.push(match encoding {
            Encoding::Float => entry.with("embedding", values),
            Encoding::Base64 => {
                let bytes: Vec<u8> = values.into_iter().flat_map(f32::to_le_bytes).collect();
                entry.with("embedding", BASE64_STANDARD.encode(bytes))
            }
        });
        index += 1;
        lease.resize(data.0.len())
    };
    let tokens = api.embed(call.caller, request, add).await?.prompt_tokens;
    let usage = Object::new().with("prompt_tokens", tokens).with("total_tokens", tokens);
    json::respond(
        lease,
        Object::new()
            .with("object", "list")
            .with("model", model)
            .with("system_fingerprint", &api.model.fingerprint)
            .with("usage", usage)
            .with("data", data),
    )
}

fn input(input: Input) -> EmbedInput {
    let input = match input {
        Input::Text(text) => embed_input::Input::Text(text),
        Input::Tokens(ids) => embed_input::Input::Tokens(TokenIds { ids }),
    };
    EmbedInput { input: Some(input) }
}
