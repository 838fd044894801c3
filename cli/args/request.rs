//! The options that make up a request.

use std::io::{self, IsTerminal, Read};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{GenerateRequest, Sampling, TokenIds};

const MAX_STDIN_BYTES: u64 = 256 << 20;

#[derive(Args)]
#[command(next_help_heading = "Sampling", allow_negative_numbers = true)]
pub(crate) struct RequestArgs {
    /// The most tokens to generate [default: the server's, 1024]
    #[arg(long, value_name = "N")]
    max_tokens: Option<u32>,

    /// Applies after the cuts. 0 takes the most likely token, with no penalty unless one is given [default: 1]
    #[arg(long)]
    temperature: Option<f32>,

    /// Keep the most likely tokens up to this mass [default: 0.3]
    #[arg(long)]
    top_p: Option<f32>,

    /// Keep this many of the most likely tokens [default: all]
    #[arg(long)]
    top_k: Option<u32>,

    /// Taken from the logit of each token generated so far [default: 0.5; 0 for the built-in model]
    #[arg(long)]
    presence_penalty: Option<f32>,

    /// Taken from a token's logit for each time that it was generated [default: 0.5; 0 for the built-in model]
    #[arg(long)]
    frequency_penalty: Option<f32>,

    /// Those counts are multiplied by this after each token [default: 0.996]
    #[arg(long)]
    penalty_decay: Option<f32>,

    /// Makes the draws repeatable [default: random]
    #[arg(long)]
    seed: Option<u64>,

    /// End the reply before this text. May be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
}

impl RequestArgs {
    pub(crate) fn request(&self, prompt: Prompt) -> GenerateRequest {
        let sampling = Sampling {
            temperature: self.temperature,
            top_p: self.top_p,
            top_k: self.top_k,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            penalty_decay: self.penalty_decay,
            seed: self.seed,
        };
        GenerateRequest {
            prompt: Some(prompt),
            max_tokens: self.max_tokens,
            sampling: Some(sampling),
            stop: self.stop.clone(),
            ..Default::default()
        }
    }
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

impl InputArgs {
    pub(crate) fn read(self) -> Result<Input> {
        match (self.text, self.tokens) {
            (text, ids) if ids.is_empty() => read_stdin(text).map(Input::Text),
            (None, ids) => Ok(Input::Tokens(TokenIds { ids })),
            (Some(_), _) => bail!("give either text or --tokens, not both"),
        }
    }
}

/// The argument, or else all of standard input, exactly but for a byte-order mark.
pub(crate) fn read_stdin(argument: Option<String>) -> Result<String> {
    match argument {
        Some(text) if text != "-" => return Ok(text),
        None if io::stdin().is_terminal() => bail!("there is no text; give it as an argument or on standard input"),
        _ => {}
    }
    let mut text = String::new();
    io::stdin().take(MAX_STDIN_BYTES).read_to_string(&mut text).context("cannot read standard input")?;
    ensure!((text.len() as u64) < MAX_STDIN_BYTES, "standard input is larger than {MAX_STDIN_BYTES} bytes");
    Ok(text.strip_prefix('\u{feff}').unwrap_or(&text).to_owned())
}
