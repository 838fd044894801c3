//! Replies that are sent whole. Each piece is encoded as it comes, so a reply takes about its own size in memory and
//! never holds a thread for long. All of them together stay within `--reply-memory-bytes`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use skein_proto::transport::do_not_retry;
use tonic::Status;

use super::buffer::CHUNK_BYTES;
use super::relay::relay;
use super::{Api, Buffer, Piece, Replies};
use crate::Limits;

/// A reply of up to this size is not counted, so that large ones cannot crowd out the usual ones.
const FREE_BYTES: usize = 64 << 10;

/// One of a call's replies, encoded as far as it has come.
pub(crate) trait Gathered: Default {
    fn add(&mut self, piece: &Piece);

    /// In bytes.
    fn size(&self) -> usize;
}

impl Replies {
    /// Joins the replies in the order of their indexes. `finish` encodes one, with its last piece.
    pub(crate) async fn gather<R: Gathered>(
        self,
        lease: &mut Lease,
        mut finish: impl FnMut(R, &Piece) -> Buffer,
    ) -> Result<Buffer, Status> {
        let mut pieces = self.pieces();
        let mut unfinished = BTreeMap::<u32, R>::new();
        let mut finished = BTreeMap::new();
        let mut joined = Buffer::default();
        let mut next_index = 0;
        let mut size = 0;
        while let Some(piece) = pieces.try_next().await? {
            let mut reply = unfinished.remove(&piece.index).unwrap_or_default();
            size -= reply.size();
            reply.add(&piece);
            if piece.usage.is_some() {
                let encoded = finish(reply, &piece);
                size += encoded.len();
                finished.insert(piece.index, encoded);
            } else {
                size += reply.size();
                unfinished.insert(piece.index, reply);
            }
            lease.resize(size)?;
            while let Some(encoded) = finished.remove(&next_index) {
                joined.append(encoded);
                next_index += 1;
            }
        }
        Ok(joined)
    }
}

pub(super) struct ReplyMemory {
    used: AtomicUsize,
    limit: usize,
    reader_timeout: Duration,
}

impl ReplyMemory {
    pub(super) fn new(limits: &Limits) -> Self {
        Self { used: AtomicUsize::new(0), limit: limits.reply_memory_bytes, reader_timeout: limits.reader_timeout }
    }
}

impl Api {
    /// An empty lease, for one call.
    pub(crate) fn lease(&self) -> Lease {
        Lease { memory: self.reply_memory.clone(), bytes: 0 }
    }
}

/// A call's part of the memory for replies, which returns when this is dropped.
pub(crate) struct Lease {
    memory: Arc<ReplyMemory>,
    bytes: usize,
}

/// A response's body, and its length.
pub(crate) struct WholeReply {
    pub(crate) len: usize,
    pub(crate) chunks: BoxStream<'static, Result<Bytes, Status>>,
}

impl Lease {
    /// Fails if there is no room. It does not wait, since calls that all waited for more would wait for each other.
    pub(crate) fn resize(&mut self, size: usize) -> Result<(), Status> {
        let bytes = size.saturating_sub(FREE_BYTES);
        if bytes == self.bytes {
            return Ok(());
        }
        let limit = self.memory.limit;
        if bytes > limit {
            let message = format!("the reply is larger than {limit} bytes (--reply-memory-bytes); ask for a stream");
            return Err(do_not_retry(Status::resource_exhausted(message)));
        }
        let exchange = |used: usize| Some(used - self.bytes + bytes).filter(|&used| used <= limit);
        if self.memory.used.fetch_update(Relaxed, Relaxed, exchange).is_err() {
            let message = "the memory for replies is full (--reply-memory-bytes); try again later, or ask for a stream";
            return Err(Status::resource_exhausted(message));
        }
        self.bytes = bytes;
        Ok(())
    }

    /// The lease shrinks as the body is read, and ends if its reader stalls.
    pub(crate) fn send(mut self, body: Buffer) -> Result<WholeReply, Status> {
        let len = body.len();
        self.resize(len)?;
        if len <= CHUNK_BYTES {
            return Ok(WholeReply { len, chunks: stream::iter(body.map(Ok)).boxed() });
        }
        let timeout = self.memory.reader_timeout;
        let mut remaining = len;
        let chunks = body.map(move |chunk| {
            remaining -= chunk.len();
            self.resize(remaining)?;
            Ok(chunk)
        });
        Ok(WholeReply { len, chunks: relay(stream::iter(chunks).boxed(), 1, timeout) })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.memory.used.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use skein_proto::transport::is_worth_retrying;

    use super::*;

    const LIMIT: usize = 8 * CHUNK_BYTES;

    fn leases(reader_timeout: Duration) -> impl Fn() -> Lease {
        let memory = Arc::new(ReplyMemory { used: AtomicUsize::new(0), limit: LIMIT, reader_timeout });
        move || Lease { memory: memory.clone(), bytes: 0 }
    }

    #[test]
    fn large_replies_share_the_limit_and_small_ones_always_fit() {
        let lease = leases(Duration::MAX);
        let mut first = lease();
        first.resize(FREE_BYTES + LIMIT).unwrap();
        assert!(is_worth_retrying(&lease().resize(FREE_BYTES + 1).unwrap_err()));
        lease().resize(FREE_BYTES).unwrap();
        assert!(!is_worth_retrying(&first.resize(2 * LIMIT).unwrap_err()));
        drop(first);
        lease().resize(FREE_BYTES + LIMIT).unwrap();
    }

    #[tokio::test]
    async fn a_stalled_reader_loses_its_memory_and_learns_why() {
        let lease = leases(Duration::from_millis(1));
        let mut body = Buffer::default();
        body.put(&vec![0; LIMIT]);
        let unread = lease().send(body).unwrap();
        assert!(lease().resize(LIMIT).is_err());
        while lease().resize(FREE_BYTES + LIMIT).is_err() {
            tokio::task::yield_now().await;
        }
        let failure = unread.chunks.try_collect::<Vec<_>>().await.unwrap_err();
        assert!(failure.message().contains("--reader-timeout"));
    }
}
