//! The worker's readiness, metrics and spans.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use opentelemetry::KeyValue;
use opentelemetry::trace::{SpanBuilder, TraceContextExt};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use skein_monitor::{Monitor, trace};
use skein_proto::cluster::Step;

pub(crate) struct Telemetry {
    id: String,
    monitor: Monitor,
    readiness: Mutex<Readiness>,
    steps: Counter,
    tokens: Counter,
    busy_seconds: Counter<f64, AtomicU64>,
    layers: [Gauge; 2],
    used_memory: Gauge,
    /// Steps and activations come in, and go out to the next stage, or as results to the coordinator.
    pub(crate) link: Traffic,
    pub(crate) states: Traffic,
}

#[derive(Default)]
pub(crate) struct Readiness {
    pub(crate) is_member: bool,
    /// How many stages are loading.
    loads: usize,
    pub(crate) is_draining: bool,
}

/// In bytes.
pub(crate) struct Traffic {
    pub(crate) received: Counter,
    pub(crate) sent: Counter,
}

impl Telemetry {
    pub(crate) fn new(id: String, monitor: Monitor, offered_memory: u64) -> Self {
        let count = |name, help| monitor.register(name, help, Counter::default());
        let gauge = |name, help| monitor.register(name, help, Gauge::default());
        let traffic = |name, help| {
            let family = monitor.register(name, help, Family::<[(&str, &str); 1], Counter>::default());
            let [received, sent] = ["in", "out"].map(|way| family.get_or_create_owned(&[("direction", way)]));
            Traffic { received, sent }
        };
        gauge("device_memory_offered_bytes", "The memory that the coordinator may fill").set(offered_memory as i64);
        let telemetry = Self {
            steps: count("worker_steps", "Steps finished"),
            tokens: count("worker_tokens", "Tokens run through this worker's layers"),
            busy_seconds: monitor.register(
                "worker_busy_seconds",
                "Time in which the device had work",
                Counter::default(),
            ),
            layers: [
                gauge("worker_first_layer", "The first layer held, of the model that was assigned last"),
                gauge("worker_end_layer", "One past the last"),
            ],
            used_memory: gauge("device_memory_used_bytes", "In use on the card, or by this process on the CPU"),
            link: traffic("link_bytes", "Steps, activations and results, from the stage before and to the one after"),
            states: traffic("state_bytes", "States written to slots, and read from them"),
            id,
            monitor,
            readiness: Mutex::default(),
        };
        telemetry.update(|_| ());
        telemetry
    }

    /// A spare is ready: it does all that it is asked to, and a rollout must not wait for it to be given layers.
    pub(crate) fn update(&self, change: impl FnOnce(&mut Readiness)) {
        let mut readiness = self.readiness.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut readiness);
        self.monitor.set_readiness(match *readiness {
            Readiness { is_draining: true, .. } => Err("draining"),
            Readiness { is_member: false, .. } => Err("waiting for the coordinator"),
            Readiness { loads: 1.., .. } => Err("loading"),
            _ => Ok(()),
        });
    }

    pub(crate) fn note_loading(&self) {
        self.update(|readiness| readiness.loads += 1);
    }

    pub(crate) fn note_loaded(&self, layers: Range<usize>) {
        self.layers[0].set(layers.start as i64);
        self.layers[1].set(layers.end as i64);
        self.update(|readiness| readiness.loads -= 1);
    }

    /// All buffers are planned at load, so memory is read only when weights come or go.
    pub(crate) fn note_memory(&self, gpu_memory: Option<u64>) {
        self.used_memory.set(gpu_memory.or_else(resident_memory).unwrap_or(0) as i64);
    }

    /// Counts a step that has just finished. What is returned makes its spans, which can wait until it is on its way.
    pub(crate) fn note_step(
        &self,
        step: &Step,
        layers: Range<usize>,
        busy: Duration,
    ) -> Option<impl FnOnce() + use<'_>> {
        self.steps.inc();
        self.tokens.inc_by(step.tokens.len() as u64);
        self.busy_seconds.inc_by(busy.as_secs_f64());
        let parents = (!step.traceparents.is_empty()).then(|| step.traceparents.clone())?;
        let (ended, number, rows, tokens) = (SystemTime::now(), step.number, step.slots.len(), step.tokens.len());
        Some(move || {
            let name = if tokens == 0 { "head".to_owned() } else { format!("layers {layers:?}") };
            let span = SpanBuilder::from_name(name).with_start_time(ended - busy).with_attributes([
                KeyValue::new("skein.worker.id", self.id.clone()),
                KeyValue::new("skein.step.number", number as i64),
                KeyValue::new("skein.step.rows", rows as i64),
                KeyValue::new("skein.step.tokens", tokens as i64),
            ]);
            for parent in parents.iter().take(rows) {
                let parent = trace::remote(|header| (header == "traceparent").then_some(parent));
                trace::start(span.clone(), &parent).span().end_with_timestamp(ended);
            }
        })
    }
}

fn resident_memory() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next())?;
    kibibytes.parse::<u64>().ok().map(|kibibytes| 1024 * kibibytes)
}
