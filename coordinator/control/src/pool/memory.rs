//! How the models share the workers' memory. Each model's first pipeline is safe. A further copy is a spare, which gives
//! way to a model that has none.

use std::collections::{BTreeMap, BTreeSet};

use super::{Members, Pipeline};
use crate::{ModelId, PipelineId, WorkerId};

#[derive(Clone, Copy)]
pub(super) struct Memory<'a> {
    pub(super) members: &'a Members,
    pub(super) pipelines: &'a BTreeMap<PipelineId, Pipeline>,
}

impl Memory<'_> {
    /// What the pipelines that count leave of a worker's memory. A model's pipelines on one worker follow each other, so
    /// only its largest takes room.
    pub(super) fn left(self, worker: WorkerId, counts: impl Fn(PipelineId, &Pipeline) -> bool) -> u64 {
        self.members.memory(worker).saturating_sub(self.promised(worker, counts))
    }

    pub(super) fn spares(self) -> BTreeSet<PipelineId> {
        let mut served = BTreeSet::<ModelId>::new();
        let mut safe = BTreeSet::new();
        for (&id, pipeline) in self.pipelines {
            if pipeline.is_ready() && self.is_settled(pipeline) && served.insert(pipeline.model()) {
                safe.insert(id);
            }
        }
        let is_spare = |id: &PipelineId, pipeline: &Pipeline| {
            served.contains(&pipeline.model()) && !safe.contains(id) && self.is_settled(pipeline)
        };
        self.pipelines.iter().filter(|(id, pipeline)| is_spare(id, pipeline)).map(|(&id, _)| id).collect()
    }

    /// A spare on a worker that has been promised more than it has.
    pub(super) fn spare_in_the_way(self) -> Option<PipelineId> {
        let is_overfull = |worker| self.promised(worker, |_, _| true) > self.members.memory(worker);
        self.spares().into_iter().rfind(|id| self.pipelines[id].stages().iter().any(|(worker, _)| is_overfull(*worker)))
    }

    /// Whether the worker can load its stage of the pipeline now.
    pub(super) fn is_free_for(self, id: PipelineId, worker: WorkerId) -> bool {
        let own = &self.pipelines[&id];
        let mut used = own.bytes_on(worker);
        for (_, other) in self.pipelines.iter().filter(|(other, _)| **other != id) {
            if other.model() == own.model() && other.stage_of(worker).is_some() {
                return false;
            }
            if other.is_assigned_on(worker) {
                used += other.bytes_on(worker);
            }
        }
        used <= self.members.memory(worker)
    }

    fn promised(self, worker: WorkerId, counts: impl Fn(PipelineId, &Pipeline) -> bool) -> u64 {
        let mut by_model = BTreeMap::<ModelId, u64>::new();
        for (&id, pipeline) in self.pipelines {
            if !pipeline.is_evicted() && counts(id, pipeline) {
                let bytes = by_model.entry(pipeline.model()).or_default();
                *bytes = pipeline.bytes_on(worker).max(*bytes);
            }
        }
        by_model.values().sum()
    }

    /// Whether it is neither retiring, nor a part of a handover.
    fn is_settled(self, pipeline: &Pipeline) -> bool {
        let is_handing_over =
            self.pipelines.values().any(|other| other.waits_for(pipeline) || pipeline.waits_for(other));
        !pipeline.is_evicted() && !is_handing_over && !self.members.any_draining(pipeline.stages())
    }
}
