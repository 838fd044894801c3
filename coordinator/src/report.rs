//! The pool's status and its states as JSON, for HTTP and the command line alike.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use skein_proto::v1::{
    Coordinator, GetStatusResponse, LayerRange, ModelStatus, Pipeline, PoolEvent, Stage, State, Worker,
};

/// Below this, a pipeline counts as idle, and what its stages measure is noise.
const IDLE: f32 = 0.05;

pub fn status(status: &GetStatusResponse) -> Value {
    let GetStatusResponse { ready, detail, workers, slots, running, waiting, loaded, totals, events, .. } = status;
    let totals = totals.unwrap_or_default();
    let event = |PoolEvent { time, text, is_warning }: &PoolEvent| json!({ "time": time, "text": text, "is_warning": is_warning });
    json!({
        "model": default_model(status), "ready": ready, "detail": detail, "loaded": loaded,
        "slots": slots, "running": running, "waiting": waiting,
        "workers": workers.iter().map(worker).collect::<Value>(),
        "pipelines": pipelines(&status.pipelines),
        "totals": {
            "plans": totals.plans, "failovers": totals.failovers, "moved_states": totals.moved_states,
            "restored_snapshots": totals.restored_snapshots, "replayed_tokens": totals.replayed_tokens,
            "weight_bytes": totals.weight_bytes, "generated_tokens": totals.generated_tokens,
        },
        "events": events.iter().map(event).collect::<Value>(),
        "models": status.models.iter().map(model).collect::<Value>(),
        "coordinators": status.coordinators.iter().map(coordinator).collect::<Value>(),
        "epoch": status.epoch,
    })
}

pub fn default_model(status: &GetStatusResponse) -> &str {
    status.models.first().map_or("", |model| &model.name)
}

pub fn state(
    State { id, tokens, bytes, created, expires, model, parent, metadata, has_tokens, published }: &State,
) -> Value {
    json!({
        "id": id, "tokens": tokens, "bytes": bytes, "created": created, "expires": expires, "model": model,
        "parent": Some(parent).filter(|parent| !parent.is_empty()), "metadata": BTreeMap::from_iter(metadata),
        "has_tokens": has_tokens, "published": published,
    })
}

pub fn pipelines(pipelines: &[Pipeline]) -> Value {
    let pipeline = |Pipeline { stages, slots, state, reason, model }: &Pipeline| {
        let slowest = bottleneck(stages);
        let idle = is_idle(stages);
        let stages = stages.iter().enumerate().map(|(index, Stage { worker_id, layers, bytes, time_share, busy })| {
            json!({
                "worker": worker_id, "layers": range(*layers), "bytes": bytes, "time_share": time_share, "busy": busy,
                "bottleneck": slowest == Some(index),
            })
        });
        json!({ "stages": stages.collect::<Value>(), "slots": slots, "state": state, "reason": reason, "idle": idle, "model": model })
    };
    pipelines.iter().map(pipeline).collect()
}

/// Of several stages, the busiest, or in an idle pipeline the one that is expected to be.
pub fn bottleneck(stages: &[Stage]) -> Option<usize> {
    let is_idle = is_idle(stages);
    let load = |index: &usize| if is_idle { stages[*index].time_share } else { stages[*index].busy };
    (0..stages.len()).max_by(|a, b| load(a).total_cmp(&load(b))).filter(|_| stages.len() > 1)
}

pub fn is_idle(stages: &[Stage]) -> bool {
    stages.iter().all(|stage| stage.busy < IDLE)
}

fn model(ModelStatus { name, fingerprint, state, detail, running, waiting, base }: &ModelStatus) -> Value {
    json!({
        "name": name, "fingerprint": fingerprint, "state": state, "detail": detail, "running": running,
        "waiting": waiting, "base": base,
    })
}

fn coordinator(Coordinator { address, leads }: &Coordinator) -> Value {
    json!({ "address": address, "leads": leads })
}

fn worker(worker: &Worker) -> Value {
    json!({
        "id": worker.id, "address": worker.address, "backend": worker.backend, "device": worker.device,
        "draining": worker.draining, "layer_seconds": worker.layer_seconds,
        "memory_bytes": worker.memory_bytes, "layers": range(worker.layers),
    })
}

fn range(layers: Option<LayerRange>) -> Option<[u32; 2]> {
    layers.map(|layers| [layers.first, layers.end])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bottleneck_is_measured_under_load_and_expected_otherwise() {
        let of = |stages: &[(f32, f32)]| {
            let stage = |&(time_share, busy)| Stage { time_share, busy, ..Stage::default() };
            bottleneck(&stages.iter().map(stage).collect::<Vec<_>>())
        };
        assert_eq!(of(&[(0.5, 0.4), (0.2, 0.9), (0.3, 0.3)]), Some(1));
        assert_eq!(of(&[(0.5, 0.), (0.2, 0.01), (0.3, 0.)]), Some(0));
        assert_eq!(of(&[(1., 0.9)]), None);
    }
}
