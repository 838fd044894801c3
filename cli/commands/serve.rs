use std::net::SocketAddr;

use anyhow::{Result, anyhow, ensure};
use skein_coordinator::{Config, Keys, ModelSpec, Pool};
use skein_monitor::Monitor;
use skein_proto::transport::Keepalive;

use crate::args::{AccessArgs, DEFAULT_ADDRESS, DEFAULT_SLOTS, PipelineArgs, note_demo, random_key};
use crate::local::{Cluster, listen};
use crate::signals::Signals;
use crate::telemetry::MonitorArgs;
use crate::{keys, output};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The address for clients and workers. Port 0 takes a free one
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_ADDRESS)]
    listen: String,

    /// Share the workers with the other coordinators that have this name and the same --state-store
    #[arg(long, value_name = "NAME", help_heading = "Pipeline", hide_short_help = true)]
    pool: Option<String>,

    /// The address at which those reach this one, if that is not the one it listens on
    #[arg(long, value_name = "HOST:PORT", help_heading = "Pipeline", hide_short_help = true)]
    advertise: Option<String>,

    /// How many workers to start inside this process
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Pipeline")]
    workers: u16,

    /// How many sequences each pipeline runs at once, if the workers' memory allows
    #[arg(long, value_name = "N", default_value_t = DEFAULT_SLOTS, help_heading = "Pipeline")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    slots: u16,

    /// Let web pages of this origin, such as http://localhost:5173, call the HTTP routes. May be given several times
    #[arg(long, value_name = "ORIGIN", value_parser = origin, hide_short_help = true)]
    cors_origin: Vec<String>,

    #[command(flatten)]
    pipeline: PipelineArgs,

    #[command(flatten)]
    access: AccessArgs,

    #[command(flatten)]
    monitoring: MonitorArgs,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let listener = listen(&args.listen).await?;
    let pool = args.pool(listener.local_addr()?)?;
    let mut link = args.access.cluster_link()?;
    let keys = keys::follow(args.access.clone(), link.key.clone())?;
    args.access.check_exposure(listener.local_addr()?, !keys.borrow().clients.is_empty(), "--api-key")?;
    if link.key.is_none() && *keys.borrow() != Keys::default() {
        ensure!(args.workers > 0, "a server with keys lets no worker join without a --cluster-token");
        link.key = Some(random_key()?);
    }
    if let Some(pool) = &pool {
        link.connect_lazy(&pool.address, Keepalive::BRISK)
            .map_err(|status| anyhow!("--advertise: {}", status.message()))?;
    }
    link.check_server().map_err(|status| anyhow!("{}", status.message()))?;

    let monitor = Monitor::coordinator();
    let _traces = args.monitoring.start(&monitor, "skein-coordinator").await?;
    let signals = Signals::listen()?;
    let (config, workers) = signals.exit_during(|| args.pipeline.open(args.workers, args.slots))?;
    output::line(format_args!("listening on {}", listener.local_addr()?))?;
    if config.models[0].checkpoint.is_built_in() {
        note_demo();
    }
    let config = Config { link, keys, pool, monitor, cors_origins: args.cors_origin, ..config };
    let mut cluster = Cluster::spawn(config, listener, workers).await?;
    let serve = async {
        cluster.ready().await?;
        Err(cluster.failure().await)
    };
    tokio::select! {
        failed = serve => return failed,
        () = signals.nth(1) => tracing::info!("finishing the requests that are running; another signal stops at once"),
    }
    tokio::select! {
        () = cluster.stop() => Ok(()),
        () = signals.nth(2) => Ok(()),
    }
}

impl Args {
    fn pool(&self, bound: SocketAddr) -> Result<Option<Pool>> {
        let Some(name) = self.pool.clone() else { return Ok(None) };
        ensure!(
            ModelSpec::is_name(&name) && !name.starts_with('.'),
            "a --pool has 1 to 128 letters, digits, `.`, `_` and `-`, with no `.` first"
        );
        ensure!(self.pipeline.has_store(), "--pool needs a --state-store that all of its coordinators share");
        ensure!(
            self.workers == 0,
            "the workers of a --pool outlive its coordinators, so start them with `skein worker`"
        );
        ensure!(
            self.advertise.is_some() || !bound.ip().is_unspecified(),
            "the other coordinators cannot call {bound}; pass --advertise with this one's address"
        );
        Ok(Some(Pool { name, address: self.advertise.clone().unwrap_or_else(|| bound.to_string()) }))
    }
}

/// An origin as a browser sends it, or `*`.
fn origin(text: &str) -> Result<String, &'static str> {
    if text == "*" {
        return Ok(text.into());
    }
    match reqwest::Url::parse(text) {
        Ok(url) if url.has_host() && matches!(url.path(), "" | "/") && !text.contains(['*', '?', '#', '@']) => {
            Ok(url.as_str().trim_end_matches('/').into())
        }
        _ => Err("expected SCHEME://HOST[:PORT] with no path, or * for every origin"),
    }
}
