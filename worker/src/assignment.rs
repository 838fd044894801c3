//! The network side of one assignment. It lasts as long as the coordinator's stream of events: an error on that stream
//! closes it, and everything here stops when it closes.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use prost::Message;
use skein_model::engine::{AdapterKey, Plan};
use skein_model::{Adapter, Recycler, Tensor};
use skein_proto::cluster::assign_response::Event as Report;
use skein_proto::cluster::run_steps_request::Part;
use skein_proto::cluster::worker_service_client::WorkerServiceClient;
use skein_proto::cluster::{
    Assembler, AssignResponse, LoadAdapterRequest, Progress, ReturnTokensRequest, RunStepsRequest, Step,
    WriteStateRequest, status_of,
};
use skein_proto::transport::{Connection, cause};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tokio_stream::{Stream, StreamExt};
use tonic::{Code, Status, Streaming};

use crate::residents::Residents;
use crate::ring::Ring;
use crate::runner::{Channels, Counters, Outlet, Work};
use crate::stage_thread::StageSpec;
use crate::state_moves::{Direction, StateMove};
use crate::telemetry::Telemetry;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
/// How many messages may wait for a link before the device does. They hold a few steps of a large model's prompt.
const LINK_BACKLOG: usize = 512;

pub(crate) type Answer = Result<AssignResponse, Status>;

pub(crate) struct Assignment {
    pub(crate) id: u64,
    pub(crate) model: u64,
    pub(crate) plan: Plan,
    work: mpsc::Sender<Work>,
    events: mpsc::Sender<Answer>,
    counters: Arc<Counters>,
    telemetry: Arc<Telemetry>,
    has_steps: AtomicBool,
    answers: Weak<Mutex<mpsc::Receiver<Answer>>>,
    /// Only the first stage of a split pipeline has one.
    ring: Option<Ring>,
    activation_buffers: Recycler<Vec<u8>>,
}

/// The worker that a stage sends to.
pub(crate) enum Onward {
    /// It gets the steps, with their activations.
    NextStage(Connection),
    /// It gets the tokens that this, the last stage, samples.
    FirstStage(Connection),
    Nowhere,
}

impl Assignment {
    /// Starts loading. The assignment ends when its stream of answers is dropped.
    pub(crate) fn start(
        id: u64,
        stage: StageSpec,
        residents: Arc<Residents>,
        telemetry: Arc<Telemetry>,
        onward: Onward,
    ) -> (Weak<Self>, Answers) {
        let (work, work_receiver) = mpsc::channel(2);
        let (events, event_receiver) = mpsc::channel(64);
        let answers = Arc::new(Mutex::new(event_receiver));
        let (outlet, link) = match onward {
            Onward::NextStage(next) => {
                let (sender, parts) = mpsc::channel(LINK_BACKLOG);
                (Outlet::NextStage(sender), forward_steps(next, parts).boxed())
            }
            Onward::FirstStage(first) => {
                let (sender, tokens) = mpsc::channel(LINK_BACKLOG);
                (Outlet::Coordinator { first_stage: Some(sender) }, return_tokens(first, tokens).boxed())
            }
            Onward::Nowhere => (Outlet::Coordinator { first_stage: None }, std::future::pending().boxed()),
        };
        let heads_a_ring = stage.plan.is_first() && !stage.plan.is_last();
        let counters = Arc::new(Counters::default());
        let assignment = Arc::new(Self {
            id,
            model: stage.model,
            plan: stage.plan.clone(),
            work,
            events: events.clone(),
            counters: counters.clone(),
            telemetry,
            has_steps: AtomicBool::new(false),
            answers: Arc::downgrade(&answers),
            ring: heads_a_ring.then(|| Ring::new(stage.plan.layout().capacity.slots)),
            activation_buffers: Recycler::default(),
        });
        let channels = Channels { work: work_receiver, events, outlet, counters };

        let handle = Arc::downgrade(&assignment);
        tokio::spawn(async move {
            residents.serve(stage, channels).await;
            tokio::select! {
                () = assignment.events.closed() => {}
                () = assignment.report_progress() => {}
                Some(status) = link => assignment.end(status).await,
            }
        });
        (handle, Answers(answers))
    }

    /// This goes on while the device is stuck, which is when it matters.
    async fn report_progress(&self) {
        let mut busy = 0.;
        loop {
            let since = Instant::now();
            tokio::time::sleep(PROGRESS_INTERVAL).await;
            let busy_now = self.counters.busy_micros.swap(0, Relaxed) as f32 / since.elapsed().as_micros() as f32;
            busy += 0.25 * (busy_now - busy);
            let progress = Progress {
                received: self.counters.received.load(Relaxed),
                finished: self.counters.finished.load(Relaxed),
                chunks: self.counters.chunks.load(Relaxed),
                awaits_token: self.ring.as_ref().is_some_and(Ring::is_waiting),
                awaits_turn: self.counters.awaits_turn.load(Relaxed),
                busy: busy.min(1.),
            };
            let _ = self.events.try_send(Ok(AssignResponse { event: Some(Report::Progress(progress)) }));
        }
    }

    /// Ends it without waiting for its coordinator, which may be frozen, to read the reason.
    pub(crate) fn abort(&self, reason: &str) {
        let _ = self.events.try_send(Err(Status::aborted(reason)));
        if let Some(answers) = self.answers.upgrade() {
            answers.lock().unwrap_or_else(PoisonError::into_inner).close();
        }
    }

    async fn end(&self, status: Status) {
        // If the stream is closed, the assignment has ended already.
        let _ = self.events.send(Err(status)).await;
    }

    /// Feeds the stream of steps to the device, and gives the reason why that stopped.
    pub(crate) async fn run_steps(&self, first: Step, parts: Streaming<RunStepsRequest>) -> Status {
        if self.has_steps.swap(true, Relaxed) {
            return Status::failed_precondition("this assignment already has its stream of steps");
        }
        tokio::select! {
            () = self.events.closed() => ended(),
            Err(status) = self.receive_steps(first, parts) => {
                if !is_an_ending(&status) {
                    let code = if status.code() == Code::InvalidArgument { status.code() } else { Code::DataLoss };
                    self.end(Status::new(code, format!("its steps stopped: {}", cause(&status)))).await;
                }
                status
            }
        }
    }

    async fn receive_steps(
        &self,
        mut message: Step,
        mut parts: Streaming<RunStepsRequest>,
    ) -> Result<Infallible, Status> {
        let mut number = 0;
        let mut ring = self.ring.as_ref().map(|ring| (ring, ring.nothing_sampled()));
        loop {
            if message.assignment != self.id || message.number != number {
                return Err(Status::invalid_argument(format!(
                    "expected step {number} of assignment {:x}, not step {} of {:x}",
                    self.id, message.number, message.assignment
                )));
            }
            let mut step = message.unpack()?;
            let inputs = self.receive_activations(&message, &mut parts).await?;
            self.counters.received.fetch_add(1, Relaxed);
            self.telemetry.link.received.inc_by(message.encoded_len() as u64 + bytes(&inputs));
            if let Some((ring, sampled)) = &mut ring {
                ring.fill_in(&mut step, number, sampled).await?;
                message.tokens.clone_from(&step.tokens);
            }
            self.work.send(Work::Step { message, step, inputs }).await.map_err(|_| ended())?;
            message = next_step(&mut parts).await?;
            number += 1;
        }
    }

    /// The tensors that follow a step. The first stage gets none, and neither does a step without rows.
    async fn receive_activations(
        &self,
        step: &Step,
        parts: &mut Streaming<RunStepsRequest>,
    ) -> Result<Vec<Tensor>, Status> {
        let mut inputs = Vec::new();
        if self.plan.is_first() || step.tokens.is_empty() {
            return Ok(inputs);
        }
        let shape = self.plan.shape();
        let tokens = step.tokens.len().min(self.plan.layout().capacity.tokens);
        let budget = shape.crossing().len() * tokens * shape.width * size_of::<f32>();
        let mut assembler = Assembler::with_buffers(budget, self.activation_buffers.clone());
        while inputs.len() < shape.crossing().len() {
            let Some(Part::Activations(chunk)) = parts.message().await?.and_then(|message| message.part) else {
                return Err(Status::invalid_argument(format!("step {} lacks its activations", step.number)));
            };
            self.counters.chunks.fetch_add(1, Relaxed);
            inputs.extend(assembler.push(chunk)?);
        }
        Ok(inputs)
    }

    pub(crate) fn accept_tokens(&self, message: &ReturnTokensRequest) -> Result<(), Status> {
        self.telemetry.link.received.inc_by(message.encoded_len() as u64);
        match &self.ring {
            Some(ring) => ring.accept(message),
            None => Err(Status::failed_precondition("this is not the first stage of a split pipeline")),
        }
    }

    /// The size of one slot's state in this stage's layers, as it travels.
    pub(crate) fn state_bytes(&self) -> usize {
        self.plan.layout().fields.iter().map(|field| field.len * size_of::<f32>()).sum()
    }

    pub(crate) async fn read_state(&self, slot: u32) -> Result<Vec<Tensor>, Status> {
        let (reply, answer) = oneshot::channel();
        self.begin_move(slot, Direction::Read { so_far: Vec::new(), reply }).await?;
        let state = answer.await.map_err(|_| ended())?;
        self.telemetry.states.sent.inc_by(bytes(&state));
        Ok(state)
    }

    pub(crate) async fn receive_state(
        &self,
        first: WriteStateRequest,
        mut parts: Streaming<WriteStateRequest>,
    ) -> Result<(), Status> {
        let slot = first.slot;
        let mut assembler = Assembler::new(self.state_bytes());
        let mut state = Vec::new();
        let mut part = Some(first);
        while let Some(WriteStateRequest { chunk, .. }) = part {
            state.extend(assembler.push(chunk.unwrap_or_default())?);
            part = tokio::select! {
                () = self.events.closed() => return Err(ended()),
                part = parts.message() => part?,
            };
        }
        assembler.finish()?;
        self.write_state(slot, state).await
    }

    /// A state that is invalid changes nothing.
    pub(crate) async fn write_state(&self, slot: u32, state: Vec<Tensor>) -> Result<(), Status> {
        self.telemetry.states.received.inc_by(bytes(&state));
        let by_layer = self.plan.state_by_layer(&state).map_err(status_of)?.into_iter();
        let (reply, answer) = oneshot::channel();
        self.begin_move(slot, Direction::Write { by_layer, reply }).await?;
        answer.await.map_err(|_| ended())
    }

    /// The stage's share of an adapter, of at most that many bytes.
    pub(crate) async fn receive_adapter(
        &self,
        bytes: u64,
        mut parts: Streaming<LoadAdapterRequest>,
    ) -> Result<Adapter, Status> {
        let mut assembler = Assembler::new(usize::try_from(bytes).unwrap_or(usize::MAX));
        let mut tensors = Vec::new();
        loop {
            let part = tokio::select! {
                () = self.events.closed() => return Err(ended()),
                part = parts.message() => part?,
            };
            let Some(LoadAdapterRequest { chunk, .. }) = part else { break };
            tensors.extend(assembler.push(chunk.unwrap_or_default())?);
        }
        assembler.finish()?;
        let (shape, layers) = (*self.plan.shape(), self.plan.layers());
        let checked = tokio::task::spawn_blocking(move || Adapter::from_tensors(&shape, layers, tensors)).await;
        checked.map_err(|_| ended())?.map_err(status_of)
    }

    /// An adapter that the device refuses changes nothing.
    pub(crate) async fn load_adapter(&self, key: AdapterKey, adapter: Adapter) -> Result<(), Status> {
        let (reply, answer) = oneshot::channel();
        self.work.send(Work::LoadAdapter { key, adapter, reply }).await.map_err(|_| ended())?;
        answer.await.map_err(|_| ended())?.map_err(|error| Status::resource_exhausted(error.to_string()))
    }

    pub(crate) async fn unload_adapter(&self, key: AdapterKey) -> Result<(), Status> {
        self.work.send(Work::UnloadAdapter(key)).await.map_err(|_| ended())
    }

    async fn begin_move(&self, slot: u32, direction: Direction) -> Result<(), Status> {
        self.plan.layout().capacity.check_slot(slot).map_err(status_of)?;
        let state_move = StateMove { slot, layers: self.plan.layers(), direction };
        self.work.send(Work::Move(state_move)).await.map_err(|_| ended())
    }
}

/// The coordinator's end of an assignment's events. The assignment holds it too, to close it without the coordinator.
pub(crate) struct Answers(Arc<Mutex<mpsc::Receiver<Answer>>>);

impl Stream for Answers {
    type Item = Answer;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Answer>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).poll_recv(context)
    }
}

pub(crate) async fn next_step(parts: &mut Streaming<RunStepsRequest>) -> Result<Step, Status> {
    match parts.message().await?.map(|message| message.part) {
        Some(Some(Part::Step(step))) => Ok(step),
        Some(_) => Err(Status::invalid_argument("expected a step, but got activations or an empty message")),
        None => Err(Status::aborted("the stream was closed")),
    }
}

/// Streams to the next stage until that fails. The stream begins at the first step, when that stage is known to be ready.
async fn forward_steps(next: Connection, mut parts: mpsc::Receiver<RunStepsRequest>) -> Option<Status> {
    let mut next = WorkerServiceClient::new(next);
    let first = parts.recv().await?;
    let status = next.run_steps(tokio_stream::once(first).chain(ReceiverStream::new(parts))).await.err()?;
    (!is_an_ending(&status)).then(|| broken_link(&status))
}

/// Streams to the first stage in the same way.
async fn return_tokens(first_stage: Connection, mut tokens: mpsc::Receiver<ReturnTokensRequest>) -> Option<Status> {
    let mut first_stage = WorkerServiceClient::new(first_stage);
    let first = tokens.recv().await?;
    let status = first_stage.return_tokens(tokio_stream::once(first).chain(ReceiverStream::new(tokens))).await.err()?;
    (!is_an_ending(&status)).then(|| broken_link(&status))
}

pub(crate) fn broken_link(status: &Status) -> Status {
    Status::unavailable(format!("its link to the stage that it feeds failed: {}", cause(status)))
}

/// Whether a stream of steps or tokens stopped because the stage at one end of it has ended. That stage reports why.
/// A report of a broken link could overtake its own, and the wrong worker would get the blame.
fn is_an_ending(status: &Status) -> bool {
    status.code() == Code::Aborted
}

pub(crate) fn ended() -> Status {
    Status::aborted("the assignment has ended")
}

fn bytes(tensors: &[Tensor]) -> u64 {
    tensors.iter().map(|tensor| tensor.bytes().len() as u64).sum()
}
