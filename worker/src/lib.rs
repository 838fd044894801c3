//! Stages of pipelines, behind gRPC. For each of its models, a worker holds a range of layers and a table of state slots.
//! It knows no request, text or user.
//!
//! This crate is internal to Skein: its items change with the `skein` binary. Programs use `skein-sdk`.

mod assignment;
mod cache;
mod hardware;
mod leader;
mod membership;
mod parking;
mod read_ahead;
mod residents;
mod ring;
mod runner;
mod service;
mod stage_thread;
mod state_moves;
mod telemetry;
mod timing;
mod turns;
mod vitals;
mod weights;

use std::sync::Arc;
use std::time::Duration;

pub use skein_kernels::{CudaKernels, Simulation};
use skein_monitor::Monitor;
use skein_proto::cluster::coordinator_service_client::CoordinatorServiceClient;
use skein_proto::cluster::worker_service_server::WorkerServiceServer;
use skein_proto::cluster::{self, RegisterRequest};
use skein_proto::security::Guard;
use skein_proto::transport::{self, Connection, Keepalive, Link};
pub use skein_shaders::{Options as WgpuOptions, Path as WgpuPath};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tonic::service::Routes;
use tonic::service::interceptor::InterceptedService;

pub use cache::Cache;
pub use hardware::{BackendChoice, Device};
use membership::Membership;
use residents::Residents;
use service::Service;
use stage_thread::Context;
use telemetry::Telemetry;
pub use weights::LocalWeights;

type Coordinator = CoordinatorServiceClient<Connection>;

pub struct Config {
    /// What operators know it by. Its id is this and a random part, which is new at each start.
    pub name: Option<String>,
    /// `HOST:PORT` of each coordinator. A name with several addresses stands for them all.
    pub coordinators: Vec<String>,
    /// `HOST:PORT` at which others reach this worker, if that is not where it listens.
    pub advertise: Option<String>,
    /// TLS and the cluster token, for calls in both directions.
    pub link: Link,
    pub device: Device,
    /// The bytes of the device's memory that the coordinator may fill.
    pub memory: u64,
    /// The coordinator's own models, when both are in one process. Any other weights come over the network.
    pub weights: Option<LocalWeights>,
    pub cache: Option<Cache>,
    /// How long the device may take for a step before it counts as hung, unless ten times the measured time is longer.
    pub hang_timeout: Duration,
    pub monitor: Monitor,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the coordinator refused this worker: {0}")]
    Refused(String),
    /// Only a new process can be sure of a working device.
    #[error("the device failed: {0}")]
    Device(String),
    #[error("the worker cannot serve: {0}")]
    Serve(String),
}

/// Serves until the worker has been drained, which it asks for when `leave` completes. While the coordinator is away,
/// the worker keeps its weights and tries to join again.
pub async fn run(config: Config, listener: TcpListener, leave: impl Future<Output = ()>) -> Result<(), Error> {
    let failed = |error: &(dyn std::error::Error + 'static)| Error::Serve(transport::cause(error));
    let bound = listener.local_addr().map_err(|error| failed(&error))?;
    for address in &config.coordinators {
        config.link.connect_lazy(address, Keepalive::BRISK).map_err(|error| failed(&error))?;
    }
    let (news_sender, news) = watch::channel(Default::default());
    let listening = leader::listen(config.link.clone(), config.coordinators.clone(), news_sender);
    let registration = RegisterRequest {
        protocol: cluster::PROTOCOL,
        worker_id: match &config.name {
            Some(name) => format!("{name}-{:06x}", fastrand::u32(..1 << 24)),
            None => format!("{:012x}", fastrand::u64(..1 << 48)),
        },
        address: config.advertise.clone().unwrap_or_else(|| bound.to_string()),
    };
    let telemetry = Arc::new(Telemetry::new(registration.worker_id.clone(), config.monitor.clone(), config.memory));
    let context = Context {
        device: config.device.clone(),
        turns: Default::default(),
        hang_timeout: config.hang_timeout,
        telemetry: telemetry.clone(),
        runtime: tokio::runtime::Handle::current(),
    };
    let residents = Arc::new(Residents::new(context, config.memory));

    let (_reporter, health) = tonic_health::server::health_reporter();
    let reflection = tonic_reflection::server::Builder::configure()
        .register_encoded_file_descriptor_set(cluster::DESCRIPTORS)
        .build_v1()
        .map_err(|error| failed(&error))?;
    let guard = if config.link.key.is_some() { Guard::Token(config.link.key.clone()) } else { Guard::Open };
    let link = config.link.clone();
    let probes = Routes::from(config.monitor.routes());
    let service = Arc::new(Service::new(registration.worker_id.clone(), config, residents.clone(), telemetry.clone()));
    let membership = Membership { request: registration, news, service: &service, telemetry: &telemetry };
    let server = WorkerServiceServer::from_arc(service.clone()).max_decoding_message_size(service::MAX_MESSAGE_BYTES);
    let routes = probes
        .add_service(health)
        .add_service(InterceptedService::new(reflection, guard.clone()))
        .add_service(InterceptedService::new(server, guard));

    tokio::select! {
        served = link.serve(routes, listener, Keepalive::PATIENT.timeout, Box::pin(std::future::pending())) => served.map_err(|error| failed(&error)),
        ended = membership.stay_joined(leave) => ended,
        () = listening => Ok(()),
        cause = residents.watch() => Err(Error::Device(cause)),
    }
}
