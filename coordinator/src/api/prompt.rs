//! What the model reads for a request: a state, the tokens that the state has not read yet, and the request's own.

use std::sync::Arc;

use skein_model::{Tokenizer, Weights};
use skein_proto::cluster::status_of;
use skein_proto::v1::Usage;
use tonic::Status;

use super::{require, within};
use crate::control::{Job, Task};
use crate::models::ServedModel;
use crate::states::{History, Loaded, MaybeHistory};
use crate::text::template::{MARK_BYTES, Template, is_mark};

/// A shorter prompt is not worth a slot in the prefix cache.
const WORTH_CACHING: usize = 16;

/// A prompt as a client gives it.
#[derive(Clone)]
pub(crate) enum Input {
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Clone)]
pub(super) struct Prompt {
    pub(super) state: Option<Arc<Loaded>>,
    /// All that is still to be read.
    pub(super) tokens: Vec<u32>,
    /// The request's own text, unless it gave ids.
    text: Option<Vec<u8>>,
    /// How many of the tokens the next request is likely to begin with.
    checkpoint: usize,
}

impl Prompt {
    pub(super) fn from_tokens(model: &ServedModel, state: Option<Arc<Loaded>>, ids: &[u32]) -> Result<Self, Status> {
        let vocab = model.checkpoint.shape().vocab;
        if let Some((index, id)) = ids.iter().enumerate().find(|&(_, &id)| id as usize >= vocab) {
            let message = format!("token id {id}, at position {index}, is outside the model's vocabulary of {vocab}");
            return Err(Status::invalid_argument(message));
        }
        let mut tokens = PromptIds::new(model);
        tokens.extend(pending(&state));
        tokens.extend(ids);
        Self::new(model, state, tokens, None)
    }

    pub(super) fn from_text(model: &ServedModel, state: Option<Arc<Loaded>>, text: Vec<u8>) -> Result<Self, Status> {
        let tokens = encode_after(model, pending(&state), &text)?;
        Self::new(model, state, tokens, Some(text))
    }

    /// From what a template has rendered. Each of its marks becomes a special token.
    pub(super) fn from_marked(
        model: &ServedModel,
        state: Option<Arc<Loaded>>,
        template: &Template,
        marked: &str,
    ) -> Result<Self, Status> {
        let mut texts = marked.split(is_mark);
        let mut tokens = encode_after(model, pending(&state), texts.next().unwrap_or_default().as_bytes())?;
        for (mark, text) in marked.chars().filter(|&letter| is_mark(letter)).zip(texts) {
            tokens.extend(template.marks().id(mark).as_slice());
            tokens.encode(model, text.as_bytes())?;
        }
        Self::new(model, state, tokens, Some(template.marks().spell(marked).into()))
    }

    fn new(
        model: &ServedModel,
        state: Option<Arc<Loaded>>,
        PromptIds { kept: tokens, count, .. }: PromptIds,
        text: Option<Vec<u8>>,
    ) -> Result<Self, Status> {
        let what = "the prompt's length in tokens is";
        within(what, count, model.limits.max_prompt_tokens, "max-prompt-tokens")?;
        within(what, count, model.limits.max_queued_tokens, "max-queued-tokens")?;
        Ok(Self { state, checkpoint: tokens.len().saturating_sub(1), tokens, text })
    }

    /// Moves the cache checkpoint back to before the prompt's last bytes. A special token counts as its mark.
    pub(super) fn with_checkpoint_before(mut self, model: &ServedModel, mut last_bytes: usize) -> Self {
        self.checkpoint = self.tokens.len();
        while last_bytes > 0 && self.checkpoint > 0 {
            self.checkpoint -= 1;
            let piece = model.piece(self.tokens[self.checkpoint]);
            last_bytes = last_bytes.saturating_sub(if piece.is_empty() { MARK_BYTES } else { piece.len() });
        }
        self
    }

    /// This prompt, and then the first `len` bytes of a reply. Those may end inside one of its tokens.
    pub(super) fn followed_by(&self, model: &ServedModel, reply: &[u32], len: usize) -> Result<Self, Status> {
        if let Some(text) = &self.text {
            return Self::from_text(model, self.state.clone(), [text, &model.bytes(reply)[..len]].concat());
        }
        let mut ids = self.own_tokens().to_vec();
        let mut remaining = len;
        for &id in reply {
            let bytes = model.piece(id);
            if bytes.len() > remaining {
                if remaining > 0 {
                    ids.extend(encode(model, &bytes[..remaining])?);
                }
                break;
            }
            ids.push(id);
            remaining -= bytes.len();
        }
        Self::from_tokens(model, self.state.clone(), &ids)
    }

    pub(super) fn require_tokens(&self) -> Result<(), Status> {
        require(!self.tokens.is_empty(), "the prompt is empty; give text, token ids or chat messages")
    }

    pub(super) fn job(&self, model: &ServedModel, task: Task) -> Job {
        let initial_state = self.state.as_ref().map(|state| state.initial_state.clone());
        let checkpoint = Some(self.checkpoint).filter(|&checkpoint| checkpoint >= WORTH_CACHING);
        Job { model: model.id, initial_state, prompt: self.tokens.clone(), generated: Vec::new(), checkpoint, task }
    }

    /// All that the state stands for, and then this prompt.
    pub(super) fn history(&self, model: &ServedModel) -> MaybeHistory {
        let mut tokens = Vec::new();
        if let Some(state) = &self.state {
            let before = state.history.as_ref().map_err(|_| "follows a state that has no tokens")?;
            if !before.tokens.is_empty() && before.vocabulary != model.vocabulary {
                return Err("follows a state that was saved with another tokenizer".into());
            }
            tokens.extend(before.tokens.iter().take(self.tokens_before() as usize));
        }
        tokens.extend(&self.tokens);
        History::new(tokens, &model.vocabulary)
    }

    /// The tokens that the state has taken in.
    pub(super) fn tokens_before(&self) -> u64 {
        self.state.as_ref().map_or(0, |state| state.context.tokens - state.context.pending.len() as u64)
    }

    /// Before any hit in the prefix cache.
    pub(super) fn usage(&self) -> Usage {
        let before = self.tokens_before().min(u64::from(u32::MAX / 2)) as u32;
        let prompt_tokens = before.saturating_add(self.tokens.len() as u32);
        Usage { prompt_tokens, cached_tokens: before, ..Usage::default() }
    }

    /// What follows the state, as text.
    pub(super) fn shown(&self, model: &ServedModel) -> String {
        match &self.text {
            Some(text) => String::from_utf8_lossy(text).into(),
            None => String::from_utf8_lossy(&model.bytes(self.own_tokens())).into(),
        }
    }

    /// The ids that the request gave, if it gave no text.
    fn own_tokens(&self) -> &[u32] {
        &self.tokens[pending(&self.state).len()..]
    }
}

/// A prompt's ids take several times the memory of its text, so those beyond the limit are only counted.
struct PromptIds {
    kept: Vec<u32>,
    count: usize,
    limit: usize,
}

impl PromptIds {
    fn new(model: &ServedModel) -> Self {
        Self { kept: Vec::new(), count: 0, limit: model.limits.max_prompt_tokens }
    }

    fn push(&mut self, id: u32) {
        self.count += 1;
        if self.count <= self.limit {
            self.kept.push(id);
        }
    }

    fn extend(&mut self, ids: &[u32]) {
        for &id in ids {
            self.push(id);
        }
    }

    fn encode(&mut self, model: &ServedModel, text: &[u8]) -> Result<(), Status> {
        tokenizer(model)?.encode_with(text, |id| self.push(id)).map_err(status_of)
    }
}

/// The last of the pending tokens are tokenized anew with the text, as they would have been in one whole prompt.
fn encode_after(model: &ServedModel, pending: &[u32], text: &[u8]) -> Result<PromptIds, Status> {
    let mut tokens = PromptIds::new(model);
    if text.is_empty() {
        tokens.extend(pending);
        return Ok(tokens);
    }
    let kept = (0..pending.len()).find(|&kept| is_text(model, &pending[kept..])).unwrap_or(pending.len());
    tokens.extend(&pending[..kept]);
    if kept == pending.len() {
        tokens.encode(model, text)?;
    } else {
        tokens.encode(model, &[&model.bytes(&pending[kept..]), text].concat())?;
    }
    Ok(tokens)
}

/// Whether the tokens could be tokenized again from their bytes.
fn is_text(model: &ServedModel, ids: &[u32]) -> bool {
    ids.iter().all(|&id| !model.piece(id).is_empty()) && str::from_utf8(&model.bytes(ids)).is_ok()
}

/// The last tokens of a state's context, which its tensors have not read.
pub(super) fn pending(state: &Option<Arc<Loaded>>) -> &[u32] {
    state.as_ref().map_or(&[], |state| &state.context.pending)
}

pub(super) fn encode(model: &ServedModel, text: &[u8]) -> Result<Vec<u32>, Status> {
    tokenizer(model)?.encode(text).map_err(status_of)
}

pub(super) fn tokenizer(model: &ServedModel) -> Result<&Tokenizer, Status> {
    model.tokenizer.as_deref().ok_or_else(|| {
        let vocab = model.checkpoint.shape().vocab;
        Status::failed_precondition(format!(
            "no tokenizer is known for this model's vocabulary of {vocab}; send token ids, or load it with --tokenizer"
        ))
    })
}
