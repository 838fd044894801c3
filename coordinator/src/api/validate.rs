//! Checks a request to generate once, against the model and the limits, before it is queued.

use std::sync::Arc;

use serde_json::Value;
use skein_model::engine::MAX_TOP_LOGPROBS;
use skein_model::sampling::{Biases, MAX_BIASES, Sampling};
use skein_model::{Tokenizer, Weights};
use skein_proto::cluster::status_of;
use skein_proto::v1::generate_request::{Constraint, Prompt as Asked};
use skein_proto::v1::{self, GenerateRequest, SaveOptions};
use tonic::Status;

use super::chat::Chat;
use super::prompt::{Prompt, tokenizer};
use super::{Api, Caller, require, within};
use crate::Config;
use crate::control::{Permit, SamplingParams};
use crate::states::{Loaded, check_name};
use crate::text::chat::{END_OF_TURN, Thinking};
use crate::text::{Answer, Calls, Compiler, Guide, Reply, Style};

/// A request that will be served.
pub(super) struct ValidRequest {
    pub(super) caller: Caller,
    pub(super) prompt: Prompt,
    pub(super) chat: Option<Chat>,
    pub(super) params: SamplingParams,
    pub(super) is_guided: bool,
    pub(super) replies: usize,
    pub(super) save: Option<SaveOptions>,
    style: Style,
    stops: Vec<String>,
}

impl ValidRequest {
    pub(super) fn reply(&self) -> Reply {
        let chat = self.chat.as_ref().filter(|chat| !chat.tools.is_empty());
        let calls =
            chat.map(|chat| Calls::new(chat.tools.iter().map(|tool| tool.name.clone()).collect(), chat.max_calls));
        Reply::new(self.style, self.stops.clone(), calls)
    }
}

/// If the replies must be steered, it gives a guide for each.
pub(super) fn generate(
    api: &Api,
    caller: Caller,
    state: Option<Arc<Loaded>>,
    request: GenerateRequest,
) -> Result<(ValidRequest, Vec<Guide>), Status> {
    let (config, limits) = (&*api.config, &api.config.limits);
    let default_tokens = limits.default_output_tokens.min(limits.max_output_tokens);
    let max_tokens = request.max_tokens.map_or(default_tokens, |count| count as usize);
    require(max_tokens > 0, "max_tokens must be at least 1")?;
    within("max_tokens is", max_tokens, limits.max_output_tokens, "max-output-tokens")?;
    let replies = request.n.unwrap_or(1) as usize;
    require(replies > 0, "n must be at least 1")?;
    within("n is", replies, limits.max_replies, "max-replies")?;
    require(replies == 1 || request.save.is_none(), "a state can be saved after one reply only, so n must be 1")?;
    request.save.iter().filter(|save| !save.name.is_empty()).try_for_each(|save| check_name(&save.name))?;
    let top_logprobs = top_logprobs(config, request.top_logprobs)?;
    check_response(config, replies * max_tokens, top_logprobs)?;
    let (sampling, biases) = sampling(config, request.sampling.unwrap_or_default())?;

    let mut stops = request.stop;
    within("the number of stops is", stops.len(), limits.max_stops, "max-stops")?;
    for stop in &stops {
        tokenizer(config)?;
        require(!stop.is_empty(), "a stop is empty")?;
        within("a stop's length in bytes is", stop.len(), limits.max_stop_bytes, "max-stop-bytes")?;
    }

    let (prompt, chat) = match request.prompt {
        Some(Asked::Text(text)) => (Prompt::from_text(config, state, text.into())?, None),
        Some(Asked::Tokens(tokens)) => (Prompt::from_tokens(config, state, &tokens.ids)?, None),
        Some(Asked::Chat(chat)) => {
            let chat = Chat::check(config, state, chat)?;
            stops.push(END_OF_TURN.to_owned());
            (chat.ask(config)?, Some(chat))
        }
        None => (Prompt::from_tokens(config, state, &[])?, None),
    };
    prompt.require_tokens()?;
    let style = match &chat {
        Some(chat) if chat.thinking != Thinking::Off && request.constraint.is_some() => Style::ThoughtThenPlain,
        Some(chat) if chat.thinking != Thinking::Off => Style::Thought,
        Some(_) if request.constraint.is_none() => Style::Answer,
        _ => Style::Plain,
    };

    let end_of_text =
        config.tokenizer.as_ref().map_or(Some(0), Tokenizer::end_of_text).filter(|_| !request.ignore_end_of_text);
    let mut guide = guide(api, request.constraint, chat.as_ref(), end_of_text)?;
    let permit = guide.as_mut().map_or(Ok(Permit::FREE), Guide::permit).map_err(unusable)?;
    let params = SamplingParams { sampling, biases, max_tokens, end_of_text, top_logprobs, permit };
    let order = ValidRequest {
        caller,
        prompt,
        chat,
        params,
        is_guided: guide.is_some(),
        replies,
        save: request.save,
        style,
        stops,
    };
    let forks: Vec<_> = guide.iter().flat_map(|guide| (1..replies).map(|_| guide.fork())).collect();
    Ok((order, guide.into_iter().chain(forks).collect()))
}

pub(super) fn top_logprobs(config: &Config, asked: Option<u32>) -> Result<Option<usize>, Status> {
    let (asked, limit) = (asked.map(|count| count as usize), config.limits.max_top_logprobs.min(MAX_TOP_LOGPROBS));
    within("top_logprobs is", asked.unwrap_or(0), limit, "max-top-logprobs").map(|()| asked)
}

pub(crate) fn check_response(config: &Config, tokens: usize, top_logprobs: Option<usize>) -> Result<(), Status> {
    let size = tokens.saturating_mul(top_logprobs.map_or(1, |top_logprobs| top_logprobs + 2));
    within(
        "the response's tokens and log-probabilities could number",
        size,
        config.limits.max_response_tokens,
        "max-response-tokens",
    )
}

/// A JSON schema, as an object.
pub(super) fn schema(config: &Config, text: &str) -> Result<Value, Status> {
    /// The depth, and the number of values that could be schemas.
    fn measure(value: &Value) -> (usize, usize) {
        let inner = value
            .as_array()
            .into_iter()
            .flatten()
            .chain(value.as_object().into_iter().flat_map(|fields| fields.values()));
        let (depth, objects) = inner.map(measure).fold((0, 0), |sum, each| (sum.0.max(each.0), sum.1 + each.1));
        (
            depth + usize::from(value.is_array() || value.is_object()),
            objects + usize::from(value.is_object() || value.is_boolean()),
        )
    }
    let limits = &config.limits;
    within("the schema's size in bytes is", text.len(), limits.max_schema_bytes, "max-schema-bytes")?;
    let schema = serde_json::from_str(text).map(Value::Object);
    let schema =
        schema.map_err(|error| Status::invalid_argument(format!("the schema is not a JSON object: {error}")))?;
    let (depth, parts) = measure(&schema);
    within("the number of the schema's parts is", parts, limits.max_schema_parts, "max-schema-parts")?;
    within("the schema's depth is", depth, limits.max_schema_depth, "max-schema-depth").map(|()| schema)
}

pub(super) fn unusable(cause: String) -> Status {
    Status::invalid_argument(format!("the constraint cannot be used: {cause}"))
}

fn guide(
    api: &Api,
    constraint: Option<Constraint>,
    chat: Option<&Chat>,
    end_of_text: Option<u32>,
) -> Result<Option<Guide>, Status> {
    let (config, vocab) = (&*api.config, api.config.model.shape().vocab);
    let answer = constraint.map(|constraint| answer(config, constraint)).transpose()?;
    require(
        answer.is_none() || chat.is_none_or(|chat| !chat.must_call),
        "a required call and a constraint rule each other out",
    )?;
    let has_grammar = answer.is_some() || chat.is_some_and(|chat| chat.must_call || chat.is_strict);
    if !has_grammar && chat.is_none_or(|chat| chat.think_budget.is_none()) {
        return Ok(None);
    }
    let tokenizer = tokenizer(config)?;
    let compile = || {
        let answer = Some(answer.unwrap_or(Answer::Text)).filter(|_| chat.is_none_or(|chat| !chat.must_call));
        let compiler = api.compiler.get_or_init(|| Compiler::new(tokenizer, vocab)).as_ref()?;
        compiler.compile(answer, chat.map_or(&[], |chat| &chat.tools))
    };
    let grammar = has_grammar.then(compile).transpose().map_err(unusable)?;
    let endings = chat.map(|_| Guide::chat_endings(tokenizer)).into_iter().flatten().chain(end_of_text).collect();
    let thought =
        chat.filter(|chat| chat.thinking != Thinking::Off).map(|chat| chat.think_budget.unwrap_or(usize::MAX));
    Ok(Some(Guide::new(vocab, grammar, endings, thought)))
}

fn answer(config: &Config, constraint: Constraint) -> Result<Answer, Status> {
    let fits =
        |bytes| within("the constraint's size in bytes is", bytes, config.limits.max_schema_bytes, "max-schema-bytes");
    match constraint {
        Constraint::JsonSchema(text) => schema(config, &text).map(Answer::Json),
        Constraint::Regex(regex) => {
            require(!regex.is_empty(), "the regular expression is empty")?;
            fits(regex.len()).map(|()| Answer::Regex(regex))
        }
        Constraint::Choices(v1::Choices { texts }) => {
            require(
                !texts.is_empty() && !texts.contains(&String::new()),
                "there must be choices, and none may be empty",
            )?;
            fits(texts.iter().map(String::len).sum()).map(|()| Answer::Choice(texts))
        }
    }
}

fn sampling(config: &Config, asked: v1::Sampling) -> Result<(Sampling, Biases), Status> {
    let default = if asked.temperature == Some(0.) { Sampling::GREEDY } else { config.default_sampling() };
    let sampling = Sampling {
        temperature: asked.temperature.unwrap_or(default.temperature),
        top_p: asked.top_p.unwrap_or(default.top_p),
        top_k: asked.top_k.unwrap_or(default.top_k),
        min_p: asked.min_p.unwrap_or(default.min_p),
        presence_penalty: asked.presence_penalty.unwrap_or(default.presence_penalty),
        frequency_penalty: asked.frequency_penalty.unwrap_or(default.frequency_penalty),
        penalty_decay: asked.penalty_decay.unwrap_or(default.penalty_decay),
        repetition_penalty: default.repetition_penalty,
        seed: asked.seed.unwrap_or_else(|| fastrand::u64(..)),
    };
    sampling.validate().map_err(status_of)?;

    let (mut biases, vocab) = (Vec::from_iter(asked.logit_bias), config.model.shape().vocab);
    within("the number of logit biases is", biases.len(), config.limits.max_biases.min(MAX_BIASES), "max-biases")?;
    biases.sort_unstable_by_key(|(id, _)| *id);
    for &(id, bias) in &biases {
        require(
            (id as usize) < vocab,
            &format!("logit_bias has the id {id}, outside the model's vocabulary of {vocab}"),
        )?;
        require(bias.abs() <= 100., &format!("a logit_bias must be from -100 to 100, not {bias}"))?;
    }
    Ok((sampling, biases.into()))
}
