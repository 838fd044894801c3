//! The network side of one assignment. It lasts as long as the coordinator's stream of events: an error on that stream
//! closes it, and everything here stops when it closes.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use skein_model::Tensor;
use skein_proto::cluster::run_steps_request::Part;
use skein_proto::cluster::worker_service_client::WorkerServiceClient;
use skein_proto::cluster::{Assembler, AssignResponse, RunStepsRequest, Step, WriteStateRequest, status_of};
use skein_proto::transport::cause;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Endpoint;
use tonic::{Status, Streaming};

use crate::runner::{self, Load, Order, Outlets};

pub(crate) type Event = Result<AssignResponse, Status>;

pub(crate) struct Assignment {
    pub(crate) id: u64,
    /// The size of the activations that come with each token. The first stage gets none.
    token_bytes: usize,
    step_tokens: usize,
    state_bytes: usize,
    orders: mpsc::Sender<Order>,
    events: mpsc::Sender<Event>,
    has_steps: AtomicBool,
}

impl Assignment {
    /// Starts loading. The assignment ends when the receiver is dropped.
    pub(crate) fn start(
        id: u64,
        load: Load,
        next: Option<Endpoint>,
    ) -> Result<(Weak<Self>, mpsc::Receiver<Event>), Status> {
        let (orders, order_receiver) = mpsc::channel(2);
        let (events, event_receiver) = mpsc::channel(64);
        let (forward, forward_receiver) = mpsc::channel(64);
        let layout = load.plan.layout();
        let assignment = Arc::new(Self {
            id,
            token_bytes: if load.plan.is_first() { 0 } else { 2 * 4 * load.plan.shape().width },
            step_tokens: layout.capacity.tokens,
            state_bytes: layout.fields.iter().map(|field| 4 * field.len).sum(),
            orders,
            events: events.clone(),
            has_steps: AtomicBool::new(false),
        });
        runner::spawn(load, order_receiver, Outlets { events, next: next.is_some().then_some(forward) })?;

        let handle = Arc::downgrade(&assignment);
        tokio::spawn(async move {
            tokio::select! {
                () = assignment.events.closed() => {}
                Some(status) = forward_steps(next, forward_receiver) => assignment.end(status).await,
            }
        });
        Ok((handle, event_receiver))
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
                self.end(Status::new(status.code(), format!("its steps stopped: {}", cause(&status)))).await;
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
            let mut assembler = Assembler::new(self.token_bytes * step.tokens.len().min(self.step_tokens));
            let mut inputs = Vec::new();
            while self.token_bytes > 0 && inputs.len() < 2 {
                let Some(Part::Activations(chunk)) = parts.message().await?.and_then(|message| message.part) else {
                    return Err(Status::invalid_argument(format!("step {number} lacks its activations")));
                };
                inputs.extend(assembler.push(chunk)?);
            }
            self.orders.send(Order::Step { step, inputs }).await.map_err(|_| ended())?;
            step = next_step(&mut parts).await?;
            number += 1;
        }
    }

    pub(crate) async fn read_state(&self, slot: u32) -> Result<Vec<Tensor>, Status> {
        self.ask(|reply| Order::ReadState { slot, reply }).await
    }

    pub(crate) async fn write_state(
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

/// Streams to the next stage until that fails. It connects at the first step, when the next stage is known to be ready.
async fn forward_steps(next: Option<Endpoint>, mut parts: mpsc::Receiver<RunStepsRequest>) -> Option<Status> {
    let (next, first) = (next?, parts.recv().await?);
    let stream = tokio_stream::once(first).chain(ReceiverStream::new(parts));
    let status = WorkerServiceClient::new(next.connect_lazy()).run_steps(stream).await.err().unwrap_or_else(ended);
    let address = next.uri().authority().map(ToString::to_string).unwrap_or_default();
    Some(Status::unavailable(format!("its link to the next stage at {address} failed: {}", cause(&status))))
}

pub(crate) fn ended() -> Status {
    Status::aborted("the assignment has ended")
}
