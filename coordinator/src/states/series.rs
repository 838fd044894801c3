//! Numbered JSON records in the store, of which the highest counts. Of several coordinators that try to write one number,
//! only one does.

use std::sync::Arc;

use object_store::path::Path;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tonic::{Code, Status};

use super::Store;
use super::store::Creation;

/// Older records are deleted. A listing that crosses a write and a deletion still shows one of these.
const KEPT: u64 = 8;
const MAX_RECORD_BYTES: u64 = 4 << 20;

pub(crate) struct Series {
    store: Arc<Store>,
    folder: Path,
}

impl Series {
    pub(crate) fn new(store: Arc<Store>, folder: Path) -> Self {
        Self { store, folder }
    }

    /// The highest number, which is 0 if there is none, and its record unless that is damaged.
    pub(crate) async fn latest<T: DeserializeOwned>(&self) -> Result<(u64, Option<T>), Status> {
        let objects = self.store.list(&self.folder).await?;
        let numbers =
            objects.iter().filter_map(|object| object.location.filename()?.strip_suffix(".json")?.parse().ok());
        let Some(number) = numbers.max() else { return Ok((0, None)) };
        match self.store.get(&self.path(number), MAX_RECORD_BYTES).await {
            Ok(Some(bytes)) => Ok((number, serde_json::from_slice(&bytes).ok())),
            Ok(None) => Err(Status::unavailable("the state store changed while it was read")),
            Err(status) if status.code() == Code::DataLoss => Ok((number, None)),
            Err(status) => Err(status),
        }
    }

    /// Only [`Self::latest`] can say whether it worked, since an answer may be lost, and an old number may be free again.
    pub(crate) async fn try_to_write(&self, number: u64, record: &impl Serialize) -> Result<(), Status> {
        let json = serde_json::json!(record).to_string();
        if let Creation::Written = self.store.create(&self.path(number), json.into()).await?
            && number > KEPT
        {
            let (store, old) = (self.store.clone(), self.path(number - KEPT));
            tokio::spawn(async move { store.delete(&old).await });
        }
        Ok(())
    }

    pub(crate) fn path(&self, number: u64) -> Path {
        self.folder.clone().join(format!("{number:020}.json"))
    }
}
