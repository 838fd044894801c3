//! One stage of a pipeline, behind gRPC. A worker holds a range of layers and a table of state slots, and knows no
//! request, text or user.
//!
//! This crate is internal to Skein: its items change with the `skein` binary. Programs use `skein-sdk`.

mod assignment;
mod membership;
mod runner;
mod service;
mod weights;

use std::sync::Arc;

pub use skein_kernels::{BackendChoice, Device};
use skein_model::Weights;
use skein_proto::cluster::coordinator_service_client::CoordinatorServiceClient;
use skein_proto::cluster::worker_service_server::WorkerServiceServer;
use skein_proto::cluster::{self, RegisterRequest};
use skein_proto::transport::{self, Keepalive};
use tokio::net::TcpListener;
use tonic::transport::server::TcpIncoming;

use service::Service;

pub struct Config {
    /// `HOST:PORT` of the coordinator.
    pub coordinator: String,
    /// `HOST:PORT` at which others reach this worker, if that is not where it listens.
    pub advertise: Option<String>,
    pub device: Device,
    /// The bytes of the device's memory that the coordinator may fill.
    pub memory: u64,
    /// The coordinator's own model, when both are in one process. Otherwise weights come over the network.
    pub weights: Option<Arc<dyn Weights>>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the coordinator refused this worker: {0}")]
    Refused(String),
    #[error("the worker cannot serve: {0}")]
    Serve(String),
}

/// Serves until the future is dropped. While the coordinator is away, the worker keeps trying to join it.
pub async fn run(config: Config, listener: TcpListener) -> Result<(), Error> {
    let failed = |error: &(dyn std::error::Error + 'static)| Error::Serve(transport::cause(error));
    let bound = listener.local_addr().map_err(|error| failed(&error))?;
    let endpoint = transport::endpoint(&config.coordinator, Keepalive::PATIENT).map_err(|error| failed(&error))?;
    let coordinator = CoordinatorServiceClient::new(endpoint.connect_lazy());
    let registration = RegisterRequest {
        protocol: cluster::PROTOCOL,
        worker_id: format!("{:012x}", fastrand::u64(..1 << 48)),
        address: config.advertise.clone().unwrap_or_else(|| bound.to_string()),
    };

    let (_reporter, health) = tonic_health::server::health_reporter();
    let reflection = tonic_reflection::server::Builder::configure()
        .register_encoded_file_descriptor_set(cluster::DESCRIPTORS)
        .build_v1()
        .map_err(|error| failed(&error))?;
    let service = Service::new(registration.worker_id.clone(), config, coordinator.clone());
    let server = transport::server()
        .add_service(health)
        .add_service(reflection)
        .add_service(WorkerServiceServer::new(service).max_decoding_message_size(service::MAX_MESSAGE_BYTES))
        .serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true)));

    tokio::select! {
        served = server => served.map_err(|error| failed(&error)),
        refusal = membership::stay_joined(coordinator, registration) => Err(refusal),
    }
}
