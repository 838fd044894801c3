//! What coordinator and worker show to those who watch them: `/livez`, `/readyz` and `/metrics`, and their traces.
//!
//! This crate is internal to Skein: its items change with the `skein` binary. Programs use `skein-sdk`.

pub mod trace;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use futures_util::future::BoxFuture;
use prometheus_client::encoding::{prometheus_text, text};
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::{Metric, Registry};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// One server's readiness and metrics. Clones share them.
#[derive(Clone)]
pub struct Monitor(Arc<Shared>);

struct Shared {
    registry: Mutex<Registry>,
    /// Or why the server is not ready. No key guards this, so it names no worker and no address.
    readiness: Mutex<Result<(), &'static str>>,
    ready: Gauge,
    refresh: OnceLock<Box<dyn Fn() -> BoxFuture<'static, ()> + Send + Sync>>,
}

impl Monitor {
    pub fn coordinator() -> Self {
        Self::new("coordinator")
    }

    pub fn worker() -> Self {
        Self::new("worker")
    }

    fn new(role: &'static str) -> Self {
        let (mut registry, ready) = (Registry::with_prefix("skein"), Gauge::default());
        registry.register("build", "The server", Info::new([("role", role), ("version", env!("CARGO_PKG_VERSION"))]));
        registry.register(format!("{role}_ready"), "Whether /readyz says yes", ready.clone());
        let (registry, readiness) = (Mutex::new(registry), Mutex::new(Err("starting")));
        Self(Arc::new(Shared { registry, readiness, ready, refresh: OnceLock::new() }))
    }

    pub fn set_readiness(&self, readiness: Result<(), &'static str>) {
        *lock(&self.0.readiness) = readiness;
        self.0.ready.set(readiness.is_ok().into());
    }

    /// Shows the metric as `skein_{name}`, and a counter as `skein_{name}_total`.
    pub fn register<M: Metric + Clone>(&self, name: &str, help: &str, metric: M) -> M {
        lock(&self.0.registry).register(name, help, metric.clone());
        metric
    }

    /// Has `refresh` run before each scrape, so that gauges cost nothing while nobody looks.
    pub fn before_scrape(&self, refresh: impl Fn() -> BoxFuture<'static, ()> + Send + Sync + 'static) {
        self.0.refresh.get_or_init(|| Box::new(refresh));
    }

    pub fn routes(&self) -> Router {
        Router::new()
            .route("/livez", get(async || "live\n"))
            .route("/readyz", get(readiness))
            // Clients of vLLM and llama.cpp look here.
            .route("/health", get(readiness))
            .route("/metrics", get(metrics))
            .with_state(self.clone())
    }
}

async fn readiness(State(monitor): State<Monitor>) -> impl IntoResponse {
    match *lock(&monitor.0.readiness) {
        Ok(()) => (StatusCode::OK, "ready\n".to_owned()),
        Err(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")),
    }
}

async fn metrics(State(monitor): State<Monitor>, headers: HeaderMap) -> Result<impl IntoResponse, StatusCode> {
    if let Some(refresh) = monitor.0.refresh.get() {
        refresh().await;
    }
    let mut page = String::new();
    let registry = lock(&monitor.0.registry);
    let (kind, written) = if prefers_open_metrics(&headers) {
        (OPEN_METRICS, text::encode(&mut page, &registry))
    } else {
        (PROMETHEUS_TEXT, prometheus_text::encode(&mut page, &registry))
    };
    written.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(header::CONTENT_TYPE, kind), (header::VARY, "accept")], page))
}

/// Every scraper reads Prometheus's older format, so OpenMetrics goes only to one that names it.
fn prefers_open_metrics(headers: &HeaderMap) -> bool {
    let mut open_metrics = 0f32;
    let mut plain = 0f32;
    let values = headers.get_all(header::ACCEPT).iter().filter_map(|value| value.to_str().ok());
    for range in values.flat_map(|value| value.split(',')) {
        let range = range.to_ascii_lowercase();
        let mut parts = range.split(';').map(str::trim);
        let kind = parts.next();
        let quality = parts.find_map(|part| part.strip_prefix("q=")?.parse().ok()).unwrap_or(1.);
        match kind {
            Some("application/openmetrics-text") => open_metrics = open_metrics.max(quality),
            Some("text/plain") => plain = plain.max(quality),
            _ => {}
        }
    }
    open_metrics > 0. && open_metrics >= plain
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
