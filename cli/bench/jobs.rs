//! The jobs that people run. Requests keep arriving, so prompts and replies share steps, as they do on a busy server.

use std::fmt;
use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use futures_util::{StreamExt, TryStreamExt, stream};
use skein_model::sampling::mix;
use skein_sdk::v1::{GenerateRequest, Sampling, SaveOptions, ScoreRequest, TokenIds, score_request};

use super::Case;
use super::client::Load;
use super::runs::{Figure, Runs};

/// The replies to each prompt of a rollout.
const GROUP: usize = 16;
const SCORED_TOKENS: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum Job {
    /// 128 at once, with about 1,000 tokens in and 250 out
    Chat,
    /// 64 prompts of about 128 tokens, each with 16 replies of 256
    Rollouts,
    /// 16 such prompts at once, each with 16 replies of 64 tokens and their logprobs
    RolloutsLogprobs,
    /// Many prompts of about 128 tokens, 256 at once, each for one token
    Classify,
    /// The logprobs of texts of 1,024 tokens, 8 at once
    Score,
    /// 32 at once, with about 256 tokens in and 8 out, each saving its state
    Save,
}

impl Load {
    /// In the job's [`Job::unit`] a second.
    pub(super) async fn time_job(&self, job: Job, runs: Runs) -> Result<Figure> {
        runs.repeat(|| {
            let requests = stream::iter(0..job.requests()).map(move |index| self.send(job, index));
            requests.buffer_unordered(job.at_once()).try_fold(0, async |sum, count| Ok(sum + count))
        })
        .await
    }

    /// Gives what the request counts for.
    async fn send(&self, job: Job, index: usize) -> Result<usize> {
        let client = self.client(index);
        let request = match job {
            Job::Score => {
                let input = score_request::Input::Tokens(TokenIds { ids: self.prompt(SCORED_TOKENS) });
                let request = ScoreRequest { input: Some(input), top_logprobs: Some(1), ..Default::default() };
                return Ok(client.score(request).await?.tokens.len());
            }
            Job::Chat => self.request(index, pick(index, 500..=1500), pick(!index, 100..=400) as u32),
            Job::Rollouts => self.rollout(index, 256),
            Job::RolloutsLogprobs => GenerateRequest { top_logprobs: Some(1), ..self.rollout(index, 64) },
            Job::Classify => self.request(index, pick(index, 64..=192), 1),
            Job::Save => {
                let save = SaveOptions { ttl_seconds: Some(1), ..Default::default() };
                GenerateRequest { save: Some(save), ..self.request(index, pick(index, 128..=384), 8) }
            }
        };
        let reply = client.generate(request).await?;
        ensure!(reply.save_error.is_empty(), "a state was not saved: {}", reply.save_error);
        Ok(match job {
            Job::Classify => reply.usage.unwrap_or_default().prompt_tokens as usize,
            Job::Save => 1,
            _ => reply.tokens.len() + reply.others.iter().map(|other| other.tokens.len()).sum::<usize>(),
        })
    }

    /// A trainer samples from the model's own distribution.
    fn rollout(&self, index: usize, tokens: u32) -> GenerateRequest {
        let sampling = Sampling {
            temperature: Some(1.),
            top_p: Some(1.),
            presence_penalty: Some(0.),
            frequency_penalty: Some(0.),
            ..Default::default()
        };
        let request = self.request(index, pick(index, 64..=192), tokens);
        GenerateRequest { n: Some(GROUP as u32), sampling: Some(sampling), ..request }
    }
}

impl Job {
    fn requests(self) -> usize {
        match self {
            Self::Chat => 512,
            Self::Rollouts | Self::RolloutsLogprobs | Self::Score => 64,
            Self::Classify => 2048,
            Self::Save => 128,
        }
    }

    fn at_once(self) -> usize {
        match self {
            Self::Chat => 128,
            Self::Rollouts => 64,
            Self::RolloutsLogprobs => 16,
            Self::Classify => 256,
            Self::Score => 8,
            Self::Save => 32,
        }
    }

    pub(super) fn streams(self) -> usize {
        match self {
            Self::Rollouts | Self::RolloutsLogprobs => self.at_once() * GROUP,
            _ => self.at_once(),
        }
    }

    pub(super) fn unit(self) -> &'static str {
        match self {
            Self::Chat | Self::Rollouts | Self::RolloutsLogprobs => "reply tokens",
            Self::Classify | Self::Score => "prompt tokens",
            Self::Save => "states",
        }
    }

    /// The largest steps that it makes, which are checked in its place.
    pub(super) fn cases(self) -> [Case; 2] {
        [Case::Decode(self.streams()), Case::Prefill(self.at_once() * 128)]
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// The same for the same seed, so that every run has the same lengths.
fn pick(seed: usize, range: RangeInclusive<usize>) -> usize {
    range.start() + mix(seed as u32) as usize % (range.end() - range.start() + 1)
}
