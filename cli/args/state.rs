//! The options that start a request from a state, and that save one.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use skein_sdk::v1::{SaveOptions, State};
use skein_sdk::{Client, Code};

use super::seconds;

/// Several times the largest published model's state.
const MAX_FILE_BYTES: u64 = 512 << 20;
/// How long a file that was named as `--state` stays on the server.
const LOAN_SECONDS: u64 = 24 * 3600;

#[derive(Args)]
pub(crate) struct StateArgs {
    /// The state to start from: its id, or an exported or tuned state's file
    #[arg(long, value_name = "ID_OR_FILE", help_heading = "State")]
    state: Option<String>,
}

impl StateArgs {
    /// The id, which is empty if there is no state. A file is imported first, under a name that follows from its content.
    pub(crate) async fn id(&self, client: &Client) -> Result<String> {
        let state = self.state.clone().unwrap_or_default();
        if !(state.contains('/') || (state.contains('.') && Path::new(&state).is_file())) {
            return Ok(state);
        }
        let file = read_state(&state)?;
        let save = SaveOptions {
            name: format!("st-{}", &blake3::hash(&file).to_hex()[..24]),
            ttl_seconds: Some(LOAN_SECONDS),
            ..SaveOptions::default()
        };
        match client.import_state(file.clone(), save.clone()).await {
            Ok(imported) => return Ok(imported.id),
            // The same file was lent to another model that uses this store.
            Err(error) if error.code() == Code::AlreadyExists => client.delete_state(&save.name).await?,
            Err(error) => return Err(error).with_context(|| format!("cannot import {state:?}")),
        }
        Ok(import(client, &state, file, save).await?.id)
    }
}

#[derive(Args)]
pub(crate) struct SaveArgs {
    /// Save the state after the reply, under this name
    #[arg(long, value_name = "NAME", help_heading = "State")]
    save_state: Option<String>,

    /// Delete that state after this long [default: never]
    #[arg(long, value_name = "SECONDS", value_parser = seconds, help_heading = "State")]
    ttl: Option<Duration>,

    /// If another state has that name, move the name to the new one, and delete the other
    #[arg(long, help_heading = "State")]
    replace: bool,
}

impl SaveArgs {
    pub(crate) fn options(&self) -> Option<SaveOptions> {
        self.save_state.clone().map(|name| SaveOptions {
            name,
            ttl_seconds: whole_seconds(self.ttl),
            replace: self.replace,
            ..Default::default()
        })
    }
}

pub(crate) fn whole_seconds(time: Option<Duration>) -> Option<u64> {
    time.map(|time| time.as_secs_f64().ceil() as u64)
}

pub(crate) fn read_state(path: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
    ensure!(
        (read.with_context(|| format!("cannot read the state {path:?}"))? as u64) < MAX_FILE_BYTES,
        "{path:?} is too large to be a state"
    );
    Ok(bytes)
}

pub(crate) async fn import(client: &Client, path: &str, file: Vec<u8>, save: SaveOptions) -> Result<State> {
    client.import_state(file, save).await.with_context(|| format!("cannot import {path:?}"))
}
