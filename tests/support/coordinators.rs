//! A pool with several coordinator processes, any of which a test can lose and start again at its address.

use std::process::Command;

use skein_sdk::v1::GetStatusResponse;
use skein_sdk::{Client, Options};

use super::process::{Server, skein};
use super::until;

type MakeCommand = Box<dyn Fn(&[&str]) -> Command>;

pub(crate) struct Coordinators {
    pub(crate) servers: Vec<Server>,
    pub(crate) workers: Vec<Server>,
    /// It is given every coordinator's address.
    pub(crate) client: Client,
    command: MakeCommand,
}

impl Coordinators {
    pub(crate) async fn on_folder(
        store: &tempfile::TempDir,
        coordinators: usize,
        workers: usize,
        flags: &[&str],
    ) -> Self {
        let flags: Vec<_> = ["--state-store", store.path().to_str().unwrap()]
            .iter()
            .chain(flags)
            .map(|flag| flag.to_string())
            .collect();
        let command = move |args: &[&str]| {
            let mut command = skein(args);
            command.args(&flags);
            command
        };
        Self::start(command, coordinators, workers).await
    }

    /// Waits until all have joined. `command` adds the store to a coordinator's arguments.
    pub(crate) async fn start(
        command: impl Fn(&[&str]) -> Command + 'static,
        coordinators: usize,
        workers: usize,
    ) -> Self {
        let command = Box::new(move |args: &[&str]| {
            command(&[&["serve", "--pool", "geese", "--settle-time", "0.3"], args].concat())
        });
        let servers: Vec<_> = (0..coordinators).map(|_| Server::spawn(&mut command(&[]))).collect();
        let client = Client::connect_with(&addresses(&servers), Options::default().retries(6)).await.unwrap();
        let mut pool = Self { servers, workers: Vec::new(), client, command };
        pool.workers = (0..workers).map(|_| pool.worker()).collect();
        pool.until_whole().await;
        pool
    }

    pub(crate) fn addresses(&self) -> String {
        addresses(&self.servers)
    }

    /// A client that begins with that coordinator.
    pub(crate) async fn client_from(&self, first: usize) -> Client {
        let order = self.servers.iter().cycle().skip(first).take(self.servers.len());
        let addresses: Vec<_> = order.map(|server| &*server.address).collect();
        Client::connect_with(&addresses.join(","), Options::default().retries(6)).await.unwrap()
    }

    pub(crate) fn worker(&self) -> Server {
        Server::start(&["worker", "--coordinator", &self.addresses()])
    }

    /// One that is not counted among the pool's.
    pub(crate) fn another(&self, flags: &[&str]) -> Server {
        Server::spawn(&mut (self.command)(flags))
    }

    /// The old process must have ended.
    pub(crate) async fn restart(&mut self, index: usize) {
        self.servers[index].exit().await;
        let address = self.servers[index].address.clone();
        self.servers[index] = self.another(&["--listen", &address]);
    }

    /// Gives the leader's index, once every coordinator is ready and every worker has joined.
    pub(crate) async fn until_whole(&self) -> usize {
        let mut leader = String::new();
        until("the pool is whole", async || {
            for server in &self.servers {
                let GetStatusResponse { ready, coordinators, workers, .. } =
                    server.client().await.status().await.unwrap();
                if !ready || coordinators.len() != self.servers.len() || workers.len() != self.workers.len() {
                    return false;
                }
                leader.clone_from(&coordinators[0].address);
            }
            true
        })
        .await;
        self.servers.iter().position(|server| server.address == leader).unwrap()
    }
}

fn addresses(servers: &[Server]) -> String {
    servers.iter().map(|server| &*server.address).collect::<Vec<_>>().join(",")
}
