//! The thread that owns the device. What it holds has three lifetimes:
//!
//! - **Weights** stay until others are needed, whichever coordinator asks.
//! - **Slots** are made anew when their number changes, and are emptied for each assignment.
//! - An **assignment** lasts as long as its coordinator's stream.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use skein_model::engine::{Engine, Plan, StepTime};
use skein_model::{DType, Error, Quant, Result, Shape, Weights};
use skein_proto::cluster::status_of;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tonic::Status;

use crate::runner::{Channels, Runner};
use crate::telemetry::Telemetry;
use crate::vitals::Vitals;
use crate::weights::Metered;
use crate::{Device, timing};

#[derive(Clone)]
pub(crate) struct DeviceThread {
    tasks: mpsc::Sender<Task>,
    vitals: Arc<Vitals>,
}

enum Task {
    /// Times one token in one layer of that shape.
    Measure(Shape, Option<Quant>, oneshot::Sender<Result<f32>>),
    Serve(Box<StageSpec>, Channels),
}

/// What an assignment needs on the device.
pub(crate) struct StageSpec {
    pub(crate) plan: Plan,
    pub(crate) source: WeightsSource,
    pub(crate) weights: Arc<dyn Weights>,
}

/// Which weights they are, and the form that they take on the device. Two models of one shape never share this.
#[derive(Clone, PartialEq)]
pub(crate) struct WeightsSource {
    /// Weights with an empty one are never used twice.
    pub(crate) fingerprint: Vec<u8>,
    pub(crate) quant: Option<Quant>,
    pub(crate) state_dtype: Option<DType>,
}

impl DeviceThread {
    pub(crate) fn spawn(device: Device, hang_timeout: Duration, telemetry: Arc<Telemetry>) -> io::Result<Self> {
        let (tasks, receiver) = mpsc::channel(4);
        let vitals = Arc::new(Vitals::default());
        let shared = vitals.clone();
        let runtime = Handle::current();
        thread::Builder::new().name("device".into()).spawn(move || {
            DeviceLoop { device, hang_timeout, vitals: shared, telemetry, runtime, resident: None }.run(receiver);
        })?;
        Ok(Self { tasks, vitals })
    }

    /// Queues an assignment behind the one that is ending.
    pub(crate) fn serve(&self, stage: StageSpec, channels: Channels) -> Result<(), Status> {
        self.tasks.try_send(Task::Serve(Box::new(stage), channels)).map_err(|_| stuck())
    }

    /// The seconds that one token takes in one layer of that shape. They are measured once.
    pub(crate) async fn layer_seconds(&self, shape: Shape, quant: Option<Quant>) -> Result<f32, Status> {
        if let Some(seconds) = self.vitals.layer_seconds(shape, quant) {
            return Ok(seconds);
        }
        let (reply, answer) = oneshot::channel();
        self.tasks.try_send(Task::Measure(shape, quant, reply)).map_err(|_| stuck())?;
        answer.await.map_err(|_| stuck())?.map_err(status_of)
    }

    /// The layers of those weights which are loaded.
    pub(crate) fn held(&self, source: &WeightsSource) -> Option<Range<usize>> {
        self.vitals.held(source)
    }

    /// Completes when the device has failed or hung, and gives the cause.
    pub(crate) async fn failure(&self) -> String {
        tokio::select! {
            biased;
            cause = self.vitals.failure() => cause,
            () = self.tasks.closed() => "its thread has ended".into(),
        }
    }
}

fn stuck() -> Status {
    Status::internal("the device's thread takes no more work")
}

struct DeviceLoop {
    device: Device,
    hang_timeout: Duration,
    vitals: Arc<Vitals>,
    telemetry: Arc<Telemetry>,
    runtime: Handle,
    resident: Option<Resident>,
}

/// The weights that are loaded, with the slots that they were last used with.
struct Resident {
    engine: Box<dyn Engine>,
    slots: usize,
    step_time: StepTime,
}

impl DeviceLoop {
    fn run(mut self, mut tasks: mpsc::Receiver<Task>) {
        while let Some(task) = tasks.blocking_recv() {
            match task {
                Task::Measure(shape, quant, reply) => _ = reply.send(self.measure(shape, quant)),
                Task::Serve(stage, channels) => {
                    let events = channels.events.clone();
                    if let Err(error) = self.serve(&stage, channels) {
                        let _ = events.blocking_send(Err(status_of(error)));
                    }
                }
            }
        }
    }

    fn serve(&mut self, stage: &StageSpec, channels: Channels) -> Result<()> {
        self.telemetry.note_loading();
        let prepared = self.prepare(stage, &channels);
        let layers = if prepared.is_ok() { stage.plan.layers() } else { 0..0 };
        self.vitals.set_held(&stage.source, layers.clone());
        self.telemetry.note_loaded(layers, self.device.used_gpu_memory().ok().flatten());

        let resident = self.resident.insert(prepared?);
        tracing::info!("layers {:?} are ready", stage.plan.layers());
        let is_split = !(stage.plan.is_first() && stage.plan.is_last());
        let runner = Runner {
            engine: &mut *resident.engine,
            plan: &stage.plan,
            step_time: resident.step_time,
            hang_timeout: self.hang_timeout,
            stays_awake: is_split && matches!(self.device.backend(), "cuda" | "wgpu"),
            vitals: &self.vitals,
            telemetry: &self.telemetry,
            runtime: &self.runtime,
        };
        let ended = runner.run(channels);
        if let Err(Error::Failed(cause)) = &ended {
            self.vitals.note_failure(cause.clone());
        }
        ended
    }

    /// Gives an engine with empty slots, and rebuilds only what differs from the last.
    fn prepare(&mut self, stage: &StageSpec, channels: &Channels) -> Result<Resident> {
        let slots = stage.plan.layout().capacity.slots;
        let has_weights = self.vitals.held(&stage.source) == Some(stage.plan.layers());
        let mut resident = match self.resident.take() {
            Some(resident) if has_weights && resident.slots == slots => resident,
            Some(resident) if has_weights => Resident { engine: resident.engine.with_slots(slots)?, slots, ..resident },
            others => {
                // Their memory is needed.
                drop(others);
                self.vitals.clear_held();
                self.load(stage, channels)?
            }
        };
        resident.engine.clear()?;
        Ok(resident)
    }

    fn load(&self, StageSpec { plan, source, weights }: &StageSpec, channels: &Channels) -> Result<Resident> {
        tracing::info!("loading layers {:?} on {}", plan.layers(), self.device.name());
        let weights = Metered::new(&**weights, plan.layers(), &channels.events);
        let mut engine = self.device.load(plan.clone(), source.state_dtype, &weights)?;
        let step_time = timing::step_time(&mut *engine, plan)?;
        Ok(Resident { engine, slots: plan.layout().capacity.slots, step_time })
    }

    fn measure(&mut self, shape: Shape, quant: Option<Quant>) -> Result<f32> {
        self.resident = None;
        self.vitals.clear_held();
        let seconds = timing::layer_seconds(&self.device, shape, quant)?;
        self.vitals.set_layer_seconds(shape, quant, seconds);
        Ok(seconds)
    }
}
