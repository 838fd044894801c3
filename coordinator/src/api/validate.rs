//! Checks a request once, against the model and the limits, before it is queued.

use skein_model::sampling::Sampling;
use skein_model::{Tokenizer, Weights};
use skein_proto::cluster::status_of;
use skein_proto::security::Owner;
use skein_proto::v1::generate_request::Prompt;
use skein_proto::v1::score_request::Input;
use skein_proto::v1::{self, Chat, GenerateRequest, ScoreRequest};
use tonic::Status;

use crate::Config;
use crate::control::{Goal, Work};
use crate::text::chat::{self, Role};
use crate::text::{Reply, Style};

pub(super) fn generate(config: &Config, request: GenerateRequest) -> Result<(Work, Reply), Status> {
    let limits = &config.limits;
    let default_tokens = limits.default_output_tokens.min(limits.max_output_tokens);
    let max_tokens = request.max_tokens.map_or(default_tokens, |count| count as usize);
    require(max_tokens > 0, "max_tokens must be at least 1")?;
    within("max_tokens is", max_tokens, limits.max_output_tokens, "max-output-tokens")?;
    let sampling = sampling(config, request.sampling.unwrap_or_default())?;

    let mut stops = request.stop;
    within("the number of stops is", stops.len(), limits.max_stops, "max-stops")?;
    for stop in &stops {
        tokenizer(config)?;
        require(!stop.is_empty(), "a stop is empty")?;
        within("a stop's length in bytes is", stop.len(), limits.max_stop_bytes, "max-stop-bytes")?;
    }

    let (prompt, style) = match request.prompt {
        Some(Prompt::Text(text)) => (encode(config, &text)?, Style::Plain),
        Some(Prompt::Tokens(tokens)) => (tokens.ids, Style::Plain),
        Some(Prompt::Chat(chat)) => {
            stops.push(chat::END_OF_TURN.to_owned());
            (encode(config, &render(config, &chat)?)?, if chat.think { Style::Thought } else { Style::Answer })
        }
        None => (Vec::new(), Style::Plain),
    };
    require(!prompt.is_empty(), "the prompt is empty; give text, token ids or chat messages")?;
    check_prompt(config, &prompt)?;

    let end_of_text =
        config.tokenizer.as_ref().map_or(Some(0), Tokenizer::end_of_text).filter(|_| !request.ignore_end_of_text);
    Ok((
        Work { prompt, goal: Goal::Generate { sampling, max_tokens, end_of_text }, owner: Owner::default() },
        Reply::new(style, stops),
    ))
}

pub(super) fn score(config: &Config, request: ScoreRequest) -> Result<Work, Status> {
    let prompt = match request.input {
        Some(Input::Text(text)) => tokenizer(config)?.end_of_text().into_iter().chain(encode(config, &text)?).collect(),
        Some(Input::Tokens(tokens)) => tokens.ids,
        None => Vec::new(),
    };
    require(prompt.len() >= 2, "there is nothing to score; give text, or at least two token ids")?;
    check_prompt(config, &prompt)?;
    Ok(Work { prompt, goal: Goal::Score, owner: Owner::default() })
}

pub(super) fn encode(config: &Config, text: &str) -> Result<Vec<u32>, Status> {
    tokenizer(config)?.encode(text.as_bytes()).map_err(status_of)
}

fn tokenizer(config: &Config) -> Result<&Tokenizer, Status> {
    config.tokenizer.as_ref().ok_or_else(|| {
        let vocab = config.model.shape().vocab;
        Status::failed_precondition(format!(
            "no tokenizer is known for this model's vocabulary of {vocab}; send token ids, or load it with --tokenizer"
        ))
    })
}

fn check_prompt(config: &Config, prompt: &[u32]) -> Result<(), Status> {
    within("the prompt's length in tokens is", prompt.len(), config.limits.max_prompt_tokens, "max-prompt-tokens")?;
    within("the prompt's length in tokens is", prompt.len(), config.limits.max_queued_tokens, "max-queued-tokens")?;
    let vocab = config.model.shape().vocab;
    match prompt.iter().enumerate().find(|&(_, &id)| id as usize >= vocab) {
        Some((index, id)) => Err(Status::invalid_argument(format!(
            "token id {id}, at position {index}, is outside the model's vocabulary of {vocab}"
        ))),
        None => Ok(()),
    }
}

fn render(config: &Config, chat: &Chat) -> Result<String, Status> {
    within("the number of messages is", chat.messages.len(), config.limits.max_messages, "max-messages")?;
    let mut messages = Vec::new();
    for (index, message) in chat.messages.iter().enumerate() {
        let role = match message.role() {
            v1::Role::System => Role::System,
            v1::Role::User => Role::User,
            v1::Role::Assistant => Role::Assistant,
            v1::Role::Unspecified => {
                return Err(Status::invalid_argument(format!("message {index} has no known role")));
            }
        };
        messages.push((role, message.content.as_str()));
    }
    let asks = messages.last().is_some_and(|(role, content)| *role == Role::User && !content.trim().is_empty());
    require(asks, "a chat must end with a message from the user that is not empty")?;
    Ok(chat::render(&messages, chat.think))
}

fn sampling(config: &Config, asked: v1::Sampling) -> Result<Sampling, Status> {
    let default = if asked.temperature == Some(0.) { Sampling::GREEDY } else { config.default_sampling() };
    let sampling = Sampling {
        temperature: asked.temperature.unwrap_or(default.temperature),
        top_p: asked.top_p.unwrap_or(default.top_p),
        top_k: asked.top_k.unwrap_or(default.top_k),
        min_p: 0.,
        presence_penalty: asked.presence_penalty.unwrap_or(default.presence_penalty),
        frequency_penalty: asked.frequency_penalty.unwrap_or(default.frequency_penalty),
        penalty_decay: asked.penalty_decay.unwrap_or(default.penalty_decay),
        seed: asked.seed.unwrap_or_else(|| fastrand::u64(..)),
    };
    sampling.validate().map(|()| sampling).map_err(status_of)
}

fn require(condition: bool, message: &str) -> Result<(), Status> {
    if condition { Ok(()) } else { Err(Status::invalid_argument(message)) }
}

fn within(what: &str, value: usize, limit: usize, setting: &str) -> Result<(), Status> {
    require(value <= limit, &format!("{what} {value}, above the server's limit of {limit} (--{setting})"))
}
