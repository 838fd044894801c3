//! One assignment on its stage's thread: it runs the steps in order, and sends on what they put out.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use prost::Message;
use skein_model::engine::{self, AdapterKey, Engine, Output, Plan, RowOutput, StepTime};
use skein_model::{Adapter, Error, Result, Tensor};
use skein_proto::cluster::assign_response::Event as Report;
use skein_proto::cluster::run_steps_request::Part;
use skein_proto::cluster::{AssignResponse, Ready, ReturnTokensRequest, RunStepsRequest, Step, chunks};
use tokio::sync::mpsc::error::{TryRecvError, TrySendError};
use tokio::sync::{mpsc, oneshot};

use crate::assignment::Answer;
use crate::stage_thread::Context;
use crate::state_moves::{StateMove, StateMoves};
use crate::turns::Turn;
use crate::vitals::Vitals;

/// While states move, they and the steps take turns. A turn of moving lasts as long as the last step, within these.
const SHORTEST_TURN: Duration = Duration::from_millis(1);
const LONGEST_TURN: Duration = Duration::from_millis(20);
/// A coordinator has only a few moves under way. With more than this, nothing else is taken until one has finished.
const MAX_MOVES: usize = 16;
/// How long a stage that stays awake waits for its next step before it sleeps. A token takes less to go round a ring.
const AWAKE_TIME: Duration = Duration::from_millis(10);
/// While it is awake, it wakes a thread of the runtime this often. One that has slept for longer takes about 50 µs more to
/// pass a message on, at each hop of each token.
const NUDGE_INTERVAL: Duration = Duration::from_micros(30);

#[expect(clippy::large_enum_variant, reason = "nearly all work is steps, which a box would slow")]
pub(crate) enum Work {
    /// A step, as it goes on to the next stage and as the engine takes it, with the activations of the stage before.
    Step {
        message: Step,
        step: engine::Step,
        inputs: Vec<Tensor>,
    },
    Move(StateMove),
    LoadAdapter {
        key: AdapterKey,
        adapter: Adapter,
        reply: oneshot::Sender<Result<()>>,
    },
    UnloadAdapter(AdapterKey),
}

/// The thread's ends of an assignment.
pub(crate) struct Channels {
    pub(crate) work: mpsc::Receiver<Work>,
    pub(crate) events: mpsc::Sender<Answer>,
    pub(crate) outlet: Outlet,
    pub(crate) counters: Arc<Counters>,
}

/// Where a stage's output goes.
pub(crate) enum Outlet {
    NextStage(mpsc::Sender<RunStepsRequest>),
    /// Results are events. If the first stage is another worker, it gets the sampled tokens too.
    Coordinator {
        first_stage: Option<mpsc::Sender<ReturnTokensRequest>>,
    },
}

/// What the stage reports as its progress.
#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) received: AtomicU64,
    pub(crate) finished: AtomicU64,
    pub(crate) chunks: AtomicU64,
    pub(crate) busy_micros: AtomicU64,
    pub(crate) awaits_turn: AtomicBool,
}

pub(crate) struct Runner<'a> {
    pub(crate) engine: &'a mut dyn Engine,
    pub(crate) plan: &'a Plan,
    pub(crate) step_time: StepTime,
    /// A stage of a split pipeline is idle between tokens. On a GPU, it has cores to spare for waiting awake.
    pub(crate) stays_awake: bool,
    pub(crate) vitals: &'a Vitals,
    pub(crate) context: &'a Context,
    /// It holds the device while it has steps there.
    pub(crate) turn: Option<Turn<'a>>,
}

/// The work that the thread has taken and not finished.
struct Unfinished {
    steps: VecDeque<Step>,
    moves: StateMoves,
    /// When the device began the oldest of those steps, or else finished its last.
    busy_since: Instant,
    last_step_time: Duration,
}

impl Runner<'_> {
    /// Returns when the work ends or a step is bad, with the engine idle unless it has failed.
    pub(crate) fn run(mut self, mut channels: Channels) -> Result<()> {
        let ready = Ready { token_seconds: self.step_time.one_token, seconds_per_token: self.step_time.per_token };
        self.report(&channels, Report::Ready(ready));
        let mut unfinished = Unfinished {
            steps: VecDeque::new(),
            moves: StateMoves::default(),
            busy_since: Instant::now(),
            last_step_time: Duration::ZERO,
        };
        let ended = self.serve(&mut channels, &mut unfinished);
        if !matches!(ended, Err(Error::Failed(_))) {
            while !unfinished.steps.is_empty() {
                self.finish_steps(&channels, &mut unfinished)?;
            }
        }
        self.vitals.set_deadline(None);
        ended
    }

    /// Sleeps while idle. While the device works, this spins: a wake-up would cost a tenth of a short step.
    fn serve(&mut self, channels: &mut Channels, unfinished: &mut Unfinished) -> Result<()> {
        let mut nudged = Instant::now();
        loop {
            // Moving a state waits for the device, so it is done between two steps, and no step is queued behind another.
            let is_moving = unfinished.moves.len() > 0;
            if is_moving && unfinished.steps.is_empty() {
                self.vitals.set_deadline(Some(self.context.hang_timeout));
                unfinished.moves.advance(self.engine, unfinished.last_step_time.clamp(SHORTEST_TURN, LONGEST_TURN))?;
                self.vitals.set_deadline(None);
            }
            let can_take = if is_moving {
                unfinished.steps.is_empty() && unfinished.moves.len() < MAX_MOVES
            } else {
                self.engine.has_room() && (unfinished.steps.is_empty() || !self.context.turns.is_wanted())
            };
            let is_idle = unfinished.steps.is_empty() && unfinished.moves.len() == 0;
            let expects_a_step = self.stays_awake && unfinished.busy_since.elapsed() < AWAKE_TIME;
            let work = if is_idle && !expects_a_step {
                channels.work.blocking_recv().ok_or(TryRecvError::Disconnected)
            } else if can_take {
                channels.work.try_recv()
            } else {
                Err(TryRecvError::Empty)
            };
            match work {
                Ok(Work::Step { message, step, inputs }) => {
                    self.take_turn(&channels.counters);
                    self.submit(message, &step, &inputs, unfinished)?;
                }
                Ok(Work::Move(state_move)) => unfinished.moves.push(state_move),
                Ok(Work::LoadAdapter { key, adapter, reply }) => {
                    let loaded = self.engine.load_adapter(key, &adapter);
                    self.vitals.set_adapter_bytes(self.engine.adapter_bytes());
                    let _ = reply.send(loaded);
                }
                Ok(Work::UnloadAdapter(key)) => {
                    self.engine.unload_adapter(key)?;
                    self.vitals.set_adapter_bytes(self.engine.adapter_bytes());
                }
                Err(TryRecvError::Empty) => {
                    if self.stays_awake && nudged.elapsed() > NUDGE_INTERVAL {
                        nudged = Instant::now();
                        self.context.runtime.spawn(async {});
                    }
                    thread::yield_now();
                }
                Err(TryRecvError::Disconnected) => return Ok(()),
            }
            self.finish_steps(channels, unfinished)?;
        }
    }

    fn take_turn(&mut self, counters: &Counters) {
        if self.turn.is_none() {
            counters.awaits_turn.store(true, Relaxed);
            self.turn = Some(self.context.turns.take());
            counters.awaits_turn.store(false, Relaxed);
        }
    }

    fn submit(
        &mut self,
        message: Step,
        step: &engine::Step,
        inputs: &[Tensor],
        unfinished: &mut Unfinished,
    ) -> Result<()> {
        if unfinished.steps.is_empty() {
            unfinished.busy_since = Instant::now();
            self.watch(Some(&message));
        }
        unfinished.moves.finish_before(step, self.engine)?;
        self.engine.submit(step, inputs)?;
        unfinished.steps.push_back(message);
        Ok(())
    }

    /// Sends on the steps that the device has finished. This does not wait for one.
    fn finish_steps(&mut self, channels: &Channels, unfinished: &mut Unfinished) -> Result<()> {
        while let Some(output) = self.engine.poll()?
            && let Some(step) = unfinished.steps.pop_front()
        {
            let took = unfinished.busy_since.elapsed();
            unfinished.busy_since += took;
            unfinished.last_step_time = took;
            self.step_time.observe(step.tokens.len(), took);
            channels.counters.busy_micros.fetch_add(took.as_micros() as u64, Relaxed);
            channels.counters.finished.fetch_add(1, Relaxed);

            // Waiting for the network is no fault of the device's.
            self.watch(None);
            if unfinished.steps.is_empty() {
                self.turn = None;
            }
            let context = self.context;
            let spans = context.telemetry.note_step(&step, self.plan.layers(), took);
            self.deliver(channels, step, output)?;
            if let Some(record) = spans {
                record();
            }
            self.watch(unfinished.steps.front());
        }
        Ok(())
    }

    /// Gives the watchdog the deadline of the step that the device works on, if there is one.
    fn watch(&self, step: Option<&Step>) {
        self.vitals.set_deadline(step.map(|step| self.step_time.limit(step.tokens.len(), self.context.hang_timeout)));
    }

    fn deliver(&mut self, channels: &Channels, mut step: Step, output: Output) -> Result<()> {
        step.carry_hidden(&output.rows);
        match &channels.outlet {
            Outlet::NextStage(next) => {
                let activations = output.activations.iter().flat_map(chunks).map(Part::Activations);
                for part in [Part::Step(step)].into_iter().chain(activations) {
                    self.send(channels, next, self.counted(RunStepsRequest { part: Some(part) }));
                }
                return Ok(());
            }
            // The first stage's device may be idle until it has these, so they go first.
            Outlet::Coordinator { first_stage: Some(first_stage) } => {
                let tokens = sampled_tokens(&step, &output.rows);
                if !tokens.slots.is_empty() {
                    self.send(channels, first_stage, self.counted(tokens));
                }
            }
            Outlet::Coordinator { first_stage: None } => {}
        }
        let shape = self.plan.shape();
        for row in &output.rows {
            if let RowOutput::Logits(values) = row {
                let logits = Tensor::from_f32("logits", &[values.len() / shape.vocab, shape.vocab], values.clone())?;
                chunks(&logits).for_each(|chunk| self.report(channels, Report::Logits(chunk)));
            }
        }
        self.report(channels, Report::Result(step.result(output.rows, shape.width)));
        Ok(())
    }

    fn report(&mut self, channels: &Channels, report: Report) {
        self.send(channels, &channels.events, Ok(self.counted(AssignResponse { event: Some(report) })));
    }

    fn counted<T: Message>(&self, message: T) -> T {
        self.context.telemetry.link.sent.inc_by(message.encoded_len() as u64);
        message
    }

    /// Waits for room, but not beyond the assignment's end. A link that is broken ends the assignment by itself.
    fn send<T>(&mut self, channels: &Channels, outlet: &mpsc::Sender<T>, message: T) {
        let Err(TrySendError::Full(message)) = outlet.try_send(message) else { return };
        // The next stage may be waiting for its own device, which another model holds while it waits for this one.
        self.turn = None;
        self.context.runtime.block_on(async {
            tokio::select! {
                Ok(()) = outlet.send(message) => {}
                () = channels.events.closed() => {}
            }
        });
    }
}

fn sampled_tokens(step: &Step, outputs: &[RowOutput]) -> ReturnTokensRequest {
    let mut message = ReturnTokensRequest { assignment: step.assignment, number: step.number, ..Default::default() };
    for (&slot, output) in step.slots.iter().zip(outputs) {
        // A row that ran ahead of a failed one must not wait for ever. Nobody will look at its output.
        if let RowOutput::Sampled(..) | RowOutput::NotFinite = output {
            message.slots.push(slot);
            message.tokens.push(output.token().unwrap_or(0));
        }
    }
    message
}
