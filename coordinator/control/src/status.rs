//! What the state machine knows, as operators are shown it.

use std::ops::Range;

use crate::planner::{self, NoPlacement, Offer};
use crate::pool::{Pipeline, Role};
use crate::{Control, Member, Settings, WorkerId};

pub struct Status {
    pub workers: Vec<WorkerStatus>,
    pub pipelines: Vec<PipelineStatus>,
    /// Sequences that hold a slot, and sequences that wait for one.
    pub running: usize,
    pub waiting: usize,
    /// The share of the pipelines' weights that has been loaded.
    pub loaded: f32,
    pub totals: Totals,
}

pub struct WorkerStatus {
    pub member: Member,
    pub layers: Option<Range<usize>>,
    pub is_draining: bool,
}

pub struct PipelineStatus {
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
        let mut workers = Vec::new();
        for (id, member) in self.pool.members().iter() {
            let layers = self.pool.pipelines().find_map(|pipeline| pipeline.layers_of(id));
            let is_draining = self.pool.members().is_draining(id);
            workers.push(WorkerStatus { member: member.clone(), layers, is_draining });
        }
        let loads: Vec<f32> = self.pool.pipelines().flat_map(Pipeline::loaded_shares).collect();
        Status {
            workers,
            pipelines: self.pool.pipelines().map(|pipeline| self.pipeline_status(pipeline)).collect(),
            running: self.scheduler.running(),
            waiting: self.scheduler.waiting(),
            loaded: loads.iter().fold(0., |sum, share| sum + share) / loads.len().max(1) as f32,
            totals: self.out.totals,
        }
    }

    /// How the members would be placed if none had loaded anything.
    pub fn dry_run(&self) -> Result<Vec<PipelineStatus>, NoPlacement> {
        let members = self.pool.members();
        let staying = members.iter().filter(|(id, _)| !members.is_draining(*id));
        let offers = staying.map(|(worker, member)| Offer { worker, held: None, ..member.offer.clone() });
        describe(offers.collect(), &self.settings, |id| members.name(id).to_owned())
    }

    fn pipeline_status(&self, pipeline: &Pipeline) -> PipelineStatus {
        let members = self.pool.members();
        let offers: Vec<_> = members.iter().map(|(worker, member)| Offer { worker, ..member.offer.clone() }).collect();
        let name = |id| members.name(id).to_owned();
        let mut status = explain(&offers, pipeline.stages(), pipeline.capacity().slots, &self.settings, name);
        for (stage, progress) in status.stages.iter_mut().zip(pipeline.progress()) {
            stage.busy = progress.busy;
        }
        status.state = match self.pool.role(pipeline) {
            _ if !pipeline.is_ready() => "loading",
            Role::Serve => "serving",
            Role::WindDown | Role::Vacate => "retiring",
        };
        status
    }
}

/// All the pipelines that these workers make.
pub fn describe(
    mut offers: Vec<Offer>,
    settings: &Settings,
    name: impl Fn(WorkerId) -> String,
) -> Result<Vec<PipelineStatus>, NoPlacement> {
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
) -> PipelineStatus {
    let times = planner::stage_seconds(offers, stages, settings.layers);
    let total: f64 = times.iter().sum();
    let stage = |((worker, layers), time): (&(WorkerId, Range<usize>), &f64)| {
        let offer = offers.iter().find(|offer| offer.worker == *worker);
        StageStatus {
            worker: name(*worker),
            layers: layers.clone(),
            bytes: offer.map_or(0, |offer| offer.footprint.stage(layers.clone(), settings.layers, slots)),
            time_share: (time / total) as f32,
            busy: 0.,
        }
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
    PipelineStatus { stages: stages.iter().zip(&times).map(stage).collect(), slots: running, state: "planned", reason }
}
