//! What coordinator and worker show to those who watch them: `/livez`, `/readyz` and `/metrics`, and their traces.
//!
//! This crate is internal to Skein: its items change with the `skein` binary. Programs use `skein-sdk`.

pub mod trace;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use futures_util::future::BoxFuture;
use prometheus_client::encoding::text;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::{Metric, Registry};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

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

async fn metrics(State(monitor): State<Monitor>) -> Result<impl IntoResponse, StatusCode> {
    if let Some(refresh) = monitor.0.refresh.get() {
        refresh().await;
    }
    let mut page = String::new();
    text::encode(&mut page, &lock(&monitor.0.registry)).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(header::CONTENT_TYPE, OPEN_METRICS)], page))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
