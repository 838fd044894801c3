//! What is known of a stored state, as its record holds it in JSON.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use skein_proto::v1::State;
use tonic::Status;

use super::history::StoredHistory;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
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
    /// That of the weights which made it. The oldest records lack this, and all that follows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) fingerprint: Option<String>,
    /// The size that chose its model, if that is named after its file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) alias: Option<String>,
    /// The folder that it was moved from when its key got an owner.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) moved_from: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) history: Option<StoredHistory>,
    /// The state file's hash of the tools that a chat has told the model of, which a rebuilt one must have too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) tools: Option<String>,
    /// Why it has no history.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) no_history: Option<String>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(crate) parent: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) metadata: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) published: bool,
}

impl Record {
    pub(super) fn tokens_file(&self) -> String {
        format!("{}.tokens", self.file)
    }

    /// Its files, each with its size.
    pub(super) fn files(&self) -> Vec<(String, u64)> {
        let tokens = self.history.as_ref().map(|_| (self.tokens_file(), self.history_bytes()));
        [(self.file.clone(), self.bytes)].into_iter().chain(tokens).collect()
    }

    pub(super) fn history_bytes(&self) -> u64 {
        if self.history.is_some() { self.tokens.saturating_mul(size_of::<u32>() as u64) } else { 0 }
    }

    pub(super) fn stored_bytes(&self) -> u64 {
        self.bytes.saturating_add(self.history_bytes())
    }

    pub(super) fn has_expired(&self) -> bool {
        self.expires.is_some_and(|time| time <= now())
    }

    /// Fails unless this is the hash that the file had when it was saved.
    pub(super) fn check_hash(&self, hash: blake3::Hash) -> Result<(), Status> {
        if hash.to_hex().as_str() == self.hash { Ok(()) } else { Err(self.lost("damaged")) }
    }

    /// The error for tokens that cannot be read. It is a loss only if the state was saved with them.
    pub(super) fn without_tokens(&self, why: &str) -> Status {
        let message = format!("state {:?} {why}", self.name);
        if self.history.is_none() {
            return Status::failed_precondition(message);
        }
        Status::data_loss(format!("{message}; save it again, or make a new state from it"))
    }

    /// The error for a file that is "missing" or "damaged". The operator learns of it too.
    pub(super) fn lost(&self, how: &str) -> Status {
        tracing::warn!("the file {:?} of state {:?} is {how}", self.file, self.name);
        Status::data_loss(format!("the file of state {:?} is {how}; delete the state, or save it again", self.name))
    }
}

impl From<Record> for State {
    fn from(
        Record { name, tokens, bytes, created, expires, model, history, parent, metadata, published, .. }: Record,
    ) -> Self {
        let metadata = metadata.into_iter().collect();
        Self {
            id: name,
            tokens,
            bytes,
            created,
            expires,
            model,
            parent,
            metadata,
            published,
            has_tokens: history.is_some(),
        }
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
