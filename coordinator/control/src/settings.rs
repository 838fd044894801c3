//! What the control plane is told of itself, and of each model.

use std::time::Duration;

use skein_model::AdapterSize;
use skein_model::engine::Logprobs;

use crate::{ModelId, SamplingParams, Task, Update};

/// A field with no comment is the command-line setting of the same name, where it is documented.
#[derive(Debug, Clone)]
pub struct Settings {
    /// How many workers there will ever be, if that is known.
    pub fixed_pool: Option<usize>,
    pub prefill_chunk: usize,
    pub max_queued_requests: usize,
    pub max_queued_tokens: usize,
    pub reader_buffer_bytes: usize,
    pub snapshot_interval: usize,
    pub snapshot_bytes: usize,
    pub settle_time: Duration,
    pub eviction_timeout: Duration,
    pub step_timeout: Duration,
    pub pipeline_timeout: Duration,
    pub queue_timeout: Duration,
    pub reader_timeout: Duration,
    pub drain_timeout: Duration,
}

impl Settings {
    /// How many updates a reader may leave unread before its sequence is paused.
    pub fn reader_window(&self, task: &Task) -> usize {
        let mut bytes = size_of::<Update>();
        if let Task::Generate(SamplingParams { top_logprobs: Some(top), .. }) = task {
            bytes += size_of::<Logprobs>() + top * size_of::<(u32, f32)>();
        }
        (self.reader_buffer_bytes / bytes).max(2)
    }
}

#[derive(Debug, Clone)]
pub struct ModelSettings {
    /// For the log and the status. While a model is being replaced, two have the same.
    pub name: String,
    pub layers: usize,
    pub width: usize,
    pub vocab: usize,
    /// The size of one sequence's state.
    pub state_bytes: usize,
    /// Without it, the fewest that can hold the model.
    pub stages: Option<usize>,
    /// The slots that a pipeline should have, with those of the prefix cache.
    pub slots: usize,
    pub cache_slots: usize,
    /// An adapter runs in the pipelines of its base, whose other settings it has.
    pub adapter: Option<AdapterSettings>,
}

#[derive(Debug, Clone, Copy)]
pub struct AdapterSettings {
    pub base: ModelId,
    pub size: AdapterSize,
}

impl ModelSettings {
    /// How many sequences run at once in that many slots. If memory is short, the cache gives up its share.
    pub(crate) fn running(&self, slots: usize) -> usize {
        slots - slots * self.cache_slots / self.slots
    }
}
