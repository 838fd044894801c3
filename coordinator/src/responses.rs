//! Stored responses, which a later call can fetch or continue through any coordinator that has the same store:
//!
//! ```text
//! responses-v1/OWNER/resp_EXPIRY_AND_RANDOM.json
//! ```
//!
//! A file has the response and the whole conversation before it, as OpenAI's items, so it needs no other file. Its name
//! says when it expires, so a sweep reads none.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use object_store::path::Path;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tonic::Status;

use crate::Limits;
use crate::api::Buffer;
use crate::blocking::off_thread;
use crate::control::Owner;
use crate::keys::{Identity, folder_of};
use crate::states::States;

pub(crate) const ID_PREFIX: &str = "resp_";
const FOLDER: &str = "responses-v1";
const VERSION: u32 = 1;
/// The hex digits of an id: the time of its expiry in milliseconds since 1970, and then random ones.
const EXPIRY_DIGITS: usize = 12;
const RANDOM_DIGITS: usize = 24;
/// A response counts as at least this much, which bounds how many files a sweep must list.
const LEAST_BYTES: u64 = 16 << 10;
const SWEEP_INTERVAL: Duration = Duration::from_secs(600);

/// A message, a call or a call's result, as JSON.
pub(crate) type Item = Box<RawValue>;

pub(crate) struct Responses {
    states: Arc<States>,
    ttl: Duration,
    quota: u64,
    /// The bytes that this coordinator has written for each owner since it last swept for them.
    unswept: Mutex<HashMap<String, u64>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Stored {
    version: u32,
    /// BLAKE3 of the JSON of each item of the input, and then of the response.
    checksum: String,
    pub(crate) input: Vec<Item>,
    pub(crate) response: Box<RawValue>,
}

impl Responses {
    pub(crate) fn new(states: Arc<States>, limits: &Limits) -> Self {
        Self { states, ttl: limits.response_ttl, quota: limits.response_quota_bytes as u64, unswept: Mutex::default() }
    }

    pub(crate) fn new_id(&self) -> String {
        let expiry = (now_in_millis() + self.ttl.as_millis()).min((1 << (4 * EXPIRY_DIGITS)) - 1);
        let random = fastrand::u128(..1 << (4 * RANDOM_DIGITS));
        format!("{ID_PREFIX}{expiry:0EXPIRY_DIGITS$x}{random:0RANDOM_DIGITS$x}")
    }

    /// Returns once the response can be read. To make room for it, the owner's oldest are deleted.
    pub(crate) async fn save(
        self: &Arc<Self>,
        Identity { owner, .. }: Identity,
        id: &str,
        input: Vec<Item>,
        response: Buffer,
    ) -> Result<(), Status> {
        let encode = move || encode(input, response).map_err(|error| Status::internal(error.to_string()));
        let file = off_thread(encode).await?;
        let size = file.len() as u64;
        if size > self.quota {
            let message = format!("the response is larger than {} bytes (--response-quota-bytes)", self.quota);
            return Err(Status::resource_exhausted(message));
        }
        self.states.store().put(&self.path(owner, id)?, file).await?;

        let owner = folder_of(owner);
        if self.is_due_for_sweep(&owner, size) {
            let responses = self.clone();
            tokio::spawn(async move { log_failure(responses.sweep_owner(&owner).await) });
        }
        Ok(())
    }

    pub(crate) async fn get(&self, identity: Identity, id: &str) -> Result<Stored, Status> {
        let file =
            self.states.store().get(&self.find(identity, id).await?, self.quota).await?.ok_or_else(|| missing(id))?;
        let damaged = Status::data_loss(format!("the file of response {id:?} is damaged; delete the response"));
        off_thread(move || decode(&file).ok_or(damaged)).await
    }

    pub(crate) async fn delete(&self, identity: Identity, id: &str) -> Result<(), Status> {
        self.states.store().delete(&self.find(identity, id).await?).await
    }

    /// Runs for ever. It also sweeps for keys that are no longer in use.
    pub(crate) async fn sweep(&self) {
        let store = self.states.store();
        let sweep_all = async || {
            for owner in store.folders(&FOLDER.into()).await? {
                self.sweep_owner(&owner).await?;
            }
            store.remove_abandoned_writes(FOLDER).await
        };
        loop {
            log_failure(sweep_all().await);
            tokio::time::sleep(SWEEP_INTERVAL).await;
        }
    }

    /// Counts a save. Between two sweeps, an owner can pass the quota by an eighth through each coordinator.
    fn is_due_for_sweep(&self, owner: &str, size: u64) -> bool {
        let mut unswept = self.unswept.lock().unwrap_or_else(PoisonError::into_inner);
        let bytes = unswept.entry(owner.to_owned()).or_default();
        *bytes += size.max(LEAST_BYTES);
        if *bytes < self.quota / 8 {
            return false;
        }
        *bytes = 0;
        true
    }

    /// Deletes what has expired, and the oldest responses that are beyond the quota.
    async fn sweep_owner(&self, owner: &str) -> Result<(), Status> {
        let store = self.states.store();
        let mut files = store.list(&Path::from_iter([FOLDER, owner])).await?;
        files.sort_unstable_by(|a, b| b.location.cmp(&a.location));
        let mut kept = 0;
        for file in files {
            let id = file.location.filename().and_then(|name| name.strip_suffix(".json"));
            let Some(expiry) = id.and_then(expiry_of) else { continue };
            kept += file.size.max(LEAST_BYTES);
            if expiry <= now_in_millis() || kept > self.quota.max(LEAST_BYTES) {
                store.delete(&file.location).await?;
            }
        }
        Ok(())
    }

    /// A key still has the responses from before it got an owner's name.
    async fn find(&self, identity: Identity, id: &str) -> Result<Path, Status> {
        for owner in [identity.owner].into_iter().chain(identity.former_owner) {
            let path = self.path(owner, id)?;
            if self.states.store().size(&path).await?.is_some() {
                return Ok(path);
            }
        }
        Err(missing(id))
    }

    /// Fails for an id that is malformed or has expired.
    fn path(&self, owner: Owner, id: &str) -> Result<Path, Status> {
        if expiry_of(id).is_none_or(|expiry| expiry <= now_in_millis()) {
            return Err(missing(id));
        }
        Ok(Path::from_iter([FOLDER, &folder_of(owner), &format!("{id}.json")]))
    }
}

fn encode(input: Vec<Item>, response: Buffer) -> serde_json::Result<Bytes> {
    let response: Box<RawValue> = serde_json::from_slice(&response.collect::<Vec<_>>().concat())?;
    let stored = Stored { version: VERSION, checksum: checksum(&input, &response), input, response };
    Ok(serde_json::to_vec(&stored)?.into())
}

fn decode(file: &[u8]) -> Option<Stored> {
    let stored: Stored = serde_json::from_slice(file).ok()?;
    let is_sound = stored.version == VERSION && stored.checksum == checksum(&stored.input, &stored.response);
    if is_sound { Some(stored) } else { None }
}

fn checksum(input: &[Item], response: &RawValue) -> String {
    let mut hasher = blake3::Hasher::new();
    for item in input {
        hasher.update(item.get().as_bytes());
    }
    hasher.update(response.get().as_bytes()).finalize().to_string()
}

fn expiry_of(id: &str) -> Option<u128> {
    let digits = id.strip_prefix(ID_PREFIX)?;
    if digits.len() != EXPIRY_DIGITS + RANDOM_DIGITS || !digits.bytes().all(|digit| digit.is_ascii_hexdigit()) {
        return None;
    }
    u128::from_str_radix(&digits[..EXPIRY_DIGITS], 16).ok()
}

fn now_in_millis() -> u128 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis()
}

fn missing(id: &str) -> Status {
    let id: String = id.chars().take(128).collect();
    Status::not_found(format!("this key has no response {id:?}; it may have expired, or not have been stored"))
}

fn log_failure(outcome: Result<(), Status>) {
    if let Err(status) = outcome {
        tracing::warn!("cannot look for expired responses: {}", status.message());
    }
}
