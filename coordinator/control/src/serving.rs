//! The leader's work: it keeps the pool's pipelines and the models' schedulers in step.

use std::collections::BTreeMap;
use std::time::Instant;

use skein_model::engine::AdapterKey;

use crate::action::Outbox;
use crate::pool::{Culprit, Departure, Pool};
use crate::scheduler::Schedulers;
use crate::{
    Action, AdapterOutcome, AdapterSettings, Commitment, Fault, ModelId, ModelSettings, Outcome, PipelineId, Report,
    SequenceId, Settings, Standing, Submission, Trial, WorkerId,
};

pub(crate) struct Serving {
    settings: Settings,
    pub(crate) pool: Pool,
    pub(crate) schedulers: Schedulers,
    /// The adapters that are kept only if their first load works, each with the time at which it was asked for.
    adapter_trials: BTreeMap<ModelId, Instant>,
}

impl Serving {
    pub(crate) fn new(settings: Settings, now: Instant) -> Self {
        Self {
            pool: Pool::new(settings.clone(), now),
            schedulers: Schedulers::new(settings.clone()),
            adapter_trials: BTreeMap::new(),
            settings,
        }
    }

    pub(crate) fn schedule(&mut self, now: Instant, out: &mut Outbox) {
        if self.pool.is_handing_over() {
            self.advance_handovers(now, out);
        }
        self.schedulers.schedule(now, out);
    }

    /// A model that waits for the memory of the one that it replaces counts as serving: its requests wait, and none fails.
    pub(crate) fn standing(&self) -> Standing {
        Standing {
            is_serving: self.schedulers.is_any_open() || self.pool.has_trial(),
            free_slots: self.schedulers.room(),
        }
    }

    /// A model that is known already is left as it is.
    pub(crate) fn add_model(
        &mut self,
        model: ModelId,
        settings: ModelSettings,
        commitment: Commitment,
        now: Instant,
        out: &mut Outbox,
    ) {
        if let Some(adapter) = settings.adapter {
            self.add_adapter(model, settings.name, adapter, &commitment, now, out);
        } else if self.pool.model(model).is_none() {
            self.schedulers.add(model, settings.clone(), now);
            self.pool.add_model(model, settings, commitment, now, out);
        }
    }

    pub(crate) fn remove_model(&mut self, model: ModelId, now: Instant, out: &mut Outbox) {
        if self.pool.base_of(model).is_some() {
            return self.remove_adapter(model, out);
        }
        self.pool.remove_model(model, now, out);
        self.schedulers.remove(model, out);
    }

    pub(crate) fn handle_adapter_loaded(
        &mut self,
        pipeline: PipelineId,
        key: AdapterKey,
        outcome: AdapterOutcome,
        now: Instant,
        out: &mut Outbox,
    ) {
        let Some(scheduler) = self.schedulers.with_replica(pipeline) else { return };
        match outcome {
            AdapterOutcome::Loaded => _ = scheduler.finish_adapter_load(pipeline, key, None, out),
            AdapterOutcome::Refused(reason) => {
                if let Some(adapter) = scheduler.finish_adapter_load(pipeline, key, Some(&reason), out) {
                    self.end_adapter_trial(adapter, Trial::Failed(reason), out);
                }
            }
            AdapterOutcome::Broken => self.fail(pipeline, None, "a stage was lost while an adapter loaded", now, out),
        }
        self.end_adapter_trials(now, out);
    }

    pub(crate) fn handle_left(&mut self, worker: WorkerId, now: Instant, out: &mut Outbox) {
        self.remove_worker(worker, Departure::Lost, now, out);
    }

    pub(crate) fn handle_report(
        &mut self,
        pipeline: PipelineId,
        stage: usize,
        report: Report,
        now: Instant,
        out: &mut Outbox,
    ) {
        match report {
            Report::Loaded(share) => self.pool.handle_loaded(pipeline, stage, share, now),
            Report::Ready(step_time) => {
                if let Some(ready) = self.pool.handle_ready(pipeline, stage, step_time, now, out)
                    && let Some(scheduler) = self.schedulers.of(ready.model())
                {
                    scheduler.add_replica(pipeline, ready.stages().clone(), ready.capacity(), ready.step_time(), now);
                }
            }
            Report::Progress(progress) => self.pool.handle_progress(pipeline, stage, progress, now),
            Report::Result { number, rows } => {
                let Some(scheduler) = self.schedulers.with_replica(pipeline) else { return };
                if let Err(mismatch) = scheduler.handle_result(pipeline, number, rows, now, out) {
                    self.fail(pipeline, Some(Culprit { stage, fault: Fault::Own }), &mismatch.to_string(), now, out);
                }
            }
            Report::Failed(fault, cause) => self.fail(pipeline, Some(Culprit { stage, fault }), &cause, now, out),
        }
    }

    pub(crate) fn handle_transferred(
        &mut self,
        pipeline: PipelineId,
        transfer: u64,
        outcome: Outcome,
        now: Instant,
        out: &mut Outbox,
    ) {
        if matches!(outcome, Outcome::Unknown) {
            self.fail(pipeline, None, "a stage did not answer while a state was moved", now, out);
        } else if let Some(scheduler) = self.schedulers.with_replica(pipeline) {
            scheduler.handle_transferred(pipeline, transfer, outcome, now, out);
        }
    }

    pub(crate) fn handle_tick(&mut self, now: Instant, out: &mut Outbox) {
        for stall in self.pool.stalls(|pipeline| self.schedulers.awaited_step(pipeline), now) {
            self.fail(stall.pipeline, Some(stall.culprit), &stall.cause, now, out);
        }
        for (worker, since) in self.pool.members().draining() {
            let is_needed = self.pool.pipeline_of(worker).is_some() || self.schedulers.has_parked_on(worker);
            if !is_needed || now - since > self.settings.drain_timeout {
                self.remove_worker(worker, Departure::Drained, now, out);
            }
        }
        self.pool.plan_if_due(now, out);
        self.end_failed_trials(now, out);
        self.end_adapter_trials(now, out);
        self.schedulers.handle_tick(|model| self.pool.detail_of(model), now, out);
    }

    /// Lets go of every worker, and gives the jobs that were running or waiting.
    pub(crate) fn resign(&mut self, now: Instant, out: &mut Outbox) -> Vec<(SequenceId, Submission)> {
        self.pool.resign(out);
        let jobs = self.schedulers.take_all(now);
        self.end_failed_trials(now, out);
        for id in Vec::from_iter(self.adapter_trials.keys().copied()) {
            self.end_adapter_trial(id, Trial::Failed("the coordinator no longer leads; try again".into()), out);
        }
        jobs
    }

    /// Empties the pipelines that are retiring, closes those that are empty, and hands their workers on.
    fn advance_handovers(&mut self, now: Instant, out: &mut Outbox) {
        self.pool.assign_free_workers(now, out);
        for (pipeline, duty) in self.pool.duties() {
            let Some(scheduler) = self.schedulers.with_replica(pipeline) else { continue };
            scheduler.set_duty(pipeline, duty, out);
            if scheduler.has_retired(pipeline) {
                scheduler.remove_replica(pipeline, "", now, out);
                self.pool.close(pipeline, now, out);
                self.pool.assign_free_workers(now, out);
            }
        }
        self.pool.note_handovers();
    }

    fn remove_worker(&mut self, worker: WorkerId, departure: Departure, now: Instant, out: &mut Outbox) {
        let cause = match departure {
            Departure::Lost => "it left",
            Departure::Drained => "its drain ran out of time",
        };
        while let Some((pipeline, stage)) = self.pool.pipeline_of(worker) {
            self.fail(pipeline, Some(Culprit { stage, fault: Fault::Own }), cause, now, out);
        }
        self.pool.remove(worker, departure, now, out);
    }

    fn fail(&mut self, pipeline: PipelineId, culprit: Option<Culprit>, cause: &str, now: Instant, out: &mut Outbox) {
        let Some(ending) = self.pool.handle_failure(pipeline, culprit, cause, now, out) else { return };
        if let Some(scheduler) = self.schedulers.with_replica(pipeline) {
            scheduler.remove_replica(pipeline, &ending.cause, now, out);
        }
        if let Some(worker) = ending.gone {
            self.remove_worker(worker, Departure::Lost, now, out);
        }
        self.end_failed_trials(now, out);
    }

    /// It joins the pipelines that its base has. None is planned anew for it.
    fn add_adapter(
        &mut self,
        id: ModelId,
        name: String,
        adapter: AdapterSettings,
        commitment: &Commitment,
        now: Instant,
        out: &mut Outbox,
    ) {
        if self.pool.base_of(id).is_some() {
            return;
        }
        if let Commitment::Trial { replaces } = commitment {
            if let Err(trial) = self.pool.check_adapter(adapter, replaces) {
                return out.push(Action::Tried(id, trial));
            }
            self.adapter_trials.insert(id, now);
        }
        if let Some(scheduler) = self.schedulers.of(adapter.base) {
            scheduler.add_adapter(id);
            self.pool.add_adapter(id, name, adapter);
        }
    }

    fn remove_adapter(&mut self, id: ModelId, out: &mut Outbox) {
        if let Some(scheduler) = self.pool.remove_adapter(id).and_then(|base| self.schedulers.of(base)) {
            scheduler.remove_adapter(id, out);
        }
    }

    /// An adapter is ready when every pipeline that takes sequences has it. It waits for one as long as a request does.
    fn end_adapter_trials(&mut self, now: Instant, out: &mut Outbox) {
        for (id, since) in self.adapter_trials.clone() {
            match self.pool.base_of(id).and_then(|base| self.schedulers.get(base)) {
                Some(scheduler) if scheduler.is_open() => {
                    if scheduler.has_loaded(id) {
                        self.end_adapter_trial(id, Trial::Ready, out);
                    }
                }
                Some(_) if now - since < self.settings.pipeline_timeout => {}
                _ => self.end_adapter_trial(id, Trial::Failed("no pipeline serves its base; try again".into()), out),
            }
        }
    }

    /// This does nothing to an adapter that is not on trial.
    fn end_adapter_trial(&mut self, id: ModelId, trial: Trial, out: &mut Outbox) {
        if self.adapter_trials.remove(&id).is_some() {
            if trial != Trial::Ready {
                self.remove_adapter(id, out);
            }
            out.push(Action::Tried(id, trial));
        }
    }

    fn end_failed_trials(&mut self, now: Instant, out: &mut Outbox) {
        while let Some((model, trial)) = self.pool.failed_trial() {
            self.remove_model(model, now, out);
            out.push(Action::Tried(model, trial));
        }
    }
}
