//! The network side of one assignment. It lasts as long as the coordinator's stream of events: an error on that stream
//! closes it, and everything here stops when it closes.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use skein_model::Tensor;
use skein_model::engine::Capacity;
use skein_proto::cluster::assign_response::Event as Report;
use skein_proto::cluster::run_steps_request::Part;
use skein_proto::cluster::worker_service_client::WorkerServiceClient;
use skein_proto::cluster::{Assembler, AssignResponse, Progress, RunStepsRequest, Step, WriteStateRequest, status_of};
use skein_proto::transport::{Connection, cause};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};

use crate::device::{DeviceThread, Load};
use crate::runner::{Channels, Counters, Order};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

pub(crate) type Event = Result<AssignResponse, Status>;

pub(crate) struct Assignment {
    pub(crate) id: u64,
    pub(crate) layers: Range<usize>,
    pub(crate) capacity: Capacity,
    pub(crate) state_bytes: usize,
    /// How many tensors of activations come with each step, and their size for each token. The first stage gets none.
    inputs: usize,
    token_bytes: usize,
    orders: mpsc::Sender<Order>,
    events: mpsc::Sender<Event>,
    counters: Arc<Counters>,
    has_steps: AtomicBool,
}

impl Assignment {
    /// Starts loading. The assignment ends when the receiver is dropped.
    pub(crate) fn start(
        id: u64,
        load: Load,
        device: &DeviceThread,
        next: Option<Connection>,
    ) -> Result<(Weak<Self>, mpsc::Receiver<Event>), Status> {
        let (orders, order_receiver) = mpsc::channel(2);
        let (events, event_receiver) = mpsc::channel(64);
        let (forward, forward_receiver) = mpsc::channel(64);
        let (layout, counters) = (load.plan.layout(), Arc::new(Counters::default()));
        let inputs = if load.plan.is_first() { 0 } else { load.plan.shape().crossing().len() };
        let assignment = Arc::new(Self {
            id,
            layers: load.plan.layers(),
            capacity: layout.capacity,
            state_bytes: layout.fields.iter().map(|field| 4 * field.len).sum(),
            inputs,
            token_bytes: inputs * 4 * load.plan.shape().width,
            orders,
            events: events.clone(),
            counters: counters.clone(),
            has_steps: AtomicBool::new(false),
        });
        device.serve(
            load,
            Channels { orders: order_receiver, events, next: next.is_some().then_some(forward), counters },
        )?;

        let handle = Arc::downgrade(&assignment);
        tokio::spawn(async move {
            tokio::select! {
                () = assignment.events.closed() => {}
                () = assignment.report_progress() => {}
                Some(status) = forward_steps(next, forward_receiver) => assignment.end(status).await,
            }
        });
        Ok((handle, event_receiver))
    }

    /// This goes on while the device is stuck, which is when it matters.
    async fn report_progress(&self) {
        let (mut since, mut busy) = (Instant::now(), 0.);
        loop {
            tokio::time::sleep(PROGRESS_INTERVAL).await;
            let Counters { received, finished, busy_micros } = &*self.counters;
            let elapsed = std::mem::replace(&mut since, Instant::now()).elapsed();
            busy += 0.25 * (busy_micros.swap(0, Ordering::Relaxed) as f32 / elapsed.as_micros() as f32 - busy);
            let [received, finished] = [received, finished].map(|count| count.load(Ordering::Relaxed));
            let progress = Report::Progress(Progress { received, finished, busy: busy.min(1.) });
            let _ = self.events.try_send(Ok(AssignResponse { event: Some(progress) }));
        }
    }

    pub(crate) async fn end(&self, status: Status) {
        // If the stream is closed, the assignment has ended already.
        let _ = self.events.send(Err(status)).await;
    }

    /// Feeds the stream of steps to the device, and gives the reason why that stopped.
    pub(crate) async fn run_steps(&self, first: Step, parts: Streaming<RunStepsRequest>) -> Status {
        if self.has_steps.swap(true, Ordering::Relaxed) {
            return Status::failed_precondition("this assignment already has its stream of steps");
        }
        tokio::select! {
            () = self.events.closed() => ended(),
            Err(status) = self.receive_steps(first, parts) => {
                let code = if status.code() == Code::InvalidArgument { status.code() } else { Code::DataLoss };
                self.end(Status::new(code, format!("its steps stopped: {}", cause(&status)))).await;
                status
            }
        }
    }

    async fn receive_steps(&self, mut step: Step, mut parts: Streaming<RunStepsRequest>) -> Result<Infallible, Status> {
        let mut number = 0;
        loop {
            if (step.assignment, step.number) != (self.id, number) {
                let (found, id) = (step.number, step.assignment);
                let message = format!("expected step {number} of assignment {:x}, not step {found} of {id:x}", self.id);
                return Err(Status::invalid_argument(message));
            }
            let mut assembler = Assembler::new(self.token_bytes * step.tokens.len().min(self.capacity.tokens));
            let mut inputs = Vec::new();
            while !step.tokens.is_empty() && inputs.len() < self.inputs {
                let Some(Part::Activations(chunk)) = parts.message().await?.and_then(|message| message.part) else {
                    return Err(Status::invalid_argument(format!("step {number} lacks its activations")));
                };
                inputs.extend(assembler.push(chunk)?);
            }
            self.counters.received.fetch_add(1, Ordering::Relaxed);
            self.orders.send(Order::Step { step, inputs }).await.map_err(|_| ended())?;
            step = next_step(&mut parts).await?;
            number += 1;
        }
    }

    pub(crate) async fn read_state(&self, slot: u32) -> Result<Vec<Tensor>, Status> {
        self.ask(|reply| Order::ReadState { slot, reply }).await
    }

    pub(crate) async fn receive_state(
        &self,
        first: WriteStateRequest,
        mut parts: Streaming<WriteStateRequest>,
    ) -> Result<(), Status> {
        let slot = first.slot;
        let mut assembler = Assembler::new(self.state_bytes);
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

    pub(crate) async fn write_state(&self, slot: u32, state: Vec<Tensor>) -> Result<(), Status> {
        self.ask(|reply| Order::WriteState { slot, state, reply }).await
    }

    async fn ask<T>(&self, order: impl FnOnce(oneshot::Sender<skein_model::Result<T>>) -> Order) -> Result<T, Status> {
        let (reply, answer) = oneshot::channel();
        self.orders.send(order(reply)).await.map_err(|_| ended())?;
        answer.await.map_err(|_| ended())?.map_err(status_of)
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
async fn forward_steps(next: Option<Connection>, mut parts: mpsc::Receiver<RunStepsRequest>) -> Option<Status> {
    let (next, first) = (next?, parts.recv().await?);
    let stream = tokio_stream::once(first).chain(ReceiverStream::new(parts));
    Some(broken_link(&WorkerServiceClient::new(next).run_steps(stream).await.err().unwrap_or_else(ended)))
}

pub(crate) fn broken_link(status: &Status) -> Status {
    Status::unavailable(format!("its link to the next stage failed: {}", cause(status)))
}

fn ended() -> Status {
    Status::aborted("the assignment has ended")
}
