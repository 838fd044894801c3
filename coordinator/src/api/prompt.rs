//! What the model reads for a request: a state, the tokens that the state has not read yet, and the request's own.

use std::sync::Arc;

use skein_model::{Tokenizer, Weights};
use skein_proto::cluster::status_of;
use skein_proto::v1::Usage;
use tonic::Status;

use super::{Caller, require, within};
use crate::Config;
use crate::control::{Job, Task};
use crate::states::Loaded;

/// A shorter prompt is not worth a slot in the prefix cache.
const WORTH_CACHING: usize = 16;

#[derive(Clone)]
pub(super) struct Prompt {
    pub(super) state: Option<Arc<Loaded>>,
    /// All that is still to be read.
    pub(super) tokens: Vec<u32>,
    /// The request's own text, unless it gave ids.
    pub(super) text: Option<Vec<u8>>,
    /// How many of the tokens the next request is likely to begin with.
    pub(super) checkpoint: usize,
}

impl Prompt {
    pub(super) fn from_tokens(config: &Config, state: Option<Arc<Loaded>>, ids: &[u32]) -> Result<Self, Status> {
        let vocab = config.model.shape().vocab;
        if let Some((index, id)) = ids.iter().enumerate().find(|&(_, &id)| id as usize >= vocab) {
            let message = format!("token id {id}, at position {index}, is outside the model's vocabulary of {vocab}");
            return Err(Status::invalid_argument(message));
        }
        let tokens = [pending(&state), ids].concat();
        Self { state, checkpoint: tokens.len().saturating_sub(1), tokens, text: None }.within_limits(config)
    }

    /// The state's last tokens are tokenized anew with the text, as they would have been in one whole prompt.
    pub(super) fn from_text(config: &Config, state: Option<Arc<Loaded>>, text: Vec<u8>) -> Result<Self, Status> {
        let pending = pending(&state);
        let is_text = |ids: &[u32]| {
            ids.iter().all(|&id| !config.piece(id).is_empty()) && str::from_utf8(&config.bytes(ids)).is_ok()
        };
        let kept =
            (0..pending.len()).find(|&kept| !text.is_empty() && is_text(&pending[kept..])).unwrap_or(pending.len());
        let joined = [config.bytes(&pending[kept..]), text.clone()].concat();
        let own = if joined.is_empty() { Vec::new() } else { encode(config, &joined)? };
        let tokens = [&pending[..kept], &own].concat();
        Self { state, checkpoint: tokens.len().saturating_sub(1), tokens, text: Some(text) }.within_limits(config)
    }

    /// Moves the cache checkpoint back to before the last bytes.
    pub(super) fn ending_in(mut self, config: &Config, mut passing_bytes: usize) -> Self {
        self.checkpoint = self.tokens.len();
        while passing_bytes > 0 && self.checkpoint > 0 {
            self.checkpoint -= 1;
            passing_bytes = passing_bytes.saturating_sub(config.piece(self.tokens[self.checkpoint]).len());
        }
        self
    }

    pub(super) fn require_tokens(&self) -> Result<(), Status> {
        require(!self.tokens.is_empty(), "the prompt is empty; give text, token ids or chat messages")
    }

    pub(super) fn job(&self, caller: Caller, task: Task) -> Job {
        let initial_state = self.state.as_ref().map(|state| state.initial_state.clone());
        let checkpoint = Some(self.checkpoint).filter(|&checkpoint| checkpoint >= WORTH_CACHING);
        Job { call: caller.call, initial_state, prompt: self.tokens.clone(), checkpoint, task }
    }

    /// The tokens that the state has read.
    pub(super) fn tokens_before(&self) -> u64 {
        self.state.as_ref().map_or(0, |state| state.context.tokens - state.context.pending.len() as u64)
    }

    /// Before any hit in the prefix cache.
    pub(super) fn usage(&self) -> Usage {
        let before = self.tokens_before().min(u64::from(u32::MAX / 2)) as u32;
        Usage {
            prompt_tokens: before.saturating_add(self.tokens.len() as u32),
            completion_tokens: 0,
            cached_tokens: before,
        }
    }

    pub(super) fn shown(&self, config: &Config) -> String {
        let own = || config.bytes(&self.tokens[pending(&self.state).len()..]);
        String::from_utf8_lossy(&self.text.clone().unwrap_or_else(own)).into()
    }

    fn within_limits(self, config: &Config) -> Result<Self, Status> {
        let (what, limits) = ("the prompt's length in tokens is", &config.limits);
        within(what, self.tokens.len(), limits.max_prompt_tokens, "max-prompt-tokens")?;
        within(what, self.tokens.len(), limits.max_queued_tokens, "max-queued-tokens").map(|()| self)
    }
}

pub(super) fn pending(state: &Option<Arc<Loaded>>) -> &[u32] {
    state.as_ref().map_or(&[], |state| &state.context.pending)
}

pub(super) fn encode(config: &Config, text: &[u8]) -> Result<Vec<u32>, Status> {
    tokenizer(config)?.encode(text).map_err(status_of)
}

pub(super) fn tokenizer(config: &Config) -> Result<&Tokenizer, Status> {
    config.tokenizer.as_ref().ok_or_else(|| {
        let vocab = config.model.shape().vocab;
        Status::failed_precondition(format!(
            "no tokenizer is known for this model's vocabulary of {vocab}; send token ids, or load it with --tokenizer"
        ))
    })
}
