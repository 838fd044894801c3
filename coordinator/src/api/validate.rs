//! Checks a request to generate once, against the model and the limits, before it is queued.

use std::sync::Arc;

use bytes::Bytes;
use skein_model::engine::MAX_TOP_LOGPROBS;
use skein_model::sampling::{Biases, MAX_BIASES, Sampling};
use skein_model::{Tokenizer, Weights};
use skein_proto::cluster::status_of;
use skein_proto::v1::generate_request::Prompt as Asked;
use skein_proto::v1::{self, GenerateRequest, SaveOptions};
use tonic::Status;

use super::chat::Chat;
use super::constraint::{self, unusable};
use super::prompt::{Prompt, tokenizer};
use super::saving::check_options;
use super::{Caller, ModelApi, require, within};
use crate::Limits;
use crate::blocking::off_thread;
use crate::control::{Permit, SamplingParams};
use crate::models::ServedModel;
use crate::states::Loaded;
use crate::text::chat::Thinking;
use crate::text::{Calls, Cancellation, Guide, Markers, Reply, Rules, Style, fill_in_the_middle};

/// A request that will be served.
pub(super) struct ValidRequest {
    pub(super) caller: Caller,
    pub(super) prompt: Prompt,
    pub(super) chat: Option<Chat>,
    pub(super) params: SamplingParams,
    pub(super) replies: u32,
    pub(super) min_tokens: usize,
    pub(super) stops: Vec<String>,
    /// The model's own end tokens are among these, unless they are to be ignored.
    pub(super) stop_tokens: Vec<u32>,
    pub(super) has_grammar: bool,
    pub(super) has_logprobs: bool,
    pub(super) has_token_ids: bool,
    pub(super) save: Option<SaveOptions>,
    /// The name of the state that the prompt follows.
    pub(super) state: String,
    /// It is empty unless the stream can be resumed.
    pub(super) ticket: Bytes,
    style: Style,
    markers: Markers,
}

impl ValidRequest {
    pub(super) fn new_reply(&self) -> Reply {
        let end_of_turn = self.chat.as_ref().and_then(Chat::end_of_turn);
        let chat = self.chat.as_ref().filter(|chat| !chat.tools.is_empty());
        Reply::new(
            &self.style,
            end_of_turn,
            chat.map(|chat| Calls::new(chat.tools.clone(), self.markers, chat.max_calls)),
        )
    }
}

impl ModelApi {
    /// If the replies must be steered, it also gives a guide for each.
    pub(super) async fn validate(
        &self,
        caller: Caller,
        request: GenerateRequest,
    ) -> Result<(ValidRequest, Vec<Guide>), Status> {
        if request.save.as_ref().is_some_and(|save| save.publish) {
            self.server.states.view(caller.identity).destination("", true).await?;
        }
        let state = self.load(caller, &request.state).await?;
        let turn = caller.in_time(self.server.grammars.turn(&request, self.model.limits.pipeline_timeout)).await?;
        let call = CancelOnDrop(Cancellation::default());
        let cancellation = call.0.clone();
        let api = self.clone();
        let check = move || {
            let _turn = turn;
            check(&api, caller, state, request, &cancellation)
        };
        caller.in_time(off_thread(check)).await
    }
}

/// Tells the thread that compiles a grammar that nobody waits for it any more.
struct CancelOnDrop(Cancellation);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

fn check(
    api: &ModelApi,
    caller: Caller,
    state: Option<Arc<Loaded>>,
    request: GenerateRequest,
    cancellation: &Cancellation,
) -> Result<(ValidRequest, Vec<Guide>), Status> {
    let model = &*api.model;
    let min_tokens = request.min_tokens as usize;
    let max_tokens = max_tokens(&model.limits, &request)?;
    let replies = replies(&model.limits, &request)?;
    let top_logprobs = top_logprobs(model, request.top_logprobs)?.or(request.return_token_ids.then_some(0));
    check_response(model, replies as usize * max_tokens, top_logprobs)?;
    check_stops(model, &request.stop)?;
    let stop_tokens = stop_tokens(model, &request)?;
    let (sampling, biases) = sampling(model, request.sampling.unwrap_or_default())?;

    let has_constraint = request.constraint.is_some();
    let is_text = matches!(request.prompt, Some(Asked::Text(_)));
    require(is_text || request.suffix.is_empty(), "a suffix needs a prompt of text")?;
    let mut chat = None;
    let prompt = match request.prompt {
        Some(Asked::Text(text)) if request.suffix.is_empty() => Prompt::from_text(model, state, text.into())?,
        Some(Asked::Text(text)) => Prompt::from_text(model, state, fill_in_the_middle(&text, &request.suffix).into())?,
        Some(Asked::Tokens(tokens)) => Prompt::from_tokens(model, state, &tokens.ids)?,
        Some(Asked::Chat(asked)) => {
            let checked = Chat::check_constrained(model, state, asked, has_constraint)?;
            let prompt = checked.ask(model)?;
            chat = Some(checked);
            prompt
        }
        None => Prompt::from_tokens(model, state, &[])?,
    };
    prompt.require_tokens()?;
    if request.return_token_ids {
        check_response(model, replies as usize * prompt.tokens.len(), None)?;
    }

    let grammar = constraint::compile(model, request.constraint, chat.as_ref(), cancellation)?;
    let has_grammar = grammar.is_some();
    let mut rules =
        Rules { grammar, think_budget: None, turn_endings: Vec::new(), stop_tokens: stop_tokens.clone(), min_tokens };
    if let Some(chat) = &chat {
        rules.turn_endings = Guide::turn_endings(tokenizer(model)?, chat.end_of_turn().unwrap_or_default());
        if chat.thinking != Thinking::Off {
            rules.think_budget = Some(chat.think_budget.unwrap_or(usize::MAX));
        }
    }
    let mut guide = Guide::new(model.checkpoint.shape().vocab, rules);
    let permit = guide.permit().map_err(unusable)?;
    let mut guides = Vec::new();
    if permit.until != Permit::FREE.until {
        guides.extend((1..replies).map(|_| guide.fork()));
        guides.push(guide);
    }

    let request = ValidRequest {
        caller,
        prompt,
        style: chat.as_ref().map_or(Style::Plain, |chat| chat.style(has_constraint)),
        markers: if has_grammar { Markers::Only(model.call_format()) } else { Markers::Any },
        chat,
        params: SamplingParams { sampling, biases, max_tokens, top_logprobs, permit },
        replies,
        min_tokens,
        stops: request.stop,
        stop_tokens,
        has_grammar,
        has_logprobs: request.top_logprobs.is_some(),
        has_token_ids: request.return_token_ids,
        save: request.save,
        state: request.state,
        ticket: Bytes::new(),
    };
    Ok((request, guides))
}

fn max_tokens(limits: &Limits, request: &GenerateRequest) -> Result<usize, Status> {
    let min_tokens = request.min_tokens as usize;
    within("min_tokens is", min_tokens, limits.max_output_tokens, "max-output-tokens")?;
    let Some(max_tokens) = request.max_tokens else {
        return Ok(limits.default_output_tokens.clamp(min_tokens, limits.max_output_tokens));
    };
    require(max_tokens > 0, "max_tokens must be at least 1")?;
    require(max_tokens >= request.min_tokens, "min_tokens must not be more than max_tokens")?;
    within("max_tokens is", max_tokens as usize, limits.max_output_tokens, "max-output-tokens")?;
    Ok(max_tokens as usize)
}

pub(super) fn replies(limits: &Limits, request: &GenerateRequest) -> Result<u32, Status> {
    let replies = request.n.unwrap_or(1);
    require(replies > 0, "n must be at least 1")?;
    within("n is", replies as usize, limits.max_replies, "max-replies")?;
    if let Some(save) = &request.save {
        require(replies == 1, "a state can be saved after one reply only, so n must be 1")?;
        check_options(save)?;
    }
    Ok(replies)
}

pub(super) fn top_logprobs(model: &ServedModel, asked: Option<u32>) -> Result<Option<usize>, Status> {
    let Some(count) = asked else { return Ok(None) };
    let limit = model.limits.max_top_logprobs.min(MAX_TOP_LOGPROBS);
    within("top_logprobs is", count as usize, limit, "max-top-logprobs")?;
    Ok(Some(count as usize))
}

pub(super) fn check_response(model: &ServedModel, tokens: usize, top_logprobs: Option<usize>) -> Result<(), Status> {
    let size = tokens.saturating_mul(entries_per_token(top_logprobs));
    let what = "the response's tokens and log-probabilities could number";
    within(what, size, model.limits.max_response_tokens, "max-response-tokens")
}

/// A token counts once for itself, and once for each logprob that comes with it.
pub(super) fn entries_per_token(top_logprobs: Option<usize>) -> usize {
    top_logprobs.map_or(1, |count| count + 2)
}

fn check_stops(model: &ServedModel, stops: &[String]) -> Result<(), Status> {
    within("the number of stops is", stops.len(), model.limits.max_stops, "max-stops")?;
    for stop in stops {
        tokenizer(model)?;
        require(!stop.is_empty(), "a stop is empty")?;
        within("a stop's length in bytes is", stop.len(), model.limits.max_stop_bytes, "max-stop-bytes")?;
    }
    Ok(())
}

fn stop_tokens(model: &ServedModel, request: &GenerateRequest) -> Result<Vec<u32>, Status> {
    within("the number of stop tokens is", request.stop_token_ids.len(), model.limits.max_stops, "max-stops")?;
    for &id in &request.stop_token_ids {
        check_id(model, "stop_token_ids", id)?;
    }
    let mut tokens = request.stop_token_ids.clone();
    if !request.ignore_end_of_text {
        tokens.extend(model.tokenizer.as_deref().map_or(Some(0), Tokenizer::end_of_text));
        tokens.extend(&model.end_tokens);
    }
    if let (Some(Asked::Chat(chat)), Some(template)) = (&request.prompt, &model.template)
        && !chat.ignore_end_of_turn
    {
        tokens.extend(template.end_token());
    }
    Ok(tokens)
}

fn sampling(model: &ServedModel, asked: v1::Sampling) -> Result<(Sampling, Biases), Status> {
    let default = if asked.temperature == Some(0.) { Sampling::GREEDY } else { model.default_sampling };
    let sampling = Sampling {
        temperature: asked.temperature.unwrap_or(default.temperature),
        top_p: asked.top_p.unwrap_or(default.top_p),
        top_k: asked.top_k.unwrap_or(default.top_k),
        min_p: asked.min_p.unwrap_or(default.min_p),
        presence_penalty: asked.presence_penalty.unwrap_or(default.presence_penalty),
        frequency_penalty: asked.frequency_penalty.unwrap_or(default.frequency_penalty),
        penalty_decay: asked.penalty_decay.unwrap_or(default.penalty_decay),
        repetition_penalty: asked.repetition_penalty.unwrap_or(default.repetition_penalty),
        seed: asked.seed.unwrap_or_else(|| fastrand::u64(..)),
    };
    sampling.validate().map_err(status_of)?;

    let mut biases = Vec::from_iter(asked.logit_bias);
    within("the number of logit biases is", biases.len(), model.limits.max_biases.min(MAX_BIASES), "max-biases")?;
    biases.sort_unstable_by_key(|(id, _)| *id);
    for &(id, bias) in &biases {
        check_id(model, "logit_bias", id)?;
        require(bias.abs() <= 100., &format!("a logit_bias must be from -100 to 100, not {bias}"))?;
    }
    Ok((sampling, biases.into()))
}

fn check_id(model: &ServedModel, field: &str, id: u32) -> Result<(), Status> {
    let vocab = model.checkpoint.shape().vocab;
    require((id as usize) < vocab, &format!("{field} has the id {id}, outside the model's vocabulary of {vocab}"))
}
