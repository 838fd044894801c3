//! The pipelines' life cycle: each is planned, loads, serves, and then retires or fails.
//!
//! `members` knows the workers, `replan` decides when to form a pipeline and of whom, `watchdog` finds those that are
//! stuck, and `blame` remembers who may have caused a failure.

mod blame;
mod members;
mod pipeline;
mod replan;
mod watchdog;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use skein_model::engine::StepTime;

use crate::action::Outbox;
use crate::scheduler::AwaitedStep;
use crate::{Action, Fault, PipelineId, Progress, Settings, WorkerId};
use blame::Blame;
pub(crate) use blame::Culprit;
pub use members::Member;
pub(crate) use members::{Departure, Members};
pub(crate) use pipeline::Pipeline;
use replan::{Decision, Replanner};
use watchdog::Stall;

/// After a loss, a dead worker's other connections need this long to close. A plan made sooner could use that worker.
const LOSS_DELAY: Duration = Duration::from_millis(100);
/// With nothing serving, a join is planned after this long, so that workers which start together are planned together.
const JOIN_DELAY: Duration = Duration::from_millis(100);
/// The wait after a load that failed doubles from the first of these up to the second.
const FIRST_BACKOFF: Duration = Duration::from_millis(200);
const LONGEST_BACKOFF: Duration = Duration::from_secs(10);

/// What a pipeline that is ready is to do with its sequences.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Serve,
    /// Take no more, and move those that it has to wherever there is room.
    WindDown,
    /// Park them all now: its workers are wanted for another pipeline.
    Vacate,
}

pub(crate) struct Pool {
    settings: Settings,
    members: Members,
    pipelines: BTreeMap<PipelineId, Pipeline>,
    blame: Blame,
    plan_at: Option<Instant>,
    /// The size of a fixed pool, until all of it has joined.
    awaited: Option<usize>,
    /// How many loads have failed in a row.
    failed_loads: u32,
    /// Why the last pipeline ended, or why none could be formed.
    last_failure: String,
    record: Record,
    /// Whether a role may have changed, or a stage may wait for its worker. If not, steps need not wait for a look.
    is_handing_over: bool,
}

/// What the pool has shown of its ability to run the model.
#[derive(Clone, Copy, PartialEq)]
enum Record {
    Untried,
    HasServed,
    /// It is fixed, and its first try has failed.
    Hopeless,
}

impl Pool {
    pub(crate) fn new(settings: Settings, now: Instant) -> Self {
        Self {
            awaited: settings.fixed_pool,
            settings,
            members: Members::default(),
            pipelines: BTreeMap::new(),
            blame: Blame::default(),
            plan_at: Some(now),
            failed_loads: 0,
            last_failure: "starting".into(),
            record: Record::Untried,
            is_handing_over: false,
        }
    }

    /// While something serves, joins are gathered for a while and planned together.
    pub(crate) fn handle_join(&mut self, id: WorkerId, member: Member, now: Instant, out: &mut Outbox) {
        out.info(format!("worker {} joined from {} with {}", member.name, member.address, member.offer.device));
        self.members.join(id, member, now);
        match self.awaited {
            Some(size) if self.members.len() < size => {}
            Some(_) => {
                self.awaited = None;
                self.plan_by(now);
            }
            None if self.replanner().is_in_need() => self.plan_by(now + JOIN_DELAY),
            None => self.plan_by(now + self.settings.settle_time),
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
        self.plan_by(now + LOSS_DELAY);
    }

    /// Forms as many pipelines as the free workers allow.
    pub(crate) fn plan_if_due(&mut self, now: Instant, out: &mut Outbox) {
        if self.plan_at.is_none_or(|due| now < due) {
            return;
        }
        self.plan_at = None;
        self.blame.forget_old(&self.members, now);
        let before = self.pipelines.len();
        loop {
            let Decision { placement, look_again } = self.replanner().decide(now);
            if let Some(time) = look_again {
                self.plan_by(time);
            }
            match placement {
                Ok(Some(placement)) => {
                    for (worker, layers) in &placement.stages {
                        out.info(format!("worker {} gets {}", self.members.name(*worker), describe_layers(layers)));
                    }
                    let capacity = self.members.capacity(&placement);
                    self.pipelines.insert(out.new_id(), Pipeline::new(placement.stages.into(), capacity, now));
                    self.is_handing_over = true;
                }
                Ok(None) => break,
                Err(reason) => {
                    self.last_failure = reason.to_string();
                    if self.settings.fixed_pool == Some(self.members.len()) && self.pipelines.is_empty() {
                        self.give_up_if_untried();
                    }
                    break;
                }
            }
        }
        if self.pipelines.len() > before {
            out.totals.plans += 1;
        }
    }

    /// Assigns each stage whose worker is no longer in an older pipeline.
    pub(crate) fn assign_free_workers(&mut self, now: Instant, out: &mut Outbox) {
        let mut free = Vec::new();
        for (&id, pipeline) in &self.pipelines {
            for (stage, worker) in pipeline.unassigned() {
                if self.pipelines().filter(|other| other.stage_of(worker).is_some()).count() == 1 {
                    free.push((id, stage));
                }
            }
        }
        for (id, stage) in free {
            let Some(pipeline) = self.pipelines.get_mut(&id) else { continue };
            pipeline.assign(stage, now);
            out.push(Action::Assign {
                pipeline: id,
                stages: pipeline.stages().clone(),
                stage,
                capacity: pipeline.capacity(),
            });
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
        let (worker, layers) = &pipeline.stages()[stage];
        self.members.note_held(*worker, layers.clone());
        self.is_handing_over = true;
        if !pipeline.is_ready() {
            return None;
        }
        out.info(format!("a pipeline is ready, with {} slots", self.settings.running(pipeline.capacity().slots)));
        out.push(Action::Open { pipeline: id, stages: pipeline.stages().clone() });
        self.failed_loads = 0;
        self.record = Record::HasServed;
        Some(pipeline)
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

    /// Ends the pipeline and remembers whom to blame. Gives the worker that is gone, if one is.
    pub(crate) fn handle_failure(
        &mut self,
        id: PipelineId,
        culprit: Option<Culprit>,
        cause: &str,
        now: Instant,
        out: &mut Outbox,
    ) -> Option<WorkerId> {
        let pipeline = self.pipelines.remove(&id)?;
        out.push(Action::Close(id));
        self.is_handing_over = true;
        self.last_failure = cause.to_owned();
        let mut gone = None;
        if let Some(culprit) = culprit {
            let (worker, layers) = &pipeline.stages()[culprit.stage];
            self.last_failure =
                format!("worker {} ({}) failed: {cause}", self.members.name(*worker), describe_layers(layers));
            self.blame.note_culprit(pipeline.stages(), culprit, now);
            if culprit.fault == Fault::Gone {
                gone = Some(*worker);
            }
        }

        if pipeline.is_ready() {
            out.totals.failovers += 1;
            self.blame.note_loss(now);
            self.plan_by(now + LOSS_DELAY);
        } else {
            let backoff = FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(self.failed_loads));
            self.plan_at = Some(now + backoff.min(LONGEST_BACKOFF));
            self.failed_loads += 1;
            if self.settings.fixed_pool.is_some() {
                self.give_up_if_untried();
            }
        }
        if !self.is_hopeless() {
            out.warn(format!("a pipeline ended: {}", self.last_failure));
        }
        gone
    }

    /// Ends a pipeline that has retired.
    pub(crate) fn close(&mut self, id: PipelineId, now: Instant, out: &mut Outbox) {
        self.pipelines.remove(&id);
        out.push(Action::Close(id));
        self.plan_by(now);
    }

    /// The role of each pipeline that is ready.
    pub(crate) fn roles(&self) -> Vec<(PipelineId, Role)> {
        let ready = self.pipelines.iter().filter(|(_, pipeline)| pipeline.is_ready());
        ready.map(|(&id, pipeline)| (id, self.role(pipeline))).collect()
    }

    /// A pipeline serves on while its successor's new workers load, so that streams pause only for the handover itself.
    pub(crate) fn role(&self, pipeline: &Pipeline) -> Role {
        match self.pipelines().find(|other| other.waits_for(pipeline)) {
            Some(successor) if successor.loading_stage().is_none() => Role::Vacate,
            None if self.members.any_draining(pipeline.stages()) => Role::WindDown,
            _ => Role::Serve,
        }
    }

    pub(crate) fn is_handing_over(&self) -> bool {
        self.is_handing_over
    }

    /// Called once the scheduler knows the roles. They need no other look unless a pipeline is still retiring.
    pub(crate) fn note_handovers(&mut self) {
        self.is_handing_over = self.roles().iter().any(|(_, role)| *role != Role::Serve);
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

    pub(crate) fn last_failure(&self) -> &str {
        &self.last_failure
    }

    /// Why no pipeline is serving.
    pub(crate) fn detail(&self) -> &str {
        if self.pipelines().all(Pipeline::is_ready) { &self.last_failure } else { "loading the model" }
    }

    pub(crate) fn is_hopeless(&self) -> bool {
        self.record == Record::Hopeless
    }

    fn give_up_if_untried(&mut self) {
        if self.record == Record::Untried {
            self.record = Record::Hopeless;
        }
    }

    fn replanner(&self) -> Replanner<'_> {
        Replanner { settings: &self.settings, members: &self.members, blame: &self.blame, pipelines: &self.pipelines }
    }

    fn plan_by(&mut self, time: Instant) {
        self.plan_at = Some(self.plan_at.map_or(time, |due| due.min(time)));
    }
}

/// People read a range with both of its ends.
fn describe_layers(layers: &std::ops::Range<usize>) -> String {
    match layers.len() {
        1 => format!("layer {}", layers.start),
        _ => format!("layers {}-{}", layers.start, layers.end - 1),
    }
}
