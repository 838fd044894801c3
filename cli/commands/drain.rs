use anyhow::Result;

use crate::args::{AccessArgs, DEFAULT_ADDRESS};
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The worker's id or address, as `skein status` shows them, or its --worker-name
    worker: String,

    /// The coordinator
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_ADDRESS)]
    server: String,

    #[command(flatten)]
    access: AccessArgs,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    args.access.admin(&args.server).await?.drain(&args.worker).await?;
    output::line(format_args!("worker {} has left the pool", args.worker))
}
