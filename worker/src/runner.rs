//! One assignment on the device's thread: runs the steps in order, and sends on what they put out.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use prost::Message;
use skein_model::engine::{Engine, Output, Plan, RowOutput};
use skein_model::{Error, Result, Tensor};
use skein_proto::cluster::assign_response::Event as Report;
use skein_proto::cluster::run_steps_request::Part;
use skein_proto::cluster::{AssignResponse, Ready, RunStepsRequest, Step, chunks};
use tokio::runtime::Handle;
use tokio::sync::mpsc::error::TryRecvError;
use tokio::sync::{mpsc, oneshot};

use crate::assignment::Event;
use crate::device::Vitals;
use crate::telemetry::Telemetry;

#[expect(clippy::large_enum_variant, reason = "nearly every order is a step, which a box would slow")]
pub(crate) enum Order {
    Step { step: Step, inputs: Vec<Tensor> },
    ReadState { slot: u32, reply: oneshot::Sender<Result<Vec<Tensor>>> },
    WriteState { slot: u32, state: Vec<Tensor>, reply: oneshot::Sender<Result<()>> },
}

/// The thread's ends of an assignment.
pub(crate) struct Channels {
    pub(crate) orders: mpsc::Receiver<Order>,
    pub(crate) events: mpsc::Sender<Event>,
    /// The next stage. The last stage sends its results as events.
    pub(crate) next: Option<mpsc::Sender<RunStepsRequest>>,
    pub(crate) counters: Arc<Counters>,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) received: AtomicU64,
    pub(crate) finished: AtomicU64,
    pub(crate) busy_micros: AtomicU64,
}

pub(crate) struct Runner<'a> {
    engine: &'a mut dyn Engine,
    plan: Plan,
    channels: Channels,
    vitals: &'a Vitals,
    telemetry: &'a Telemetry,
    runtime: &'a Handle,
    /// The steps that the engine has not finished.
    in_flight: VecDeque<Step>,
}

impl<'a> Runner<'a> {
    pub(crate) fn new(
        engine: &'a mut dyn Engine,
        plan: Plan,
        channels: Channels,
        vitals: &'a Vitals,
        telemetry: &'a Telemetry,
        runtime: &'a Handle,
    ) -> Self {
        Self { engine, plan, channels, vitals, telemetry, runtime, in_flight: VecDeque::new() }
    }

    /// Returns when the orders end or a step is bad, with the engine idle unless it has failed.
    ///
    /// Sleeps while idle. While the device works, it spins: a wake-up would cost a tenth of a short step.
    pub(crate) fn run(mut self, token_seconds: f32, hang_timeout: Duration) -> Result<()> {
        self.report(Report::Ready(Ready { token_seconds }));
        let patience = |step: &Step| {
            hang_timeout
                .max(Duration::try_from_secs_f32(10. * token_seconds * step.tokens.len() as f32).unwrap_or_default())
        };
        let (mut ending, mut busy_since) = (None, Instant::now());
        while ending.is_none() || !self.in_flight.is_empty() {
            let order = if self.in_flight.is_empty() {
                self.channels.orders.blocking_recv().ok_or(TryRecvError::Disconnected)
            } else if self.engine.has_room() && ending.is_none() {
                self.channels.orders.try_recv()
            } else {
                Err(TryRecvError::Empty)
            };
            if let (Ok(Order::Step { step, .. }), true) = (&order, self.in_flight.is_empty()) {
                busy_since = Instant::now();
                self.vitals.signs().deadline = Some(busy_since + patience(step));
            }
            match order.map(|order| self.handle(order)) {
                Ok(Ok(())) => {}
                Ok(Err(failure @ Error::Failed(_))) => return Err(failure),
                Ok(Err(invalid)) => ending = Some(Err(invalid)),
                Err(TryRecvError::Empty) => thread::yield_now(),
                Err(TryRecvError::Disconnected) => ending = Some(Ok(())),
            }
            while let Some(output) = self.engine.poll()?
                && let Some(step) = self.in_flight.pop_front()
            {
                let busy = std::mem::replace(&mut busy_since, Instant::now()).elapsed();
                self.channels.counters.busy_micros.fetch_add(busy.as_micros() as u64, Relaxed);
                self.channels.counters.finished.fetch_add(1, Relaxed);
                // Waiting for the network is no fault of the device's.
                self.vitals.signs().deadline = None;
                let spans = self.telemetry.note_step(&step, busy);
                self.deliver(step, output);
                if let Some(record) = spans {
                    record();
                }
                self.vitals.signs().deadline = self.in_flight.front().map(|step| Instant::now() + patience(step));
            }
        }
        self.vitals.signs().deadline = None;
        ending.unwrap_or(Ok(()))
    }

    fn handle(&mut self, order: Order) -> Result<()> {
        match order {
            Order::Step { step, inputs } => {
                self.telemetry.link.received.inc_by(step.encoded_len() as u64 + bytes(&inputs));
                let unpacked = step.unpack().map_err(|status| Error::Invalid(status.message().into()))?;
                self.engine.submit(&unpacked, &inputs)?;
                self.in_flight.push_back(step);
            }
            Order::ReadState { slot, reply } => {
                let state = self.plan.layers().map(|layer| self.engine.read_state(slot, layer));
                let state = state.collect::<Result<Vec<_>>>().map(|layers| layers.concat());
                self.telemetry.states.sent.inc_by(state.as_deref().map_or(0, bytes));
                let _ = reply.send(state);
            }
            Order::WriteState { slot, state, reply } => {
                self.telemetry.states.received.inc_by(bytes(&state));
                let written = self.plan.state_by_layer(&state).and_then(|layers| {
                    self.plan
                        .layers()
                        .zip(layers)
                        .try_for_each(|(layer, state)| self.engine.write_state(slot, layer, &state))
                });
                let _ = reply.send(written);
            }
        }
        Ok(())
    }

    fn deliver(&self, mut step: Step, output: Output) {
        step.carry_hidden(&output.rows);
        if let Some(next) = &self.channels.next {
            let parts =
                [Part::Step(step)].into_iter().chain(output.activations.iter().flat_map(chunks).map(Part::Activations));
            return parts.for_each(|part| self.send(next, self.counted(RunStepsRequest { part: Some(part) })));
        }
        let shape = self.plan.shape();
        for row in &output.rows {
            if let RowOutput::Logits(values) = row
                && let Ok(logits) =
                    Tensor::from_f32("logits", &[values.len() / shape.vocab, shape.vocab], values.clone())
            {
                chunks(&logits).for_each(|chunk| self.report(Report::Logits(chunk)));
            }
        }
        self.report(Report::Result(step.result(output.rows, shape.width)));
    }

    fn report(&self, report: Report) {
        self.send(&self.channels.events, Ok(self.counted(AssignResponse { event: Some(report) })));
    }

    fn counted<T: Message>(&self, message: T) -> T {
        self.telemetry.link.sent.inc_by(message.encoded_len() as u64);
        message
    }

    /// Waits for room, but not beyond the assignment's end. A link that is broken ends the assignment by itself.
    fn send<T>(&self, outlet: &mpsc::Sender<T>, message: T) {
        self.runtime.block_on(async {
            tokio::select! {
                Ok(()) = outlet.send(message) => {}
                () = self.channels.events.closed() => {}
            }
        });
    }
}

fn bytes(tensors: &[Tensor]) -> u64 {
    tensors.iter().map(|tensor| tensor.bytes().len() as u64).sum()
}
