//! Moves the states of a key that has got an owner's name.

use std::sync::Arc;

use tonic::{Code, Status};

use super::{Found, IfTaken, OwnedStates};
use crate::states::Record;

impl OwnedStates {
    /// Moves another owner's states here, whatever the quota. One whose name is taken, or that is damaged, stays.
    pub(in crate::states) async fn adopt(self: &Arc<Self>, other: &Self) -> Result<(), Status> {
        for name in other.names().await? {
            let _lock = other.lock(&name).await?;
            let Found::Record(record) = other.find(&name).await? else { continue };
            match self.copy_from(other, &record).await {
                Err(status) if matches!(status.code(), Code::AlreadyExists | Code::DataLoss) => {
                    tracing::warn!(
                        "the state {name:?} stays with {}, its key's own folder: {}",
                        other.owner,
                        status.message()
                    );
                }
                // Another coordinator may have replaced it meanwhile.
                Ok(()) if other.get(&name).await.is_ok_and(|now| now.file == record.file) => {
                    other.remove(&record).await?
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    async fn copy_from(self: &Arc<Self>, other: &Self, record: &Record) -> Result<(), Status> {
        let taken = || Status::already_exists("its new owner has another of that name");
        let earlier = match self.get(&record.name).await {
            Ok(own) if own.file == record.file => return Ok(()),
            // A save that was under way during an earlier move has left a newer state behind.
            Ok(own) if own.moved_from.as_ref() == Some(&other.owner) => Some(own),
            Ok(_) => return Err(taken()),
            Err(status) if status.code() == Code::NotFound => None,
            Err(status) => return Err(status),
        };
        let mut files = Vec::new();
        for (file, bytes) in record.files() {
            files.push(other.store.get(&other.file_path(&file), bytes).await?.ok_or_else(|| record.lost("missing"))?);
        }
        record.check_hash(blake3::hash(&files[0]))?;
        other.check_history(record).await?;

        let copy = Record { moved_from: Some(other.owner.clone()), ..record.clone() };
        self.reserve(&copy, u64::MAX).await?;
        self.write_files(&copy, files).await?;
        let Some(earlier) = earlier else { return self.create_record(copy).await.map(drop) };
        self.replace_record(copy, IfTaken::ReplaceOnly(earlier.file)).await?;
        if self.get(&record.name).await?.file != record.file {
            return Err(taken());
        }
        self.set_expiry(&record.name, record.expires).await.map(drop)
    }
}
