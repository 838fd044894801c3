//! Keeps a coordinator's keys as their files have them.

use std::time::Duration;

use anyhow::{Result, ensure};
use skein_coordinator::Keys;
use skein_proto::security::Secret;
use tokio::sync::watch;

use crate::args::AccessArgs;
use crate::signals::Reloads;

/// The files are read, not watched: a mounted secret changes behind a link, and a network folder sends no events.
const INTERVAL: Duration = Duration::from_secs(2);

/// Reads the keys now, and again on SIGHUP and whenever they have changed. A file that is wrong changes nothing.
pub(crate) fn follow(access: AccessArgs, token: Option<Secret>) -> Result<watch::Receiver<Keys>> {
    let (sender, keys) = watch::channel(read(&access, token.as_ref())?);
    if !access.has_key_files() {
        return Ok(keys);
    }
    let mut reloads = Reloads::listen()?;
    tokio::spawn(async move {
        let mut last_error = String::new();
        loop {
            let _ = tokio::time::timeout(INTERVAL, reloads.next()).await;
            match tokio::task::block_in_place(|| read(&access, token.as_ref())) {
                Ok(keys) if keys == *sender.borrow() => last_error.clear(),
                Ok(keys) => {
                    tracing::info!("the keys have changed: there are now {} for clients", keys.clients.len());
                    sender.send_replace(keys);
                }
                Err(error) => {
                    let error = format!("{error:#}");
                    if error != last_error {
                        tracing::warn!("the keys stay as they were: {error}");
                    }
                    last_error = error;
                }
            }
        }
    });
    Ok(keys)
}

fn read(access: &AccessArgs, token: Option<&Secret>) -> Result<Keys> {
    let keys = access.keys()?;
    let is_shared =
        token.into_iter().chain(&keys.admin).any(|key| keys.clients.iter().any(|client| client.secret == *key));
    ensure!(
        !is_shared,
        "an --api-key is also the --admin-key or the --cluster-token, which would give clients their power"
    );
    Ok(keys)
}
