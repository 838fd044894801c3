//! Calls that read text and sample nothing: scores, rankings and hidden vectors.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use skein_model::Weights;
use skein_model::sampling::arg_max;
use skein_proto::v1::{
    Continuation, EmbedRequest, RankRequest, RankResponse, ScoreRequest, Usage, embed_input, rank_request,
    score_request,
};
use tonic::Status;

use super::chat::Chat;
use super::prompt::{Prompt, encode, pending, tokenizer};
use super::{Caller, ModelApi, require, unexpected, validate, within};
use crate::control::{Job, Logprobs, Task, Update};
use crate::models::ServedModel;
use crate::states::Loaded;
use crate::text::chat::Thinking;

/// How many of one call's sequences are queued at once.
const AT_ONCE: usize = 64;

pub(crate) struct Scores {
    /// The ids that were scored, after the one that comes before them.
    pub(crate) tokens: Vec<u32>,
    /// One for each token after the first.
    pub(crate) logprobs: Vec<Logprobs>,
    pub(crate) usage: Usage,
}

/// What follows the scoring of a text.
#[derive(PartialEq, Eq)]
pub(super) enum Next {
    Nothing,
    /// A reply to it, which will find the text in the prefix cache.
    Reply,
}

impl ModelApi {
    pub(crate) async fn score(&self, caller: Caller, request: ScoreRequest) -> Result<Scores, Status> {
        self.score_before(caller, request, Next::Nothing).await
    }

    pub(super) async fn score_before(
        &self,
        caller: Caller,
        request: ScoreRequest,
        next: Next,
    ) -> Result<Scores, Status> {
        let ScoreRequest { input, state, top_logprobs, .. } = request;
        let top_logprobs = validate::top_logprobs(&self.model, top_logprobs)?;
        let prompt = self.prepare(caller, &state, |api, state| text_to_score(&api.model, state, input)).await?;
        let from = pending(&prompt.state).len().max(1);
        require(prompt.tokens.len() > from, "there is nothing to score; give text, or at least two token ids")?;
        validate::check_response(&self.model, prompt.tokens.len(), top_logprobs)?;

        let mut job = prompt.job(&self.model, Task::Score { from, top_logprobs });
        if next == Next::Nothing {
            job.checkpoint = None;
        }
        let (logprobs, _cached) = caller.in_time(self.logprobs(caller, job)).await?;
        Ok(Scores { tokens: prompt.tokens[from - 1..].to_vec(), logprobs, usage: prompt.usage() })
    }

    pub(crate) async fn rank(&self, caller: Caller, request: RankRequest) -> Result<RankResponse, Status> {
        let RankRequest { context, continuations: texts, state, .. } = request;
        within("the number of continuations is", texts.len(), self.model.limits.max_replies, "max-replies")?;
        let is_sound = !texts.is_empty() && texts.iter().all(|text| !text.is_empty());
        require(is_sound, "there must be continuations, and none may be empty")?;
        let tokenize = move |api: &Self, state| {
            let prompt = context_to_rank(&api.model, state, context)?;
            let endings = texts.iter().map(|text| continuation(&api.model, &prompt, text));
            let endings = endings.collect::<Result<Vec<_>, _>>()?;
            Ok((prompt, endings))
        };
        let (prompt, endings) = self.prepare(caller, &state, tokenize).await?;

        let scored = stream::iter(endings).map(|tokens| self.score_continuation(caller, &prompt, tokens));
        let (continuations, cached): (Vec<_>, Vec<_>) = caller.in_time(scored.buffered(AT_ONCE).try_collect()).await?;

        // The context counts once, and as cached as far as none of them had to read it.
        let mut usage = prompt.usage();
        usage.prompt_tokens += continuations.iter().map(|ending| ending.tokens.len() as u32).sum::<u32>();
        usage.cached_tokens += cached.into_iter().min().unwrap_or(0) as u32;
        let sums: Vec<f32> = continuations.iter().map(|ending| ending.logprob).collect();
        Ok(RankResponse {
            continuations,
            best: arg_max(&sums),
            usage: Some(usage),
            fingerprint: self.model.fingerprint.clone(),
        })
    }

    /// Hands each input's vector to `deliver`, in order, so that they need not all be kept.
    pub(crate) async fn embed(
        &self,
        caller: Caller,
        request: EmbedRequest,
        mut deliver: impl FnMut(Vec<f32>) -> Result<(), Status>,
    ) -> Result<Usage, Status> {
        let EmbedRequest { inputs, layer, normalize, state, .. } = request;
        let layer = layer.unwrap_or(-1);
        let layers = self.model.checkpoint.shape().layers as i32;
        require((-layers..layers).contains(&layer), &format!("a model of {layers} layers has no layer {layer}"))?;
        let layer = layer.rem_euclid(layers) as u32;
        require(!inputs.is_empty(), "there is no input")?;
        within("the number of inputs is", inputs.len(), self.model.limits.max_inputs, "max-inputs")?;
        let tokenize = |api: &Self, state: Option<_>| {
            inputs.into_iter().map(|input| text_to_embed(&api.model, state.clone(), input.input)).collect()
        };
        let prompts: Vec<Prompt> = self.prepare(caller, &state, tokenize).await?;

        let mut embedded = stream::iter(prompts).map(|prompt| self.embed_one(caller, prompt, layer)).buffered(AT_ONCE);
        let mut total = Usage::default();
        while let Some((mut values, usage)) = caller.in_time(embedded.try_next()).await? {
            if normalize {
                scale_to_unit_length(&mut values);
            }
            deliver(values)?;
            total.prompt_tokens = total.prompt_tokens.saturating_add(usage.prompt_tokens);
            total.cached_tokens = total.cached_tokens.saturating_add(usage.cached_tokens);
        }
        Ok(total)
    }

    /// Also gives how many of the context's tokens were cached.
    async fn score_continuation(
        &self,
        caller: Caller,
        context: &Prompt,
        tokens: Vec<u32>,
    ) -> Result<(Continuation, usize), Status> {
        let from = context.tokens.len();
        let mut job = context.job(&self.model, Task::Score { from, top_logprobs: None });
        job.checkpoint = Some(from - 1);
        job.prompt.extend(&tokens);
        let (logprobs, cached) = self.logprobs(caller, job).await?;
        let logprobs: Vec<f32> = logprobs.iter().map(|token| token.logprob).collect();
        Ok((Continuation { tokens, logprob: logprobs.iter().sum(), logprobs }, cached))
    }

    async fn embed_one(&self, caller: Caller, prompt: Prompt, layer: u32) -> Result<(Vec<f32>, Usage), Status> {
        let job = Job { checkpoint: None, ..prompt.job(&self.model, Task::Embed { layer }) };
        let (Update::Embedded(values), cached) = self.run(caller, job).await? else { return Err(unexpected()) };
        let mut usage = prompt.usage();
        usage.cached_tokens += cached as u32;
        Ok((values, usage))
    }

    async fn logprobs(&self, caller: Caller, job: Job) -> Result<(Vec<Logprobs>, usize), Status> {
        let (Update::Scored(logprobs), cached) = self.run(caller, job).await? else { return Err(unexpected()) };
        Ok((logprobs, cached))
    }
}

fn text_to_score(
    model: &ServedModel,
    state: Option<Arc<Loaded>>,
    input: Option<score_request::Input>,
) -> Result<Prompt, Status> {
    let mut ids = Vec::new();
    match input {
        Some(score_request::Input::Text(text)) => {
            // The text's first token needs one before it.
            if pending(&state).is_empty() {
                ids.extend(tokenizer(model)?.end_of_text());
            }
            ids.extend(encode(model, text.as_bytes())?);
        }
        Some(score_request::Input::Tokens(tokens)) => ids = tokens.ids,
        None => {}
    }
    Prompt::from_tokens(model, state, &ids)
}

fn context_to_rank(
    model: &ServedModel,
    state: Option<Arc<Loaded>>,
    context: Option<rank_request::Context>,
) -> Result<Prompt, Status> {
    let prompt = match context {
        Some(rank_request::Context::Text(text)) => Prompt::from_text(model, state, text.into())?,
        Some(rank_request::Context::Tokens(tokens)) => Prompt::from_tokens(model, state, &tokens.ids)?,
        Some(rank_request::Context::Chat(chat)) => {
            let chat = Chat::check(model, state, chat)?;
            require(chat.thinking == Thinking::Off, "answers are ranked with no thought, so leave thinking off")?;
            chat.ask(model)?
        }
        None => Prompt::from_tokens(model, state, &[])?,
    };
    prompt.require_tokens()?;
    Ok(prompt)
}

fn continuation(model: &ServedModel, context: &Prompt, text: &str) -> Result<Vec<u32>, Status> {
    let tokens = encode(model, text.as_bytes())?;
    let length = context.tokens.len() + tokens.len();
    let what = "the length in tokens of the context and a continuation is";
    within(what, length, model.limits.max_prompt_tokens, "max-prompt-tokens")?;
    Ok(tokens)
}

fn text_to_embed(
    model: &ServedModel,
    state: Option<Arc<Loaded>>,
    input: Option<embed_input::Input>,
) -> Result<Prompt, Status> {
    let prompt = match input {
        Some(embed_input::Input::Text(text)) => Prompt::from_text(model, state, text.into())?,
        Some(embed_input::Input::Tokens(tokens)) => Prompt::from_tokens(model, state, &tokens.ids)?,
        None => Prompt::from_tokens(model, state, &[])?,
    };
    require(!prompt.tokens.is_empty(), "an input is empty")?;
    Ok(prompt)
}

fn scale_to_unit_length(values: &mut [f32]) {
    let length = values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt() as f32;
    if length > 0. {
        values.iter_mut().for_each(|value| *value /= length);
    }
}
