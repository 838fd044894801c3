//! The thread that owns the device. It keeps the last engine loaded, so that a new assignment of the same layers, from
//! this coordinator or the next, starts at once.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use skein_model::engine::{self, Capacity, Engine, OutputKind, Plan, Row};
use skein_model::{Checkpoint, DType, Error, Quant, Result, Shape, Tensor, Weights};
use skein_proto::cluster::status_of;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tonic::Status;

use crate::Device;
use crate::runner::{Channels, Runner};
use crate::telemetry::Telemetry;
use crate::weights::Metered;

#[derive(Clone)]
pub(crate) struct DeviceThread {
    jobs: mpsc::Sender<Job>,
    vitals: Arc<Vitals>,
}

enum Job {
    Measure(Shape, Option<Quant>, oneshot::Sender<Result<f32>>),
    Serve(Box<Load>, Channels),
}

pub(crate) struct Load {
    pub(crate) plan: Plan,
    pub(crate) state_dtype: Option<DType>,
    pub(crate) fingerprint: Vec<u8>,
    pub(crate) weights: Arc<dyn Weights>,
}

/// All that makes one engine differ from another.
#[derive(Clone, PartialEq)]
struct Identity {
    fingerprint: Vec<u8>,
    layers: Range<usize>,
    capacity: Capacity,
    quant: Option<Quant>,
    state_dtype: Option<DType>,
}

/// What others may know while the thread is busy, or stuck.
#[derive(Default)]
pub(crate) struct Vitals(Mutex<Signs>);

#[derive(Default)]
pub(crate) struct Signs {
    /// When the step that is running must have finished.
    pub(crate) deadline: Option<Instant>,
    failure: Option<String>,
    held: Option<Identity>,
    measured: Option<((Shape, Option<Quant>), f32)>,
}

impl Vitals {
    pub(crate) fn signs(&self) -> MutexGuard<'_, Signs> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl DeviceThread {
    pub(crate) fn spawn(device: Device, hang_timeout: Duration, telemetry: Arc<Telemetry>) -> io::Result<Self> {
        let (jobs, mut receiver) = mpsc::channel(4);
        let (vitals, runtime) = (Arc::new(Vitals::default()), Handle::current());
        let shared = vitals.clone();
        thread::Builder::new().name("device".into()).spawn(move || {
            let mut owner = Owner { device, hang_timeout, vitals: shared, telemetry, runtime, engine: None };
            while let Some(job) = receiver.blocking_recv() {
                match job {
                    Job::Measure(shape, quant, reply) => drop(reply.send(owner.measure(shape, quant))),
                    Job::Serve(load, channels) => owner.serve(*load, channels),
                }
            }
        })?;
        Ok(Self { jobs, vitals })
    }

    /// Queues an assignment behind the one that is ending.
    pub(crate) fn serve(&self, load: Load, channels: Channels) -> Result<(), Status> {
        self.jobs.try_send(Job::Serve(Box::new(load), channels)).map_err(|_| stuck())
    }

    /// The seconds that one token takes in one layer of that shape. They are measured once.
    pub(crate) async fn layer_seconds(&self, shape: Shape, quant: Option<Quant>) -> Result<f32, Status> {
        if let Some((_, seconds)) = self.vitals.signs().measured.filter(|(known, _)| *known == (shape, quant)) {
            return Ok(seconds);
        }
        let (reply, answer) = oneshot::channel();
        self.jobs.try_send(Job::Measure(shape, quant, reply)).map_err(|_| stuck())?;
        answer.await.map_err(|_| stuck())?.map_err(status_of)
    }

    /// The layers of that model which are loaded.
    pub(crate) fn held(&self, fingerprint: &[u8], quant: Option<Quant>) -> Option<Range<usize>> {
        let held = self.vitals.signs().held.clone();
        held.filter(|held| held.fingerprint == fingerprint && held.quant == quant).map(|held| held.layers)
    }

    /// Completes when the device has failed or hung.
    pub(crate) async fn failure(&self) -> String {
        // A process that was stopped, and not hung, gets a second look.
        let mut overdue = None;
        loop {
            tokio::time::sleep(Duration::from_millis(200)).await;
            let signs = self.vitals.signs();
            let late = signs.deadline.filter(|deadline| *deadline < Instant::now());
            if let Some(failure) = &signs.failure {
                return failure.clone();
            } else if self.jobs.is_closed() {
                return "its thread has ended".into();
            } else if late.is_some() && std::mem::replace(&mut overdue, late) == late {
                return "a step did not finish in time (--hang-timeout)".into();
            }
        }
    }
}

fn stuck() -> Status {
    Status::internal("the device's thread takes no more work")
}

struct Owner {
    device: Device,
    hang_timeout: Duration,
    vitals: Arc<Vitals>,
    telemetry: Arc<Telemetry>,
    runtime: Handle,
    /// The engine that `Signs::held` describes, and its seconds for a token.
    engine: Option<(Box<dyn Engine>, f32)>,
}

impl Owner {
    fn serve(&mut self, load: Load, channels: Channels) {
        let (events, layers, plan) = (channels.events.clone(), load.plan.layers(), load.plan.clone());
        self.telemetry.update(|standing| standing.is_loading = true);
        let loaded = self.load(load, &channels);
        let layers = if loaded.is_ok() { layers } else { 0..0 };
        self.telemetry.note_loaded(layers, self.device.used_gpu_memory().ok().flatten());
        let ended = match loaded {
            Ok((mut engine, token_seconds)) => {
                let runner = Runner::new(&mut *engine, plan, channels, &self.vitals, &self.telemetry, &self.runtime);
                let ended = runner.run(token_seconds, self.hang_timeout);
                self.engine = Some((engine, token_seconds));
                if let Err(Error::Failed(cause)) = &ended {
                    self.vitals.signs().failure = Some(cause.clone());
                }
                ended
            }
            Err(error) => Err(error),
        };
        if let Err(error) = ended {
            let _ = events.blocking_send(Err(status_of(error)));
        }
    }

    fn load(&mut self, load: Load, channels: &Channels) -> Result<(Box<dyn Engine>, f32)> {
        let Load { plan, state_dtype, fingerprint, weights } = load;
        let (layers, capacity, quant) = (plan.layers(), plan.layout().capacity, plan.quant());
        let identity = Identity { fingerprint, layers, capacity, quant, state_dtype };
        let is_held = self.vitals.signs().held.as_ref() == Some(&identity);
        let (mut engine, token_seconds) = match self.engine.take_if(|_| is_held) {
            Some(kept) => kept,
            None => {
                self.unload();
                tracing::info!("loading layers {:?} on {}", identity.layers, self.device.name());
                let (is_first, shape) = (plan.is_first(), *plan.shape());
                let weights = Metered::new(&*weights, plan.layers(), &channels.events);
                let mut engine = self.device.load(plan, state_dtype, &weights)?;
                let seconds = time_one_token(&mut *engine, is_first, &shape, 2)?;
                (engine, seconds)
            }
        };
        self.vitals.signs().held = None;
        engine.clear()?;
        tracing::info!("layers {:?} are ready", identity.layers);
        self.vitals.signs().held = Some(identity).filter(|identity| !identity.fingerprint.is_empty());
        Ok((engine, token_seconds))
    }

    /// Times a middle layer, which has neither embedding nor head, with random weights.
    fn measure(&mut self, shape: Shape, quant: Option<Quant>) -> Result<f32> {
        self.unload();
        let model = Checkpoint::random(Shape { layers: 3, ..shape })?;
        let plan = Plan::new(*model.shape(), 1..2, Capacity { slots: 1, tokens: 1, logit_rows: 1 })?.with_quant(quant);
        let seconds = time_one_token(&mut *self.device.load(plan, None, &model)?, false, &shape, 8)?;
        self.vitals.signs().measured = Some(((shape, quant), seconds));
        Ok(seconds)
    }

    fn unload(&mut self) {
        self.vitals.signs().held = None;
        self.engine = None;
    }
}

/// The best of a few runs, in slot 0.
fn time_one_token(engine: &mut dyn Engine, is_first: bool, shape: &Shape, runs: usize) -> Result<f32> {
    let rows = vec![Row { slot: 0, len: 1, output: OutputKind::Sample }];
    let step = engine::Step { rows, tokens: vec![0], ..Default::default() };
    let (names, width) = (if is_first { &[] } else { shape.crossing() }, shape.width);
    let input = |&name| Tensor::from_f32(name, &[1, width], (0..width).map(|channel| (channel as f32).sin()).collect());
    let inputs: Vec<_> = names.iter().map(input).collect::<Result<_>>()?;
    (0..runs).try_fold(f32::MAX, |best, _| {
        let started = Instant::now();
        engine.run(&step, &inputs).map(|_| best.min(started.elapsed().as_secs_f32()))
    })
}
