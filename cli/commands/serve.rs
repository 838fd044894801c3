use anyhow::Result;

use crate::args::{DEFAULT_ADDRESS, PipelineArgs, note_demo};
use crate::local::{Cluster, listen};
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The address for clients and workers. Port 0 takes a free one
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_ADDRESS)]
    listen: String,

    /// How many workers to start inside this process
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Pipeline")]
    workers: u16,

    /// How many sequences to run at once, if the workers' memory allows
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..), help_heading = "Pipeline")]
    slots: u16,

    #[command(flatten)]
    pipeline: PipelineArgs,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let stop = stop_signal()?;
    let (config, workers) = args.pipeline.open(args.workers.into(), args.slots.into())?;
    let listener = listen(&args.listen).await?;
    output::line(format_args!("listening on {}", listener.local_addr()?))?;
    if config.model.is_built_in() {
        note_demo();
    }

    let mut cluster = Cluster::spawn(config, listener, workers).await?;
    let serve = async {
        cluster.ready().await?;
        Err(cluster.failure().await)
    };
    tokio::select! {
        failed = serve => return failed,
        () = stop => {}
    }
    cluster.stop().await;
    Ok(())
}

/// Completes at Ctrl-C or SIGTERM.
pub(super) fn stop_signal() -> Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut terminate = tokio::signal::windows::ctrl_close()?;
    Ok(async move {
        tokio::select! {
            _ = tokio::signal::ctrl_c() => {}
            _ = terminate.recv() => {}
        }
    })
}
