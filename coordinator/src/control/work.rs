//! What a request asks of the pipelines, and what it hears back. It is all tokens: text never gets this far.

use skein_model::engine::{Logprobs, Mask};
use skein_model::sampling::{Biases, Sampling};
use skein_proto::security::Owner;

use super::State;

/// A validated request. Its prompt has a token at least, unless it is to be saved.
#[derive(Debug, Clone)]
pub(crate) struct Job {
    pub(crate) owner: Owner,
    /// The state that the prompt follows. Holding it here lets a request outlive that state's deletion.
    pub(crate) initial_state: Option<InitialState>,
    pub(crate) prompt: Vec<u32>,
    /// The length of a prefix that other requests are likely to share.
    pub(crate) checkpoint: Option<usize>,
    pub(crate) task: Task,
}

#[derive(Debug, Clone)]
pub(crate) struct InitialState {
    /// A hash of the tensors.
    pub(crate) id: u128,
    pub(crate) tensors: State,
}

#[derive(Debug, Clone)]
pub(crate) enum Task {
    Generate(SamplingParams),
    /// The log-probability of each token from this index on, which is at least 1, and perhaps that many rivals.
    Score {
        from: usize,
        top_logprobs: Option<usize>,
    },
    /// The residual stream after the last token.
    Embed {
        layer: u32,
    },
    /// The state after the last token.
    Save,
}

impl Task {
    /// What each token's [`Logprobs`] takes.
    pub(crate) fn score_bytes(&self) -> usize {
        let Self::Generate(SamplingParams { top_logprobs: Some(top_logprobs), .. }) = self else { return 0 };
        size_of::<Logprobs>() + top_logprobs * size_of::<(u32, f32)>()
    }
}

#[derive(Debug, Clone)]
pub(crate) struct SamplingParams {
    pub(crate) sampling: Sampling,
    pub(crate) biases: Biases,
    pub(crate) max_tokens: usize,
    pub(crate) end_of_text: Option<u32>,
    /// Whether each token comes with its log-probability, and with how many rivals.
    pub(crate) top_logprobs: Option<usize>,
    pub(crate) permit: Permit,
}

/// How far a sequence may sample before it must wait for whoever steers it.
#[derive(Debug, Clone)]
pub(crate) struct Permit {
    /// A count of generated tokens.
    pub(crate) until: usize,
    pub(crate) mask: Option<Mask>,
}

impl Permit {
    pub(crate) const FREE: Self = Self { until: usize::MAX, mask: None };
}

/// News of a sequence. All but the first two are its last.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Update {
    /// So many tokens of the prompt were found in the prefix cache.
    Cached(usize),
    Token(u32, Option<Box<Logprobs>>),
    Finished(Finish),
    Scored(Vec<Logprobs>),
    Embedded(Vec<f32>),
    Saved(State),
    Failed(Failure),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Finish {
    Stop,
    Length,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Failure {
    NotFinite,
    /// It broke a pipeline on its own.
    Crashed,
    /// It has waited too long for a pipeline.
    NoPipeline,
    /// The workers kept refusing to read or write its state.
    StateRefused,
}
