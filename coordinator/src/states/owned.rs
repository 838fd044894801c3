//! One owner's states in the store:
//!
//! ```text
//! states-v1/OWNER/files/RANDOM.safetensors           the state file
//! states-v1/OWNER/files/RANDOM.safetensors.tokens    its tokens, if it keeps them
//! states-v1/OWNER/records/NAME.json                  what is known of it
//! ```
//!
//! A state's files are written before its record, and deleted after it. So a state is seen whole or not at all, and
//! coordinators can share a store. Only changes to one state at the same moment, through two of them, can cross.

mod moving;
mod reading;

use std::collections::HashSet;
use std::sync::{Arc, PoisonError};
use std::time::Instant;

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::ObjectMeta;
use object_store::path::Path;
use skein_proto::transport::do_not_retry;
use tokio::sync::{Mutex, MutexGuard};
use tonic::{Code, Status};

pub(super) use reading::CHUNK_BYTES;
use reading::is_damage;

use super::ledger::{Count, Ledger};
use super::record::{Record, check_name, now};
use super::store::{ABANDONED_AFTER, Creation, Store};

pub(super) const FOLDER: &str = "states-v1";
const MAX_RECORD_BYTES: u64 = 64 << 10;
const READS_AT_ONCE: usize = 32;

pub(crate) struct OwnedStates {
    store: Arc<Store>,
    /// The name of its folders in the store.
    owner: String,
    quota: u64,
    ledger: std::sync::Mutex<Ledger>,
    /// One is held, by the name's hash, from reading a record to changing it.
    locks: [Mutex<()>; 32],
}

/// What a save does if another state has its name.
#[derive(Clone, PartialEq)]
pub(crate) enum IfTaken {
    Refuse,
    Replace,
    /// It replaces the state that has this file. If the name has moved on from that, the save is dropped.
    ReplaceOnly(String),
}

/// What the store has under a state's name.
#[expect(clippy::large_enum_variant, reason = "nearly every name has a record, which a box would only slow")]
enum Found {
    Record(Record),
    Damaged,
    Nothing,
}

impl OwnedStates {
    pub(super) fn new(store: Arc<Store>, owner: String, quota: u64) -> Self {
        Self { store, owner, quota, ledger: Default::default(), locks: Default::default() }
    }

    pub(crate) async fn get(&self, name: &str) -> Result<Record, Status> {
        match self.find(name).await? {
            Found::Record(record) if !record.has_expired() => Ok(record),
            Found::Damaged => Err(damaged_record(name)),
            Found::Record(_) | Found::Nothing => Err(not_found(name)),
        }
    }

    /// Whether there is anything under the name that could be deleted.
    pub(super) async fn has(&self, name: &str) -> Result<bool, Status> {
        match self.get(name).await {
            Err(status) if status.code() == Code::NotFound => Ok(false),
            Err(status) if status.code() != Code::DataLoss => Err(status),
            _ => Ok(true),
        }
    }

    /// The first `count` states whose names are wanted, and the last of those names if there are more.
    pub(crate) async fn list(
        &self,
        is_wanted: impl Fn(&str) -> bool,
        count: usize,
    ) -> Result<(Vec<Record>, Option<String>), Status> {
        let mut names = self.names().await?;
        names.retain(|name| is_wanted(name));
        let next = (names.len() > count).then(|| names[count - 1].clone());
        names.truncate(count);
        let mut records = Vec::new();
        for found in self.find_all(names).await? {
            if let Found::Record(record) = found
                && !record.has_expired()
            {
                records.push(record);
            }
        }
        Ok((records, next))
    }

    /// The state that an earlier save of the same `source` left under this name, if it is whole.
    pub(crate) async fn find_duplicate(
        &self,
        name: &str,
        source: &str,
        expires: Option<u64>,
    ) -> Result<Option<Record>, Status> {
        let Some(record) = self.find_usable_duplicate(name, source, expires).await? else { return Ok(None) };
        Ok((!is_damage(self.check_history(&record).await)?).then_some(record))
    }

    /// The same, but it may have lost its tokens. It then lasts at least until `expires`. If its file is lost or
    /// damaged, it is deleted, so that the save which repeats it mends it.
    async fn find_usable_duplicate(
        &self,
        name: &str,
        source: &str,
        expires: Option<u64>,
    ) -> Result<Option<Record>, Status> {
        let _lock = self.lock(name).await?;
        let record = match self.find(name).await? {
            Found::Record(record) => record,
            Found::Damaged => return Err(damaged_record(name)),
            Found::Nothing => return Ok(None),
        };
        let is_gone = record.has_expired() || self.store.size(&self.file_path(&record.file)).await?.is_none();
        if !is_gone && record.source != source {
            return Err(name_taken(name));
        }
        if is_gone || is_damage(self.check_file(&record).await)? {
            self.remove(&record).await?;
            return Ok(None);
        }
        if record.expires.unwrap_or(u64::MAX) >= expires.unwrap_or(u64::MAX) {
            return Ok(Some(record));
        }
        self.rewrite(Record { expires, ..record }).await.map(Some)
    }

    /// Returns once the state has reached the store's disk. `files` are those that the record lists. It must not be
    /// cancelled.
    pub(super) async fn add(
        self: &Arc<Self>,
        record: Record,
        files: Vec<Bytes>,
        if_taken: IfTaken,
    ) -> Result<Record, Status> {
        let quota = match if_taken {
            IfTaken::Refuse => self.quota,
            // The state that is replaced gives its room back.
            IfTaken::Replace => {
                self.quota.saturating_add(self.get(&record.name).await.map_or(0, |old| old.stored_bytes()))
            }
            // Nobody has asked for more room: a request that uses a state must not fail because its model has grown.
            IfTaken::ReplaceOnly(_) => u64::MAX,
        };
        self.reserve(&record, quota).await?;
        self.write_files(&record, files).await?;
        if if_taken == IfTaken::Refuse {
            self.create_record(record).await
        } else {
            self.replace_record(record, if_taken).await
        }
    }

    /// How many states there were at the last count, with this coordinator's changes since, and their bytes.
    pub(super) fn usage(&self) -> (u64, u64) {
        self.ledger().usage()
    }

    async fn write_files(self: &Arc<Self>, record: &Record, files: Vec<Bytes>) -> Result<(), Status> {
        let names: Vec<_> = record.files().into_iter().map(|(name, _)| name).collect();
        let writes = names
            .iter()
            .zip(files)
            .map(|(name, file)| async move { self.store.put(&self.file_path(name), file).await });
        let written: Result<(), Status> = join_all(writes).await.into_iter().collect();
        for name in &names {
            self.ledger().finish_write(name);
        }
        if written.is_err() {
            names.iter().for_each(|name| self.ledger().remove_file(name));
            // One of them may have got through. A store that hangs is not waited for a second time.
            let (states, record) = (self.clone(), record.clone());
            tokio::spawn(async move { states.discard(&record).await });
        }
        written
    }

    /// One write moves the name, so a reader finds the old state or the new.
    async fn replace_record(&self, mut record: Record, if_taken: IfTaken) -> Result<Record, Status> {
        let _lock = self.lock(&record.name).await?;
        let old = match self.find(&record.name).await? {
            Found::Record(old) => Some(old),
            Found::Damaged | Found::Nothing => None,
        };
        if let IfTaken::ReplaceOnly(file) = if_taken {
            let Some(old) = old.as_ref().filter(|old| old.file == file) else {
                self.discard(&record).await;
                return Ok(record);
            };
            record.expires = old.expires;
        }
        // The write may have got through, and a second try would then start from the state that it made.
        let record = self.rewrite(record).await.map_err(do_not_retry)?;
        if let Some(old) = old {
            self.discard(&old).await;
        }
        Ok(record)
    }

    async fn create_record(&self, record: Record) -> Result<Record, Status> {
        // The second try is for a name whose state had expired or was damaged.
        for _ in 0..2 {
            if let Creation::Written = self.store.create(&self.record_path(&record.name), json(&record)).await? {
                self.ledger().set_expiry(&record.name, record.expires);
                return Ok(record);
            }
            match self.find_usable_duplicate(&record.name, &record.source, record.expires).await {
                Ok(None) => {}
                // A store that is asked twice, after a lost answer, refuses this very record.
                Ok(Some(duplicate)) if duplicate.file == record.file => return Ok(duplicate),
                Ok(Some(duplicate)) if is_damage(self.check_history(&duplicate).await)? => {
                    return self.replace_record(record, IfTaken::ReplaceOnly(duplicate.file)).await;
                }
                Ok(Some(duplicate)) => {
                    self.discard(&record).await;
                    return Ok(duplicate);
                }
                Err(status) if status.code() == Code::AlreadyExists => break,
                Err(status) => return Err(status),
            }
            self.check_file(&record).await?;
        }
        self.discard(&record).await;
        Err(name_taken(&record.name))
    }

    /// Only a state that is whole is given more time.
    pub(crate) async fn set_expiry(&self, name: &str, expires: Option<u64>) -> Result<Record, Status> {
        let _lock = self.lock(name).await?;
        let record = Record { expires, ..self.get(name).await? };
        if !record.has_expired() {
            self.check_file(&record).await?;
            self.check_history(&record).await?;
        }
        self.rewrite(record).await
    }

    /// A state whose record is damaged can be deleted too. Its file is then left to the sweep.
    pub(crate) async fn delete(&self, name: &str) -> Result<(), Status> {
        let _lock = self.lock(name).await?;
        match self.find(name).await? {
            Found::Record(record) if !record.has_expired() => self.remove(&record).await,
            Found::Damaged => self.store.delete(&self.record_path(name)).await,
            Found::Record(_) | Found::Nothing => Err(not_found(name)),
        }
    }

    /// Deletes the states that have expired, and the files that belong to none.
    pub(super) async fn sweep(&self) -> Result<(), Status> {
        // A file that is listed before the records are is either in one of them, or still waiting for its own.
        let files = self.count_files().await?;
        let mut in_use = HashSet::new();
        let mut has_damaged_records = false;
        for found in self.find_all(self.names().await?).await? {
            match found {
                Found::Record(record) => {
                    self.ledger().set_expiry(&record.name, record.expires);
                    in_use.extend(record.files().into_iter().map(|(file, _)| file));
                }
                Found::Damaged => has_damaged_records = true,
                Found::Nothing => {}
            }
        }
        self.remove_expired().await?;
        // Any file could belong to a record that cannot be read, and may be all that is left of a state.
        if has_damaged_records {
            return Ok(());
        }
        for object in &files {
            let age = now().saturating_sub(object.last_modified.timestamp() as u64);
            let file = object.location.filename().unwrap_or_default();
            if age > ABANDONED_AFTER.as_secs() && !in_use.contains(file) {
                self.remove_file(file).await?;
            }
        }
        Ok(())
    }

    /// Takes a new state's room out of a quota.
    async fn reserve(self: &Arc<Self>, record: &Record, quota: u64) -> Result<(), Status> {
        let count = self.ledger().count();
        match count {
            Count::Needed => drop(self.count_files().await?),
            Count::Stale => {
                self.ledger().begin_count();
                let states = self.clone();
                tokio::spawn(async move { states.count_files().await.map(drop) });
            }
            Count::Fresh => {}
        }
        if self.ledger().begin_write(record, quota).is_ok() {
            return Ok(());
        }
        // Only a sweep finds what other coordinators have let expire, but it reads every record.
        match count {
            Count::Needed | Count::Stale => self.sweep().await?,
            Count::Fresh => self.remove_expired().await?,
        }
        self.ledger().begin_write(record, quota).map_err(|used| {
            do_not_retry(Status::resource_exhausted(format!(
                "this key's states take {used} bytes, and {} more would pass the limit of {} (--state-quota-bytes); \
                 delete some",
                record.stored_bytes(),
                self.quota
            )))
        })
    }

    pub(super) async fn count_files(&self) -> Result<Vec<ObjectMeta>, Status> {
        let started = Instant::now();
        let files = self.store.list(&self.folder("files")).await?;
        let sizes = files.iter().filter_map(|object| Some((object.location.filename()?.to_owned(), object.size)));
        self.ledger().finish_count(started, sizes);
        Ok(files)
    }

    async fn remove_expired(&self) -> Result<(), Status> {
        let names = self.ledger().take_expired();
        for name in names {
            let _lock = self.lock(&name).await?;
            // The state may have been given more time, or its name to another state.
            if let Found::Record(record) = self.find(&name).await?
                && record.has_expired()
            {
                self.remove(&record).await?;
            }
        }
        Ok(())
    }

    async fn remove(&self, record: &Record) -> Result<(), Status> {
        self.store.delete(&self.record_path(&record.name)).await?;
        self.ledger().set_expiry(&record.name, None);
        self.remove_files(record).await
    }

    async fn remove_files(&self, record: &Record) -> Result<(), Status> {
        for (file, _) in record.files() {
            self.remove_file(&file).await?;
        }
        Ok(())
    }

    async fn remove_file(&self, file: &str) -> Result<(), Status> {
        self.store.delete(&self.file_path(file)).await?;
        self.ledger().remove_file(file);
        Ok(())
    }

    /// Deletes files that no record names. If that fails, a sweep will do it.
    async fn discard(&self, record: &Record) {
        let _ = self.remove_files(record).await;
    }

    async fn rewrite(&self, record: Record) -> Result<Record, Status> {
        self.store.put(&self.record_path(&record.name), json(&record)).await?;
        self.ledger().set_expiry(&record.name, record.expires);
        Ok(record)
    }

    async fn find(&self, name: &str) -> Result<Found, Status> {
        if check_name(name).is_err() {
            return Ok(Found::Nothing);
        }
        let record = match self.store.get(&self.record_path(name), MAX_RECORD_BYTES).await {
            Ok(Some(bytes)) => serde_json::from_slice::<Record>(&bytes).ok(),
            Ok(None) => return Ok(Found::Nothing),
            Err(status) if status.code() == Code::DataLoss => None,
            Err(status) => return Err(status),
        };
        match record {
            Some(record) if record.name == name && record.bytes > 0 => Ok(Found::Record(record)),
            _ => {
                tracing::warn!("the record {} is damaged; delete the state {name:?}", self.record_path(name));
                Ok(Found::Damaged)
            }
        }
    }

    async fn find_all(&self, names: Vec<String>) -> Result<Vec<Found>, Status> {
        let reads = stream::iter(names).map(|name| async move { self.find(&name).await });
        reads.buffered(READS_AT_ONCE).try_collect().await
    }

    async fn names(&self) -> Result<Vec<String>, Status> {
        let objects = self.store.list(&self.folder("records")).await?;
        let names = objects.iter().filter_map(|object| object.location.filename()?.strip_suffix(".json"));
        let mut names: Vec<_> = names.map(str::to_owned).collect();
        names.sort_unstable();
        Ok(names)
    }

    async fn lock(&self, name: &str) -> Result<MutexGuard<'_, ()>, Status> {
        let index = usize::from(blake3::hash(name.as_bytes()).as_bytes()[0]) % self.locks.len();
        self.store.in_time(self.locks[index].lock()).await
    }

    fn ledger(&self) -> std::sync::MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn folder(&self, name: &str) -> Path {
        Path::from_iter([FOLDER, &self.owner, name])
    }

    fn record_path(&self, name: &str) -> Path {
        Path::from_iter([FOLDER, &self.owner, "records", &format!("{name}.json")])
    }

    fn file_path(&self, file: &str) -> Path {
        Path::from_iter([FOLDER, &self.owner, "files", file])
    }
}

fn json(record: &Record) -> Bytes {
    serde_json::json!(record).to_string().into()
}

pub(super) fn not_found(name: &str) -> Status {
    Status::not_found(format!("this key has no state {:?}", name.chars().take(128).collect::<String>()))
}

fn damaged_record(name: &str) -> Status {
    Status::data_loss(format!("the record of state {name:?} is damaged; delete the state"))
}

fn name_taken(name: &str) -> Status {
    Status::already_exists(format!("another state is named {name:?}; delete it first, or save with `replace`"))
}

#[cfg(test)]
mod tests;
