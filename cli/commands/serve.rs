use anyhow::{Result, anyhow, ensure};
use skein_coordinator::Config;
use skein_monitor::Monitor;

use crate::args::{AccessArgs, DEFAULT_ADDRESS, DEFAULT_SLOTS, PipelineArgs, note_demo, random_key};
use crate::local::{Cluster, listen};
use crate::output;
use crate::signals::Signals;
use crate::telemetry::MonitorArgs;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The address for clients and workers. Port 0 takes a free one
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_ADDRESS)]
    listen: String,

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
    let (mut link, api_keys, admin_key) =
        (args.access.cluster_link()?, args.access.api_keys()?, args.access.admin_key()?);
    args.access.check_exposure(listener.local_addr()?, !api_keys.is_empty(), "--api-key")?;
    let is_shared = link.key.iter().chain(&admin_key).any(|key| api_keys.contains(key));
    ensure!(
        !is_shared,
        "an --api-key is also the --admin-key or the --cluster-token, which would give clients their power"
    );
    if link.key.is_none() && (!api_keys.is_empty() || admin_key.is_some()) {
        ensure!(args.workers > 0, "a server with keys lets no worker join without a --cluster-token");
        link.key = Some(random_key()?);
    }
    link.check_server().map_err(|status| anyhow!("{}", status.message()))?;

    let monitor = Monitor::coordinator();
    let _traces = args.monitoring.start(&monitor, "skein-coordinator").await?;
    let signals = Signals::listen()?;
    let (config, workers) = signals.exit_during(|| args.pipeline.open(args.workers.into(), args.slots.into()))?;
    output::line(format_args!("listening on {}", listener.local_addr()?))?;
    if config.model.is_built_in() {
        note_demo();
    }
    let config = Config { link, api_keys, admin_key, monitor, cors_origins: args.cors_origin, ..config };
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
