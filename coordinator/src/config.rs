use std::sync::Arc;
use std::time::Duration;

use skein_model::Shape;
use skein_monitor::Monitor;
use skein_proto::transport::Link;
use tokio::sync::watch;

use crate::control::Settings;
use crate::{Catalog, Keys, Model, ModelSpec, OpenedAdapter};

/// Opens a model, and may block while its files are downloaded. An error is for the operator.
pub type Opener = Arc<dyn Fn(&ModelSpec) -> Result<Model, String> + Send + Sync>;
/// The same for an adapter, on a model of that shape.
pub type AdapterOpener = fn(&ModelSpec, &Shape) -> Result<OpenedAdapter, String>;

pub struct Config {
    /// Those that the options name. There is one at least, and the first is the default.
    pub models: Vec<Model>,
    /// Each has one of those as its base.
    pub adapters: Vec<OpenedAdapter>,
    /// For those that are loaded later.
    pub opener: Opener,
    pub adapter_opener: AdapterOpener,
    /// It is empty at first. Workers in this process find their weights in it.
    pub catalog: Catalog,
    /// Without one, the coordinator is alone.
    pub pool: Option<Pool>,
    /// A folder or an S3 URL. Without it, states are kept in memory.
    pub state_store: Option<String>,
    /// Whether stored states keep their tokens, unless a save says not to.
    pub keeps_tokens: bool,
    /// The most prompt tokens in a step that other streams wait for.
    pub prefill_chunk: usize,
    /// How many workers there will ever be, if that is known. If they cannot run the models, the coordinator stops.
    pub fixed_pool: Option<usize>,
    pub limits: Limits,
    /// TLS, and the cluster token. Without a token, anyone may join.
    pub link: Link,
    pub keys: watch::Receiver<Keys>,
    /// Whether it serves this process alone. Its states are then those of a server that has no keys, and it neither
    /// hashes its weights before it starts nor looks for a list of models in the store.
    pub is_private: bool,
    /// The origins whose pages may call the HTTP routes. `*` is any.
    pub cors_origins: Vec<String>,
    pub monitor: Monitor,
}

/// A coordinator's place among others.
pub struct Pool {
    pub name: String,
    /// `HOST:PORT` at which the others reach it.
    pub address: String,
}

impl Config {
    pub(crate) fn settings(&self) -> Settings {
        let limits = &self.limits;
        Settings {
            fixed_pool: self.fixed_pool,
            prefill_chunk: self.prefill_chunk,
            max_queued_requests: limits.max_queued_requests,
            max_queued_tokens: limits.max_queued_tokens,
            reader_buffer_bytes: limits.reader_buffer_bytes,
            snapshot_interval: limits.snapshot_interval,
            snapshot_bytes: limits.snapshot_bytes,
            settle_time: limits.settle_time,
            eviction_timeout: limits.eviction_timeout,
            step_timeout: limits.step_timeout,
            pipeline_timeout: limits.pipeline_timeout,
            queue_timeout: limits.queue_timeout,
            reader_timeout: limits.reader_timeout,
            drain_timeout: limits.drain_timeout,
        }
    }

    /// What all coordinators of a pool must have alike, by the names of the options.
    pub(crate) fn shared_settings(&self) -> Vec<(&'static str, String)> {
        let limits = &self.limits;
        vec![
            ("max-queued-requests", limits.max_queued_requests.to_string()),
            ("max-queued-tokens", limits.max_queued_tokens.to_string()),
            ("reader-buffer-bytes", limits.reader_buffer_bytes.to_string()),
            ("state-quota-bytes", limits.state_quota_bytes.to_string()),
            ("response-quota-bytes", limits.response_quota_bytes.to_string()),
            ("forget-tokens", (!self.keeps_tokens).to_string()),
            ("api-key", if self.keys.borrow().clients.is_empty() { "unset" } else { "set" }.into()),
        ]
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
