use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use skein_monitor::Monitor;
use skein_worker::{Cache, Config};

use crate::args::{AccessArgs, DEFAULT_ADDRESS, DeviceArgs, seconds, size};
use crate::local::{DEFAULT_HANG_SECONDS, listen};
use crate::output;
use crate::signals::Signals;
use crate::telemetry::MonitorArgs;

const MAX_NAME_BYTES: usize = 120;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The coordinator to join, which sends the weights. For a pool, name them all, or a host that has all their addresses
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_ADDRESS, value_delimiter = ',')]
    coordinator: Vec<String>,

    /// The address for the coordinator and other workers. Port 0 takes a free one
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:0")]
    listen: String,

    /// The address at which they reach this worker, if that is not the one it listens on
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<String>,

    /// What to call it in logs and in `status`. A random part is added, to tell one start from the next
    #[arg(long, value_name = "TEXT", value_parser = name)]
    worker_name: Option<String>,

    /// A folder in which to keep weights, so that a restart fetches none
    #[arg(long, value_name = "FOLDER")]
    weight_cache: Option<PathBuf>,

    /// The most that it may hold
    #[arg(long, value_name = "SIZE", default_value = "64GiB", value_parser = size)]
    weight_cache_bytes: usize,

    /// Exit if the device takes this long for a step, unless ten times the measured time of such a step is longer
    #[arg(long, value_name = "SECONDS", default_value = DEFAULT_HANG_SECONDS.to_string(), value_parser = seconds)]
    hang_timeout: Duration,

    #[command(flatten)]
    device: DeviceArgs,

    #[command(flatten)]
    access: AccessArgs,

    #[command(flatten)]
    monitoring: MonitorArgs,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let signals = Signals::listen()?;
    let link = args.access.cluster_link()?;
    link.check_server().map_err(|status| anyhow!("{}", status.message()))?;
    let listener = listen(&args.listen).await?;
    args.access.check_exposure(listener.local_addr()?, link.key.is_some(), "--cluster-token")?;
    let monitor = Monitor::worker();
    let _traces = args.monitoring.start(&monitor, "skein-worker").await?;
    let (device, memory) = args.device.open(1, None)?;
    output::line(format_args!("listening on {}", listener.local_addr()?))?;

    let Args { worker_name: name, coordinator: coordinators, advertise, hang_timeout, .. } = args;
    let cache = args.weight_cache.map(|folder| Cache::new(&folder, args.weight_cache_bytes as u64));
    let config =
        Config { name, coordinators, advertise, link, device, memory, weights: None, cache, hang_timeout, monitor };
    tokio::select! {
        served = skein_worker::run(config, listener, signals.nth(1)) => Ok(served?),
        () = signals.nth(2) => Ok(()),
    }
}

fn name(text: &str) -> Result<String> {
    let is_plain = (1..=MAX_NAME_BYTES).contains(&text.len()) && !text.contains(char::is_control);
    ensure!(is_plain, "a name has 1 to {MAX_NAME_BYTES} bytes, and no control characters");
    Ok(text.to_owned())
}
