//! Real `skein` processes, on free ports.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use serde_json::Value;
use skein_sdk::{Client, Options};

use super::until;

/// The binary is found from this one, so that both can be copied to a machine with a GPU.
pub(crate) fn skein(args: &[&str]) -> Command {
    let tests = std::env::current_exe().unwrap();
    let mut command = Command::new(tests.parent().unwrap().with_file_name("skein"));
    command.args(args).env("SKEIN_BACKEND", "cpu").stdin(Stdio::null());
    command
}

pub(crate) struct Finished {
    pub(crate) succeeded: bool,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

pub(crate) fn run(args: &[&str]) -> Finished {
    run_with(&mut skein(args), b"")
}

pub(crate) fn run_with(command: &mut Command, stdin: &[u8]) -> Finished {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(stdin).unwrap();
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Finished { succeeded: output.status.success(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

impl Finished {
    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        assert!(self.succeeded, "{}", self.stderr);
        serde_json::from_str(&self.stdout).unwrap()
    }

    /// The one error that the command ended with.
    #[track_caller]
    pub(crate) fn error(&self) -> &str {
        assert!(!self.succeeded && self.stdout.is_empty() && !self.stderr.contains("panicked"), "{}", self.stderr);
        let errors: Vec<_> = self.stderr.lines().filter(|line| line.starts_with("error: ")).collect();
        assert_eq!(errors.len(), 1, "{}", self.stderr);
        errors[0]
    }
}

/// A coordinator or a worker. Dropping it kills it.
pub(crate) struct Server {
    pub(crate) child: Child,
    pub(crate) address: String,
}

impl Server {
    pub(crate) fn start(args: &[&str]) -> Self {
        Self::spawn(&mut skein(args))
    }

    pub(crate) fn spawn(command: &mut Command) -> Self {
        Self::spawn_with_log(command, Stdio::null())
    }

    pub(crate) fn spawn_with_log(command: &mut Command, log: Stdio) -> Self {
        command.env("SKEIN_LISTEN", "127.0.0.1:0").stdout(Stdio::piped()).stderr(log);
        let mut server = Self { child: command.spawn().unwrap(), address: String::new() };
        let line = BufReader::new(server.child.stdout.take().unwrap()).lines().next().expect("the server starts");
        server.address = line.unwrap().strip_prefix("listening on ").unwrap().to_owned();
        server
    }

    pub(crate) fn worker(&self, args: &[&str]) -> Self {
        Self::start(&[&["worker", "--coordinator", &self.address], args].concat())
    }

    pub(crate) async fn client(&self) -> Client {
        Client::connect(&self.address).await.unwrap()
    }

    pub(crate) async fn client_with(&self, key: &str) -> Client {
        Client::connect_with(&self.address, Options::default().key(key).unwrap()).await.unwrap()
    }

    pub(crate) async fn ready(&self) -> Client {
        let client = self.client().await;
        until("the server is ready", async || client.status().await.unwrap().ready).await;
        client
    }

    /// Waits for the process to end by itself, and says whether it succeeded.
    pub(crate) async fn exit(&mut self) -> bool {
        until("the process ends", async || self.child.try_wait().unwrap().is_some()).await;
        self.child.wait().unwrap().success()
    }

    pub(crate) fn signal(&self, name: &str) {
        assert!(
            Command::new("sh").args(["-c", &format!("kill -{name} {}", self.child.id())]).status().unwrap().success()
        );
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

/// A coordinator with its workers inside it, ready to serve.
pub(crate) async fn serve(args: &[&str]) -> (Server, Client) {
    let server = Server::start(&[&["serve"], args].concat());
    let client = server.ready().await;
    (server, client)
}
