//! The first Ctrl-C or SIGTERM asks a server to finish its work, and the second stops it at once.

use anyhow::Result;
use tokio::sync::watch;

pub(crate) use system::Reloads;

#[derive(Clone)]
pub(crate) struct Signals(watch::Receiver<u32>);

impl Signals {
    pub(crate) fn listen() -> Result<Self> {
        let mut stops = system::Stops::listen()?;
        let (count, receiver) = watch::channel(0);
        tokio::spawn(async move {
            loop {
                stops.next().await;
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

#[cfg(unix)]
mod system {
    use anyhow::Result;
    use tokio::signal::unix::{Signal, SignalKind, signal};

    pub(super) struct Stops {
        interrupt: Signal,
        terminate: Signal,
    }

    impl Stops {
        pub(super) fn listen() -> Result<Self> {
            Ok(Self { interrupt: signal(SignalKind::interrupt())?, terminate: signal(SignalKind::terminate())? })
        }

        pub(super) async fn next(&mut self) {
            tokio::select! {
                _ = self.interrupt.recv() => {}
                _ = self.terminate.recv() => {}
            }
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
}

#[cfg(windows)]
mod system {
    use anyhow::Result;
    use tokio::signal::windows::{self, CtrlBreak, CtrlC, CtrlClose, CtrlShutdown};

    /// The last three stand for SIGTERM. After the last two, Windows ends the process within seconds.
    pub(super) struct Stops {
        interrupt: CtrlC,
        terminate: CtrlBreak,
        close: CtrlClose,
        shutdown: CtrlShutdown,
    }

    impl Stops {
        pub(super) fn listen() -> Result<Self> {
            Ok(Self {
                interrupt: windows::ctrl_c()?,
                terminate: windows::ctrl_break()?,
                close: windows::ctrl_close()?,
                shutdown: windows::ctrl_shutdown()?,
            })
        }

        pub(super) async fn next(&mut self) {
            tokio::select! {
                _ = self.interrupt.recv() => {}
                _ = self.terminate.recv() => {}
                _ = self.close.recv() => {}
                _ = self.shutdown.recv() => {}
            }
        }
    }

    /// Windows has nothing like SIGHUP, so none ever comes.
    pub(crate) struct Reloads;

    impl Reloads {
        pub(crate) fn listen() -> Result<Self> {
            Ok(Self)
        }

        pub(crate) async fn next(&mut self) {
            std::future::pending().await
        }
    }
}
