//! Replies as server-sent events.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::HeaderName;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, MissedTickBehavior};

use super::Error;
use super::json::Encode;
use crate::api::{Buffer, Piece, Replies};

/// The longest silence, which is well below the idle timeouts of proxies and load balancers.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// Writes a dialect's events.
pub(super) trait Encoder: Send + 'static {
    fn begin(&mut self, events: &mut Events);

    fn add(&mut self, piece: &Piece, events: &mut Events);

    fn finish(self, events: &mut Events) -> impl Future<Output = ()> + Send;

    fn fail(self, error: Error, events: &mut Events);
}

#[derive(Default)]
pub(super) struct Events(Buffer);

impl Events {
    pub(super) fn send(&mut self, data: impl Encode) {
        self.0.put(b"data: ");
        data.encode(&mut self.0);
        self.0.put(b"\n\n");
    }

    pub(super) fn send_named(&mut self, name: &str, data: impl Encode) {
        self.0.put(b"event: ");
        self.0.put(name.as_bytes());
        self.0.put(b"\n");
        self.send(data);
    }

    /// For an event that is not JSON.
    pub(super) fn send_verbatim(&mut self, event: &str) {
        self.0.put(event.as_bytes());
    }
}

pub(super) fn respond(replies: Replies, mut encoder: impl Encoder) -> Response {
    let mut first = Events::default();
    encoder.begin(&mut first);
    let others = stream::unfold(Some((replies.stream(), encoder)), |running| async move {
        let (mut pieces, mut encoder) = running?;
        let mut events = Events::default();
        match pieces.next().await {
            Some(Ok(piece)) => {
                encoder.add(&piece, &mut events);
                return Some((events, Some((pieces, encoder))));
            }
            Some(Err(status)) => encoder.fail(status.into(), &mut events),
            None => encoder.finish(&mut events).await,
        }
        Some((events, None))
    });
    // Tokens that are held back give no event, and must not pass for a sign of life.
    let events = stream::iter([first]).chain(others).filter(|events| std::future::ready(!events.0.is_empty()));

    let mut silences = tokio::time::interval_at(Instant::now() + KEEP_ALIVE, KEEP_ALIVE);
    silences.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let chunks = tokio_stream::StreamExt::timeout_repeating(events, silences).flat_map(|events| {
        let events = events.unwrap_or_else(|_silence| keep_alive());
        stream::iter(events.0.map(Ok::<_, Infallible>))
    });

    // The last two keep nginx from buffering the stream, and other proxies from compressing it.
    let headers = [
        (CONTENT_TYPE, "text/event-stream"),
        (HeaderName::from_static("x-accel-buffering"), "no"),
        (CACHE_CONTROL, "no-cache, no-transform"),
    ];
    (headers, Body::from_stream(chunks)).into_response()
}

/// A comment, which every client skips.
fn keep_alive() -> Events {
    let mut events = Events::default();
    events.send_verbatim(": keep-alive\n\n");
    events
}
