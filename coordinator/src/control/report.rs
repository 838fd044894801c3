//! What the state machine knows, put into the words and messages that operators read.

use std::ops::Range;

use skein_proto::security::Owner;
use skein_proto::v1::{GetStatusResponse, LayerRange, Pipeline, Stage, Worker};

use super::planner::{self, NoPlacement, Offer};
use super::{Control, Duty, PipelineId, SequenceId, Settings, WorkerId};

impl Control {
    pub(crate) fn is_ready(&self) -> bool {
        self.scheduler.is_open()
    }

    /// Why no pipeline is serving.
    pub(crate) fn detail(&self) -> &str {
        if self.pool.pipelines.values().all(|pipeline| pipeline.is_ready()) {
            &self.pool.detail
        } else {
            "loading the model"
        }
    }

    /// Whether a fixed pool has shown that it cannot run the model.
    pub(crate) fn is_hopeless(&self) -> bool {
        self.pool.is_hopeless
    }

    /// How many of an owner's sequences wait for a slot, and how many tokens they hold.
    pub(crate) fn waiting(&self, owner: Owner) -> (usize, usize) {
        self.scheduler.waiting(owner)
    }

    /// The sequences that have a row in a step in flight.
    pub(crate) fn sequences_in(&self, pipeline: PipelineId, step: u64) -> impl Iterator<Item = SequenceId> {
        self.scheduler.owners(pipeline, step)
    }

    pub(crate) fn find_worker(&self, name_or_address: &str) -> Option<WorkerId> {
        let mut members = self.pool.members.iter().rev();
        members
            .find(|(_, known)| [&known.member.name, &known.member.address].contains(&&name_or_address.to_owned()))
            .map(|(&id, _)| id)
    }

    pub(crate) fn status(&self) -> GetStatusResponse {
        let pool = &self.pool;
        let offers: Vec<_> =
            pool.members.iter().map(|(&worker, known)| Offer { worker, ..known.member.offer.clone() }).collect();
        let pipeline = |pipeline: &super::pool::Pipeline| {
            let mut message =
                explain(&offers, &pipeline.stages, pipeline.capacity.slots, &self.settings, |id| self.name(id));
            message.stages.iter_mut().zip(&pipeline.progress).for_each(|(stage, progress)| stage.busy = progress.busy);
            let duty = pipeline.is_ready().then(|| pool.duty(pipeline));
            let state = duty.map_or("loading", |duty| if duty == Duty::Serve { "serving" } else { "retiring" });
            Pipeline { state: state.into(), ..message }
        };
        let worker = |(&id, known): (&WorkerId, &super::pool::Standing)| Worker {
            id: known.member.name.clone(),
            address: known.member.address.clone(),
            backend: known.member.backend.clone(),
            device: known.member.offer.device.clone(),
            memory_bytes: known.member.offer.memory,
            layers: pool
                .pipeline_of(id)
                .map(|(pipeline, stage)| layer_range(&pool.pipelines[&pipeline].stages[stage].1)),
            draining: known.draining_since.is_some(),
            layer_seconds: known.member.offer.layer_seconds as f32,
        };
        let loads: Vec<f32> =
            pool.pipelines.values().flat_map(|pipeline| &pipeline.progress).map(|stage| stage.loaded).collect();
        let (running, waiting) = self.scheduler.load();
        GetStatusResponse {
            ready: self.is_ready(),
            detail: if self.is_ready() { String::new() } else { self.detail().to_owned() },
            workers: pool.members.iter().map(worker).collect(),
            slots: pool.pipelines.values().map(|pipeline| self.settings.running(pipeline.capacity.slots) as u32).sum(),
            running: running as u32,
            waiting: waiting as u32,
            loaded: loads.iter().fold(0., |sum, share| sum + share) / loads.len().max(1) as f32,
            pipelines: pool.pipelines.values().map(pipeline).collect(),
            totals: Some(self.out.totals),
            events: Vec::new(),
        }
    }

    /// How the members would be placed if none had loaded anything.
    pub(crate) fn dry_run(&self) -> Result<Vec<Pipeline>, NoPlacement> {
        let offers = self.pool.offers(|_| true).into_iter().map(|offer| Offer { held: None, blame: 0, ..offer });
        describe(offers.collect(), &self.settings, |id| self.name(id))
    }

    fn name(&self, worker: WorkerId) -> String {
        self.pool.members[&worker].member.name.clone()
    }
}

/// All the pipelines that these workers make.
pub(crate) fn describe(
    mut offers: Vec<Offer>,
    settings: &Settings,
    name: impl Fn(WorkerId) -> String,
) -> Result<Vec<Pipeline>, NoPlacement> {
    let mut pipelines = Vec::new();
    loop {
        match planner::plan(&offers, settings) {
            Ok(placement) => {
                pipelines.push(explain(&offers, &placement.stages, placement.slots, settings, &name));
                offers.retain(|offer| placement.stages.iter().all(|(worker, _)| *worker != offer.worker));
            }
            Err(reason) if pipelines.is_empty() => return Err(reason),
            Err(_) => return Ok(pipelines),
        }
    }
}

fn explain(
    offers: &[Offer],
    stages: &[(WorkerId, Range<usize>)],
    slots: usize,
    settings: &Settings,
    name: impl Fn(WorkerId) -> String,
) -> Pipeline {
    let times = planner::stage_seconds(offers, stages, settings.layers);
    let stage = |((worker, layers), time): (&(WorkerId, Range<usize>), &f64)| Stage {
        worker_id: name(*worker),
        layers: Some(layer_range(layers)),
        bytes: (offers.iter().find(|offer| offer.worker == *worker))
            .map_or(0, |offer| offer.footprint.stage(layers.clone(), settings.layers, slots)),
        time_share: (time / times.iter().sum::<f64>()) as f32,
        busy: 0.,
    };
    let mut reason = match (stages.len(), settings.stages) {
        (1, _) => "one worker holds the whole model".to_owned(),
        (count, Some(_)) => format!("{count} stages, as --stages asks, balanced by speed within memory"),
        (count, None) => {
            format!("{count} stages, since fewer would not fit or would move weights, balanced by speed within memory")
        }
    };
    let (slots, wanted) = (settings.running(slots), settings.running(settings.slots));
    if slots < wanted {
        reason += &format!("; memory allows {slots} of the {wanted} slots wanted");
    }
    Pipeline {
        stages: stages.iter().zip(&times).map(stage).collect(),
        slots: slots as u32,
        state: "planned".into(),
        reason,
    }
}

fn layer_range(layers: &Range<usize>) -> LayerRange {
    LayerRange { first: layers.start as u32, end: layers.end as u32 }
}
