//! Sets up logs, traces and the port for probes.

mod otlp;

use std::future::pending;
use std::io::{self, IsTerminal};

use anyhow::Result;
use clap::{Args, ValueEnum};
use skein_monitor::Monitor;
use skein_proto::transport::{Keepalive, Link};
use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::local::listen;
use crate::output;
pub(crate) use otlp::Exporter;

#[derive(Args)]
pub(crate) struct LogArgs {
    /// How much to log: error, warn, info or debug [default: info for servers, otherwise warn]
    #[arg(long, global = true, value_name = "LEVEL", help_heading = "General")]
    log: Option<Level>,

    /// How log lines look
    #[arg(long, global = true, value_enum, default_value_t = Format::Plain, help_heading = "General")]
    #[arg(hide_short_help = true)]
    log_format: Format,

    /// Log each request's prompt too
    #[arg(long, global = true, help_heading = "General", hide_short_help = true)]
    log_prompts: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Plain,
    Json,
}

impl LogArgs {
    pub(crate) fn start(&self, is_server: bool) {
        let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false);
        let lines = match (self.log_format, lines.with_ansi(io::stderr().is_terminal())) {
            (Format::Json, lines) => lines.json().flatten_event(true).boxed(),
            (Format::Plain, lines) if is_server => lines.boxed(),
            (Format::Plain, lines) => lines.without_time().boxed(),
        };
        let wanted = Targets::new()
            .with_target("skein", self.log.unwrap_or(if is_server { Level::INFO } else { Level::WARN }))
            .with_target("prompts", if self.log_prompts { LevelFilter::INFO } else { LevelFilter::OFF });
        tracing_subscriber::registry().with(lines.with_filter(wanted)).init();
        if self.log_format == Format::Json {
            output::send_notes_to_log();
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Monitoring")]
pub(crate) struct MonitorArgs {
    /// Serve /livez, /readyz and /metrics here too, with no TLS, from the moment that the process starts
    #[arg(long, value_name = "HOST:PORT")]
    monitor_listen: Option<String>,

    /// Send traces to this OTLP collector, over gRPC [default: OTEL_EXPORTER_OTLP_ENDPOINT]
    #[arg(long, value_name = "URL")]
    otlp_endpoint: Option<String>,
}

impl MonitorArgs {
    /// Traces are sent until the exporter is dropped.
    pub(crate) async fn start(&self, monitor: &Monitor, service: &str) -> Result<Option<Exporter>> {
        if let Some(address) = &self.monitor_listen {
            let listener = listen(address).await.map_err(|error| {
                anyhow::anyhow!("cannot listen on {address:?} (--monitor-listen): {}", error.root_cause())
            })?;
            tracing::info!("probes and metrics are at {}", listener.local_addr()?);
            let routes = monitor.routes().into();
            tokio::spawn(async {
                Link::default().serve(routes, listener, Keepalive::PATIENT.timeout, Box::pin(pending())).await
            });
        }
        Exporter::start(self.otlp_endpoint.as_deref(), service)
    }
}
