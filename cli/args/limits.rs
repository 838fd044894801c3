use std::time::Duration;

use clap::Args;
use skein_coordinator::Limits;

use super::units::{count, seconds, size};

#[derive(Args)]
#[command(next_help_heading = "Limits")]
pub(crate) struct LimitArgs {
    /// The longest prompt
    #[arg(long, value_name = "N", default_value = "262144", value_parser = count, hide_short_help = true)]
    max_prompt_tokens: usize,

    /// The most messages in a chat
    #[arg(long, value_name = "N", default_value = "4096", value_parser = count, hide_short_help = true)]
    max_messages: usize,

    /// The length of a reply whose request names none
    #[arg(long, value_name = "N", default_value = "1024", value_parser = count, hide_short_help = true)]
    default_output_tokens: usize,

    /// The longest reply that may be asked for
    #[arg(long, value_name = "N", default_value = "65536", value_parser = count, hide_short_help = true)]
    max_output_tokens: usize,

    /// The largest request message
    #[arg(long, value_name = "SIZE", default_value = "4MiB", value_parser = size, hide_short_help = true)]
    max_request_bytes: usize,

    /// The most stop strings in a request, and the most stop tokens
    #[arg(long, value_name = "N", default_value = "16", value_parser = count, hide_short_help = true)]
    max_stops: usize,

    /// The longest stop string
    #[arg(long, value_name = "SIZE", default_value = "256", value_parser = size, hide_short_help = true)]
    max_stop_bytes: usize,

    /// The most requests that may wait for a slot
    #[arg(long, value_name = "N", default_value = "4096", value_parser = count, hide_short_help = true)]
    max_queued_requests: usize,

    /// The most prompt tokens that may wait for a slot
    #[arg(long, value_name = "N", default_value = "16777216", value_parser = count, hide_short_help = true)]
    max_queued_tokens: usize,

    /// How much is kept for a client that reads slowly, before its stream is paused
    #[arg(long, value_name = "SIZE", default_value = "256KiB", value_parser = size, hide_short_help = true)]
    reader_buffer_bytes: usize,

    /// How long a stream may stay paused before it is cancelled
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds, hide_short_help = true)]
    reader_timeout: Duration,

    /// How often workers are pinged
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = seconds, hide_short_help = true)]
    heartbeat: Duration,

    /// How long a worker may leave a ping unanswered
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = seconds, hide_short_help = true)]
    eviction_timeout: Duration,

    /// How long a pipeline may make no progress with a step, unless ten times the measured time of such a step is longer
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds, hide_short_help = true)]
    step_timeout: Duration,

    /// How long a request waits while there is no pipeline
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = seconds, hide_short_help = true)]
    pipeline_timeout: Duration,

    /// How long a request waits while no slot comes free for its key
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = seconds, hide_short_help = true)]
    queue_timeout: Duration,

    /// How long a worker's drain may take, and a coordinator's last requests after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value = "90", value_parser = seconds, hide_short_help = true)]
    drain_timeout: Duration,

    /// How long workers that join a serving pool are gathered before they are planned
    #[arg(long, value_name = "SECONDS", default_value = "3", value_parser = seconds, hide_short_help = true)]
    settle_time: Duration,

    /// The tokens between a long sequence's snapshots, from which it goes on after a failover
    #[arg(long, value_name = "N", default_value = "8192", value_parser = count, hide_short_help = true)]
    snapshot_interval: usize,

    /// The coordinator's memory for snapshots
    #[arg(long, value_name = "SIZE", default_value = "2GiB", value_parser = size, hide_short_help = true)]
    snapshot_bytes: usize,

    /// The largest `n`, and the most continuations in a ranking
    #[arg(long, value_name = "N", default_value = "64", value_parser = count, hide_short_help = true)]
    max_replies: usize,

    /// The most top log-probabilities of a token, up to 20
    #[arg(long, value_name = "N", default_value = "20", value_parser = count, hide_short_help = true)]
    max_top_logprobs: usize,

    /// The most logit biases in a request, up to 4096
    #[arg(long, value_name = "N", default_value = "1024", value_parser = count, hide_short_help = true)]
    max_biases: usize,

    /// The most inputs to embed, or prompts to complete, in a request
    #[arg(long, value_name = "N", default_value = "2048", value_parser = count, hide_short_help = true)]
    max_inputs: usize,

    /// The largest constraint, and the most of a chat's tool schemas that are enforced
    #[arg(long, value_name = "SIZE", default_value = "1MiB", value_parser = size, hide_short_help = true)]
    max_schema_bytes: usize,

    /// The deepest JSON schema
    #[arg(long, value_name = "N", default_value = "32", value_parser = count, hide_short_help = true)]
    max_schema_depth: usize,

    /// The most objects and booleans in a JSON schema
    #[arg(long, value_name = "N", default_value = "1024", value_parser = count, hide_short_help = true)]
    max_schema_parts: usize,

    /// The most tokens and log-probabilities that a request's replies could hold
    #[arg(long, value_name = "N", default_value = "4194304", value_parser = count, hide_short_help = true)]
    max_response_tokens: usize,

    /// The coordinator's memory for replies that are not streamed
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = size, hide_short_help = true)]
    reply_memory_bytes: usize,

    /// The most that one key's stored states may take
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = size, hide_short_help = true)]
    state_quota_bytes: usize,

    /// The coordinator's memory for states that requests start from or save
    #[arg(long, value_name = "SIZE", default_value = "2GiB", value_parser = size, hide_short_help = true)]
    state_memory_bytes: usize,

    /// How long a stored response is kept
    #[arg(long, value_name = "SECONDS", default_value = "2592000", value_parser = seconds, hide_short_help = true)]
    response_ttl: Duration,

    /// The most that one key's stored responses may take, before its oldest are deleted
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = size, hide_short_help = true)]
    response_quota_bytes: usize,

    /// How long a call to the state store may take
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds, hide_short_help = true)]
    store_timeout: Duration,
}

impl LimitArgs {
    pub(super) fn limits(&self) -> Limits {
        Limits {
            max_prompt_tokens: self.max_prompt_tokens,
            max_messages: self.max_messages,
            default_output_tokens: self.default_output_tokens,
            max_output_tokens: self.max_output_tokens,
            max_request_bytes: self.max_request_bytes,
            max_stops: self.max_stops,
            max_stop_bytes: self.max_stop_bytes,
            max_queued_requests: self.max_queued_requests,
            max_queued_tokens: self.max_queued_tokens,
            reader_buffer_bytes: self.reader_buffer_bytes,
            reader_timeout: self.reader_timeout,
            heartbeat: self.heartbeat,
            eviction_timeout: self.eviction_timeout,
            step_timeout: self.step_timeout,
            pipeline_timeout: self.pipeline_timeout,
            queue_timeout: self.queue_timeout,
            drain_timeout: self.drain_timeout,
            settle_time: self.settle_time,
            snapshot_interval: self.snapshot_interval,
            snapshot_bytes: self.snapshot_bytes,
            max_replies: self.max_replies,
            max_top_logprobs: self.max_top_logprobs,
            max_biases: self.max_biases,
            max_inputs: self.max_inputs,
            max_schema_bytes: self.max_schema_bytes,
            max_schema_depth: self.max_schema_depth,
            max_schema_parts: self.max_schema_parts,
            max_response_tokens: self.max_response_tokens,
            reply_memory_bytes: self.reply_memory_bytes,
            state_quota_bytes: self.state_quota_bytes,
            state_memory_bytes: self.state_memory_bytes,
            response_ttl: self.response_ttl,
            response_quota_bytes: self.response_quota_bytes,
            store_timeout: self.store_timeout,
        }
    }
}
