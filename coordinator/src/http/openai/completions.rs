//! `/v1/completions`. With `echo`, a reply's first piece is its prompt.

use std::collections::HashMap;

use axum::response::Response;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use skein_model::Tokenizer;
use skein_proto::v1::generate_request::Prompt;
use skein_proto::v1::{
    FinishReason, GenerateRequest, GenerateStreamResponse as Piece, RankedToken, ScoreRequest, TokenIds, TokenLogprob,
    Usage, score_request,
};
use tonic::Status;

use super::fields::{Input, Inputs};
use super::generation::{self, HARMLESS, spelling};
use super::{Call, Fields, Result};
use crate::api::{Api, Caller, Pieces, check_response, within};

/// OpenAI's default for this route.
const DEFAULT_TOKENS: u32 = 16;
/// How many of one call's replies are queued at once.
const AT_ONCE: u32 = 256;

pub(super) async fn create(call: Call, mut fields: Fields) -> Result<Response> {
    let (mut request, envelope) = generation::request(&call, &mut fields).await?;
    let (prompts, echo) = (fields.need::<Inputs>("prompt")?.list(), fields.take("echo")?.unwrap_or(false));
    (request.max_tokens, request.top_logprobs) =
        (request.max_tokens.or(Some(DEFAULT_TOKENS)), fields.take("logprobs")?);
    let (replies, limits) = (request.n.unwrap_or(1).max(1), &call.api.config.limits);
    within("the number of prompts is", prompts.len(), limits.max_inputs, "max-inputs")?;
    within("n is", replies as usize, limits.max_replies, "max-replies")?;
    if request.save.is_some() && (prompts.len() > 1 || request.max_tokens == Some(0)) {
        return Err(fields.error("save_state", "takes one prompt, and a reply to it"));
    }
    // No token is shorter than a byte.
    let length = |prompt: &Input| match prompt {
        Input::Text(text) => text.len(),
        Input::Tokens(ids) => ids.len(),
    };
    let tokens = prompts
        .iter()
        .map(|prompt| usize::from(echo) * length(prompt) + request.max_tokens.unwrap_or(0) as usize)
        .sum::<usize>();
    check_response(
        &call.api.config,
        tokens.saturating_mul(replies as usize),
        request.top_logprobs.map(|count| count as usize),
    )?;
    fields.only("best_of", replies)?;
    fields.only("suffix", "")?;
    fields.finish(HARMLESS)?;

    let (is_ranked, mut offsets) = (request.top_logprobs.is_some(), HashMap::new());
    let start = move |(prompt, number): (Input, u32)| {
        let pieces = complete(call.api.clone(), call.caller, request.clone(), prompt, echo);
        async move {
            Ok::<_, Status>(pieces.await?.map_ok(move |piece| Piece { index: number * replies + piece.index, ..piece }))
        }
    };
    // A fault of the first prompt, or of all, gets its status code. Once a stream has begun, it is too late for that.
    let mut started = prompts.into_iter().zip(0..).map(start);
    let first = stream::iter(match started.next() {
        Some(first) => Some(first.await?.boxed()),
        None => None,
    });
    let others = stream::iter(started).map(|start| stream::once(start).try_flatten().boxed());
    let pieces = first.chain(others).flatten_unordered(AT_ONCE.div_ceil(replies) as usize).boxed();
    let choice = move |piece: &Piece| {
        let logprobs = is_ranked.then(|| logprobs(&piece.logprobs, offsets.entry(piece.index).or_default()));
        json!({ "text": piece.text, "logprobs": logprobs })
    };
    envelope.respond(("cmpl-", "text_completion"), pieces, choice).await
}

async fn complete(
    api: Api,
    caller: Caller,
    mut request: GenerateRequest,
    prompt: Input,
    echo: bool,
) -> std::result::Result<Pieces, Status> {
    let mut opening = None;
    if echo {
        let ids = match &prompt {
            Input::Text(text) => api.tokenize(caller, text.clone()).await?,
            Input::Tokens(ids) => ids.clone(),
        };
        opening = Some(echoed(&api, caller, &request, ids).await?);
    }
    request.prompt = Some(match prompt {
        // No text is the start of a new document.
        Input::Text(text) if text.is_empty() && request.state.is_empty() => {
            Prompt::Tokens(TokenIds { ids: api.config.tokenizer.iter().filter_map(Tokenizer::end_of_text).collect() })
        }
        Input::Text(text) => Prompt::Text(text),
        Input::Tokens(ids) => Prompt::Tokens(TokenIds { ids }),
    });
    let replies = 0..request.n.unwrap_or(1);
    let openings = stream::iter(
        opening
            .into_iter()
            .flat_map(move |piece| replies.clone().map(move |index| Ok(Piece { index, ..piece.clone() }))),
    );
    if echo && request.max_tokens == Some(0) {
        api.render(caller, GenerateRequest { max_tokens: None, ..request }).await?;
        return Ok(openings.boxed());
    }
    Ok(openings.chain(api.generate(caller, request).await?).boxed())
}

/// The prompt as a piece. Unless a state's text comes before it, its first token has no log-probability.
async fn echoed(
    api: &Api,
    caller: Caller,
    request: &GenerateRequest,
    ids: Vec<u32>,
) -> std::result::Result<Piece, Status> {
    let mut piece = Piece { text: String::from_utf8_lossy(&api.config.bytes(&ids)).into(), ..Piece::default() };
    let (state, top_logprobs) = (request.state.clone(), request.top_logprobs);
    let before =
        if state.is_empty() { 0 } else { api.states.of(caller.owner).get(&state).await?.tokens.min(1 << 31) as u32 };
    if request.max_tokens == Some(0) {
        piece.set_finish_reason(FinishReason::Length);
        piece.usage = Some(Usage { prompt_tokens: before + ids.len() as u32, ..Usage::default() });
    }
    let Some(&id) = ids.first().filter(|_| request.top_logprobs.is_some()) else { return Ok(piece) };
    let count = ids.len();
    if count > 1 || before > 0 {
        let input = Some(score_request::Input::Tokens(TokenIds { ids }));
        piece.logprobs = api.score(caller, ScoreRequest { input, state, top_logprobs }).await?.ranked;
    }
    if piece.logprobs.len() < count {
        let token = TokenLogprob { id, piece: api.config.piece(id).to_vec().into(), logprob: f32::NAN };
        piece.logprobs.insert(0, RankedToken { token: Some(token), top: Vec::new() });
    }
    Ok(piece)
}

/// `offset` counts the characters of the tokens before.
fn logprobs(ranked: &[RankedToken], offset: &mut usize) -> Value {
    let tokens = || ranked.iter().filter_map(|ranked| Some((ranked.token.as_ref()?, &ranked.top)));
    let top = |(token, top): (&TokenLogprob, &Vec<TokenLogprob>)| {
        let entries = top.iter().chain([token]).map(|token| (spelling(token), token.logprob));
        (!token.logprob.is_nan()).then(|| entries.collect::<Value>())
    };
    let place = |(token, _): (&TokenLogprob, _)| {
        std::mem::replace(offset, *offset + token.piece.iter().filter(|&&byte| byte & 0xc0 != 0x80).count())
    };
    Value::from_iter([
        ("tokens", tokens().map(|(token, _)| spelling(token)).collect::<Value>()),
        ("token_logprobs", tokens().map(|(token, _)| token.logprob).collect()),
        ("top_logprobs", tokens().map(top).collect()),
        ("text_offset", tokens().map(place).collect()),
    ])
}
