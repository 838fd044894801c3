//! Membership: the workers that have joined, the pipelines that are formed from them, and what has gone wrong with them.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use skein_model::engine::Capacity;

use super::planner::Offer;
use super::{Action, Duty, Fault, Outbox, PipelineId, Report, Settings, Stages, WorkerId};

/// Long enough for a dead worker's connections to close, and for workers that start together to join together.
pub(super) const GRACE: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(10);
/// How long a failure counts against a worker, and a lost pipeline against the pool.
pub(super) const MEMORY: Duration = Duration::from_secs(60);
const MAX_UNFINISHED_DRAINS: usize = 256;

#[derive(Debug, Clone)]
pub(crate) struct Member {
    pub(crate) name: String,
    pub(crate) address: String,
    pub(crate) backend: String,
    pub(crate) offer: Offer,
    /// Its largest step.
    pub(crate) step: Capacity,
}

pub(super) struct Pool {
    pub(super) settings: Settings,
    pub(super) members: BTreeMap<WorkerId, Standing>,
    pub(super) pipelines: BTreeMap<PipelineId, Pipeline>,
    pub(super) plan_at: Option<Instant>,
    /// The size of a fixed pool, until all of it has joined.
    awaited: Option<usize>,
    /// Loads that have failed in a row, and when pipelines that were serving did.
    failed_loads: u32,
    pub(super) losses: VecDeque<Instant>,
    /// Who was blamed for recent failures, and how much. A blame is void once one of its workers has left.
    pub(super) blames: VecDeque<(Instant, Vec<(WorkerId, u32)>)>,
    /// Workers that were lost while draining. If one returns, it is drained again.
    unfinished_drains: VecDeque<String>,
    /// Why the last pipeline ended, or why none could be formed.
    pub(super) detail: String,
    /// Whether a fixed pool has shown that it cannot run the model.
    pub(super) is_hopeless: bool,
}

pub(super) struct Standing {
    pub(super) member: Member,
    pub(super) joined: Instant,
    pub(super) draining_since: Option<Instant>,
}

pub(super) struct Pipeline {
    pub(super) stages: Stages,
    pub(super) capacity: Capacity,
    pub(super) progress: Vec<Progress>,
    /// The token count of each step that has no result yet, and the number of the oldest.
    in_flight: VecDeque<usize>,
    oldest: u64,
    last_news: Instant,
}

#[derive(Default, Clone)]
pub(super) struct Progress {
    /// A stage waits to be assigned while its worker is still in an older pipeline.
    is_assigned: bool,
    pub(super) loaded: f32,
    token_seconds: Option<f32>,
    received: u64,
    finished: u64,
    pub(super) busy: f32,
}

impl Pipeline {
    pub(super) fn new(stages: Stages, capacity: Capacity, now: Instant) -> Self {
        let progress = vec![Progress::default(); stages.len()];
        Self { stages, capacity, progress, in_flight: VecDeque::new(), oldest: 0, last_news: now }
    }

    pub(super) fn is_ready(&self) -> bool {
        self.progress.iter().all(|stage| stage.token_seconds.is_some())
    }

    pub(super) fn token_seconds(&self) -> f32 {
        self.progress.iter().filter_map(|stage| stage.token_seconds).sum()
    }

    pub(super) fn stage_of(&self, worker: WorkerId) -> Option<usize> {
        self.stages.iter().position(|(id, _)| *id == worker)
    }
}

impl Pool {
    pub(super) fn new(settings: Settings, now: Instant) -> Self {
        Self {
            awaited: settings.fixed_pool,
            settings,
            members: BTreeMap::new(),
            pipelines: BTreeMap::new(),
            plan_at: Some(now),
            failed_loads: 0,
            losses: VecDeque::new(),
            blames: VecDeque::new(),
            unfinished_drains: VecDeque::new(),
            detail: "starting".into(),
            is_hopeless: false,
        }
    }

    /// While something serves, joins are gathered for a while and planned together.
    pub(super) fn handle_join(&mut self, id: WorkerId, member: Member, now: Instant) {
        tracing::info!("worker {} joined from {} with {}", member.name, member.address, member.offer.device);
        let draining_since = self.unfinished_drains.contains(&member.name).then_some(now);
        self.members.insert(id, Standing { member, joined: now, draining_since });
        match self.awaited.take() {
            Some(size) if self.members.len() < size => self.awaited = Some(size),
            Some(_) => self.plan_by(now),
            None => self.plan_by(now + if self.is_in_need() { GRACE } else { self.settings.settle_time }),
        }
    }

    /// A pipeline that is still loading with this worker would retire as soon as it was ready, so it is given up.
    pub(super) fn handle_drain(&mut self, id: WorkerId, now: Instant, out: &mut Outbox) {
        let Some(standing) = self.members.get_mut(&id) else { return };
        standing.draining_since.get_or_insert(now);
        let is_doomed =
            |_: &PipelineId, pipeline: &mut Pipeline| !pipeline.is_ready() && pipeline.stage_of(id).is_some();
        self.pipelines.extract_if(.., is_doomed).for_each(|(pipeline, _)| out.push(Action::Close(pipeline)));
        self.plan_by(now);
    }

    /// The worker must be in no pipeline.
    pub(super) fn remove(&mut self, worker: WorkerId, released: bool, now: Instant, out: &mut Outbox) {
        if let Some(Standing { member, draining_since, .. }) = self.members.remove(&worker) {
            if draining_since.is_some() && !released {
                self.unfinished_drains.push_front(member.name.clone());
                self.unfinished_drains.truncate(MAX_UNFINISHED_DRAINS);
            }
            tracing::info!("worker {} {}", member.name, if released { "is drained" } else { "left" });
            out.push(Action::Dismiss { worker, released });
            self.plan_by(now + GRACE);
        }
    }

    /// Gives the pipeline if this report makes it ready.
    pub(super) fn handle_report(
        &mut self,
        id: PipelineId,
        stage: usize,
        report: &Report,
        now: Instant,
    ) -> Option<&Pipeline> {
        let pipeline = self.pipelines.get_mut(&id)?;
        let progress = &mut pipeline.progress[stage];
        match *report {
            Report::Progress { received, finished, busy } => {
                (progress.received, progress.finished, progress.busy) = (received, finished, busy)
            }
            Report::Loaded(share) => (progress.loaded, pipeline.last_news) = (share, now),
            Report::Ready { token_seconds } if progress.token_seconds.is_none() => {
                (progress.loaded, progress.token_seconds, pipeline.last_news) = (1., Some(token_seconds), now);
                let (worker, layers) = &pipeline.stages[stage];
                self.members.get_mut(worker)?.member.offer.held = Some(layers.clone());
                if pipeline.is_ready() {
                    tracing::info!(
                        "a pipeline is ready, with {} slots",
                        self.settings.running(pipeline.capacity.slots)
                    );
                    self.failed_loads = 0;
                    return Some(pipeline);
                }
            }
            _ => {}
        }
        None
    }

    pub(super) fn note_step(&mut self, id: PipelineId, tokens: usize, now: Instant) {
        if let Some(pipeline) = self.pipelines.get_mut(&id) {
            if pipeline.in_flight.is_empty() {
                pipeline.last_news = now;
            }
            pipeline.in_flight.push_back(tokens);
        }
    }

    /// Says whether that is the result which was due.
    pub(super) fn note_result(&mut self, id: PipelineId, number: u64, now: Instant) -> bool {
        self.pipelines.get_mut(&id).is_some_and(|pipeline| {
            (pipeline.oldest, pipeline.last_news) = (pipeline.oldest + 1, now);
            pipeline.in_flight.pop_front().is_some() && number + 1 == pipeline.oldest
        })
    }

    /// A pipeline that has made no progress for too long, and where it is stuck.
    pub(super) fn overdue(&self, now: Instant) -> Option<(PipelineId, (usize, Fault), String)> {
        self.pipelines.iter().find_map(|(&id, pipeline)| {
            let waited = now - pipeline.last_news;
            if let Some(stage) =
                pipeline.progress.iter().position(|stage| stage.is_assigned && stage.token_seconds.is_none())
            {
                let cause = || format!("loading made no progress for {waited:.0?} (--pipeline-timeout)");
                return (waited > self.settings.pipeline_timeout).then(|| (id, (stage, Fault::Own), cause()));
            }
            let tenfold =
                Duration::try_from_secs_f32(10. * pipeline.token_seconds() * *pipeline.in_flight.front()? as f32);
            if waited <= self.settings.step_timeout.max(tenfold.unwrap_or_default()) {
                return None;
            }
            let last = pipeline.stages.len() - 1;
            let stage = pipeline.progress.iter().position(|stage| stage.finished <= pipeline.oldest).unwrap_or(last);
            let fault =
                if pipeline.progress[stage].received > pipeline.oldest { Fault::Own } else { Fault::LinkBefore };
            Some((id, (stage, fault), format!("a step had no result after {waited:.0?} (--step-timeout)")))
        })
    }

    /// Ends the pipeline and remembers whom to blame. Gives the worker that is gone, if one is.
    pub(super) fn handle_failure(
        &mut self,
        id: PipelineId,
        culprit: Option<(usize, Fault)>,
        cause: &str,
        now: Instant,
        out: &mut Outbox,
    ) -> Option<WorkerId> {
        let pipeline = self.pipelines.remove(&id)?;
        out.push(Action::Close(id));
        let worker = |stage: usize| pipeline.stages.get(stage).map(|(worker, _)| *worker);
        self.detail = match culprit.map(|(stage, _)| &pipeline.stages[stage]) {
            Some((id, layers)) => {
                format!("worker {} (layers {layers:?}) failed: {cause}", self.members[id].member.name)
            }
            None => cause.to_owned(),
        };
        // Of a link's two ends the receiver goes first. If the link then fails with another, the sender is ahead.
        let blamed = match culprit {
            Some((stage, Fault::LinkBefore)) => [(worker(stage.wrapping_sub(1)), 2), (worker(stage), 3)],
            Some((stage, Fault::LinkAfter)) => [(worker(stage), 2), (worker(stage + 1), 3)],
            _ => [(culprit.and_then(|(stage, _)| worker(stage)), 3), (None, 0)],
        };
        self.blames
            .push_back((now, blamed.into_iter().filter_map(|(worker, weight)| Some((worker?, weight))).collect()));

        if pipeline.is_ready() {
            out.totals.failovers += 1;
            self.losses.push_back(now);
            self.plan_by(now + GRACE);
        } else {
            self.failed_loads += 1;
            self.is_hopeless = self.settings.fixed_pool.is_some() && out.totals.plans == 1;
            self.plan_at = Some(now + LONGEST_BACKOFF.min(GRACE * (1 << self.failed_loads.min(10))));
        }
        if !self.is_hopeless {
            tracing::warn!("a pipeline ended: {}", self.detail);
        }
        culprit.filter(|(_, fault)| *fault == Fault::Gone).and_then(|(stage, _)| worker(stage))
    }

    /// Ends a pipeline that has retired.
    pub(super) fn close(&mut self, id: PipelineId, now: Instant, out: &mut Outbox) {
        self.pipelines.remove(&id);
        out.push(Action::Close(id));
        self.plan_by(now);
    }

    pub(super) fn pipeline_of(&self, worker: WorkerId) -> Option<(PipelineId, usize)> {
        self.pipelines.iter().find_map(|(&id, pipeline)| Some((id, pipeline.stage_of(worker)?)))
    }

    /// The workers that are draining, and whether their time is up.
    pub(super) fn draining(&self, now: Instant) -> Vec<(WorkerId, bool)> {
        let is_late = |since| now - since > self.settings.drain_timeout;
        self.members.iter().filter_map(|(&id, standing)| Some((id, is_late(standing.draining_since?)))).collect()
    }

    pub(super) fn duties(&self) -> Vec<(PipelineId, Duty)> {
        let ready = self.pipelines.iter().filter(|(_, pipeline)| pipeline.is_ready());
        ready.map(|(&id, pipeline)| (id, self.duty(pipeline))).collect()
    }

    /// A pipeline serves on while its successor's new workers load, so that streams pause only for the handover itself.
    pub(super) fn duty(&self, pipeline: &Pipeline) -> Duty {
        let has_loaded =
            |next: &Pipeline| next.progress.iter().all(|stage| !stage.is_assigned || stage.token_seconds.is_some());
        match self.successor(pipeline) {
            Some(next) if has_loaded(next) => Duty::Vacate,
            None if self.is_draining(pipeline) => Duty::WindDown,
            _ => Duty::Serve,
        }
    }

    pub(super) fn assign_free_workers(&mut self, now: Instant, out: &mut Outbox) {
        let unassigned = |(&id, pipeline): (&PipelineId, &Pipeline)| {
            let stages =
                pipeline.stages.iter().zip(&pipeline.progress).enumerate().filter(|(_, (_, stage))| !stage.is_assigned);
            stages.map(|(stage, ((worker, _), _))| (id, stage, *worker)).collect::<Vec<_>>()
        };
        for (id, stage, worker) in self.pipelines.iter().flat_map(unassigned).collect::<Vec<_>>() {
            if self.pipelines.values().filter(|pipeline| pipeline.stage_of(worker).is_some()).count() == 1
                && let Some(pipeline) = self.pipelines.get_mut(&id)
            {
                (pipeline.progress[stage].is_assigned, pipeline.last_news) = (true, now);
                out.push(Action::Assign {
                    pipeline: id,
                    stages: pipeline.stages.clone(),
                    stage,
                    capacity: pipeline.capacity,
                });
            }
        }
    }

    /// What the chosen members offer, but for those that are draining.
    pub(super) fn offers(&self, is_chosen: impl Fn(WorkerId) -> bool) -> Vec<Offer> {
        let blame = |id| {
            self.blames
                .iter()
                .flat_map(|(_, blamed)| blamed)
                .filter(|(worker, _)| *worker == id)
                .map(|(_, weight)| weight)
                .sum()
        };
        let members = self.members.iter().filter(|&(&id, standing)| standing.draining_since.is_none() && is_chosen(id));
        members.map(|(&id, standing)| Offer { worker: id, blame: blame(id), ..standing.member.offer.clone() }).collect()
    }

    /// Whether no pipeline is here to stay.
    pub(super) fn is_in_need(&self) -> bool {
        self.pipelines.values().all(|pipeline| self.is_draining(pipeline))
    }

    pub(super) fn is_draining(&self, pipeline: &Pipeline) -> bool {
        pipeline.stages.iter().any(|(id, _)| self.members[id].draining_since.is_some())
    }

    /// The pipeline that waits for one of this one's workers.
    pub(super) fn successor(&self, pipeline: &Pipeline) -> Option<&Pipeline> {
        self.pipelines.values().find(|other| {
            let mut stages = other.stages.iter().zip(&other.progress);
            stages.any(|((id, _), stage)| !stage.is_assigned && pipeline.stage_of(*id).is_some())
        })
    }

    pub(super) fn plan_by(&mut self, time: Instant) {
        self.plan_at = Some(self.plan_at.map_or(time, |due| due.min(time)));
    }
}
