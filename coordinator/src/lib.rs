//! The coordinator: it admits workers, divides the model among them, schedules steps, and serves the client API.
//!
//! It has two halves. The front end (`admission`, `grpc`, `http`, `api`, `text`) turns clients' calls into jobs, and
//! tokens back into text. The control plane, in the crate `skein-control`, decides everything else and does no I/O.
//! `driver` is the one task that joins it to the front end and, through `cluster`, to the workers.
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
pub mod report;
mod responses;
mod states;
mod telemetry;
mod text;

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
pub use config::{Config, Limits};
use control::planner::Offer;
use driver::Driver;
use states::States;
use telemetry::Metrics;

/// Once the last call has ended, connections get this long to send what is in their buffers.
const FAREWELL: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot split a model of {layers} layers into {stages} stages; ask for at most {layers}")]
    TooManyStages { stages: usize, layers: usize },
    /// The workers of a fixed pool cannot run the model.
    #[error("{0}")]
    NoPipeline(String),
    #[error("cannot open the state store {0:?}: {1}")]
    StateStore(String, String),
    #[error("the coordinator cannot serve: {0}")]
    Serve(String),
}

/// Serves until `shutdown` completes, and then for as long as it takes to finish the calls that it has admitted.
pub async fn run(config: Config, listener: TcpListener, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
    config.validate()?;
    let failed = |error: &(dyn std::error::Error + 'static)| Error::Serve(transport::cause(error));

    let config = Arc::new(config);
    let (reporter, health) = tonic_health::server::health_reporter();
    let metrics = Arc::new(Metrics::new(&config.monitor));
    let (driver, handle) = Driver::new(config.clone(), metrics.clone());
    Metrics::follow_pool(&config.monitor, handle.clone());
    let states = Arc::new(States::open(config.clone())?);
    let api = Api::new(config.clone(), handle.clone(), states.clone());
    let responses = api.responses.clone();
    let cluster =
        CoordinatorServiceServer::new(cluster::Service::new(config.clone(), handle, metrics.weight_bytes.clone()));

    let Config { api_keys, admin_key, link, .. } = &*config;
    let has_credentials = !api_keys.is_empty() || admin_key.is_some() || link.key.is_some();
    let clients = Guard::new(config.client_keys(), "--api-key");
    let admins = Guard::new(has_credentials.then(|| admin_key.iter().cloned().collect()), "--admin-key");
    let workers = Guard::new(has_credentials.then(|| link.key.iter().cloned().collect()), "--cluster-token");

    let door = Door::new(config.clone(), api.driver.clone(), clients.clone());
    let services = grpc::routes(&api, &clients, admins).map_err(|error| failed(&error))?;
    let services = services.add_service(health).add_service(Guarded::new(cluster, workers));
    let routes = http::routes(api, clients, services.into_axum_router());
    let routes = routes.layer(middleware::from_fn_with_state(door, admission::admit));
    let routes = http::allow_origins(routes, &config.cors_origins);
    let routes = routes.layer(middleware::from_fn_with_state(metrics, telemetry::observe));
    let (stop, stopped) = oneshot::channel::<()>();
    let server = link.serve(
        routes.into(),
        listener,
        2 * config.limits.reader_timeout,
        Box::pin(async { stopped.await.unwrap_or(()) }),
    );

    tokio::pin!(server);
    let outcome = tokio::select! {
        served = &mut server => return served.map_err(|error| failed(&error)),
        outcome = driver.run(reporter, shutdown) => outcome,
        () = states.sweep() => Ok(()),
        () = responses.sweep() => Ok(()),
    };
    drop(stop);
    let _ = tokio::time::timeout(FAREWELL, server).await;
    outcome
}

/// The pipelines that equally fast workers with these memories would make. They are named by their index.
pub fn plan(config: &Config, footprint: Footprint, memories: &[u64]) -> Result<Vec<Pipeline>, Error> {
    config.validate()?;
    let offer = |(&memory, worker)| Offer {
        worker,
        device: String::new(),
        memory,
        footprint,
        layer_seconds: 0.,
        held: None,
        blame: 0,
    };
    let offers = memories.iter().zip(0..).map(offer).collect();
    match control::status::describe(offers, &config.settings(), |id| id.to_string()) {
        Ok(pipelines) => Ok(pipelines.into_iter().map(driver::pipeline_message).collect()),
        Err(reason) => Err(Error::NoPipeline(reason.to_string())),
    }
}
