//! The schedulers of all models. They share nothing but the memory for snapshots, and each owner's share of the queue.

use std::collections::BTreeMap;
use std::time::Instant;

use super::{AwaitedStep, Queued, Scheduler};
use crate::action::Outbox;
use crate::{
    Action, Failure, ModelId, ModelSettings, Owner, Permit, PipelineId, SequenceId, Settings, Submission, Update,
    WorkerId,
};

pub(crate) struct Schedulers {
    settings: Settings,
    by_model: BTreeMap<ModelId, Scheduler>,
}

impl Schedulers {
    pub(crate) fn new(settings: Settings) -> Self {
        Self { settings, by_model: BTreeMap::new() }
    }

    pub(crate) fn add(&mut self, model: ModelId, settings: ModelSettings, now: Instant) {
        self.by_model.insert(model, Scheduler::new(self.settings.clone(), settings, now));
    }

    pub(crate) fn remove(&mut self, model: ModelId, out: &mut Outbox) {
        if let Some(scheduler) = self.by_model.remove(&model) {
            scheduler.fail_all(out);
        }
    }

    pub(crate) fn of(&mut self, model: ModelId) -> Option<&mut Scheduler> {
        self.by_model.get_mut(&model)
    }

    pub(crate) fn with_replica(&mut self, pipeline: PipelineId) -> Option<&mut Scheduler> {
        self.by_model.values_mut().find(|scheduler| scheduler.has_replica(pipeline))
    }

    pub(crate) fn get(&self, model: ModelId) -> Option<&Scheduler> {
        self.by_model.get(&model)
    }

    pub(crate) fn schedule(&mut self, now: Instant, out: &mut Outbox) {
        for scheduler in self.by_model.values_mut() {
            scheduler.schedule(now, out);
        }
    }

    pub(crate) fn submit(&mut self, id: SequenceId, submission: Submission, now: Instant, out: &mut Outbox) {
        let model = submission.job.model;
        let own = self.by_model.iter_mut().find(|(id, scheduler)| **id == model || scheduler.adapters.contains(&model));
        match own {
            _ if submission.job.is_finished() => out.push(Action::Deliver(id, Update::Finished)),
            Some((_, scheduler)) => scheduler.submit(id, submission, now, out),
            None => out.push(Action::Deliver(id, Update::Failed(Failure::ModelGone))),
        }
    }

    pub(crate) fn cancel(&mut self, id: SequenceId, out: &mut Outbox) {
        for scheduler in self.by_model.values_mut() {
            scheduler.cancel(id, out);
        }
    }

    pub(crate) fn handle_backlog(&mut self, id: SequenceId, unread: usize, now: Instant) {
        for scheduler in self.by_model.values_mut() {
            scheduler.handle_backlog(id, unread, now);
        }
    }

    pub(crate) fn handle_permit(&mut self, id: SequenceId, permit: Permit) {
        for scheduler in self.by_model.values_mut() {
            scheduler.handle_permit(id, permit.clone());
        }
    }

    /// `detail` says why no pipeline is serving a model, if none is.
    pub(crate) fn handle_tick<'a>(&mut self, detail: impl Fn(ModelId) -> &'a str, now: Instant, out: &mut Outbox) {
        let mut used: usize = self.by_model.values().map(Scheduler::snapshot_bytes).sum();
        for (&model, scheduler) in &mut self.by_model {
            let others = used - scheduler.snapshot_bytes();
            scheduler.handle_tick(detail(model), self.settings.snapshot_bytes.saturating_sub(others), now, out);
            used = others + scheduler.snapshot_bytes();
        }
    }

    /// Empties them all, and gives what another scheduler needs to go on with their sequences.
    pub(crate) fn take_all(&mut self, now: Instant) -> Vec<(SequenceId, Submission)> {
        self.by_model.iter_mut().flat_map(|(&model, scheduler)| scheduler.take_all(model, now)).collect()
    }

    pub(crate) fn awaited_step(&self, pipeline: PipelineId) -> Option<AwaitedStep> {
        self.by_model.values().find_map(|scheduler| scheduler.awaited_step(pipeline))
    }

    pub(crate) fn has_parked_on(&self, worker: WorkerId) -> bool {
        self.by_model.values().any(|scheduler| scheduler.has_parked_on(worker))
    }

    pub(crate) fn is_any_open(&self) -> bool {
        self.by_model.values().any(Scheduler::is_open)
    }

    pub(crate) fn room(&self) -> usize {
        self.by_model.values().map(Scheduler::room).sum()
    }

    pub(crate) fn queued(&self, owner: Owner) -> Queued {
        let mut total = Queued::default();
        for queued in self.by_model.values().map(|scheduler| scheduler.queued(owner)) {
            total.sequences += queued.sequences;
            total.tokens += queued.tokens;
        }
        total
    }

    #[cfg(test)]
    pub(crate) fn is_idle(&self) -> bool {
        self.by_model.values().all(Scheduler::is_idle)
    }
}
