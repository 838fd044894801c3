//! The options that make up a request.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use skein_sdk::v1::generate_request::Constraint;
use skein_sdk::v1::{self, Choices, GenerateRequest, Sampling, TokenIds};

use crate::text_file;

const MAX_STDIN_BYTES: u64 = 256 << 20;

#[derive(Args, Clone)]
#[command(next_help_heading = "Sampling", allow_negative_numbers = true)]
pub(crate) struct RequestArgs {
    /// The most tokens to generate [default: the server's, 1024]
    #[arg(long, value_name = "N")]
    max_tokens: Option<u32>,

    #[command(flatten)]
    sampling: SamplingArgs,

    /// Add to a token's logit, such as 261=-5. May be given several times
    #[arg(long, value_name = "ID=BIAS", value_delimiter = ',', value_parser = bias)]
    logit_bias: Vec<(u32, f32)>,

    /// Makes the samples repeatable [default: random]
    #[arg(long)]
    seed: Option<u64>,

    /// End the reply before this text. May be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,

    /// How many replies to sample [default: 1]
    #[arg(long, short, value_name = "N")]
    n: Option<u32>,

    /// With --json, give each token's log-probability, and this many of the most likely tokens
    #[arg(long, value_name = "N")]
    top_logprobs: Option<u32>,

    /// With --json, give the prompt's ids, and every sampled token with its log-probability, as training needs them
    #[arg(long, hide_short_help = true)]
    return_token_ids: bool,

    /// The reply must be JSON of this schema, which may be @FILE
    #[arg(long, value_name = "JSON")]
    json_schema: Option<String>,

    /// The reply must match this regular expression
    #[arg(long, allow_hyphen_values = true)]
    regex: Option<String>,

    /// The reply must be one of these. Given once for each
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    choice: Vec<String>,
}

/// The part of a request for which each model has defaults.
#[derive(Args, Clone)]
#[command(next_help_heading = "Sampling", allow_negative_numbers = true)]
pub(crate) struct SamplingArgs {
    /// Applies after the cuts. 0 takes the most likely token, with no penalty unless one is given [default: 1]
    #[arg(long)]
    temperature: Option<f32>,

    /// Keep the most likely tokens up to this mass [default: 0.3]
    #[arg(long)]
    top_p: Option<f32>,

    /// Keep this many of the most likely tokens [default: all]
    #[arg(long)]
    top_k: Option<u32>,

    /// Keep the tokens that are at least this many times as likely as the best [default: 0]
    #[arg(long)]
    min_p: Option<f32>,

    /// Taken from the logit of each token generated so far [default: 0.5; 0 for the built-in model]
    #[arg(long)]
    presence_penalty: Option<f32>,

    /// Taken from a token's logit for each time that it was generated [default: 0.5; 0 for the built-in model]
    #[arg(long)]
    frequency_penalty: Option<f32>,

    /// Those counts are multiplied by this after each token [default: 0.996]
    #[arg(long)]
    penalty_decay: Option<f32>,

    /// Divides the logit of each token of the prompt or the reply so far, or multiplies a negative one [default: 1]
    #[arg(long, hide_short_help = true)]
    repetition_penalty: Option<f32>,
}

impl SamplingArgs {
    pub(crate) fn sampling(&self) -> Sampling {
        Sampling {
            temperature: self.temperature,
            top_p: self.top_p,
            top_k: self.top_k,
            min_p: self.min_p,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            penalty_decay: self.penalty_decay,
            repetition_penalty: self.repetition_penalty,
            ..Sampling::default()
        }
    }
}

impl RequestArgs {
    /// A request that has no prompt yet.
    pub(crate) fn request(&self) -> Result<GenerateRequest> {
        let sampling = Sampling {
            seed: self.seed,
            logit_bias: self.logit_bias.iter().copied().collect(),
            ..self.sampling.sampling()
        };
        let schema = self.json_schema.as_deref().map(|schema| text_or_file(schema, "--json-schema")).transpose()?;
        Ok(GenerateRequest {
            max_tokens: self.max_tokens,
            sampling: Some(sampling),
            stop: self.stop.clone(),
            n: self.n,
            top_logprobs: self.top_logprobs,
            return_token_ids: self.return_token_ids,
            constraint: constraint(schema, self.regex.clone(), self.choice.clone())?,
            ..Default::default()
        })
    }
}

pub(crate) fn constraint(
    schema: Option<String>,
    regex: Option<String>,
    texts: Vec<String>,
) -> Result<Option<Constraint>> {
    let choices = (!texts.is_empty()).then_some(Constraint::Choices(Choices { texts }));
    let mut given = [schema.map(Constraint::JsonSchema), regex.map(Constraint::Regex), choices].into_iter().flatten();
    let constraint = given.next();
    ensure!(given.next().is_none(), "a JSON schema, a regular expression and choices rule each other out");
    Ok(constraint)
}

pub(crate) fn text_or_file(value: &str, setting: &str) -> Result<String> {
    value.strip_prefix('@').map_or_else(|| Ok(value.to_owned()), |path| super::access::read(path, setting))
}

fn bias(text: &str) -> Result<(u32, f32), &'static str> {
    let parsed = text.split_once('=').and_then(|(id, bias)| id.trim().parse().ok().zip(bias.trim().parse().ok()));
    parsed.ok_or("expected a token id and a number, such as 261=-5")
}

#[derive(Args)]
pub(crate) struct InputArgs {
    /// The text. Without it, or with `-`, standard input is read
    text: Option<String>,

    /// Token ids instead of text, such as 1,2,3
    #[arg(long, value_name = "IDS", value_delimiter = ',', value_parser = |id: &str| id.trim().parse::<u32>())]
    tokens: Vec<u32>,
}

pub(crate) enum Input {
    Text(String),
    Tokens(TokenIds),
}

/// Each request has its own type for the same two cases.
macro_rules! input_into {
    ($($kind:path),+) => {$(
        impl From<Input> for $kind {
            fn from(input: Input) -> Self {
                match input {
                    Input::Text(text) => Self::Text(text),
                    Input::Tokens(tokens) => Self::Tokens(tokens),
                }
            }
        }
    )+};
}

input_into!(
    v1::generate_request::Prompt,
    v1::create_state_request::Prompt,
    v1::score_request::Input,
    v1::rank_request::Context,
    v1::embed_input::Input
);

impl InputArgs {
    pub(crate) fn read(self) -> Result<Input> {
        match (self.text, self.tokens) {
            (text, ids) if ids.is_empty() => read_stdin(text).map(Input::Text),
            (None, ids) => Ok(Input::Tokens(TokenIds { ids })),
            (Some(_), _) => bail!("give either text or --tokens, not both"),
        }
    }
}

/// The argument, or else all of standard input.
pub(crate) fn read_stdin(argument: Option<String>) -> Result<String> {
    match argument {
        Some(text) if text != "-" => return Ok(text),
        None if io::stdin().is_terminal() => bail!("there is no text; give it as an argument or on standard input"),
        _ => {}
    }
    text_file::read_from(io::stdin(), MAX_STDIN_BYTES).context("cannot read standard input")
}
