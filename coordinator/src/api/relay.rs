//! A task that feeds a reader. It ends when the reader leaves, or has read nothing for too long, so that what it holds
//! is not held for as long as a connection lasts.

use std::time::Duration;

use tokio::sync::mpsc;
use tokio::sync::mpsc::error::SendTimeoutError;
use tonic::Status;

use crate::errors::{slow_reader, stopping};

pub(super) struct Outlet<T> {
    reader: mpsc::Sender<T>,
    timeout: Duration,
}

impl<T> Outlet<T> {
    pub(super) async fn send(&self, item: T) -> Result<(), Status> {
        self.reader.send_timeout(item, self.timeout).await.map_err(|error| match error {
            SendTimeoutError::Timeout(_) => slow_reader(self.timeout),
            SendTimeoutError::Closed(_) => stopping(),
        })
    }
}

/// `feed` may end with a last word. That has a place of its own, so a reader that fell behind still learns why.
pub(super) fn spawn<T: Send + 'static, F: Future<Output = Option<T>> + Send + 'static>(
    backlog: usize,
    timeout: Duration,
    feed: impl FnOnce(Outlet<T>) -> F,
) -> mpsc::Receiver<T> {
    let (reader, receiver) = mpsc::channel(backlog + 1);
    let feeding = feed(Outlet { reader: reader.clone(), timeout });
    tokio::spawn(async move {
        let Ok(place) = reader.reserve().await else { return };
        tokio::select! {
            last_word = feeding => if let Some(last_word) = last_word { place.send(last_word) },
            () = reader.closed() => {}
        }
    });
    receiver
}
