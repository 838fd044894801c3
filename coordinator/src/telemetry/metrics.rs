//! The coordinator's metrics. Every label is one of a few words, a model's name, or a place in the pool.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use skein_monitor::Monitor;
use skein_proto::v1::{GetStatusResponse, ModelStatus, Totals, Worker};

use super::request::Outcome;
use crate::driver::Handle;
use crate::states::States;

type Labelled<M> = Family<[(&'static str, &'static str); 1], M>;
type Reading<T> = (&'static str, &'static str, fn(&T) -> u64);

/// Read from the pool's status at each scrape. Only a leader has the pool, so sums over coordinators count it once.
const GAUGES: [Reading<GetStatusResponse>; 5] = [
    ("queued_requests", "Sequences that wait for a slot", |pool| pool.waiting.into()),
    ("running_requests", "Sequences that hold a slot", |pool| pool.running.into()),
    ("open_requests", "Those that are queued or running", |pool| u64::from(pool.waiting) + u64::from(pool.running)),
    ("slots", "How many sequences can run at once", |pool| pool.slots.into()),
    ("epoch", "How many leaders the pool has had", |pool| pool.epoch),
];
const MODEL_GAUGES: [Reading<ModelStatus>; 3] = [
    ("model_serving", "Whether a pipeline serves the model", |model| (model.state == "serving").into()),
    ("model_queued_requests", "The model's sequences that wait for a slot", |model| model.waiting.into()),
    ("model_running_requests", "The model's sequences that hold a slot", |model| model.running.into()),
];
const COUNTERS: [Reading<Totals>; 5] = [
    ("plans", "Plans that started a pipeline", |totals| totals.plans),
    ("failovers", "Pipelines that failed while serving", |totals| totals.failovers),
    ("moved_states", "States moved from worker to worker", |totals| totals.moved_states),
    ("restored_snapshots", "States restored from a snapshot", |totals| totals.restored_snapshots),
    ("replayed_tokens", "Tokens that were read a second time", |totals| totals.replayed_tokens),
];

/// Those that are counted as they happen.
pub(crate) struct Metrics {
    requests: Labelled<Counter>,
    pub(super) request_seconds: Histogram,
    pub(super) first_token_seconds: Histogram,
    pub(super) between_tokens_seconds: Histogram,
    pub(super) prompt_tokens: Counter,
    pub(super) cached_tokens: Counter,
    pub(super) cache_hits: Counter,
    pub(crate) generated_tokens: Counter,
    pub(crate) weight_bytes: Counter,
}

impl Metrics {
    pub(crate) fn new(monitor: &Monitor) -> Self {
        let count = |name, help| monitor.register(name, help, Counter::default());
        let time = |name, help, least| monitor.register(name, help, Histogram::new(exponential_buckets(least, 2., 18)));
        let metrics = Self {
            requests: monitor.register("requests", "Calls that have ended", Labelled::default()),
            request_seconds: time("request_duration_seconds", "From a call's arrival to its end", 4e-3),
            first_token_seconds: time("time_to_first_token_seconds", "From a call's arrival to its first token", 1e-3),
            between_tokens_seconds: time("time_between_tokens_seconds", "From each token to the next", 25e-5),
            prompt_tokens: count("prompt_tokens", "Prompt tokens accepted"),
            cached_tokens: count("cached_tokens", "Prompt tokens that the prefix cache had"),
            cache_hits: count("cache_hits", "Sequences that started from the prefix cache"),
            generated_tokens: count("generated_tokens", "Tokens sampled"),
            weight_bytes: count("weight_bytes", "Weights sent to workers"),
        };
        // A rate needs a zero before the first event.
        Outcome::ALL.into_iter().for_each(|outcome| drop(metrics.requests(outcome)));
        metrics
    }

    pub(super) fn requests(&self, outcome: Outcome) -> Counter {
        self.requests.get_or_create_owned(&[("outcome", outcome.name())])
    }

    /// Adds the metrics that are read from the pool's status at each scrape.
    pub(crate) fn follow_pool(monitor: &Monitor, driver: Handle, states: Arc<States>) {
        let pool = Pool {
            gauges: GAUGES.map(|(name, help, _)| monitor.register(name, help, Gauge::default())),
            counters: COUNTERS.map(|(name, help, _)| monitor.register(name, help, Counter::default())),
            models: MODEL_GAUGES.map(|(name, help, _)| monitor.register(name, help, Family::default())),
            workers: monitor.register("workers", "Workers that have joined", Family::default()),
            pipelines: monitor.register("pipelines", "Copies of a model", Family::default()),
            busy: monitor.register("stage_busy_ratio", "The share of the last second with work", Family::default()),
        };
        let gauge = |name, help| monitor.register(name, help, Gauge::<i64>::default());
        let leads = gauge("coordinator_leads", "Whether this coordinator leads its pool, or is alone");
        let stored_states = gauge("stored_states", "States in the store");
        let stored_bytes = gauge("stored_state_bytes", "What their files take");
        monitor.before_scrape(move || {
            let is_leading = driver.leadership().borrow().is_leading();
            leads.set(is_leading.into());
            let (count, bytes) = states.usage();
            stored_states.set(count as i64);
            stored_bytes.set(bytes as i64);
            let (pool, driver) = (pool.clone(), driver.clone());
            Box::pin(async move { driver.status().await.iter().for_each(|status| pool.set(status, is_leading)) })
        });
    }
}

#[derive(Clone)]
struct Pool {
    gauges: [Gauge; GAUGES.len()],
    counters: [Counter; COUNTERS.len()],
    models: [Family<[(&'static str, String); 1], Gauge>; MODEL_GAUGES.len()],
    workers: Labelled<Gauge>,
    pipelines: Labelled<Gauge>,
    busy: Family<[(&'static str, usize); 2], Gauge<f64, AtomicU64>>,
}

impl Pool {
    fn set(&self, status: &GetStatusResponse, is_leading: bool) {
        for (gauge, (_, _, read)) in self.gauges.iter().zip(GAUGES) {
            gauge.set(read(status) as i64);
        }
        for (counter, (_, _, read)) in self.counters.iter().zip(COUNTERS) {
            counter.inner().fetch_max(status.totals.as_ref().map_or(0, read), Relaxed);
        }
        for (family, (_, _, read)) in self.models.iter().zip(MODEL_GAUGES) {
            family.clear();
            for model in status.models.iter().filter(|_| is_leading) {
                family.get_or_create(&[("model", model.name.clone())]).inc_by(read(model) as i64);
            }
        }
        for state in ["placed", "spare", "draining"] {
            let count = status.workers.iter().filter(|worker| state_of(worker) == state).count();
            self.workers.get_or_create(&[("state", state)]).set(count as i64);
        }
        for state in ["loading", "serving", "retiring"] {
            let count = status.pipelines.iter().filter(|pipeline| pipeline.state == state).count();
            self.pipelines.get_or_create(&[("state", state)]).set(count as i64);
        }
        self.busy.clear();
        for (pipeline, number) in status.pipelines.iter().zip(1..) {
            for (stage, place) in pipeline.stages.iter().zip(1..) {
                self.busy.get_or_create(&[("pipeline", number), ("stage", place)]).set(stage.busy.into());
            }
        }
    }
}

fn state_of(worker: &Worker) -> &'static str {
    match worker {
        Worker { draining: true, .. } => "draining",
        Worker { layers: None, .. } => "spare",
        _ => "placed",
    }
}
