//! Reads a state's files, and holds them against its record.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tonic::{Code, Status};

use super::{OwnedStates, not_found};
use crate::states::history::{History, MaybeHistory};
use crate::states::record::Record;

pub(crate) const CHUNK_BYTES: u64 = 1 << 20;

impl OwnedStates {
    /// The state's file, which the caller must hold against the record's hash.
    pub(crate) async fn read_unchecked(&self, record: &Record) -> Result<Bytes, Status> {
        match self.store.get(&self.file_path(&record.file), record.bytes).await {
            Ok(Some(bytes)) => Ok(bytes),
            Ok(None) => Err(self.explain_absence(record).await),
            Err(status) if status.code() == Code::DataLoss => Err(record.lost("damaged")),
            Err(status) => Err(status),
        }
    }

    /// The state's file in chunks. A damaged file ends in an error in place of its last chunk. Each chunk is a call of
    /// its own, so a reader that stalls keeps nothing open.
    pub(crate) async fn export(
        self: Arc<Self>,
        record: Record,
    ) -> Result<BoxStream<'static, Result<Bytes, Status>>, Status> {
        self.check_history(&record).await?;
        let reader = ChunkReader::new(&self, record).await?;
        let chunks = stream::try_unfold((self, reader), async |(states, mut reader)| {
            let chunk = reader.next(&states).await?;
            Ok(chunk.map(|chunk| (chunk, (states, reader))))
        });
        Ok(chunks.boxed())
    }

    /// A state whose tokens are lost can still be used, so that is no error here.
    pub(crate) async fn read_history(&self, record: &Record) -> Result<MaybeHistory, Status> {
        let Some(stored) = &record.history else {
            return Ok(Err(record
                .no_history
                .clone()
                .unwrap_or_else(|| "was saved before states kept their tokens".into())));
        };
        let file = match self.store.get(&self.file_path(&record.tokens_file()), record.history_bytes()).await {
            Err(status) if status.code() == Code::DataLoss => None,
            read => read?,
        };
        let history = file.and_then(|file| History::decode(stored, &file));
        if let Some(history) = history.filter(|history| history.tokens.len() as u64 == record.tokens) {
            return Ok(Ok(history));
        }
        if self.get(&record.name).await?.file != record.file {
            return Err(not_found(&record.name));
        }
        tracing::warn!("the file {:?} of state {:?} is missing or damaged", record.tokens_file(), record.name);
        Ok(Err("has lost its tokens to damage in the store".into()))
    }

    /// Reads the state's file, and fails unless it is still what was saved.
    pub(super) async fn check_file(&self, record: &Record) -> Result<(), Status> {
        let mut reader = ChunkReader::new(self, record.clone()).await?;
        while reader.next(self).await?.is_some() {}
        Ok(())
    }

    /// Fails if the state has lost the tokens that it was saved with.
    pub(super) async fn check_history(&self, record: &Record) -> Result<(), Status> {
        match self.read_history(record).await? {
            Err(why) if record.history.is_some() => Err(record.without_tokens(&why)),
            _ => Ok(()),
        }
    }

    /// A file that is not there is lost, unless its state has just been deleted.
    async fn explain_absence(&self, record: &Record) -> Status {
        match self.get(&record.name).await {
            Ok(current) if current.file == record.file => record.lost("missing"),
            Ok(_) => not_found(&record.name),
            Err(status) => status,
        }
    }
}

/// Whether a check has found damage. Any other failure stays one.
pub(super) fn is_damage(checked: Result<(), Status>) -> Result<bool, Status> {
    match checked {
        Err(status) if status.code() == Code::DataLoss => Ok(true),
        checked => checked.map(|()| false),
    }
}

/// Reads a state's file from start to end, and holds it against its record.
struct ChunkReader {
    record: Record,
    position: u64,
    hasher: blake3::Hasher,
}

impl ChunkReader {
    async fn new(states: &OwnedStates, record: Record) -> Result<Self, Status> {
        match states.store.size(&states.file_path(&record.file)).await? {
            Some(size) if size == record.bytes => Ok(Self { record, position: 0, hasher: blake3::Hasher::new() }),
            Some(_) => Err(record.lost("damaged")),
            None => Err(states.explain_absence(&record).await),
        }
    }

    async fn next(&mut self, states: &OwnedStates) -> Result<Option<Bytes>, Status> {
        if self.position == self.record.bytes {
            return Ok(None);
        }
        let end = self.record.bytes.min(self.position + CHUNK_BYTES);
        let Some(chunk) = states.store.get_range(&states.file_path(&self.record.file), self.position..end).await?
        else {
            return Err(states.explain_absence(&self.record).await);
        };
        self.hasher.update(&chunk);
        self.position = end;
        if end == self.record.bytes {
            self.record.check_hash(self.hasher.finalize())?;
        }
        Ok(Some(chunk))
    }
}
