//! One pipeline's workers, and how far each has come with loading and with its steps.

use std::ops::Range;
use std::time::Instant;

use skein_model::AdapterSize;
use skein_model::engine::{Capacity, StepTime};

use crate::{ModelId, Progress, Stages, WorkerId};

pub(crate) struct Pipeline {
    model: ModelId,
    stages: Stages,
    /// What each stage takes of its worker's memory, without the model's adapters.
    bytes: Vec<u64>,
    adapters: AdapterSize,
    /// Whether it is a spare copy of its model, and must give its memory to another.
    is_evicted: bool,
    capacity: Capacity,
    phases: Vec<StagePhase>,
    progress: Vec<Progress>,
    /// When a stage last showed that it was getting somewhere.
    last_progress: Instant,
}

#[derive(Clone, Copy)]
enum StagePhase {
    /// An older pipeline still has its worker, or the memory that it needs.
    Unassigned,
    /// It has loaded this share of its weights.
    Loading(f32),
    Ready(StepTime),
}

impl Pipeline {
    pub(super) fn new(model: ModelId, stages: Stages, bytes: Vec<u64>, capacity: Capacity, now: Instant) -> Self {
        Self {
            phases: vec![StagePhase::Unassigned; stages.len()],
            progress: vec![Progress::default(); stages.len()],
            model,
            stages,
            bytes,
            adapters: AdapterSize::default(),
            is_evicted: false,
            capacity,
            last_progress: now,
        }
    }

    pub(super) fn assign(&mut self, stage: usize, now: Instant) {
        self.phases[stage] = StagePhase::Loading(0.);
        self.last_progress = now;
    }

    pub(super) fn note_loaded(&mut self, stage: usize, share: f32, now: Instant) {
        if let StagePhase::Loading(loaded) = &mut self.phases[stage] {
            *loaded = share;
            self.last_progress = now;
        }
    }

    pub(super) fn note_ready(&mut self, stage: usize, step_time: StepTime, now: Instant) {
        self.phases[stage] = StagePhase::Ready(step_time);
        self.last_progress = now;
    }

    pub(super) fn note_progress(&mut self, stage: usize, progress: Progress, now: Instant) {
        let counts = |progress: &Progress| (progress.received, progress.finished, progress.chunks);
        if progress.awaits_turn || counts(&progress) != counts(&self.progress[stage]) {
            self.last_progress = now;
        }
        self.progress[stage] = progress;
    }

    pub(super) fn evict(&mut self) {
        self.is_evicted = true;
    }

    pub(super) fn is_evicted(&self) -> bool {
        self.is_evicted
    }

    pub(crate) fn model(&self) -> ModelId {
        self.model
    }

    /// What it takes of the worker's memory, once it is assigned there.
    pub(super) fn bytes_on(&self, worker: WorkerId) -> u64 {
        let total = self.stages.last().map_or(0, |(_, layers)| layers.end);
        self.stage_of(worker).map_or(0, |stage| self.bytes[stage] + self.adapters.stage(&self.stages[stage].1, total))
    }

    /// What a stage takes before any adapter is loaded.
    pub(super) fn bare_bytes(&self, stage: usize) -> u64 {
        self.bytes[stage]
    }

    pub(super) fn set_adapters(&mut self, size: AdapterSize) {
        self.adapters = size;
    }

    pub(super) fn is_assigned_on(&self, worker: WorkerId) -> bool {
        self.stage_of(worker).is_some_and(|stage| !matches!(self.phases[stage], StagePhase::Unassigned))
    }

    pub(crate) fn stages(&self) -> &Stages {
        &self.stages
    }

    pub(crate) fn capacity(&self) -> Capacity {
        self.capacity
    }

    pub(crate) fn progress(&self) -> &[Progress] {
        &self.progress
    }

    pub(super) fn last_progress(&self) -> Instant {
        self.last_progress
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.phases.iter().all(|phase| matches!(phase, StagePhase::Ready(_)))
    }

    pub(super) fn loading_stage(&self) -> Option<usize> {
        self.phases.iter().position(|phase| matches!(phase, StagePhase::Loading(_)))
    }

    pub(crate) fn loaded_shares(&self) -> impl Iterator<Item = f32> {
        self.phases.iter().map(|phase| match phase {
            StagePhase::Unassigned => 0.,
            StagePhase::Loading(share) => *share,
            StagePhase::Ready(_) => 1.,
        })
    }

    /// The time of a step through all the stages that are ready.
    pub(crate) fn step_time(&self) -> StepTime {
        StepTime::sum(self.phases.iter().filter_map(|phase| match phase {
            StagePhase::Ready(time) => Some(*time),
            _ => None,
        }))
    }

    /// The stages that wait for their workers.
    pub(super) fn unassigned(&self) -> impl Iterator<Item = (usize, WorkerId)> {
        let waiting = (0..self.stages.len()).filter(|&stage| matches!(self.phases[stage], StagePhase::Unassigned));
        waiting.map(|stage| (stage, self.stages[stage].0))
    }

    /// Whether this is the successor of another pipeline, whose worker it needs.
    pub(super) fn waits_for(&self, other: &Self) -> bool {
        let is_rival = self.model == other.model && !std::ptr::eq(self, other);
        is_rival && self.unassigned().any(|(_, worker)| other.stage_of(worker).is_some())
    }

    pub(super) fn stage_of(&self, worker: WorkerId) -> Option<usize> {
        self.stages.iter().position(|(id, _)| *id == worker)
    }

    pub(crate) fn layers_of(&self, worker: WorkerId) -> Option<Range<usize>> {
        self.stage_of(worker).map(|stage| self.stages[stage].1.clone())
    }
}
