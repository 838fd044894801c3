//! Membership: the workers that have joined, the pipelines that are formed from them, and when to plan again.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use skein_model::engine::Capacity;

use super::planner::{self, Offer, Placement};
use super::{Action, Duty, Fault, Outbox, PipelineId, Report, Settings, Stages, WorkerId};

/// Long enough for a dead worker's connections to close, and for workers that start together to join together.
const GRACE: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(10);
/// How long a failure counts against a worker, and a lost pipeline against the pool.
const MEMORY: Duration = Duration::from_secs(60);
/// A new split must take at most this share of the old one's time.
const CLEAR_GAIN: f64 = 0.7;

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
    settings: Settings,
    pub(super) members: BTreeMap<WorkerId, Standing>,
    pub(super) pipelines: BTreeMap<PipelineId, Pipeline>,
    plan_at: Option<Instant>,
    /// The size of a fixed pool, until all of it has joined.
    awaited: Option<usize>,
    /// Loads that have failed in a row, and when pipelines that were serving did.
    failed_loads: u32,
    losses: VecDeque<Instant>,
    /// Who was blamed for recent failures, and how much. A blame is void once one of its workers has left.
    blames: VecDeque<(Instant, Vec<(WorkerId, u32)>)>,
    /// Why the last pipeline ended, or why none could be formed.
    pub(super) detail: String,
    /// Whether a fixed pool has shown that it cannot run the model.
    pub(super) is_hopeless: bool,
}

pub(super) struct Standing {
    pub(super) member: Member,
    joined: Instant,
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
            detail: "starting".into(),
            is_hopeless: false,
        }
    }

    /// While something serves, joins are gathered for a while and planned together.
    pub(super) fn handle_join(&mut self, id: WorkerId, member: Member, now: Instant) {
        tracing::info!("worker {} joined from {} with {}", member.name, member.address, member.offer.device);
        self.members.insert(id, Standing { member, joined: now, draining_since: None });
        match self.awaited.take() {
            Some(size) if self.members.len() < size => self.awaited = Some(size),
            Some(_) => self.plan_by(now),
            None => self.plan_by(now + if self.is_in_need() { GRACE } else { self.settings.settle_time }),
        }
    }

    pub(super) fn handle_drain(&mut self, id: WorkerId, now: Instant) {
        if let Some(standing) = self.members.get_mut(&id) {
            standing.draining_since.get_or_insert(now);
            self.plan_by(now);
        }
    }

    /// The worker must be in no pipeline.
    pub(super) fn remove(&mut self, worker: WorkerId, released: bool, now: Instant, out: &mut Outbox) {
        if let Some(Standing { member, .. }) = self.members.remove(&worker) {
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
                    tracing::info!("a pipeline is ready, with {} slots", pipeline.capacity.slots);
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

    /// Forms as many pipelines as the free workers allow. Pipelines that work are left alone, but for a clear gain.
    pub(super) fn plan_if_due(&mut self, now: Instant, out: &mut Outbox) {
        if self.plan_at.take_if(|due| *due <= now).is_none() {
            return;
        }
        self.losses.retain(|&time| now - time < MEMORY);
        self.blames.retain(|(time, blamed)| {
            now - *time < MEMORY && blamed.iter().all(|(id, _)| self.members.contains_key(id))
        });
        let before = self.pipelines.len();
        while let Some(placement) = self.next_placement(now) {
            let least = |limit: fn(&Capacity) -> usize| {
                placement.stages.iter().map(|(id, _)| limit(&self.members[id].member.step)).min()
            };
            let (tokens, picks) = (least(|step| step.tokens).unwrap_or(1), least(|step| step.picks).unwrap_or(1));
            for (id, layers) in &placement.stages {
                tracing::info!("worker {} gets layers {layers:?}", self.members[id].member.name);
            }
            let pipeline = Pipeline {
                progress: vec![Progress::default(); placement.stages.len()],
                capacity: Capacity { slots: placement.slots, tokens, picks },
                stages: placement.stages.into(),
                in_flight: VecDeque::new(),
                oldest: 0,
                last_news: now,
            };
            self.pipelines.insert(out.new_id(), pipeline);
        }
        out.totals.plans += u64::from(self.pipelines.len() > before);
    }

    fn next_placement(&mut self, now: Instant) -> Option<Placement> {
        let is_in_need = self.is_in_need();
        let mut free = self.offers(|id| {
            let is_leaving = |pipeline: &&Pipeline| pipeline.is_ready() && self.is_draining(pipeline);
            self.pipelines
                .values()
                .filter(|pipeline| pipeline.stage_of(id).is_some())
                .all(|pipeline| is_leaving(&pipeline))
        });
        if !is_in_need {
            // What is only nice to have can wait for workers that have proved steady.
            let probation = self.settings.settle_time.saturating_mul((1 << self.losses.len().min(8)) / 2).min(MEMORY);
            let is_steady = |offer: &Offer| offer.blame == 0 && now - self.members[&offer.worker].joined >= probation;
            if free.extract_if(.., |offer| !is_steady(offer)).count() > 0 {
                self.plan_by(now + self.settings.settle_time.max(GRACE));
            }
        }

        match planner::plan(&free, &self.settings) {
            Ok(placement) => {
                // After a restart, give the others time to return before one of them is made to load again.
                let reloads = placement.stages.iter().filter_map(|(id, layers)| {
                    let Standing { member, joined, .. } = &self.members[id];
                    member
                        .offer
                        .held
                        .as_ref()
                        .is_some_and(|held| held != layers)
                        .then(|| *joined + self.settings.settle_time)
                });
                let wait =
                    reloads.max().filter(|&until| until > now && self.losses.is_empty() && self.pipelines.is_empty());
                wait.inspect(|&until| self.plan_by(until)).is_none().then_some(placement)
            }
            Err(reason) if is_in_need => {
                self.is_hopeless |= self.settings.fixed_pool == Some(self.members.len())
                    && self.pipelines.is_empty()
                    && self.members.values().all(|standing| standing.member.offer.held.is_none());
                self.detail = reason.to_string();
                None
            }
            Err(_) => self.better_split(&free),
        }
    }

    fn better_split(&self, spares: &[Offer]) -> Option<Placement> {
        let mut settled =
            self.pipelines.values().filter(|pipeline| pipeline.is_ready() && self.successor(pipeline).is_none());
        settled.find_map(|pipeline| {
            let own = self.offers(|id| pipeline.stage_of(id).is_some());
            let offers: Vec<_> = own.iter().chain(spares).map(|offer| Offer { held: None, ..offer.clone() }).collect();
            let other = planner::plan(&offers, &self.settings)
                .ok()
                .filter(|_| !spares.is_empty() && !self.is_draining(pipeline))?;
            let time =
                |stages| planner::stage_seconds(&offers, stages, self.settings.layers).into_iter().fold(0., f64::max);
            (time(&other.stages) <= CLEAR_GAIN * time(&pipeline.stages) && other.slots >= pipeline.capacity.slots)
                .then_some(other)
        })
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
    fn is_in_need(&self) -> bool {
        self.pipelines.values().all(|pipeline| self.is_draining(pipeline))
    }

    fn is_draining(&self, pipeline: &Pipeline) -> bool {
        pipeline.stages.iter().any(|(id, _)| self.members[id].draining_since.is_some())
    }

    /// The pipeline that waits for one of this one's workers.
    fn successor(&self, pipeline: &Pipeline) -> Option<&Pipeline> {
        self.pipelines.values().find(|other| {
            let mut stages = other.stages.iter().zip(&other.progress);
            stages.any(|((id, _), stage)| !stage.is_assigned && pipeline.stage_of(*id).is_some())
        })
    }

    fn plan_by(&mut self, time: Instant) {
        self.plan_at = Some(self.plan_at.map_or(time, |due| due.min(time)));
    }
}
