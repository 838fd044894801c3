use anyhow::Result;
use skein_worker::Config;

use super::serve::stop_signal;
use crate::args::{DEFAULT_ADDRESS, DeviceArgs};
use crate::local::listen;
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The coordinator to join, which sends the weights
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_ADDRESS)]
    coordinator: String,

    /// The address for the coordinator and the stage before. Port 0 takes a free one
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:0")]
    listen: String,

    /// The address at which they reach this worker, if that is not the one it listens on
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<String>,

    #[command(flatten)]
    device: DeviceArgs,
}

pub(crate) async fn run(Args { coordinator, listen: address, advertise, device }: Args) -> Result<()> {
    let stop = stop_signal()?;
    let (device, memory) = device.open(1)?;
    let listener = listen(&address).await?;
    output::line(format_args!("listening on {}", listener.local_addr()?))?;
    tokio::select! {
        served = skein_worker::run(Config { coordinator, advertise, device, memory, weights: None }, listener) => Ok(served?),
        () = stop => Ok(()),
    }
}
