//! The pipelines' life cycle: each is planned, loads, serves, and then retires or fails.
//!
//! `members` knows the workers, and `memory` and `adapters` how the models share them. `replan` decides whether a model
//! is to get a pipeline and of whom, and `planning` forms it. `watchdog` finds those that are stuck, and `blame`
//! remembers who may have caused a failure.

mod adapters;
mod blame;
mod members;
mod memory;
mod model;
mod pipeline;
mod planning;
mod replan;
mod watchdog;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use skein_model::engine::StepTime;

use crate::action::Outbox;
use crate::scheduler::AwaitedStep;
use crate::{Action, Commitment, Fault, ModelId, ModelSettings, PipelineId, Progress, Settings, Trial, WorkerId};
use blame::Blame;
pub(crate) use blame::Culprit;
pub(crate) use members::{Departure, Members};
pub use members::{Fit, Member};
pub(crate) use model::Model;
use model::Record;
pub(crate) use pipeline::Pipeline;
use watchdog::Stall;

/// After a loss, a dead worker's other connections need this long to close. A plan made sooner could use that worker.
const LOSS_DELAY: Duration = Duration::from_millis(100);
/// With nothing serving, a join is planned after this long, so that workers which start together are planned together.
const JOIN_DELAY: Duration = Duration::from_millis(100);

/// What a pipeline that is ready is to do with its sequences.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Duty {
    Serve,
    /// Take no more, and move those that it has to wherever there is room.
    WindDown,
    /// Park them all now: its workers, or their memory, are wanted for another pipeline.
    Vacate,
}

pub(crate) struct Pool {
    settings: Settings,
    members: Members,
    models: BTreeMap<ModelId, Model>,
    /// The models in the order in which they were added, which is that of their claims to memory.
    order: Vec<ModelId>,
    pipelines: BTreeMap<PipelineId, Pipeline>,
    blame: Blame,
    plan_at: Option<Instant>,
    /// The size of a fixed pool, until all of it has joined.
    awaited: Option<usize>,
    /// Whether a duty may have changed, or a stage may wait for its worker. If not, steps need not wait for a look.
    is_handing_over: bool,
}

/// How a pipeline failed.
pub(crate) struct Ending {
    pub(crate) cause: String,
    /// The worker that no longer answers, if that was it.
    pub(crate) gone: Option<WorkerId>,
}

impl Pool {
    pub(crate) fn new(settings: Settings, now: Instant) -> Self {
        Self {
            awaited: settings.fixed_pool,
            settings,
            members: Members::default(),
            models: BTreeMap::new(),
            order: Vec::new(),
            pipelines: BTreeMap::new(),
            blame: Blame::default(),
            plan_at: Some(now),
            is_handing_over: false,
        }
    }

    pub(crate) fn add_model(
        &mut self,
        id: ModelId,
        settings: ModelSettings,
        commitment: Commitment,
        now: Instant,
        out: &mut Outbox,
    ) {
        self.models.insert(id, Model::new(settings, commitment));
        self.order.push(id);
        for (worker, _) in self.members.iter() {
            out.push(Action::Describe { worker, model: id });
        }
        self.plan_by(now);
    }

    pub(crate) fn remove_model(&mut self, id: ModelId, now: Instant, out: &mut Outbox) {
        for (pipeline, _) in self.pipelines.extract_if(.., |_, pipeline| pipeline.model() == id) {
            out.push(Action::Close(pipeline));
        }
        self.models.remove(&id);
        self.order.retain(|&other| other != id);
        self.members.forget(id);
        self.is_handing_over = true;
        // The model that replaces it may be added next, and should have the first claim to its memory.
        self.plan_by(now + JOIN_DELAY);
    }

    /// While every model is served, joins are gathered for a while and planned together.
    pub(crate) fn handle_join(&mut self, id: WorkerId, mut member: Member, now: Instant, out: &mut Outbox) {
        out.info(format!("worker {} joined from {} with {}", member.name, member.address, member.device));
        member.fits.retain(|model, _| self.models.contains_key(model));
        for &model in self.order.iter().filter(|model| !member.fits.contains_key(model)) {
            out.push(Action::Describe { worker: id, model });
        }
        self.members.join(id, member, now);
        self.end_backoffs();
        match self.awaited {
            Some(size) if self.members.len() < size => {}
            Some(_) => {
                self.awaited = None;
                self.plan_by(now);
            }
            None if self.is_any_in_need() => self.plan_by(now + JOIN_DELAY),
            None => self.plan_by(now + self.settings.settle_time),
        }
    }

    pub(crate) fn handle_described(
        &mut self,
        worker: WorkerId,
        model: ModelId,
        fit: Result<Fit, String>,
        now: Instant,
    ) {
        if self.models.contains_key(&model) {
            self.members.note_fit(worker, model, fit);
            self.plan_by(now);
        }
    }

    /// A pipeline that is still loading with this worker would retire as soon as it was ready, so it is given up.
    pub(crate) fn handle_drain(&mut self, worker: WorkerId, now: Instant, out: &mut Outbox) {
        self.members.drain(worker, now);
        let is_doomed = |pipeline: &Pipeline| !pipeline.is_ready() && pipeline.stage_of(worker).is_some();
        for (id, _) in self.pipelines.extract_if(.., |_, pipeline| is_doomed(pipeline)) {
            out.push(Action::Close(id));
        }
        self.is_handing_over = true;
        self.plan_by(now);
    }

    /// The worker must be in no pipeline.
    pub(crate) fn remove(&mut self, worker: WorkerId, departure: Departure, now: Instant, out: &mut Outbox) {
        let Some(member) = self.members.remove(worker, departure) else { return };
        let released = departure == Departure::Drained;
        out.info(format!("worker {} {}", member.name, if released { "is drained" } else { "left" }));
        out.push(Action::Dismiss { worker, released });
        self.end_backoffs();
        self.plan_by(now + LOSS_DELAY);
    }

    /// Ends every pipeline and every membership, so that the workers can join another leader with their weights.
    pub(crate) fn resign(&mut self, out: &mut Outbox) {
        for id in std::mem::take(&mut self.pipelines).into_keys() {
            out.push(Action::Close(id));
        }
        for (worker, _) in std::mem::take(&mut self.members).iter() {
            out.push(Action::Dismiss { worker, released: false });
        }
        self.blame = Blame::default();
        for model in self.models.values_mut() {
            model.last_failure = "another coordinator has taken the lead".into();
            model.give_up_if_untried(false);
            model.last_failure = "waiting for workers".into();
        }
    }

    pub(crate) fn handle_loaded(&mut self, id: PipelineId, stage: usize, share: f32, now: Instant) {
        if let Some(pipeline) = self.pipelines.get_mut(&id) {
            pipeline.note_loaded(stage, share, now);
        }
    }

    /// Gives the pipeline if this was the last of its stages to load.
    pub(crate) fn handle_ready(
        &mut self,
        id: PipelineId,
        stage: usize,
        step_time: StepTime,
        now: Instant,
        out: &mut Outbox,
    ) -> Option<&Pipeline> {
        let pipeline = self.pipelines.get_mut(&id).filter(|pipeline| !pipeline.is_ready())?;
        pipeline.note_ready(stage, step_time, now);
        let model = pipeline.model();
        let (worker, layers) = &pipeline.stages()[stage];
        self.members.note_held(*worker, model, layers.clone());
        self.is_handing_over = true;
        if !pipeline.is_ready() {
            return None;
        }
        let slots = self.models[&model].settings.running(pipeline.capacity().slots);
        out.push(Action::Open { pipeline: id, stages: pipeline.stages().clone() });
        out.info(format!("a pipeline{} is ready, with {slots} slots", self.of_model(model)));
        if self.models[&model].trial().is_some() {
            out.push(Action::Tried(model, Trial::Ready));
            self.plan_by(now + self.settings.settle_time);
        }
        self.model_mut(model).note_ready();
        self.pipelines.get(&id)
    }

    pub(crate) fn handle_progress(&mut self, id: PipelineId, stage: usize, progress: Progress, now: Instant) {
        if let Some(pipeline) = self.pipelines.get_mut(&id) {
            pipeline.note_progress(stage, progress, now);
        }
    }

    /// The pipelines that have made no progress for too long. `awaited` gives the step whose result each owes.
    pub(crate) fn stalls(&self, awaited: impl Fn(PipelineId) -> Option<AwaitedStep>, now: Instant) -> Vec<Stall> {
        let check = |(&id, pipeline)| watchdog::check(id, pipeline, awaited(id), &self.settings, now);
        self.pipelines.iter().filter_map(check).collect()
    }

    /// Ends the pipeline and remembers whom to blame. A model that fails its trial is more likely at fault than a worker.
    pub(crate) fn handle_failure(
        &mut self,
        id: PipelineId,
        culprit: Option<Culprit>,
        cause: &str,
        now: Instant,
        out: &mut Outbox,
    ) -> Option<Ending> {
        let pipeline = self.pipelines.remove(&id)?;
        let model = pipeline.model();
        out.push(Action::Close(id));
        self.is_handing_over = true;
        let mut ending = Ending { cause: cause.to_owned(), gone: None };
        if let Some(culprit) = culprit {
            let (worker, layers) = &pipeline.stages()[culprit.stage];
            ending.cause =
                format!("worker {} ({}) failed: {cause}", self.members.name(*worker), describe_layers(layers));
            if self.models[&model].trial().is_none() {
                self.blame.note_culprit(pipeline.stages(), culprit, now);
            }
            if culprit.fault == Fault::Gone {
                ending.gone = Some(*worker);
            }
        }
        self.model_mut(model).last_failure.clone_from(&ending.cause);

        if pipeline.is_ready() {
            out.totals.failovers += 1;
            self.blame.note_loss(now);
            self.plan_by(now + LOSS_DELAY);
        } else {
            let is_final = self.settings.fixed_pool.is_some();
            self.model_mut(model).give_up_if_untried(is_final);
            let retry_at = self.model_mut(model).note_failed_load(now);
            self.plan_by(retry_at);
        }
        if self.hopeless_model().is_none() {
            out.warn(format!("a pipeline{} ended: {}", self.of_model(model), ending.cause));
        }
        Some(ending)
    }

    /// Ends a pipeline that has retired.
    pub(crate) fn close(&mut self, id: PipelineId, now: Instant, out: &mut Outbox) {
        self.pipelines.remove(&id);
        out.push(Action::Close(id));
        self.plan_by(now);
    }

    /// The duty of each pipeline that is ready.
    pub(crate) fn duties(&self) -> Vec<(PipelineId, Duty)> {
        let ready = self.pipelines.iter().filter(|(_, pipeline)| pipeline.is_ready());
        ready.map(|(&id, pipeline)| (id, self.duty(pipeline))).collect()
    }

    /// A pipeline serves on while its successor's new workers load, so that streams pause only for the handover itself.
    pub(crate) fn duty(&self, pipeline: &Pipeline) -> Duty {
        match self.pipelines().find(|other| other.waits_for(pipeline)) {
            _ if pipeline.is_evicted() => Duty::Vacate,
            Some(successor) if successor.loading_stage().is_none() => Duty::Vacate,
            None if self.members.any_draining(pipeline.stages()) => Duty::WindDown,
            _ => Duty::Serve,
        }
    }

    pub(crate) fn is_handing_over(&self) -> bool {
        self.is_handing_over
    }

    /// Called once the scheduler knows the duties. They need no other look unless a pipeline is still retiring.
    pub(crate) fn note_handovers(&mut self) {
        self.is_handing_over = self.duties().iter().any(|(_, duty)| *duty != Duty::Serve);
    }

    pub(crate) fn pipeline_of(&self, worker: WorkerId) -> Option<(PipelineId, usize)> {
        self.pipelines.iter().find_map(|(&id, pipeline)| Some((id, pipeline.stage_of(worker)?)))
    }

    pub(crate) fn pipelines(&self) -> impl Iterator<Item = &Pipeline> {
        self.pipelines.values()
    }

    pub(crate) fn members(&self) -> &Members {
        &self.members
    }

    pub(crate) fn model(&self, id: ModelId) -> Option<&Model> {
        self.models.get(&id)
    }

    pub(crate) fn models(&self) -> impl Iterator<Item = (ModelId, &Model)> {
        self.order.iter().map(|id| (*id, &self.models[id]))
    }

    /// Why no pipeline is serving the model.
    pub(crate) fn detail_of(&self, id: ModelId) -> &str {
        if self.pipelines().any(|pipeline| pipeline.model() == id && !pipeline.is_ready()) {
            return "loading the model";
        }
        self.models.get(&id).map_or("", |model| &model.last_failure)
    }

    /// The same for the model that is hopeless, or else for the first.
    pub(crate) fn detail(&self) -> String {
        match self.hopeless_model().or(self.order.first().copied()) {
            Some(id) if self.models.len() > 1 => {
                format!("model {}: {}", self.models[&id].settings.name, self.detail_of(id))
            }
            Some(id) => self.detail_of(id).to_owned(),
            None => "no model is loaded".into(),
        }
    }

    pub(crate) fn hopeless_model(&self) -> Option<ModelId> {
        self.models().find(|(_, model)| matches!(model.record, Record::Hopeless)).map(|(id, _)| id)
    }

    pub(crate) fn has_trial(&self) -> bool {
        self.models.values().any(|model| model.trial().is_some())
    }

    pub(crate) fn failed_trial(&self) -> Option<(ModelId, Trial)> {
        self.models().find_map(|(id, model)| match &model.record {
            Record::FailedTrial(trial) => Some((id, trial.clone())),
            _ => None,
        })
    }

    /// With other workers, a load that has failed may work.
    fn end_backoffs(&mut self) {
        for model in self.models.values_mut() {
            model.retry_at = None;
        }
    }

    fn model_mut(&mut self, id: ModelId) -> &mut Model {
        self.models.get_mut(&id).expect("a model's pipelines are removed with it")
    }

    /// The words that name a model in the log, where there is more than one.
    fn of_model(&self, id: ModelId) -> String {
        if self.models.len() > 1 { format!(" of {}", self.models[&id].settings.name) } else { String::new() }
    }
}

/// People read a range with both of its ends.
fn describe_layers(layers: &std::ops::Range<usize>) -> String {
    match layers.len() {
        1 => format!("layer {}", layers.start),
        _ => format!("layers {}-{}", layers.start, layers.end - 1),
    }
}
