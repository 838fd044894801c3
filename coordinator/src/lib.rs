//! The coordinator: it admits workers, divides the models among them, schedules steps, and serves the client API.
//!
//! It has two halves. The front end (`admission`, `grpc`, `http`, `api`, `text`) turns clients' calls into jobs, and
//! tokens back into text. The control plane, in the crate `skein-control`, decides everything else and does no I/O.
//! `driver` is the one task that joins it to the front end and, through `cluster`, to the workers. Where a pool
//! has several coordinators, `peers` joins it to the others.
//!
//! This crate is internal to Skein: its items change with the `skein` binary. Programs use `skein-sdk`.

mod admission;
mod api;
mod blocking;
mod cluster;
mod config;
mod driver;
mod errors;
mod grpc;
mod http;
mod keys;
mod models;
mod operations;
mod peers;
pub mod report;
mod responses;
mod states;
mod telemetry;
mod text;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::middleware;
use skein_control as control;
use skein_model::engine::Footprint;
use skein_proto::cluster::coordinator_service_server::CoordinatorServiceServer;
use skein_proto::security::Guard;
use skein_proto::transport;
use skein_proto::v1::Pipeline;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tonic::service::interceptor::InterceptedService as Guarded;

use admission::Door;
use api::Api;
pub use config::{AdapterOpener, Config, Limits, Opener, Pool};
use control::planner::Offer;
use driver::Driver;
use keys::{AdminGuard, ClientGuard};
pub use keys::{ClientKey, Keys};
use models::Registry;
pub use models::{Catalog, Model, ModelSpec, OpenedAdapter};
use operations::Operations;
use peers::Epochs;
use states::{States, Store};
use telemetry::Metrics;

/// Once the last call has ended, connections get this long to send what is in their buffers.
const FAREWELL: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Model(String),
    /// The workers of a fixed pool cannot run the models.
    #[error("{0}")]
    NoPipeline(String),
    #[error("cannot open the state store {0:?}: {1}")]
    StateStore(String, String),
    #[error("the coordinator cannot serve: {0}")]
    Serve(String),
}

/// Serves until `shutdown` completes, and then for as long as it takes to finish the calls that it has admitted.
pub async fn run(config: Config, listener: TcpListener, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
    let failed = |error: &(dyn std::error::Error + 'static)| Error::Serve(transport::cause(error));
    let mut shutdown = pin!(shutdown);
    let config = Arc::new(config);
    let store = Store::of(&config)?;
    let mut epochs = None;
    if let Some(pool) = &config.pool {
        // With a store of its own, it never waits behind the states.
        epochs = Some(Arc::new(Epochs::new(Store::of(&config)?, pool, config.limits.eviction_timeout)));
    }
    let own_id = epochs.as_ref().map(|epochs| epochs.own_id());
    let metrics = Arc::new(Metrics::new(&config.monitor));
    let (driver, handle) = Driver::new(config.clone(), epochs, metrics.clone());
    let registry = tokio::select! {
        registry = Registry::open(config.clone(), handle.clone(), store.clone()) => registry?,
        () = &mut shutdown => return Ok(()),
    };
    let states = Arc::new(States::new(config.clone(), store));
    Metrics::follow_pool(&config.monitor, handle.clone(), states.clone());
    let operations = Operations { driver: handle.clone(), registry: registry.clone() };
    let api = Api::new(config.clone(), operations.clone(), states.clone());
    let responses = api.responses.clone();

    let clients = ClientGuard::new(&config);
    let cluster = if clients.has_credentials() { Guard::Token(config.link.key.clone()) } else { Guard::Open };
    let for_workers =
        cluster::Service { config: config.clone(), driver: handle.clone(), weight_bytes: metrics.weight_bytes.clone() };
    let for_followers = peers::Service { config: config.clone(), own_id, operations };
    let (reporter, health) = tonic_health::server::health_reporter();
    let services = grpc::routes(&api, &clients, AdminGuard(clients.clone()))
        .map_err(|error| failed(&error))?
        .add_service(health)
        .add_service(Guarded::new(CoordinatorServiceServer::new(for_workers), cluster.clone()))
        .add_service(Guarded::new(peers::server(for_followers), cluster));

    let door = Door::new(config.clone(), handle, clients.clone());
    let routes = http::routes(api, clients, services.into_axum_router());
    let routes = routes.layer(middleware::from_fn_with_state(door, admission::admit));
    let routes = http::allow_origins(routes, &config.cors_origins);
    let routes = routes.layer(middleware::from_fn_with_state(metrics, telemetry::observe));
    let (port, closed) = oneshot::channel::<()>();
    let closed = Box::pin(async { closed.await.unwrap_or(()) });
    let mut server = pin!(config.link.serve(routes.into(), listener, 2 * config.limits.reader_timeout, closed));
    let outcome = tokio::select! {
        served = &mut server => return served.map_err(|error| failed(&error)),
        outcome = driver.run(registry.option_ids(), reporter, port, shutdown) => outcome,
        () = registry.run() => Ok(()),
        () = states.sweep() => Ok(()),
        () = responses.sweep() => Ok(()),
    };
    let _ = tokio::time::timeout(FAREWELL, server).await;
    outcome
}

/// The pipelines that equally fast workers with these memories would make. They are named by their index.
pub fn plan(models: &[(&Model, Footprint)], memories: &[u64]) -> Result<Vec<Pipeline>, Error> {
    let offers = |footprint| {
        let offer = |(&memory, worker)| Offer {
            worker,
            device: String::new(),
            memory,
            footprint,
            layer_seconds: 0.,
            held: None,
            blame: 0,
        };
        memories.iter().zip(0..).map(offer).collect()
    };
    let models = models.iter().map(|(model, footprint)| (model.settings(), offers(*footprint))).collect();
    let pipelines = control::status::describe(models, |id| id.to_string()).map_err(Error::NoPipeline)?;
    Ok(pipelines.into_iter().map(driver::pipeline_message).collect())
}
