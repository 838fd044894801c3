use std::time::Duration;

use skein_model::sampling::Sampling;
use skein_model::{Checkpoint, DType, Quant, Tokenizer, Weights};
use skein_monitor::Monitor;
use skein_proto::security::Secret;
use skein_proto::transport::Link;

use crate::Error;
use crate::control::Settings;

pub struct Config {
    pub model: Checkpoint,
    /// What workers know the model's weights by. Without it, that is their hash, which takes reading them all.
    pub fingerprint: Option<[u8; 32]>,
    /// The model as it was given, which requests may use for its name too.
    pub model_source: String,
    /// Without one, only token ids are served.
    pub tokenizer: Option<Tokenizer>,
    /// How many workers share the model. Without it, the fewest that can hold it do.
    pub stages: Option<usize>,
    /// How many sequences to run at once, if the workers' memory allows.
    pub slots: usize,
    /// How many more slots to keep for the prefix cache. With none, there is no cache.
    pub cache_slots: usize,
    /// A folder or an S3 URL. Without it, states are kept in memory.
    pub state_store: Option<String>,
    /// The most prompt tokens in a step that other streams wait for.
    pub prefill_chunk: usize,
    /// How WKV state is stored. Without it, each back end chooses.
    pub state_dtype: Option<DType>,
    /// How workers quantise the large matrices.
    pub quant: Option<Quant>,
    /// How many workers there will ever be, if that is known. If they cannot run the model, the coordinator stops.
    pub fixed_pool: Option<usize>,
    pub limits: Limits,
    /// TLS, and the cluster token. Without a token, anyone may join.
    pub link: Link,
    /// Each is an owner with a fair share. Without any, anyone may call.
    pub api_keys: Vec<Secret>,
    /// Without one, operations are open only on a server that has no other credential.
    pub admin_key: Option<Secret>,
    /// Whether the keys were made for this process alone. Its states are then those of a server that has no keys.
    pub is_private: bool,
    /// The origins whose pages may call the HTTP routes. `*` is any.
    pub cors_origins: Vec<String>,
    pub monitor: Monitor,
}

impl Config {
    pub fn validate(&self) -> Result<(), Error> {
        let layers = self.model.shape().layers;
        match self.stages {
            Some(stages) if stages > layers => Err(Error::TooManyStages { stages, layers }),
            _ => Ok(()),
        }
    }

    pub(crate) fn settings(&self) -> Settings {
        let shape = self.model.shape();
        let limits = &self.limits;
        let cache_slots = self.cache_slots.min(usize::from(u16::MAX).saturating_sub(self.slots));
        Settings {
            layers: shape.layers,
            width: shape.width,
            vocab: shape.vocab,
            stages: self.stages,
            slots: self.slots + cache_slots,
            cache_slots,
            fixed_pool: self.fixed_pool,
            prefill_chunk: self.prefill_chunk,
            owners: self.api_keys.len().max(1),
            max_queued_requests: limits.max_queued_requests,
            max_queued_tokens: limits.max_queued_tokens,
            reader_buffer_bytes: limits.reader_buffer_bytes,
            snapshot_interval: limits.snapshot_interval,
            max_snapshots: limits.snapshot_bytes / shape.state_bytes(),
            settle_time: limits.settle_time,
            step_timeout: limits.step_timeout,
            pipeline_timeout: limits.pipeline_timeout,
            queue_timeout: limits.queue_timeout,
            reader_timeout: limits.reader_timeout,
            drain_timeout: limits.drain_timeout,
        }
    }

    /// The keys that open the client API, by owner. Without a list, it is open to all.
    pub(crate) fn client_keys(&self) -> Option<Vec<Secret>> {
        (!self.api_keys.is_empty()).then(|| self.api_keys.iter().chain(&self.admin_key).cloned().collect())
    }

    /// A token's text. Without a tokenizer, none has any.
    pub(crate) fn piece(&self, id: u32) -> &[u8] {
        self.tokenizer.as_ref().map_or(&[], |tokenizer| tokenizer.piece(id))
    }

    pub(crate) fn bytes(&self, ids: &[u32]) -> Vec<u8> {
        ids.iter().flat_map(|&id| self.piece(id)).copied().collect()
    }

    /// A byte-level model must repeat its tokens, so the built-in one has no penalties.
    pub(crate) fn default_sampling(&self) -> Sampling {
        if self.model.is_built_in() { Sampling::PRESET.without_penalties() } else { Sampling::PRESET }
    }
}

/// Each field is the command-line setting of the same name, where it is documented.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub max_prompt_tokens: usize,
    pub max_messages: usize,
    pub default_output_tokens: usize,
    pub max_output_tokens: usize,
    pub max_request_bytes: usize,
    pub max_stops: usize,
    pub max_stop_bytes: usize,
    pub max_queued_requests: usize,
    pub max_queued_tokens: usize,
    pub reader_buffer_bytes: usize,
    pub reader_timeout: Duration,
    pub heartbeat: Duration,
    pub eviction_timeout: Duration,
    pub step_timeout: Duration,
    pub pipeline_timeout: Duration,
    pub queue_timeout: Duration,
    pub drain_timeout: Duration,
    pub settle_time: Duration,
    pub snapshot_interval: usize,
    pub snapshot_bytes: usize,
    pub max_replies: usize,
    pub max_top_logprobs: usize,
    pub max_biases: usize,
    pub max_inputs: usize,
    pub max_schema_bytes: usize,
    pub max_schema_depth: usize,
    pub max_schema_parts: usize,
    pub max_response_tokens: usize,
    pub reply_memory_bytes: usize,
    pub state_quota_bytes: usize,
    pub state_memory_bytes: usize,
    pub response_ttl: Duration,
    pub response_quota_bytes: usize,
    pub store_timeout: Duration,
}
