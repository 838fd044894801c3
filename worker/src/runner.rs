//! The thread that owns the device: it loads an engine, runs the steps in order, and sends on what they put out.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Instant;

use skein_kernels::Device;
use skein_model::engine::{self, Engine, Output, Plan, Row, Want};
use skein_model::{DType, Result, Tensor, Weights};
use skein_proto::cluster::assign_response::Event as Report;
use skein_proto::cluster::run_steps_request::Part;
use skein_proto::cluster::{AssignResponse, Ready, RunStepsRequest, Step, StepResult, chunks, status_of};
use tokio::runtime::Handle;
use tokio::sync::mpsc::error::TryRecvError;
use tokio::sync::{mpsc, oneshot};
use tonic::Status;

use crate::assignment::{Event, ended};
use crate::weights::Metered;

pub(crate) struct Load {
    pub(crate) plan: Plan,
    pub(crate) state_dtype: Option<DType>,
    pub(crate) weights: Arc<dyn Weights>,
    pub(crate) device: Device,
    pub(crate) device_lock: Arc<Mutex<()>>,
}

pub(crate) enum Order {
    Step { step: Step, inputs: Vec<Tensor> },
    ReadState { slot: u32, reply: oneshot::Sender<Result<Vec<Tensor>>> },
    WriteState { slot: u32, state: Vec<Tensor>, reply: oneshot::Sender<Result<()>> },
}

pub(crate) struct Outlets {
    pub(crate) events: mpsc::Sender<Event>,
    /// The next stage. The last stage sends its results as events.
    pub(crate) next: Option<mpsc::Sender<RunStepsRequest>>,
}

/// Starts the thread. It ends when the orders do, or with an error among the events.
pub(crate) fn spawn(load: Load, orders: mpsc::Receiver<Order>, outlets: Outlets) -> Result<(), Status> {
    let runtime = Handle::current();
    let work = move || {
        let device_lock = load.device_lock.clone();
        let _device = device_lock.lock().unwrap_or_else(PoisonError::into_inner);
        let events = outlets.events.clone();
        if let Err(status) = Runner::load(load, outlets, runtime).and_then(|runner| runner.run(orders)) {
            let _ = events.blocking_send(Err(status));
        }
    };
    match thread::Builder::new().name("device".into()).spawn(work) {
        Ok(_) => Ok(()),
        Err(error) => Err(Status::resource_exhausted(format!("cannot start the device's thread: {error}"))),
    }
}

struct Runner {
    engine: Box<dyn Engine>,
    /// The steps that the engine has not finished.
    in_flight: VecDeque<Step>,
    outlets: Outlets,
    runtime: Handle,
}

impl Runner {
    fn load(
        Load { plan, state_dtype, weights, device, .. }: Load,
        outlets: Outlets,
        runtime: Handle,
    ) -> Result<Self, Status> {
        let (layers, width) = (plan.layers(), plan.shape().width);
        tracing::info!("loading layers {layers:?} on {}", device.name());
        let weights = Metered::new(&*weights, layers.clone(), &outlets.events);
        let mut engine = device.load(plan, state_dtype, &weights).map_err(status_of)?;
        let token_seconds = time_one_token(&mut *engine, layers.start == 0, width).map_err(status_of)?;
        tracing::info!("layers {layers:?} are ready");

        let runner = Self { engine, in_flight: VecDeque::new(), outlets, runtime };
        runner.report(Report::Ready(Ready { token_seconds }))?;
        Ok(runner)
    }

    /// Sleeps while idle. While the device works, it spins: a wake-up would cost a tenth of a short step.
    fn run(mut self, mut orders: mpsc::Receiver<Order>) -> Result<(), Status> {
        loop {
            let order = if self.in_flight.is_empty() {
                orders.blocking_recv().ok_or(TryRecvError::Disconnected)
            } else if self.engine.has_room() {
                orders.try_recv()
            } else {
                Err(TryRecvError::Empty)
            };
            match order {
                Ok(order) => self.handle(order)?,
                Err(TryRecvError::Empty) => thread::yield_now(),
                Err(TryRecvError::Disconnected) => return Ok(()),
            }
            while let Some(output) = self.engine.poll().map_err(status_of)? {
                let step = self.in_flight.pop_front().ok_or_else(ended)?;
                self.deliver(step, output)?;
            }
        }
    }

    fn handle(&mut self, order: Order) -> Result<(), Status> {
        match order {
            Order::Step { step, inputs } => {
                self.engine.submit(&step.clone().unpack()?, &inputs).map_err(status_of)?;
                self.in_flight.push_back(step);
            }
            Order::ReadState { slot, reply } => drop(reply.send(self.engine.read_state(slot))),
            Order::WriteState { slot, state, reply } => drop(reply.send(self.engine.write_state(slot, &state))),
        }
        Ok(())
    }

    fn deliver(&self, step: Step, Output { tokens, logprobs, tensors }: Output) -> Result<(), Status> {
        let mut chunks = tensors.iter().flat_map(chunks);
        if let Some(next) = &self.outlets.next {
            let mut parts = [Part::Step(step)].into_iter().chain(chunks.map(Part::Activations));
            return parts.try_for_each(|part| self.send(next, RunStepsRequest { part: Some(part) }));
        }
        chunks.try_for_each(|chunk| self.report(Report::Logits(chunk)))?;
        self.report(Report::Result(StepResult { number: step.number, tokens, logprobs }))
    }

    fn report(&self, report: Report) -> Result<(), Status> {
        self.send(&self.outlets.events, Ok(AssignResponse { event: Some(report) }))
    }

    /// Waits for room, but not beyond the assignment's end. A link that is broken ends the assignment by itself.
    fn send<T>(&self, outlet: &mpsc::Sender<T>, message: T) -> Result<(), Status> {
        self.runtime.block_on(async {
            tokio::select! {
                Ok(()) = outlet.send(message) => Ok(()),
                () = self.outlets.events.closed() => Err(ended()),
            }
        })
    }
}

/// Warms the engine up and times it, in a slot that is then put back as it was.
fn time_one_token(engine: &mut dyn Engine, is_first: bool, width: usize) -> Result<f32> {
    let step =
        engine::Step { rows: vec![Row { slot: 0, len: 1, want: Want::Sample }], tokens: vec![0], ..Default::default() };
    let names = if is_first { &[][..] } else { &engine::CROSSING };
    let inputs: Vec<_> =
        names.iter().map(|&name| Tensor::from_f32(name, &[1, width], vec![0.; width])).collect::<Result<_>>()?;

    let empty = engine.read_state(0)?;
    engine.run(&step, &inputs)?;
    let started = Instant::now();
    engine.run(&step, &inputs)?;
    let seconds = started.elapsed().as_secs_f32();
    engine.write_state(0, &empty).map(|()| seconds)
}
