//! Opens the object store that `--state-store` names.

use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::memory::InMemory;
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, ObjectStore, RetryConfig};

/// A folder, `s3://BUCKET/PREFIX`, or without either, memory.
pub(super) fn open(place: Option<&str>, timeout: Duration) -> Result<Arc<dyn ObjectStore>, Box<dyn std::error::Error>> {
    let Some(place) = place else { return Ok(Arc::new(InMemory::new())) };
    match place.split_once("://").unwrap_or(("file", place)) {
        ("file", folder) => {
            std::fs::create_dir_all(folder)?;
            Ok(Arc::new(LocalFileSystem::new_with_prefix(folder)?.with_fsync(true)))
        }
        ("s3", path) => {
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
        _ => Err("it must be a folder, or s3://BUCKET/PREFIX".into()),
    }
}
