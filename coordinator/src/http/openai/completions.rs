//! `/v1/completions`.

use std::mem::take;

use axum::response::Response;
use skein_proto::v1::RankedToken;

use super::choices::{self, Asked, Choice, Format, spelling};
use crate::api::{Completion, Gathered, Piece};
use crate::http::json::{List, NULL, Object, Text};
use crate::http::{Call, Fields, JsonBody, Result, options};

/// OpenAI's default for this route.
const DEFAULT_TOKENS: u32 = 16;

pub(super) async fn create(call: Call, body: JsonBody) -> Result<Response> {
    let translate = |mut fields: Fields| {
        let is_off = fields.peek("logprobs").is_some_and(|value| value.get() == "false");
        let top_logprobs = if is_off { None } else { fields.count("logprobs")? };
        let Asked { model, mut request, format } = Asked::take(&call, &mut fields, top_logprobs)?;
        request.max_tokens.get_or_insert(DEFAULT_TOKENS.max(request.min_tokens));
        request.suffix = fields.take("suffix")?.unwrap_or_default();
        let prompts = fields.inputs("prompt")?;
        let echo = fields.take("echo")?.unwrap_or(false);
        options::finish(fields, &[])?;
        Ok((model, Completion { request, prompts, echo }, format))
    };
    let (model, mut completion, format) = call.read(body, translate).await?;
    let (api, model) = call.resolve(model, &mut completion.request.state).await?;
    let replies = api.complete(call.caller, completion).await?;
    choices::respond::<TextChoice>(&api, model, format, replies).await
}

#[derive(Default)]
struct TextChoice {
    text: Text,
    tokens: List,
    token_logprobs: List,
    top_logprobs: List,
    text_offset: List,
    /// The characters of the tokens so far.
    offset: usize,
}

impl Gathered for TextChoice {
    fn add(&mut self, piece: &Piece) {
        self.text.push(&piece.text);
        for RankedToken { token, top } in &piece.logprobs {
            let Some(token) = token else { continue };
            self.tokens.push(spelling(token));
            self.token_logprobs.push(token.logprob);
            self.text_offset.push(self.offset);
            let is_start_of_character = |byte: &&u8| **byte & 0xc0 != 0x80;
            self.offset += token.piece.iter().filter(is_start_of_character).count();

            // An echo's first token has nothing before it.
            if token.logprob.is_nan() {
                self.top_logprobs.push(NULL);
                continue;
            }
            let mut likely = Object::new();
            let is_among_top = top.iter().any(|other| other.id == token.id);
            for entry in top.iter().chain(Some(token).filter(|_| !is_among_top)) {
                likely.set(&spelling(entry), entry.logprob);
            }
            self.top_logprobs.push(likely);
        }
    }

    fn size(&self) -> usize {
        let columns = [&self.tokens, &self.token_logprobs, &self.top_logprobs, &self.text_offset];
        self.text.0.len() + columns.iter().map(|column| column.0.len()).sum::<usize>()
    }
}

impl Choice for TextChoice {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    const HAS_PROMPT: bool = true;

    fn take(&mut self, format: Format) -> Object {
        let choice = Object::new().with("text", take(&mut self.text));
        if !format.has_logprobs {
            return choice.with("logprobs", NULL);
        }
        let logprobs = Object::new()
            .with("tokens", take(&mut self.tokens))
            .with("token_logprobs", take(&mut self.token_logprobs))
            .with("top_logprobs", take(&mut self.top_logprobs))
            .with("text_offset", take(&mut self.text_offset));
        choice.with("logprobs", logprobs)
    }
}
