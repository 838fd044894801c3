//! What a call asks of the pipelines, and what it hears back. It is all tokens: text never gets this far.

use std::time::Duration;

use skein_model::engine::{Logprobs, Mask};
use skein_model::sampling::{Biases, Sampling};

use crate::{ModelId, Refusal, State};

/// One sequence's work. The front end has validated it, and its prompt has a token at least unless it is to be saved.
#[derive(Debug, Clone)]
pub struct Job {
    /// A model, or an adapter.
    pub model: ModelId,
    /// The state that the prompt follows. Holding it here lets a job outlive that state's deletion.
    pub initial_state: Option<InitialState>,
    pub prompt: Vec<u32>,
    /// What the job had sampled before it came here. It goes on as if it had sampled them here.
    pub generated: Vec<u32>,
    /// The length of a prefix that other jobs are likely to share, at which the cache is to keep a checkpoint.
    pub checkpoint: Option<usize>,
    pub task: Task,
}

impl Job {
    /// Whether nothing is left to sample.
    pub(crate) fn is_finished(&self) -> bool {
        matches!(&self.task, Task::Generate(params) if self.generated.len() >= params.max_tokens)
    }
}

#[derive(Debug, Clone)]
pub struct InitialState {
    /// A hash of the tensors.
    pub id: u128,
    pub tensors: State,
}

#[derive(Debug, Clone)]
pub enum Task {
    Generate(SamplingParams),
    /// The logprob of each token from this index on, which is at least 1, and perhaps that many top logprobs.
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

#[derive(Debug, Clone)]
pub struct SamplingParams {
    pub sampling: Sampling,
    pub biases: Biases,
    pub max_tokens: usize,
    /// Whether each token comes with its logprob, and with how many top logprobs.
    pub top_logprobs: Option<usize>,
    pub permit: Permit,
}

/// How far a sequence may sample before it must wait for whoever steers it, and within which mask.
#[derive(Debug, Clone)]
pub struct Permit {
    /// A count of generated tokens.
    pub until: usize,
    pub mask: Option<Mask>,
}

impl Permit {
    pub const FREE: Self = Self { until: usize::MAX, mask: None };
}

/// News of a sequence.
#[derive(Debug, Clone, PartialEq)]
pub enum Update {
    /// The leader has taken a job that it could have refused.
    Queued,
    /// So many tokens of the prompt were found in the prefix cache.
    Cached(usize),
    Token(u32, Option<Box<Logprobs>>),
    /// It has `max_tokens`. A reply that ends sooner is cancelled by its reader.
    Finished,
    Scored(Vec<Logprobs>),
    Embedded(Vec<f32>),
    Saved(State),
    Failed(Failure),
}

impl Update {
    /// Whether the sequence has ended with this.
    pub fn is_last(&self) -> bool {
        !matches!(self, Self::Queued | Self::Cached(_) | Self::Token(..))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("the model's logits are not finite for this request; its weights may be damaged")]
    NotFinite,
    /// It has broken a pipeline in which it ran alone, so another try would break another.
    #[error("three pipelines failed under this request; last, {0}")]
    Crashed(Box<str>),
    #[error("no pipeline was ready within {timeout:?} (--pipeline-timeout): {detail}")]
    NoPipeline { timeout: Duration, detail: Box<str> },
    #[error("no slot came free for {0:?} (--queue-timeout); try again later")]
    NoSlot(Duration),
    #[error("the workers kept refusing to move this request's state")]
    StateRefused,
    #[error("the client read nothing for {0:?} (--reader-timeout)")]
    SlowReader(Duration),
    #[error("the weights that this request began with are no longer served; try again")]
    ModelGone,
    #[error("the workers cannot load the adapter: {0}")]
    AdapterRefused(Box<str>),
    #[error(transparent)]
    Refused(Refusal),
    /// The leader's own words for any of the others, and how a client is to take them.
    #[error("{message}")]
    AtLeader { code: i32, message: Box<str>, is_temporary: bool },
}
