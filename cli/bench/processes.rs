//! Workers in processes of their own, for measuring what a hop between them costs, and what losing one does.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use skein_sdk::Client;

use crate::local::{Cluster, Workers};

const JOIN_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Disruption {
    Kill,
    Drain,
}

/// Dropping this kills them.
pub(super) struct Processes(Vec<Child>);

impl Processes {
    /// Starts them, and waits until they have joined.
    pub(super) async fn start(
        cluster: &Cluster,
        workers: &Workers,
        token: &str,
        device_flags: &[String],
    ) -> Result<Self> {
        let (mut processes, client) = (Self(Vec::new()), cluster.client().await?);
        for index in 0..workers.count {
            let mut command = Command::new(std::env::current_exe()?);
            command
                .args(["worker", "--log=error", "--listen=127.0.0.1:0", "--coordinator", cluster.address()])
                .args(["--worker-name", &name(index)])
                .args(device_flags);
            command.arg(format!("--memory={}", workers.memory)).env("SKEIN_CLUSTER_TOKEN", token).stdout(Stdio::null());
            processes.0.push(command.spawn().context("cannot start a worker")?);
        }
        let started = Instant::now();
        while client.status().await?.workers.len() < workers.count {
            ensure!(started.elapsed() < JOIN_TIMEOUT, "the workers did not join");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(processes)
    }

    /// Takes away a worker that serves, and gives the streams time to settle.
    pub(super) async fn disrupt(&mut self, disruption: Disruption, client: &Client) -> Result<()> {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let pipelines = client.status().await?.pipelines;
        let serving = pipelines.iter().find(|pipeline| pipeline.state == "serving");
        let id = &serving.and_then(|pipeline| pipeline.stages.first()).context("no worker serves")?.worker_id;
        match disruption {
            Disruption::Kill => {
                let index = (0..self.0.len()).find(|&index| id.starts_with(&name(index)));
                self.0[index.context("a worker that the benchmark did not start has joined")?].kill()?;
            }
            Disruption::Drain => client.drain(id).await?,
        }
        tokio::time::sleep(Duration::from_secs(3)).await;
        Ok(())
    }
}

/// A worker's id begins with this.
fn name(index: usize) -> String {
    format!("bench-{index}-worker")
}

impl Drop for Processes {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = (child.kill(), child.wait());
        }
    }
}
