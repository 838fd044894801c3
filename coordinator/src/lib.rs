//! The coordinator: it admits workers, divides the model among them, schedules steps, and serves the client API.
//!
//! `planner` and `scheduler` decide, and do no I/O. `driver` is the one task that joins them to the network. Text never
//! reaches it: each request's own task turns tokens into text.
//!
//! This crate is internal to Skein: its items change with the `skein` binary. Programs use `skein-sdk`.

mod api;
mod cluster;
mod config;
mod driver;
mod planner;
mod scheduler;
mod text;

use std::sync::Arc;
use std::time::Duration;

use skein_proto::cluster::coordinator_service_server::CoordinatorServiceServer;
use skein_proto::transport;
use skein_proto::v1::inference_service_server::InferenceServiceServer;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tonic::transport::server::TcpIncoming;

pub use config::{Config, Limits};
use driver::Driver;

/// How long clients get to receive their last messages when the server stops.
const FAREWELL: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot split a model of {layers} layers into {stages} stages; ask for at most {layers}")]
    TooManyStages { stages: usize, layers: usize },
    /// The workers of a fixed pool cannot run the model.
    #[error("{0}")]
    NoPipeline(String),
    #[error("the coordinator cannot serve: {0}")]
    Serve(String),
}

/// Serves until `shutdown` completes. Requests that are still running then end with `UNAVAILABLE`.
pub async fn run(config: Config, listener: TcpListener, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
    config.validate()?;
    let failed = |error: &(dyn std::error::Error + 'static)| Error::Serve(transport::cause(error));
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(skein_proto::v1::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let config = Arc::new(config);
    let (reporter, health) = tonic_health::server::health_reporter();
    let (driver, handle) = Driver::new(config.clone(), reporter).await;
    let api = InferenceServiceServer::new(api::Service::new(config.clone(), handle.clone()))
        .max_decoding_message_size(config.limits.max_request_bytes);

    let (stop, stopped) = oneshot::channel::<()>();
    let server = transport::server()
        .add_service(health)
        .add_service(reflection().build_v1().map_err(|error| failed(&error))?)
        .add_service(reflection().build_v1alpha().map_err(|error| failed(&error))?)
        .add_service(api::ExplainSize::new(api, config.limits.max_request_bytes))
        .add_service(CoordinatorServiceServer::new(cluster::Service::new(config, handle)))
        .serve_with_incoming_shutdown(TcpIncoming::from(listener).with_nodelay(Some(true)), async {
            let _ = stopped.await;
        });

    tokio::pin!(server);
    let outcome = tokio::select! {
        served = &mut server => return served.map_err(|error| failed(&error)),
        error = driver.run() => Err(error),
        () = shutdown => Ok(()),
    };
    drop(stop);
    let _ = tokio::time::timeout(FAREWELL, server).await;
    outcome
}
