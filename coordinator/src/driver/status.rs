//! The control plane's status as a message of `skein.v1`, with the newest lines that it has logged.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Instant, SystemTime};

use skein_proto::v1::{GetStatusResponse, LayerRange, ModelStatus, Pipeline, PoolEvent, Stage, Totals, Worker};

use crate::Catalog;
use crate::control::status::{PipelineStatus, StageStatus, Status, WorkerStatus};
use crate::control::{Control, Health};
use crate::errors::stopping;
use crate::models::Phase;
use crate::telemetry::Metrics;

const MAX_EVENTS: usize = 100;
const MAX_CHARACTERS: usize = 500;

/// It keeps the pool's events whatever the level of the log.
#[derive(Default)]
pub(super) struct Journal(VecDeque<PoolEvent>);

impl Journal {
    pub(super) fn log(&mut self, text: &str, is_warning: bool) {
        if is_warning {
            tracing::warn!("{text}");
        } else {
            tracing::info!("{text}");
        }
        if self.0.len() == MAX_EVENTS {
            self.0.pop_front();
        }
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        self.0.push_back(PoolEvent { time, text: text.chars().take(MAX_CHARACTERS).collect(), is_warning });
    }
}

pub(super) fn message(
    control: &Control,
    catalog: &Catalog,
    journal: &Journal,
    metrics: &Metrics,
    followers_tokens: u64,
) -> GetStatusResponse {
    let status = control.status();
    let health = control.health(Instant::now());
    GetStatusResponse {
        ready: health == Health::Serving,
        detail: match health {
            Health::Serving => String::new(),
            Health::Stopping | Health::Closing | Health::Stopped => stopping().message().to_owned(),
            Health::NoPipeline | Health::Hopeless => control.detail(),
        },
        models: models(&status, catalog),
        workers: status.workers.into_iter().map(worker_message).collect(),
        slots: status.pipelines.iter().map(|pipeline| pipeline.slots as u32).sum(),
        running: status.models.iter().map(|model| model.running as u32).sum(),
        waiting: status.models.iter().map(|model| model.waiting as u32).sum(),
        loaded: status.loaded,
        pipelines: status.pipelines.into_iter().map(pipeline_message).collect(),
        totals: Some(Totals {
            plans: status.totals.plans,
            failovers: status.totals.failovers,
            moved_states: status.totals.moved_states,
            restored_snapshots: status.totals.restored_snapshots,
            replayed_tokens: status.totals.replayed_tokens,
            generated_tokens: metrics.generated_tokens.get() + followers_tokens,
            weight_bytes: metrics.weight_bytes.get(),
        }),
        events: journal.0.iter().cloned().collect(),
        ..GetStatusResponse::default()
    }
}

fn models(status: &Status, catalog: &Catalog) -> Vec<ModelStatus> {
    let mut models = Vec::new();
    for (model, phase) in catalog.all() {
        let known = status.models.iter().find(|known| known.id == model.id);
        let trouble = known.and_then(|known| known.trouble.clone());
        let state = match phase {
            Phase::Serving if trouble.is_none() => "serving",
            Phase::Serving => "waiting",
            Phase::Paused | Phase::Retiring => "retiring",
            Phase::Loading | Phase::Missing | Phase::Unspecified => "loading",
        };
        models.push(ModelStatus {
            name: model.name().to_owned(),
            fingerprint: model.fingerprint.clone(),
            base: model.spec.base.clone().unwrap_or_default(),
            state: state.into(),
            detail: trouble.unwrap_or_default(),
            running: known.map_or(0, |known| known.running as u32),
            waiting: known.map_or(0, |known| known.waiting as u32),
        });
    }
    for name in catalog.missing().into_keys() {
        let detail = "it cannot be opened; the coordinator's log has the cause".into();
        models.push(ModelStatus { name, state: "waiting".into(), detail, ..ModelStatus::default() });
    }
    models
}

pub(crate) fn pipeline_message(PipelineStatus { model, stages, slots, state, reason }: PipelineStatus) -> Pipeline {
    let stage = |StageStatus { worker, layers, bytes, time_share, busy }| Stage {
        worker_id: worker,
        layers: Some(layer_range(layers)),
        bytes,
        time_share,
        busy,
    };
    Pipeline {
        stages: stages.into_iter().map(stage).collect(),
        slots: slots as u32,
        state: state.into(),
        reason,
        model,
    }
}

fn worker_message(WorkerStatus { member, layers, layer_seconds, is_draining }: WorkerStatus) -> Worker {
    Worker {
        id: member.name,
        address: member.address,
        backend: member.backend,
        device: member.device,
        memory_bytes: member.memory,
        layers: layers.map(layer_range),
        draining: is_draining,
        layer_seconds: layer_seconds as f32,
    }
}

fn layer_range(layers: Range<usize>) -> LayerRange {
    LayerRange { first: layers.start as u32, end: layers.end as u32 }
}
