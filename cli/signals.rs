//! The first Ctrl-C or SIGTERM asks a server to finish its work, and the second stops it at once.

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;

#[derive(Clone)]
pub(crate) struct Signals(watch::Receiver<u32>);

impl Signals {
    pub(crate) fn listen() -> Result<Self> {
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let (count, receiver) = watch::channel(0);
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    _ = interrupt.recv() => {}
                    _ = terminate.recv() => {}
                }
                count.send_modify(|count| *count += 1);
            }
        });
        Ok(Self(receiver))
    }

    /// Runs work that cannot be interrupted, such as a download, and ends the process if a signal comes meanwhile. Left
    /// to the system, a signal would not end a container's first process.
    pub(crate) fn exit_during<T>(&self, work: impl FnOnce() -> T) -> T {
        let signals = self.clone();
        let watch = tokio::spawn(async move {
            signals.nth(1).await;
            crate::exit(1)
        });
        let outcome = work();
        watch.abort();
        outcome
    }

    /// Completes when that many signals have come.
    pub(crate) async fn nth(&self, wanted: u32) {
        let _ = self.0.clone().wait_for(|&count| count >= wanted).await;
    }
}

/// SIGHUP, which asks a coordinator to read its keys again.
pub(crate) struct Reloads(Signal);

impl Reloads {
    pub(crate) fn listen() -> Result<Self> {
        Ok(Self(signal(SignalKind::hangup())?))
    }

    pub(crate) async fn next(&mut self) {
        self.0.recv().await;
    }
}
