//! One owner's states in the object store:
//!
//! ```text
//! states-v1/OWNER/files/RANDOM.safetensors    the state file
//! states-v1/OWNER/records/NAME.json           what is known of it
//! ```
//!
//! A file is written before its record, and deleted after it. So a state is seen whole or not at all, and coordinators
//! can share a store. Only changes to one state at the same moment, through two of them, can cross.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{Error, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};
use serde::{Deserialize, Serialize};
use skein_proto::transport::do_not_retry;
use tokio::sync::{Mutex, MutexGuard};
use tonic::{Code, Status};

use crate::Limits;

const FOLDER: &str = "states-v1";
/// A file that has had no record for this long was left by a coordinator that died while saving.
const ORPHAN_SECONDS: u64 = 3600;
const READS_AT_ONCE: usize = 32;

pub(crate) struct Shelf {
    objects: Arc<dyn ObjectStore>,
    owner: String,
    quota: u64,
    timeout: Duration,
    /// The bytes of the saves that are under way.
    incoming: AtomicU64,
    /// One is held, by the name's hash, from reading a record to changing it.
    locks: [Mutex<()>; 32],
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) name: String,
    pub(crate) file: String,
    pub(crate) bytes: u64,
    /// BLAKE3 of the file.
    pub(crate) hash: String,
    /// A hash of what the state was made from, by which a repeated save is known.
    pub(crate) source: String,
    pub(crate) model: String,
    pub(crate) tokens: u64,
    /// In seconds since 1970.
    pub(crate) created: u64,
    pub(crate) expires: Option<u64>,
}

impl Shelf {
    pub(super) fn new(objects: Arc<dyn ObjectStore>, owner: String, limits: &Limits) -> Self {
        let (quota, timeout) = (limits.state_quota_bytes as u64, limits.store_timeout);
        Self { objects, owner, quota, timeout, incoming: AtomicU64::new(0), locks: Default::default() }
    }

    pub(crate) async fn get(&self, name: &str) -> Result<Record, Status> {
        Some(self.read_record(name).await?).filter(|record| !record.has_expired()).ok_or_else(|| missing(name))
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
        let records = self.read_records(names).await?.into_iter().flatten();
        Ok((records.filter(|record| !record.has_expired()).collect(), next))
    }

    /// The state that already has this name, if it was made from the same source. It then lasts at least until `expires`.
    pub(crate) async fn twin(&self, name: &str, source: &str, expires: Option<u64>) -> Result<Option<Record>, Status> {
        let _lock = self.lock(name).await?;
        let Some(record) = found(self.read_record(name).await)? else { return Ok(None) };
        if record.has_expired() || found(self.call(name, self.objects.head(&self.file_path(&record))).await)?.is_none()
        {
            return self.remove(name, Some(&record)).await.map(|()| None);
        } else if record.source != source {
            return Err(taken(name));
        } else if record.expires.unwrap_or(u64::MAX) >= expires.unwrap_or(u64::MAX) {
            return Ok(Some(record));
        }
        let record = Record { expires, ..record };
        self.write_record(&record, PutMode::Overwrite).await.map(|()| Some(record))
    }

    /// Returns once the state has reached the store's disk. It must not be cancelled.
    pub(super) async fn add(&self, record: Record, file: Bytes) -> Result<Record, Status> {
        let incoming = self.incoming.fetch_add(record.bytes, Relaxed) + record.bytes;
        let write = async {
            self.check_quota(incoming).await?;
            self.call("", self.objects.put(&self.file_path(&record), file.into())).await
        };
        let written = write.await;
        self.incoming.fetch_sub(record.bytes, Relaxed);
        written?;
        match self.write_record(&record, PutMode::Create).await {
            Err(status) if status.code() == Code::AlreadyExists => {
                // A store that is asked twice, after a lost answer, refuses this very record.
                let twin = self.twin(&record.name, &record.source, record.expires).await;
                let is_surplus = match &twin {
                    Ok(twin) => twin.as_ref().is_none_or(|twin| twin.file != record.file),
                    Err(status) => status.code() == Code::AlreadyExists,
                };
                if is_surplus {
                    let _ = self.call(&record.name, self.objects.delete(&self.file_path(&record))).await;
                }
                twin?.ok_or(status)
            }
            written => written.map(|()| record),
        }
    }

    pub(crate) async fn set_expiry(&self, name: &str, expires: Option<u64>) -> Result<Record, Status> {
        let _lock = self.lock(name).await?;
        let record = Record { expires, ..self.get(name).await? };
        self.write_record(&record, PutMode::Overwrite).await.map(|()| record)
    }

    /// A state whose record is damaged can be deleted too.
    pub(crate) async fn delete(&self, name: &str) -> Result<(), Status> {
        let _lock = self.lock(name).await?;
        match self.get(name).await {
            Err(status) if status.code() != Code::DataLoss => Err(status),
            record => self.remove(name, record.ok().as_ref()).await,
        }
    }

    /// The state's file, in pieces of any size.
    pub(crate) async fn open(
        self: Arc<Self>,
        record: Record,
    ) -> Result<BoxStream<'static, Result<Bytes, Status>>, Status> {
        let Some(file) = found(self.call(&record.name, self.objects.get(&self.file_path(&record))).await)? else {
            let name = self.get(&record.name).await?.name;
            return Err(Status::data_loss(format!("the file of state {name:?} is missing; delete the state")));
        };
        let pieces = file.into_stream();
        let next = |(shelf, name, mut pieces): (Arc<Self>, String, BoxStream<'static, _>)| async move {
            let piece = shelf.call(&name, pieces.try_next()).await?;
            Ok(piece.map(|piece| (piece, (shelf, name, pieces))))
        };
        Ok(stream::try_unfold((self, record.name, pieces), next).boxed())
    }

    /// Deletes the states that have expired, and the files that belong to none.
    pub(super) async fn sweep(&self) -> Result<(), Status> {
        let (files, records) = (self.objects_in("files").await?, self.read_records(self.names().await?).await?);
        for record in records.iter().flatten().filter(|record| record.has_expired()) {
            let _lock = self.lock(&record.name).await?;
            // The name may have been given to another state in the meantime.
            if self.read_record(&record.name).await.is_ok_and(|record| record.has_expired()) {
                self.remove(&record.name, Some(record)).await?;
            }
        }
        // Any file could belong to a record that cannot be read.
        let Some(owned) =
            records.iter().map(|record| Some(self.file_path(record.as_ref()?))).collect::<Option<HashSet<_>>>()
        else {
            return Ok(());
        };
        let is_old = |file: &&ObjectMeta| now().saturating_sub(file.last_modified.timestamp() as u64) > ORPHAN_SECONDS;
        for file in files.iter().filter(is_old).filter(|file| !owned.contains(&file.location)) {
            self.call("", self.objects.delete(&file.location)).await?;
        }
        Ok(())
    }

    async fn check_quota(&self, incoming: u64) -> Result<(), Status> {
        let used = async || Ok::<u64, Status>(self.objects_in("files").await?.iter().map(|file| file.size).sum());
        if used().await? + incoming <= self.quota {
            return Ok(());
        }
        self.sweep().await?;
        let (used, quota) = (used().await?, self.quota);
        let full = || {
            Status::resource_exhausted(format!(
                "this key's states take {used} bytes, and {incoming} more would pass the limit of {quota} \
                 (--state-quota-bytes); delete some"
            ))
        };
        (used + incoming <= quota).then_some(()).ok_or_else(|| do_not_retry(full()))
    }

    async fn remove(&self, name: &str, record: Option<&Record>) -> Result<(), Status> {
        for path in [self.record_path(name)].into_iter().chain(record.map(|record| self.file_path(record))) {
            found(self.call(name, self.objects.delete(&path)).await)?;
        }
        Ok(())
    }

    async fn lock(&self, name: &str) -> Result<MutexGuard<'_, ()>, Status> {
        let lock = &self.locks[usize::from(blake3::hash(name.as_bytes()).as_bytes()[0]) % self.locks.len()];
        self.call(name, async { Ok(lock.lock().await) }).await
    }

    async fn read_record(&self, name: &str) -> Result<Record, Status> {
        check_name(name).map_err(|_| missing(name))?;
        let bytes = self.call(name, async { self.objects.get(&self.record_path(name)).await?.bytes().await }).await?;
        let record = serde_json::from_slice(&bytes).ok().filter(|record: &Record| record.name == name);
        record.ok_or_else(|| Status::data_loss(format!("the record of state {name:?} is damaged; delete the state")))
    }

    /// One that is damaged, or has just been deleted, is `None`.
    async fn read_records(&self, names: Vec<String>) -> Result<Vec<Option<Record>>, Status> {
        let read = |name: String| async move {
            match self.read_record(&name).await {
                Err(status) if matches!(status.code(), Code::NotFound | Code::DataLoss) => Ok(None),
                record => record.map(Some),
            }
        };
        stream::iter(names).map(read).buffered(READS_AT_ONCE).try_collect().await
    }

    async fn write_record(&self, record: &Record, mode: PutMode) -> Result<(), Status> {
        let (path, json) = (self.record_path(&record.name), serde_json::json!(record).to_string());
        self.call(&record.name, self.objects.put_opts(&path, json.into(), mode.into())).await.map(drop)
    }

    async fn names(&self) -> Result<Vec<String>, Status> {
        let name = |object: ObjectMeta| Some(object.location.filename()?.strip_suffix(".json")?.to_owned());
        let mut names: Vec<_> = self.objects_in("records").await?.into_iter().filter_map(name).collect();
        names.sort_unstable();
        Ok(names)
    }

    async fn objects_in(&self, folder: &str) -> Result<Vec<ObjectMeta>, Status> {
        let listing = self.objects.list(Some(&Path::from_iter([FOLDER, &self.owner, folder])));
        self.call("", listing.try_collect()).await
    }

    fn record_path(&self, name: &str) -> Path {
        Path::from_iter([FOLDER, &self.owner, "records", &format!("{name}.json")])
    }

    fn file_path(&self, record: &Record) -> Path {
        Path::from_iter([FOLDER, &self.owner, "files", &record.file])
    }

    /// The store's own words go to the log, since they name paths and hosts that are no client's business.
    async fn call<T>(&self, name: &str, call: impl Future<Output = Result<T, Error>>) -> Result<T, Status> {
        match tokio::time::timeout(self.timeout, call).await {
            Ok(Ok(value)) => Ok(value),
            Ok(Err(Error::NotFound { .. })) if !name.is_empty() => Err(missing(name)),
            Ok(Err(Error::AlreadyExists { .. } | Error::Precondition { .. })) => Err(taken(name)),
            Ok(Err(error)) => {
                tracing::warn!("the state store failed: {:?}", error.to_string());
                let mut causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
                let cause = causes.find_map(|cause| cause.downcast_ref::<std::io::Error>()).map(|error| error.kind());
                let cause = cause.map_or("the server's log has the cause".into(), |kind| kind.to_string());
                Err(Status::unavailable(format!("the state store failed: {cause}")))
            }
            Err(_) => Err(Status::unavailable(format!(
                "the state store gave no answer within {:?} (--store-timeout)",
                self.timeout
            ))),
        }
    }
}

impl Record {
    fn has_expired(&self) -> bool {
        self.expires.is_some_and(|time| time <= now())
    }
}

pub(crate) fn check_name(name: &str) -> Result<(), Status> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    if is_plain && (1..=128).contains(&name.len()) && !name.starts_with('.') {
        return Ok(());
    }
    Err(Status::invalid_argument("a state's name has 1 to 128 letters, digits, `_`, `-` and `.`, with no `.` first"))
}

pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn found<T>(outcome: Result<T, Status>) -> Result<Option<T>, Status> {
    outcome.map(Some).or_else(|status| if status.code() == Code::NotFound { Ok(None) } else { Err(status) })
}

fn missing(name: &str) -> Status {
    Status::not_found(format!("this key has no state {:?}", name.chars().take(128).collect::<String>()))
}

fn taken(name: &str) -> Status {
    Status::already_exists(format!("another state is named {name:?}; states never change, so delete it first"))
}
