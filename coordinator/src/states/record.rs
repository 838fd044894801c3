//! What is known of a stored state, as its record holds it in JSON.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use tonic::Status;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) name: String,
    pub(crate) file: String,
    pub(crate) bytes: u64,
    /// The BLAKE3 hash of the file.
    pub(crate) hash: String,
    /// A hash of what the state was made from, by which a repeated save is known.
    pub(crate) source: String,
    pub(crate) model: String,
    pub(crate) tokens: u64,
    /// In seconds since 1970.
    pub(crate) created: u64,
    pub(crate) expires: Option<u64>,
}

impl Record {
    pub(super) fn has_expired(&self) -> bool {
        self.expires.is_some_and(|time| time <= now())
    }

    /// Fails unless this is the hash that the file had when it was saved.
    pub(super) fn check_hash(&self, hash: blake3::Hash) -> Result<(), Status> {
        if hash.to_hex().as_str() == self.hash { Ok(()) } else { Err(self.lost("damaged")) }
    }

    /// The error for a file that is "missing" or "damaged". The operator learns of it too.
    pub(super) fn lost(&self, how: &str) -> Status {
        tracing::warn!("the file {:?} of state {:?} is {how}", self.file, self.name);
        Status::data_loss(format!("the file of state {:?} is {how}; delete the state, or save it again", self.name))
    }
}

pub(crate) fn check_name(name: &str) -> Result<(), Status> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    if is_plain && (1..=128).contains(&name.len()) && !name.starts_with('.') {
        return Ok(());
    }
    Err(Status::invalid_argument("a state's name has 1 to 128 letters, digits, `_`, `-` and `.`, with no `.` first"))
}

/// The seconds since 1970.
pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// Times are whole seconds, so this rounds up: a state lasts at least as long as was asked.
pub(crate) fn expiry(ttl_seconds: Option<u64>) -> Option<u64> {
    match ttl_seconds? {
        0 => Some(now()),
        seconds => Some(now().saturating_add(seconds).saturating_add(1)),
    }
}
