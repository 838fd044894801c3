use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use skein_worker::{Cache, Config};

use crate::args::{AccessArgs, DEFAULT_ADDRESS, DeviceArgs, seconds, size};
use crate::local::{DEFAULT_HANG_SECONDS, listen};
use crate::output;
use crate::signals::Signals;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The coordinator to join, which sends the weights
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_ADDRESS)]
    coordinator: String,

    /// The address for the coordinator and other workers. Port 0 takes a free one
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:0")]
    listen: String,

    /// The address at which they reach this worker, if that is not the one it listens on
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<String>,

    /// A folder in which to keep weights, so that a restart fetches none
    #[arg(long, value_name = "FOLDER")]
    weight_cache: Option<PathBuf>,

    /// The most that it may hold
    #[arg(long, value_name = "SIZE", default_value = "64GiB", value_parser = size)]
    weight_cache_bytes: usize,

    /// Exit if the device takes this long for a step, unless ten times the expected time is longer
    #[arg(long, value_name = "SECONDS", default_value = DEFAULT_HANG_SECONDS.to_string(), value_parser = seconds)]
    hang_timeout: Duration,

    #[command(flatten)]
    device: DeviceArgs,

    #[command(flatten)]
    access: AccessArgs,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let (signals, link, listener) = (Signals::listen()?, args.access.cluster_link()?, listen(&args.listen).await?);
    args.access.check_exposure(listener.local_addr()?, link.key.is_some(), "--cluster-token")?;
    let (device, memory) = args.device.open(1)?;
    output::line(format_args!("listening on {}", listener.local_addr()?))?;

    let Args { coordinator, advertise, hang_timeout, .. } = args;
    let cache = args.weight_cache.map(|folder| Cache::new(&folder, args.weight_cache_bytes as u64));
    let config = Config { coordinator, advertise, link, device, memory, weights: None, cache, hang_timeout };
    tokio::select! {
        served = skein_worker::run(config, listener, signals.nth(1)) => Ok(served?),
        () = signals.nth(2) => Ok(()),
    }
}
