//! Everything that a coordinator decides, as one state machine: [`Event`]s and the time go in, and [`Action`]s come
//! out. It does no I/O and sees no text, so the simulation runs this very code on a virtual clock.
//!
//! - `admission` lets calls in, and knows when the last has ended.
//! - `pool` forms pipelines from the workers that have joined, and ends those that fail.
//! - `scheduler` gives sequences their slots in those pipelines, and puts their rows into steps.
//!
//! This crate is internal to Skein: its items change with the `skein` binary. Programs use `skein-sdk`.

mod action;
mod admission;
mod event;
mod job;
pub mod planner;
mod pool;
mod scheduler;
mod settings;
#[cfg(test)]
mod simulation;
pub mod status;

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use skein_model::Tensor;
use skein_model::engine::RowOutput;

use action::Outbox;
pub use action::{Action, Parked, Transfer};
use admission::Admission;
pub use admission::Refusal;
pub use event::{Event, Fault, Outcome, Progress, Report};
pub use job::{Failure, Finish, InitialState, Job, Permit, SamplingParams, Task, Update};
pub use pool::Member;
use pool::{Culprit, Departure, Pool};
use scheduler::Scheduler;
pub use settings::Settings;
pub use skein_model::engine::Logprobs;

pub type WorkerId = u64;
/// The workers know it as their assignment's id.
pub type PipelineId = u64;
/// A client's call, which may need any number of sequences.
pub type CallId = u64;
/// Ids grow, so a lower one is an older sequence.
pub type SequenceId = u64;
/// A pipeline's workers, each with its layers.
pub type Stages = Arc<[(WorkerId, Range<usize>)]>;
/// One sequence's state in all layers.
pub type State = Arc<[Tensor]>;

/// Whose call it is. Owners get fair shares of the queue and the slots, and never share a cached prefix.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner(pub usize);

/// How the coordinator as a whole stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Health {
    Serving,
    /// Calls are admitted, and wait for a pipeline.
    NoPipeline,
    /// No call is admitted, and those that were are being finished.
    Stopping,
    /// The last call has ended, or the time for that has.
    Stopped,
    /// A fixed pool has shown that it cannot run the model.
    Hopeless,
}

pub struct Control {
    settings: Settings,
    admission: Admission,
    pool: Pool,
    scheduler: Scheduler,
    out: Outbox,
}

impl Control {
    /// The ids that workers see count from `first_id`. It should be random, so that no worker mistakes one for an
    /// earlier coordinator's.
    pub fn new(settings: Settings, first_id: u64, now: Instant) -> Self {
        Self {
            admission: Admission::new(&settings),
            pool: Pool::new(settings.clone(), now),
            scheduler: Scheduler::new(settings.clone(), now),
            out: Outbox::new(first_id),
            settings,
        }
    }

    /// Lets a call in, before its body is read. It stays admitted until [`Event::CallEnded`].
    pub fn admit(&mut self, owner: Owner) -> Result<CallId, Refusal> {
        self.admission.admit(owner, self.scheduler.queued(owner), self.scheduler.room())
    }

    /// Lets in a call that needs no slot, however long the queue is. It is still finished before the server stops.
    pub fn admit_light(&mut self, owner: Owner) -> Result<CallId, Refusal> {
        self.admission.admit_light(owner)
    }

    /// Queues a job. Only a call's first can be refused, since its length was not known at admission.
    pub fn submit(&mut self, job: Job, now: Instant) -> Result<SequenceId, Refusal> {
        let owner = self.admission.owner(job.call)?;
        self.admission.accept(job.call, job.prompt.len(), self.scheduler.queued(owner))?;
        Ok(self.scheduler.submit(owner, job, now, &mut self.out))
    }

    pub fn handle(&mut self, event: Event, now: Instant) {
        let Self { admission, pool, scheduler, out, .. } = self;
        match event {
            Event::Joined(worker, member) => pool.handle_join(worker, member, now, out),
            Event::Left(worker) => self.remove_worker(worker, Departure::Lost, now),
            Event::Drain(worker) => pool.handle_drain(worker, now, out),
            Event::Report { pipeline, stage, report } => self.handle_report(pipeline, stage, report, now),
            Event::Transferred { pipeline, outcome: Outcome::Unknown, .. } => {
                self.fail(pipeline, None, "a stage did not answer while a state was moved", now);
            }
            Event::Transferred { pipeline, transfer, outcome } => {
                scheduler.handle_transferred(pipeline, transfer, outcome, now, out);
            }
            Event::Cancel(id) => scheduler.cancel(id, out),
            Event::Backlog(id, unread) => scheduler.handle_backlog(id, unread, now),
            Event::Permit(id, permit) => scheduler.handle_permit(id, permit),
            Event::CallEnded(call) => admission.end(call),
            Event::Stop => admission.stop(now),
            Event::Tick => self.handle_tick(now),
        }
    }

    /// The next thing to do. Steps are made only when nothing else is left, so that they see all that has happened.
    pub fn poll(&mut self, now: Instant) -> Option<Action> {
        if self.out.is_empty() {
            if self.pool.is_handing_over() {
                self.advance_handovers(now);
            }
            self.scheduler.schedule(now, &mut self.out);
        }
        self.out.pop()
    }

    pub fn health(&self, now: Instant) -> Health {
        if self.pool.is_hopeless() {
            Health::Hopeless
        } else if self.admission.has_stopped(now) {
            Health::Stopped
        } else if self.admission.is_stopping() {
            Health::Stopping
        } else if self.scheduler.is_open() {
            Health::Serving
        } else {
            Health::NoPipeline
        }
    }

    /// Why no pipeline is serving.
    pub fn detail(&self) -> &str {
        self.pool.detail()
    }

    pub fn members(&self) -> impl Iterator<Item = (WorkerId, &Member)> {
        self.pool.members().iter()
    }

    fn handle_report(&mut self, pipeline: PipelineId, stage: usize, report: Report, now: Instant) {
        match report {
            Report::Loaded(share) => self.pool.handle_loaded(pipeline, stage, share, now),
            Report::Ready(step_time) => {
                if let Some(ready) = self.pool.handle_ready(pipeline, stage, step_time, now, &mut self.out) {
                    self.scheduler.add_replica(
                        pipeline,
                        ready.stages().clone(),
                        ready.capacity(),
                        ready.step_time(),
                        now,
                    );
                }
            }
            Report::Progress(progress) => self.pool.handle_progress(pipeline, stage, progress, now),
            Report::Result { number, rows } => self.handle_result(pipeline, stage, number, rows, now),
            Report::Failed(fault, cause) => self.fail(pipeline, Some(Culprit { stage, fault }), &cause, now),
        }
    }

    fn handle_result(&mut self, pipeline: PipelineId, stage: usize, number: u64, rows: Vec<RowOutput>, now: Instant) {
        if let Err(mismatch) = self.scheduler.handle_result(pipeline, number, rows, now, &mut self.out) {
            self.fail(pipeline, Some(Culprit { stage, fault: Fault::Own }), &mismatch.to_string(), now);
        }
    }

    fn handle_tick(&mut self, now: Instant) {
        for stall in self.pool.stalls(|pipeline| self.scheduler.awaited_step(pipeline), now) {
            self.fail(stall.pipeline, Some(stall.culprit), &stall.cause, now);
        }
        for (worker, since) in self.pool.members().draining() {
            let is_needed = self.pool.pipeline_of(worker).is_some() || self.scheduler.has_parked_on(worker);
            if !is_needed || now - since > self.settings.drain_timeout {
                self.remove_worker(worker, Departure::Drained, now);
            }
        }
        self.pool.plan_if_due(now, &mut self.out);
        self.scheduler.handle_tick(self.pool.detail(), now, &mut self.out);
    }

    /// Empties the pipelines that are retiring, closes those that are empty, and hands their workers on.
    fn advance_handovers(&mut self, now: Instant) {
        self.pool.assign_free_workers(now, &mut self.out);
        for (pipeline, role) in self.pool.roles() {
            self.scheduler.set_role(pipeline, role, &mut self.out);
            if self.scheduler.has_retired(pipeline) {
                self.scheduler.remove_replica(pipeline, "", now, &mut self.out);
                self.pool.close(pipeline, now, &mut self.out);
                self.pool.assign_free_workers(now, &mut self.out);
            }
        }
        self.pool.note_handovers();
    }

    fn remove_worker(&mut self, worker: WorkerId, departure: Departure, now: Instant) {
        let cause = match departure {
            Departure::Lost => "it left",
            Departure::Drained => "its drain ran out of time",
        };
        while let Some((pipeline, stage)) = self.pool.pipeline_of(worker) {
            self.fail(pipeline, Some(Culprit { stage, fault: Fault::Own }), cause, now);
        }
        self.pool.remove(worker, departure, now, &mut self.out);
    }

    fn fail(&mut self, pipeline: PipelineId, culprit: Option<Culprit>, cause: &str, now: Instant) {
        let gone = self.pool.handle_failure(pipeline, culprit, cause, now, &mut self.out);
        self.scheduler.remove_replica(pipeline, self.pool.last_failure(), now, &mut self.out);
        if let Some(worker) = gone {
            self.remove_worker(worker, Departure::Lost, now);
        }
    }
}
