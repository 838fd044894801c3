//! The thread that owns one stage's engine. Each stage has its own, so that one can load while others serve. What it holds
//! has three lifetimes:
//!
//! - **Weights** last as long as the thread.
//! - **Slots** are made anew when their number changes, and are emptied for each assignment.
//! - An **assignment** lasts as long as its coordinator's stream. The next one begins with no adapter.

use std::io;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use skein_model::engine::{Engine, Plan, StepTime};
use skein_model::{DType, Error, Quant, Result, Weights};
use skein_proto::cluster::status_of;
use tokio::runtime::Handle;

use crate::read_ahead::ReadAhead;
use crate::runner::{Channels, Runner};
use crate::telemetry::Telemetry;
use crate::turns::Turns;
use crate::vitals::Vitals;
use crate::weights::Metered;
use crate::{Device, timing};

/// What all of a worker's stages share.
pub(crate) struct Context {
    pub(crate) device: Device,
    pub(crate) turns: Turns,
    pub(crate) hang_timeout: Duration,
    pub(crate) telemetry: Arc<Telemetry>,
    pub(crate) runtime: Handle,
}

/// What an assignment needs on the device.
pub(crate) struct StageSpec {
    pub(crate) model: u64,
    pub(crate) plan: Plan,
    /// What that takes of the worker's memory.
    pub(crate) bytes: u64,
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

pub(crate) struct StageThread {
    /// Without this, the thread frees its engine and ends. It is sent one assignment at a time.
    assignments: Option<mpsc::Sender<(StageSpec, Channels)>>,
    vitals: Arc<Vitals>,
    handle: JoinHandle<()>,
}

impl StageThread {
    pub(crate) fn spawn(context: Arc<Context>) -> io::Result<Self> {
        let (assignments, receiver) = mpsc::channel();
        let vitals = Arc::new(Vitals::default());
        let shared = vitals.clone();
        let run = move || StageLoop { context, vitals: shared, loaded: None }.run(receiver);
        let handle = thread::Builder::new().name("device".into()).spawn(run)?;
        Ok(Self { assignments: Some(assignments), vitals, handle })
    }

    /// The thread must be idle, and have no weights or those of this stage.
    pub(crate) fn serve(&self, stage: StageSpec, channels: Channels) {
        self.vitals.set_busy(true);
        if let Some(assignments) = &self.assignments {
            // A thread that has ended shows as a failure.
            let _ = assignments.send((stage, channels));
        }
    }

    pub(crate) fn end(&mut self) {
        self.assignments = None;
    }

    pub(crate) fn is_ending(&self) -> bool {
        self.assignments.is_none()
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.is_ending() && self.handle.is_finished()
    }

    pub(crate) fn is_idle(&self) -> bool {
        !self.vitals.is_busy()
    }

    pub(crate) fn has_weights(&self) -> bool {
        self.vitals.has_weights()
    }

    pub(crate) fn adapter_bytes(&self) -> u64 {
        self.vitals.adapter_bytes()
    }

    /// Why the device cannot be trusted any more, if it cannot. This is to be asked at an interval.
    pub(crate) fn failure(&self) -> Option<String> {
        let has_died = self.handle.is_finished() && !self.is_ending();
        self.vitals.failure().or_else(|| has_died.then(|| "its thread has ended".into()))
    }
}

struct StageLoop {
    context: Arc<Context>,
    vitals: Arc<Vitals>,
    loaded: Option<Loaded>,
}

/// The weights, with the slots that they were last used with.
struct Loaded {
    engine: Box<dyn Engine>,
    slots: usize,
    step_time: StepTime,
}

impl StageLoop {
    fn run(mut self, assignments: mpsc::Receiver<(StageSpec, Channels)>) {
        for (stage, channels) in assignments {
            let events = channels.events.clone();
            if let Err(error) = self.serve(&stage, channels) {
                let _ = events.blocking_send(Err(status_of(error)));
            }
            self.vitals.set_busy(false);
        }
        self.loaded = None;
        self.context.telemetry.note_memory(self.context.device.used_gpu_memory().ok().flatten());
    }

    fn serve(&mut self, stage: &StageSpec, channels: Channels) -> Result<()> {
        let context = self.context.clone();
        context.telemetry.note_loading();
        let prepared = self.prepare(stage, &channels);
        self.vitals.set_adapter_bytes(0);
        self.vitals.set_has_weights(prepared.is_ok());
        context.telemetry.note_memory(context.device.used_gpu_memory().ok().flatten());
        context.telemetry.note_loaded(if prepared.is_ok() { stage.plan.layers() } else { 0..0 });

        let loaded = self.loaded.insert(prepared?);
        tracing::info!("layers {:?} are ready", stage.plan.layers());
        let is_split = !(stage.plan.is_first() && stage.plan.is_last());
        let runner = Runner {
            engine: &mut *loaded.engine,
            plan: &stage.plan,
            step_time: loaded.step_time,
            stays_awake: is_split && matches!(context.device.backend(), "cuda" | "wgpu"),
            vitals: &self.vitals,
            context: &context,
            turn: None,
        };
        let ended = runner.run(channels);
        if let Err(Error::Failed(cause)) = &ended {
            self.vitals.note_failure(cause.clone());
        }
        ended
    }

    /// Gives an engine with empty slots, and rebuilds only what differs from the last.
    fn prepare(&mut self, stage: &StageSpec, channels: &Channels) -> Result<Loaded> {
        let slots = stage.plan.layout().capacity.slots;
        let mut loaded = match self.loaded.take() {
            Some(loaded) if loaded.slots == slots => loaded,
            Some(loaded) => Loaded { engine: loaded.engine.with_slots(slots)?, slots, ..loaded },
            None => self.load(stage, channels)?,
        };
        loaded.engine.clear()?;
        Ok(loaded)
    }

    fn load(&self, StageSpec { plan, source, weights, .. }: &StageSpec, channels: &Channels) -> Result<Loaded> {
        let device = &self.context.device;
        tracing::info!("loading layers {:?} on {}", plan.layers(), device.name());
        let weights = ReadAhead::new(weights.clone(), plan.layers());
        let weights = Metered::new(&weights, plan.layers(), &channels.events);
        let mut engine = device.load(plan.clone(), source.state_dtype, &weights)?;
        let step_time = timing::step_time(&mut *engine, plan)?;
        Ok(Loaded { engine, slots: plan.layout().capacity.slots, step_time })
    }
}
