//! A coordinator and its workers inside this process. They still talk over gRPC.

use std::future::pending;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use skein_coordinator::Config;
use skein_monitor::Monitor;
use skein_proto::transport::Link;
use skein_sdk::Client;
use skein_worker::Device;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::{AbortHandle, JoinSet};

pub(crate) const DEFAULT_HANG_SECONDS: u64 = 60;

/// Workers that share one device.
#[derive(Clone)]
pub(crate) struct Workers {
    pub(crate) count: usize,
    pub(crate) device: Device,
    /// For each of them.
    pub(crate) memory: u64,
}

/// Dropping it stops it.
pub(crate) struct Cluster {
    address: String,
    /// How this process reaches its own coordinator.
    link: Link,
    /// Dropped before the workers, or it would report each as a failure.
    _coordinator: AbortOnDrop,
    tasks: JoinSet<Result<()>>,
    stop: oneshot::Sender<()>,
}

struct AbortOnDrop(AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Cluster {
    /// Starts on a free port, and waits until the models are loaded.
    pub(crate) async fn start(config: Config, workers: Workers) -> Result<Self> {
        let mut cluster = Self::spawn(config, listen("127.0.0.1:0").await?, Some(workers)).await?;
        cluster.ready().await?;
        Ok(cluster)
    }

    pub(crate) async fn spawn(config: Config, listener: TcpListener, workers: Option<Workers>) -> Result<Self> {
        let address = reachable(listener.local_addr()?);
        let keys = config.keys.borrow().clone();
        let link =
            Link { key: keys.admin.or(keys.clients.into_iter().next().map(|key| key.secret)), ..config.link.clone() };
        let mut tasks = JoinSet::new();
        for Workers { device, memory, .. } in workers.into_iter().flat_map(|all| vec![all.clone(); all.count]) {
            // On the coordinator's own interface, or on loopback if that listens on all.
            let listener = TcpListener::bind((address.ip(), 0)).await?;
            let catalog = config.catalog.clone();
            let config = skein_worker::Config {
                name: None,
                coordinators: vec![address.to_string()],
                advertise: None,
                link: config.link.clone(),
                device,
                memory,
                weights: Some(Arc::new(move |fingerprint| catalog.weights(fingerprint))),
                cache: None,
                hang_timeout: Duration::from_secs(DEFAULT_HANG_SECONDS),
                monitor: Monitor::worker(),
            };
            tasks.spawn(async {
                // One that is drained leaves the rest running.
                skein_worker::run(config, listener, pending()).await?;
                pending().await
            });
        }
        let (stop, stopped) = oneshot::channel();
        let coordinator = tasks.spawn(async {
            Ok(skein_coordinator::run(config, listener, async { stopped.await.unwrap_or(()) }).await?)
        });
        Ok(Self { address: address.to_string(), link, _coordinator: AbortOnDrop(coordinator), tasks, stop })
    }

    pub(crate) fn address(&self) -> &str {
        &self.address
    }

    pub(crate) fn key(&self) -> String {
        String::from_utf8_lossy(self.link.key.as_ref().map_or(&[], |key| key.expose())).into()
    }

    pub(crate) async fn client(&self) -> Result<Client> {
        Ok(Client::connect_with(&self.address, self.link.clone().into()).await?)
    }

    /// Waits until all that was planned has loaded, with a progress bar if there is a terminal.
    pub(crate) async fn ready(&mut self) -> Result<()> {
        let (address, link) = (self.address.clone(), self.link.clone());
        tokio::select! {
            biased;
            error = self.failure() => Err(error),
            Ok(()) = watch_loading(&address, link) => Ok(()),
        }
    }

    /// Waits for a part of the cluster to fail.
    pub(crate) async fn failure(&mut self) -> anyhow::Error {
        match self.tasks.join_next().await {
            Some(Ok(Err(error))) => error,
            Some(Err(error)) => error.into(),
            Some(Ok(Ok(()))) | None => anyhow!("the coordinator stopped"),
        }
    }

    /// Lets the coordinator finish its requests. It is the only task that ends by itself.
    pub(crate) async fn stop(mut self) {
        drop(self.stop);
        self.tasks.join_next().await;
    }
}

async fn watch_loading(address: &str, link: Link) -> Result<()> {
    let client = Client::connect_with(address, link.into()).await?;
    let style = ProgressStyle::with_template("Loading {bar:40} {percent}% {elapsed}")?;
    let bar = ProgressBar::new(1000).with_style(style).with_finish(ProgressFinish::AndClear);
    loop {
        let status = client.status().await?;
        if status.ready
            && status.models.iter().all(|model| model.state == "serving")
            && status.pipelines.iter().all(|pipeline| pipeline.state != "loading")
        {
            return Ok(());
        } else if status.loaded > 0. {
            bar.set_position((status.loaded * 1000.) as u64);
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub(crate) async fn listen(address: &str) -> Result<TcpListener> {
    TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address:?}; pass another HOST:PORT to --listen"))
}

fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    address
}
