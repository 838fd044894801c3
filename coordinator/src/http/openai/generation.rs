//! What chats and completions share: the sampling fields, and the envelope of a response, whole or streamed.

use std::collections::HashMap;
use std::convert::Infallible;

use axum::Json;
use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use skein_proto::v1::generate_request::Constraint;
use skein_proto::v1::{
    Choices, FinishReason, GenerateRequest, GenerateStreamResponse as Piece, Sampling, SaveOptions, TokenLogprob, Usage,
};

use super::{Call, Error, Fields, Result};
use crate::api::{Pieces, gather};
use crate::states::now;

pub(super) const END_OF_TEXT: &str = "<|endoftext|>";
/// Fields that cannot change a reply.
pub(super) const HARMLESS: &[&str] = &[
    "user",
    "store",
    "metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "prediction",
];

/// Takes the fields that both routes have. The request has no prompt yet.
pub(super) async fn request(call: &Call, fields: &mut Fields) -> Result<(GenerateRequest, Envelope)> {
    let (model, state) = call.model(fields).await?;
    let seed =
        fields.take::<serde_json::Number>("seed")?.map(|seed| seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned)));
    let sampling = Sampling {
        temperature: fields.take("temperature")?,
        top_p: fields.take("top_p")?,
        // Other servers take -1 for "all".
        top_k: fields.take::<i32>("top_k")?.map(|count| count.max(0) as u32),
        min_p: fields.take("min_p")?,
        presence_penalty: fields.take("presence_penalty")?,
        frequency_penalty: fields.take("frequency_penalty")?,
        penalty_decay: fields.take("penalty_decay")?,
        seed: seed.map(|seed| seed.ok_or_else(|| fields.error("seed", "must be a whole number"))).transpose()?,
        logit_bias: fields.take::<HashMap<u32, f32>>("logit_bias")?.unwrap_or_default(),
    };
    let save = fields.object("save_state")?.map(|mut save| {
        let options =
            SaveOptions { name: save.take("name")?.unwrap_or_default(), ttl_seconds: save.take("ttl_seconds")? };
        save.finish(&[]).map(|()| options)
    });
    let request = GenerateRequest {
        max_tokens: fields.take("max_tokens")?,
        sampling: Some(sampling),
        stop: fields.text("stop").map_or_else(|| fields.take("stop"), |stop| Ok(Some(vec![stop])))?.unwrap_or_default(),
        ignore_end_of_text: fields.take("ignore_eos")?.unwrap_or(false),
        state,
        save: save.transpose()?,
        n: fields.take("n")?,
        constraint: constraint(fields)?,
        ..GenerateRequest::default()
    };

    let mut envelope = Envelope::new(model, request.n.unwrap_or(1), fields.take("stream")?.unwrap_or(false));
    if let Some(mut options) = fields.object("stream_options")? {
        envelope.streams_usage = options.take("include_usage")?.unwrap_or(false);
        options.finish(&["include_obfuscation"])?;
    }
    Ok((request, envelope))
}

fn constraint(fields: &mut Fields) -> Result<Option<Constraint>> {
    let mut all = Vec::from_iter(fields.take("regex")?.map(Constraint::Regex));
    all.extend(fields.take("choices")?.map(|texts| Constraint::Choices(Choices { texts })));
    if let Some(mut format) = fields.object("response_format")? {
        let any_object = json!({ "type": "object" });
        match &*format.need::<String>("type")? {
            "text" => {}
            "json_object" => all.push(Constraint::JsonSchema(any_object.to_string())),
            "json_schema" => {
                let mut named = format.need_object("json_schema")?;
                all.push(Constraint::JsonSchema(named.take("schema")?.unwrap_or(any_object).to_string()));
                named.finish(&["name", "description", "strict"])?;
            }
            _ => return Err(format.error("type", "must be text, json_object or json_schema")),
        }
        format.finish(&[])?;
    }
    if all.len() > 1 {
        return Err(fields.error("response_format", "and `regex` and `choices` rule each other out"));
    }
    Ok(all.pop())
}

pub(super) struct Envelope {
    model: String,
    created: u64,
    id: String,
    /// How many choices each prompt has.
    replies: u32,
    pub(super) is_stream: bool,
    streams_usage: bool,
    usage: Usage,
}

impl Envelope {
    fn new(model: String, replies: u32, is_stream: bool) -> Self {
        let id = format!("{:024x}", fastrand::u128(..1 << 96));
        Self { model, created: now(), id, replies, is_stream, streams_usage: false, usage: Usage::default() }
    }

    /// `choice` gives the route's own fields for a piece, which is a whole reply unless this is a stream.
    pub(super) async fn respond(
        mut self,
        (prefix, object): (&str, &'static str),
        pieces: Pieces,
        mut choice: impl FnMut(&Piece) -> Value + Send + 'static,
    ) -> Result<Response> {
        self.id.insert_str(0, prefix);
        if !self.is_stream {
            let choices = gather(pieces).await?.iter().map(|reply| self.note(reply, choice(reply))).collect();
            return Ok(Json(self.wrap(object, choices, true)).into_response());
        }
        let ended = pieces.map(Some).chain(stream::iter([None]));
        let events = ended.scan(false, move |has_failed, piece| {
            let event = match piece {
                _ if *has_failed => return std::future::ready(None),
                Some(Ok(piece)) => {
                    let choice = self.note(&piece, choice(&piece));
                    format!("data: {}\n\n", self.wrap(object, vec![choice], false))
                }
                Some(Err(status)) => {
                    *has_failed = true;
                    format!("data: {}\n\n", Error::from(status).json())
                }
                None if self.streams_usage => {
                    format!("data: {}\n\ndata: [DONE]\n\n", self.wrap(object, Vec::new(), true))
                }
                None => "data: [DONE]\n\n".into(),
            };
            std::future::ready(Some(Ok::<_, Infallible>(event)))
        });
        Ok(([(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")], Body::from_stream(events))
            .into_response())
    }

    /// Completes the choice, and counts its tokens. A prompt counts once, however many replies it has.
    fn note(&mut self, piece: &Piece, mut choice: Value) -> Value {
        choice["index"] = piece.index.into();
        choice["finish_reason"] = json!(match piece.finish_reason() {
            FinishReason::Unspecified => None,
            FinishReason::Stop => Some("stop"),
            FinishReason::Length => Some("length"),
            FinishReason::ToolCalls => Some("tool_calls"),
        });
        if let Some(state) = &piece.state {
            choice["state"] = state.id.clone().into();
        } else if !piece.save_error.is_empty() {
            choice["save_error"] = piece.save_error.clone().into();
        }
        let (usage, is_first) = (piece.usage.unwrap_or_default(), u32::from(piece.index.is_multiple_of(self.replies)));
        self.usage.completion_tokens = self.usage.completion_tokens.saturating_add(usage.completion_tokens);
        self.usage.prompt_tokens = self.usage.prompt_tokens.saturating_add(is_first * usage.prompt_tokens);
        self.usage.cached_tokens = self.usage.cached_tokens.saturating_add(is_first * usage.cached_tokens);
        choice
    }

    fn wrap(&self, object: &str, choices: Vec<Value>, has_usage: bool) -> Value {
        let mut body = json!({ "id": self.id, "object": object, "created": self.created, "model": self.model });
        body["choices"] = choices.into();
        let Usage { prompt_tokens, completion_tokens, cached_tokens } = self.usage;
        if has_usage {
            body["usage"] = json!({
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": u64::from(prompt_tokens) + u64::from(completion_tokens),
                "prompt_tokens_details": { "cached_tokens": cached_tokens },
            });
        } else if self.streams_usage {
            body["usage"] = Value::Null;
        }
        body
    }
}

/// A token as OpenAI spells it. Different tokens never look alike.
pub(super) fn spelling(TokenLogprob { id, piece, .. }: &TokenLogprob) -> String {
    match str::from_utf8(piece) {
        Ok("") if *id == 0 => END_OF_TEXT.into(),
        Ok("") => format!("<|{id}|>"),
        Ok(text) => text.into(),
        Err(_) => format!("bytes:{}", piece.escape_ascii()),
    }
}
