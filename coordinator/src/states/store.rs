//! The object store that `--state-store` names. Each call has a time limit, and an error that is fit for a client.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, Error, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, RetryConfig};
use tokio::sync::Semaphore;
use tonic::Status;

use crate::Config;

/// Each call takes a file or a socket, out of the share of open files that no client can have.
const CALLS_AT_ONCE: usize = 64;
/// A write that has been unfinished for this long was left by a coordinator that died.
pub(super) const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

pub(crate) struct Store {
    objects: Arc<dyn ObjectStore>,
    /// Where the objects are, if they are files on this machine.
    folder: Option<PathBuf>,
    timeout: Duration,
    calls: Semaphore,
}

/// How [`Store::create`] ended.
pub(crate) enum Creation {
    Written,
    AlreadyExists,
}

impl Store {
    pub(crate) fn of(config: &Config) -> Result<Arc<Self>, crate::Error> {
        let place = config.state_store.as_deref();
        match Self::open(place, config.limits.store_timeout) {
            Ok(store) => Ok(Arc::new(store)),
            Err(error) => Err(crate::Error::StateStore(place.unwrap_or_default().into(), error.to_string())),
        }
    }

    /// Opens a folder, `s3://BUCKET/PREFIX`, or without either, memory.
    pub(super) fn open(place: Option<&str>, timeout: Duration) -> Result<Self, Box<dyn std::error::Error>> {
        let new = |objects, folder| Self { objects, folder, timeout, calls: Semaphore::new(CALLS_AT_ONCE) };
        let Some(place) = place else { return Ok(new(Arc::new(InMemory::new()), None)) };
        match place.split_once("://").unwrap_or(("file", place)) {
            ("file", folder) => {
                fs::create_dir_all(folder)?;
                let files = LocalFileSystem::new_with_prefix(folder)?.with_fsync(true);
                Ok(new(Arc::new(files), Some(folder.into())))
            }
            ("s3", path) => Ok(new(open_s3(path, timeout)?, None)),
            _ => Err("it must be a folder, or s3://BUCKET/PREFIX".into()),
        }
    }

    /// An object's bytes, if it exists. One that is larger than `limit` is `DATA_LOSS`, and is not read.
    pub(crate) async fn get(&self, path: &Path, limit: u64) -> Result<Option<Bytes>, Status> {
        let read = async {
            let object = self.objects.get(path).await?;
            if object.meta.size > limit {
                return Ok(Err(Status::data_loss("an object in the store is larger than it should be")));
            }
            Ok(Ok(object.bytes().await?))
        };
        self.call_if_present(read).await?.transpose()
    }

    pub(crate) async fn get_range(&self, path: &Path, range: std::ops::Range<u64>) -> Result<Option<Bytes>, Status> {
        self.call_if_present(self.objects.get_range(path, range)).await
    }

    /// An object's size, if it exists.
    pub(crate) async fn size(&self, path: &Path) -> Result<Option<u64>, Status> {
        Ok(self.call_if_present(self.objects.head(path)).await?.map(|object| object.size))
    }

    /// Returns once the object has reached the store's disk. It is seen whole or not at all.
    pub(crate) async fn put(&self, path: &Path, bytes: Bytes) -> Result<(), Status> {
        self.call(self.objects.put(path, bytes.into())).await.map(drop)
    }

    /// Like [`Self::put`], but of several coordinators that try one path, only one writes.
    pub(crate) async fn create(&self, path: &Path, bytes: Bytes) -> Result<Creation, Status> {
        let write = async {
            match self.objects.put_opts(path, bytes.into(), PutMode::Create.into()).await {
                Ok(_) => Ok(Creation::Written),
                Err(Error::AlreadyExists { .. } | Error::Precondition { .. }) => Ok(Creation::AlreadyExists),
                Err(error) => Err(error),
            }
        };
        self.call(write).await
    }

    /// An object that does not exist counts as deleted.
    pub(crate) async fn delete(&self, path: &Path) -> Result<(), Status> {
        self.call_if_present(self.objects.delete(path)).await.map(drop)
    }

    /// Every object below a folder, in any order.
    pub(crate) async fn list(&self, folder: &Path) -> Result<Vec<ObjectMeta>, Status> {
        self.call(self.objects.list(Some(folder)).try_collect()).await
    }

    /// The names of the folders inside a folder.
    pub(crate) async fn folders(&self, folder: &Path) -> Result<Vec<String>, Status> {
        let listing = self.call(self.objects.list_with_delimiter(Some(folder))).await?;
        Ok(listing.common_prefixes.iter().filter_map(Path::filename).map(str::to_owned).collect())
    }

    /// Deletes what crashes have left below a top folder. In a store of files, an object is first written as `NAME#1`
    /// and then renamed, and no listing shows such a name.
    pub(crate) async fn remove_abandoned_writes(&self, top_folder: &str) -> Result<(), Status> {
        let Some(folder) = self.folder.as_ref().map(|folder| folder.join(top_folder)) else { return Ok(()) };
        let walk = async {
            match tokio::task::spawn_blocking(move || remove_abandoned_in(&folder)).await? {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    Err(Error::Generic { store: "folder", source: error.into() })
                }
                _ => Ok(()),
            }
        };
        self.call(walk).await
    }

    /// Bounds a wait that depends on the store.
    pub(super) async fn in_time<T>(&self, wait: impl Future<Output = T>) -> Result<T, Status> {
        tokio::time::timeout(self.timeout, wait).await.map_err(|_| {
            Status::unavailable(format!("the state store gave no answer within {:?} (--store-timeout)", self.timeout))
        })
    }

    async fn call_if_present<T>(&self, call: impl Future<Output = Result<T, Error>>) -> Result<Option<T>, Status> {
        let call = async {
            match call.await {
                Err(Error::NotFound { .. }) => Ok(None),
                outcome => outcome.map(Some),
            }
        };
        self.call(call).await
    }

    async fn call<T>(&self, call: impl Future<Output = Result<T, Error>>) -> Result<T, Status> {
        let in_turn = async {
            let _permit = self.calls.acquire().await;
            call.await
        };
        self.in_time(in_turn).await?.map_err(|error| report(&error))
    }
}

/// The store's own words go to the log, since they name paths and hosts that are no client's business.
fn report(error: &Error) -> Status {
    tracing::warn!("the state store failed: {:?}", error.to_string());
    let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    match causes.find_map(|cause| cause.downcast_ref::<io::Error>()) {
        Some(cause) => Status::unavailable(format!("the state store failed: {}", cause.kind())),
        None => Status::unavailable("the state store failed: the server's log has the cause"),
    }
}

fn open_s3(path: &str, timeout: Duration) -> Result<Arc<dyn ObjectStore>, Error> {
    // Another part of this process may have chosen the same already.
    #[allow(deprecated, reason = "the other provider needs a C toolchain and minutes to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let (bucket, prefix) = path.split_once('/').unwrap_or((path, ""));
    let bucket = AmazonS3Builder::from_env()
        .with_bucket_name(bucket)
        .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), format!("{}ms", timeout.as_millis()))
        .with_retry(RetryConfig { max_retries: 3, retry_timeout: timeout, ..RetryConfig::default() });
    Ok(Arc::new(PrefixStore::new(bucket.build()?, prefix)))
}

fn remove_abandoned_in(folder: &std::path::Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_abandoned_in(&entry.path())?;
            continue;
        }
        let name = entry.file_name();
        let number = name.to_str().and_then(|name| name.split_once('#'));
        if number.is_none_or(|(_, number)| number.parse::<u32>().is_err()) {
            continue;
        }
        // A write that is under way may end at any moment, and its file then has another name.
        let Ok(written) = entry.metadata().and_then(|metadata| metadata.modified()) else { continue };
        if written.elapsed().is_ok_and(|age| age > ABANDONED_AFTER) {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}
