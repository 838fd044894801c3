//! A stream makes progress only while its client reads. One that holds a slot or much memory is given a task of its
//! own, which drops it when the client leaves or stalls.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use crate::errors::{panicked, slow_reader};
use crate::telemetry::Request;

type Items<T> = BoxStream<'static, Result<T, Status>>;

/// Reads `source` up to `backlog` items ahead of the reader.
pub(crate) fn relay<T: Send + 'static>(source: Items<T>, backlog: usize, timeout: Duration) -> Items<T> {
    let (reader, items) = mpsc::channel(backlog + 1);
    let task = async move {
        // An error has a place of its own, so a reader that fell behind still learns why.
        let Ok(place_for_error) = reader.reserve().await else { return };
        let outcome = tokio::select! {
            outcome = AssertUnwindSafe(forward(source, &reader, timeout)).catch_unwind() => outcome,
            () = reader.closed() => return,
        };
        match outcome {
            Ok(Ok(())) => {}
            Ok(Err(status)) => place_for_error.send(Err(status)),
            Err(_) => place_for_error.send(Err(panicked())),
        }
    };
    tokio::spawn(Request::current().scope(task));
    ReceiverStream::new(items).boxed()
}

async fn forward<T>(
    mut source: Items<T>,
    reader: &mpsc::Sender<Result<T, Status>>,
    timeout: Duration,
) -> Result<(), Status> {
    while let Some(item) = source.try_next().await? {
        if reader.send_timeout(Ok(item), timeout).await.is_err() {
            return Err(slow_reader(timeout));
        }
    }
    Ok(())
}
