//! What the state machine knows, as operators are shown it.

use std::ops::Range;

use crate::planner::{self, Offer};
use crate::pool::{Duty, Model, Pipeline};
use crate::{Control, Member, ModelId, ModelSettings, WorkerId};

pub struct Status {
    pub workers: Vec<WorkerStatus>,
    pub pipelines: Vec<PipelineStatus>,
    pub models: Vec<ModelStatus>,
    /// The share of the pipelines' weights that has been loaded.
    pub loaded: f32,
    pub totals: Totals,
}

/// Of a model, or of an adapter.
pub struct ModelStatus {
    pub id: ModelId,
    pub name: String,
    /// Why no pipeline serves it, if none does.
    pub trouble: Option<String>,
    /// Sequences that hold a slot, and sequences that wait for one.
    pub running: usize,
    pub waiting: usize,
}

pub struct WorkerStatus {
    pub member: Member,
    /// Both are those of the first model that it has layers of, or else could have.
    pub layers: Option<Range<usize>>,
    pub layer_seconds: f64,
    pub is_draining: bool,
}

pub struct PipelineStatus {
    pub model: String,
    pub stages: Vec<StageStatus>,
    /// How many sequences it runs at once.
    pub slots: usize,
    /// `planned`, `loading`, `serving` or `retiring`.
    pub state: &'static str,
    /// Why it has this shape.
    pub reason: String,
}

pub struct StageStatus {
    pub worker: String,
    pub layers: Range<usize>,
    pub bytes: u64,
    /// The share of a token's time that it is expected to take.
    pub time_share: f32,
    pub busy: f32,
}

/// Counts since the coordinator started. Nothing is decided by them.
#[derive(Debug, Clone, Copy, Default)]
pub struct Totals {
    pub plans: u64,
    pub failovers: u64,
    pub moved_states: u64,
    pub restored_snapshots: u64,
    pub replayed_tokens: u64,
}

impl Control {
    pub fn status(&self) -> Status {
        let pool = &self.serving.pool;
        let mut workers = Vec::new();
        for (id, member) in pool.members().iter() {
            let held = pool.pipelines().find_map(|pipeline| Some((pipeline.model(), pipeline.layers_of(id)?)));
            let mut models = held.iter().map(|(model, _)| *model).chain(pool.models().map(|(model, _)| model));
            workers.push(WorkerStatus {
                member: member.clone(),
                layer_seconds: models.find_map(|model| member.offer(id, model)).map_or(0., |offer| offer.layer_seconds),
                layers: held.map(|(_, layers)| layers),
                is_draining: pool.members().is_draining(id),
            });
        }
        let loads: Vec<f32> = pool.pipelines().flat_map(Pipeline::loaded_shares).collect();
        Status {
            workers,
            pipelines: pool.pipelines().filter_map(|pipeline| self.pipeline_status(pipeline)).collect(),
            models: pool.models().flat_map(|(id, model)| self.model_status(id, model)).collect(),
            loaded: loads.iter().fold(0., |sum, share| sum + share) / loads.len().max(1) as f32,
            totals: self.out.totals,
        }
    }

    /// How the members would be placed if none had loaded anything.
    pub fn dry_run(&self) -> Result<Vec<PipelineStatus>, String> {
        let members = self.serving.pool.members();
        let mut models = Vec::new();
        for (id, model) in self.serving.pool.models() {
            let staying = members.iter().filter(|(worker, _)| !members.is_draining(*worker));
            let offers = staying.filter_map(|(worker, member)| Some(Offer { held: None, ..member.offer(worker, id)? }));
            models.push((model.settings.clone(), offers.map(|offer| model.with_adapters(offer)).collect()));
        }
        describe(models, |id| members.name(id).to_owned())
    }

    /// The model, and then its adapters. Each sequence counts for one of them.
    fn model_status(&self, id: ModelId, model: &Model) -> Vec<ModelStatus> {
        let Some(scheduler) = self.serving.schedulers.get(id) else { return Vec::new() };
        let loads = scheduler.loads();
        let status = |adapter: Option<ModelId>, name: &String| {
            let load = loads.get(&adapter).copied().unwrap_or_default();
            ModelStatus {
                id: adapter.unwrap_or(id),
                name: name.clone(),
                trouble: (!scheduler.is_open()).then(|| self.serving.pool.detail_of(id).to_owned()),
                running: load.running,
                waiting: load.waiting,
            }
        };
        let adapters = model.adapters.iter().map(|(&id, adapter)| status(Some(id), &adapter.name));
        [status(None, &model.settings.name)].into_iter().chain(adapters).collect()
    }

    fn pipeline_status(&self, pipeline: &Pipeline) -> Option<PipelineStatus> {
        let pool = &self.serving.pool;
        let model = pool.model(pipeline.model())?;
        let offers = pool.members().iter().filter_map(|(worker, member)| member.offer(worker, pipeline.model()));
        let offers: Vec<_> = offers.map(|offer| model.with_adapters(offer)).collect();
        let name = |id| pool.members().name(id).to_owned();
        let settings = &model.settings;
        let mut status = explain(&offers, pipeline.stages(), pipeline.capacity().slots, settings, name);
        for (stage, progress) in status.stages.iter_mut().zip(pipeline.progress()) {
            stage.busy = progress.busy;
        }
        status.state = match pool.duty(pipeline) {
            _ if !pipeline.is_ready() => "loading",
            Duty::Serve => "serving",
            Duty::WindDown | Duty::Vacate => "retiring",
        };
        Some(status)
    }
}

/// All the pipelines that the workers make, given what each offers to each model. The models take turns.
pub fn describe(
    mut models: Vec<(ModelSettings, Vec<Offer>)>,
    name: impl Fn(WorkerId) -> String,
) -> Result<Vec<PipelineStatus>, String> {
    let mut pipelines = Vec::new();
    loop {
        let before = pipelines.len();
        for index in 0..models.len() {
            let (settings, offers) = &models[index];
            let placement = match planner::plan(offers, settings) {
                Ok(placement) => placement,
                Err(_) if before > 0 => continue,
                Err(reason) if models.len() > 1 => return Err(format!("model {}: {reason}", settings.name)),
                Err(reason) => return Err(reason.to_string()),
            };
            let pipeline = explain(offers, &placement.stages, placement.slots, settings, &name);
            for ((worker, _), stage) in placement.stages.iter().zip(&pipeline.stages) {
                models[index].1.retain(|offer| offer.worker != *worker);
                let others = models.iter_mut().flat_map(|(_, offers)| offers);
                others.filter(|offer| offer.worker == *worker).for_each(|offer| offer.memory -= stage.bytes);
            }
            pipelines.push(pipeline);
        }
        if pipelines.len() == before {
            return Ok(pipelines);
        }
    }
}

fn explain(
    offers: &[Offer],
    stages: &[(WorkerId, Range<usize>)],
    slots: usize,
    settings: &ModelSettings,
    name: impl Fn(WorkerId) -> String,
) -> PipelineStatus {
    let times = planner::stage_seconds(offers, stages, settings.layers);
    let total: f64 = times.iter().sum();
    let bytes = planner::stage_bytes(offers, stages, settings.layers, slots);
    let stage = |index: usize| StageStatus {
        worker: name(stages[index].0),
        layers: stages[index].1.clone(),
        bytes: bytes[index],
        time_share: (times[index] / total) as f32,
        busy: 0.,
    };
    let mut reason = match (stages.len(), settings.stages) {
        (1, _) => "one worker holds the whole model".to_owned(),
        (count, Some(_)) => format!("{count} stages, as --stages asks, balanced by speed within memory"),
        (count, None) => {
            format!("{count} stages, since fewer would not fit or would move weights, balanced by speed within memory")
        }
    };
    let running = settings.running(slots);
    let wanted = settings.running(settings.slots);
    if running < wanted {
        reason += &format!("; memory allows {running} of the {wanted} slots wanted");
    }
    let stages = (0..stages.len()).map(stage).collect();
    PipelineStatus { model: settings.name.clone(), stages, slots: running, state: "planned", reason }
}
