//! Everything that the coordinator decides, as one state machine: events and the time go in, and actions come out. It
//! does no I/O, so the simulation runs this very code on a virtual clock.

pub(crate) mod planner;
mod pool;
mod replan;
mod report;
mod scheduler;
mod work;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use skein_model::Tensor;
use skein_model::engine::{Capacity, RowOutput, Step};
use skein_proto::v1::Totals;

pub(crate) use pool::Member;
use pool::Pool;
pub(crate) use report::describe;
use scheduler::Scheduler;
pub(crate) use skein_model::engine::Logprobs;
pub(crate) use work::{Failure, Finish, InitialState, Job, Permit, SamplingParams, Task, Update};

pub(crate) type WorkerId = u64;
/// Also the assignment's id.
pub(crate) type PipelineId = u64;
/// Grows with each request, so a lower id is an older sequence.
pub(crate) type SequenceId = u64;
/// A pipeline's workers, with their layers.
pub(crate) type Stages = Arc<[(WorkerId, Range<usize>)]>;
/// One sequence's state in all layers.
pub(crate) type State = Arc<[Tensor]>;

#[derive(Debug, Clone)]
pub(crate) struct Settings {
    pub(crate) layers: usize,
    #[expect(dead_code)]
    pub(crate) width: usize,
    pub(crate) vocab: usize,
    pub(crate) stages: Option<usize>,
    /// The slots that a pipeline should have, and how many of them are for the prefix cache.
    pub(crate) slots: usize,
    pub(crate) cache_slots: usize,
    pub(crate) fixed_pool: Option<usize>,
    pub(crate) prefill_chunk: usize,
    pub(crate) snapshot_interval: usize,
    pub(crate) max_snapshots: usize,
    pub(crate) settle_time: Duration,
    pub(crate) step_timeout: Duration,
    pub(crate) pipeline_timeout: Duration,
    pub(crate) drain_timeout: Duration,
}

impl Settings {
    /// How many sequences run at once in that many slots. If memory is short, the cache gives up its share.
    fn running(&self, slots: usize) -> usize {
        slots - slots * self.cache_slots / self.slots
    }
}

#[derive(Debug)]
pub(crate) enum Event {
    Joined(WorkerId, Member),
    /// Its connection closed, or it stopped answering.
    Left(WorkerId),
    Drain(WorkerId),
    Submit(SequenceId, Job),
    Cancel(SequenceId),
    /// A paused sequence keeps its slot, and gets no rows.
    Pause(SequenceId, bool),
    Permit(SequenceId, Permit),
    Report {
        pipeline: PipelineId,
        stage: usize,
        report: Report,
    },
    Transferred {
        pipeline: PipelineId,
        transfer: u64,
        outcome: Outcome,
    },
    Tick,
}

#[derive(Debug)]
pub(crate) enum Report {
    Loaded(f32),
    Ready { token_seconds: f32 },
    Progress { received: u64, finished: u64, busy: f32 },
    Result { number: u64, rows: Vec<RowOutput> },
    Failed(Fault, String),
}

/// Where a stage's failure lies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fault {
    Own,
    LinkBefore,
    LinkAfter,
    /// The worker no longer answers.
    Gone,
}

#[derive(Debug)]
pub(crate) enum Outcome {
    /// With the state, if it was a snapshot.
    Done(Option<State>),
    /// Every stage answered, and at least one said no.
    Refused,
    /// A stage did not answer, so it may still act later.
    Unknown,
}

#[derive(Debug)]
pub(crate) enum Action {
    Assign {
        pipeline: PipelineId,
        stages: Stages,
        stage: usize,
        capacity: Capacity,
    },
    /// All stages are ready: open the stream of steps.
    Open {
        pipeline: PipelineId,
        stages: Stages,
    },
    Step {
        pipeline: PipelineId,
        number: u64,
        step: Step,
    },
    /// Ends the pipeline's streams and transfers.
    Close(PipelineId),
    Transfer {
        pipeline: PipelineId,
        stages: Stages,
        id: u64,
        slot: u32,
        kind: Transfer,
    },
    Discard(Parked),
    /// Ends a membership. A worker that is released exits, and any other joins again if it can.
    Dismiss {
        worker: WorkerId,
        released: bool,
    },
    Deliver(SequenceId, Update),
}

/// A move of one slot's state, on all stages of its pipeline.
#[derive(Debug, Clone)]
pub(crate) enum Transfer {
    /// To the workers' own host memory, under the transfer's id.
    Park,
    /// From other workers' host memory.
    Pull(Parked),
    /// To the coordinator, and from it.
    Snapshot,
    Restore(State),
}

#[derive(Debug, Clone)]
pub(crate) struct Parked {
    pub(crate) key: u64,
    pub(crate) stages: Stages,
}

/// Where the parts of the machine put what they decide.
pub(crate) struct Outbox {
    actions: VecDeque<Action>,
    totals: Totals,
    next_id: u64,
}

impl Outbox {
    fn push(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    fn new_id(&mut self) -> u64 {
        self.next_id = self.next_id.wrapping_add(1);
        self.next_id
    }
}

pub(crate) struct Control {
    settings: Settings,
    pool: Pool,
    scheduler: Scheduler,
    out: Outbox,
}

impl Control {
    /// Ids count from `first_id`. It should be random, so that no worker mistakes one for an earlier coordinator's.
    pub(crate) fn new(settings: Settings, first_id: u64, now: Instant) -> Self {
        let out = Outbox { actions: VecDeque::new(), totals: Totals::default(), next_id: first_id };
        Self { pool: Pool::new(settings.clone(), now), scheduler: Scheduler::new(settings.clone(), now), settings, out }
    }

    pub(crate) fn handle(&mut self, event: Event, now: Instant) {
        let Self { pool, scheduler, out, .. } = self;
        match event {
            Event::Joined(id, member) => pool.handle_join(id, member, now),
            Event::Left(id) => self.remove_worker(id, false, now),
            Event::Drain(id) => pool.handle_drain(id, now, out),
            Event::Submit(id, work) => scheduler.handle_submit(id, work, now, out),
            Event::Cancel(id) => scheduler.handle_cancel(id, out),
            Event::Pause(id, paused) => scheduler.handle_pause(id, paused, out),
            Event::Permit(id, permit) => scheduler.handle_permit(id, permit, out),
            Event::Report { pipeline, stage, report } => self.handle_report(pipeline, stage, report, now),
            Event::Transferred { pipeline, outcome: Outcome::Unknown, .. } => {
                self.fail(pipeline, None, "a stage did not answer while a state was moved", now);
            }
            Event::Transferred { pipeline, transfer, outcome } => {
                scheduler.handle_transferred(pipeline, transfer, outcome, out)
            }
            Event::Tick => self.handle_tick(now),
        }
    }

    /// The next thing to do. Steps are made only when nothing else is left, so that they see all that has happened.
    pub(crate) fn poll(&mut self, now: Instant) -> Option<Action> {
        if self.out.actions.is_empty() {
            self.advance_handovers(now);
            self.scheduler.poll(&mut self.out);
        }
        let action = self.out.actions.pop_front()?;
        if let Action::Step { pipeline, step, .. } = &action {
            self.pool.note_step(*pipeline, step.tokens.len(), now);
        }
        Some(action)
    }

    fn handle_report(&mut self, pipeline: PipelineId, stage: usize, report: Report, now: Instant) {
        match report {
            Report::Result { number, rows } => {
                let is_sound = rows.iter().filter_map(RowOutput::token).all(|id| (id as usize) < self.settings.vocab)
                    && self.pool.note_result(pipeline, number, now)
                    && self.scheduler.handle_result(pipeline, rows, &mut self.out);
                if !is_sound {
                    self.fail(pipeline, Some((stage, Fault::Own)), "its result does not match the step", now);
                }
            }
            Report::Failed(fault, cause) => self.fail(pipeline, Some((stage, fault)), &cause, now),
            report => {
                if let Some(ready) = self.pool.handle_report(pipeline, stage, &report, now) {
                    self.out.push(Action::Open { pipeline, stages: ready.stages.clone() });
                    self.scheduler.add_lane(pipeline, ready.stages.clone(), ready.capacity, ready.token_seconds());
                }
            }
        }
    }

    fn handle_tick(&mut self, now: Instant) {
        while let Some((pipeline, culprit, cause)) = self.pool.overdue(now) {
            self.fail(pipeline, Some(culprit), &cause, now);
        }
        for (worker, is_late) in self.pool.draining(now) {
            if is_late || (self.pool.pipeline_of(worker).is_none() && !self.scheduler.has_parked_on(worker)) {
                self.remove_worker(worker, true, now);
            }
        }
        self.pool.plan_if_due(now, &mut self.out);
        self.scheduler.handle_tick(now, &mut self.out);
    }

    /// Empties the pipelines that are retiring, closes those that are empty, and hands their workers on.
    fn advance_handovers(&mut self, now: Instant) {
        self.pool.assign_free_workers(now, &mut self.out);
        for (pipeline, duty) in self.pool.duties() {
            if self.scheduler.set_duty(pipeline, duty, &mut self.out) {
                self.scheduler.remove_lane(pipeline, &mut self.out);
                self.pool.close(pipeline, now, &mut self.out);
                self.pool.assign_free_workers(now, &mut self.out);
            }
        }
    }

    fn remove_worker(&mut self, worker: WorkerId, released: bool, now: Instant) {
        while let Some((pipeline, stage)) = self.pool.pipeline_of(worker) {
            self.fail(
                pipeline,
                Some((stage, Fault::Own)),
                if released { "its drain ran out of time" } else { "it left" },
                now,
            );
        }
        self.pool.remove(worker, released, now, &mut self.out);
    }

    fn fail(&mut self, pipeline: PipelineId, culprit: Option<(usize, Fault)>, cause: &str, now: Instant) {
        let gone = self.pool.handle_failure(pipeline, culprit, cause, now, &mut self.out);
        self.scheduler.remove_lane(pipeline, &mut self.out);
        if let Some(worker) = gone {
            self.remove_worker(worker, false, now);
        }
    }
}

/// What a pipeline that is ready is to do with its sequences.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Duty {
    Serve,
    /// Take no more, and move those that it has to wherever there is room.
    WindDown,
    /// Park them all now: its workers are wanted for another pipeline.
    Vacate,
}
