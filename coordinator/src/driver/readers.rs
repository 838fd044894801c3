//! The channel from the driver to each sequence's reader. The control plane hears how full each is, and pauses a
//! sequence before its channel could overflow.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::mpsc;
use tonic::Status;

use crate::control::{Event, PipelineId, SequenceId, Settings, Submitted, Task, Update};
use crate::errors::{self, stopping};
use crate::models::Held;
use crate::telemetry::{self, Metrics, Request};

/// A channel has this much room beyond its reader's window, for the tokens that are in flight and for the last update.
const SLACK: usize = 8;
const CHECKED_PER_TICK: usize = 1024;

pub(crate) type Delivery = Result<Update, Box<Status>>;

/// A sequence's updates. Dropping this cancels the sequence.
pub(crate) struct Updates {
    pub(crate) id: SequenceId,
    pub(super) may_be_refused: bool,
    pub(crate) deliveries: mpsc::Receiver<Delivery>,
}

impl Updates {
    pub(crate) async fn recv(&mut self) -> Result<Update, Status> {
        self.deliveries.recv().await.ok_or_else(stopping)?.map_err(|status| *status)
    }
}

pub(super) struct Readers {
    settings: Settings,
    metrics: Arc<Metrics>,
    readers: BTreeMap<SequenceId, Reader>,
    /// The readers are checked in turn, and this one was the last.
    last_checked: SequenceId,
    /// How many of their sequences are traced.
    traced: usize,
}

struct Reader {
    channel: mpsc::Sender<Delivery>,
    /// The backlog that the control plane was last told of.
    reported: usize,
    telemetry: telemetry::Sequence,
    _held: Option<Held>,
}

impl Readers {
    pub(super) fn new(settings: Settings, metrics: Arc<Metrics>) -> Self {
        Self { settings, metrics, readers: BTreeMap::new(), last_checked: 0, traced: 0 }
    }

    pub(super) fn window(&self, task: &Task) -> usize {
        self.settings.reader_window(task)
    }

    pub(super) fn add(
        &mut self,
        Submitted { id, may_be_refused }: Submitted,
        window: usize,
        prompt_tokens: usize,
        held: Option<Held>,
        request: Arc<Request>,
    ) -> Updates {
        let (channel, deliveries) = mpsc::channel(window + SLACK);
        let telemetry = telemetry::Sequence::start(request, prompt_tokens, &self.metrics);
        self.traced += usize::from(telemetry.is_traced());
        self.readers.insert(id, Reader { channel, reported: 0, telemetry, _held: held });
        Updates { id, may_be_refused, deliveries }
    }

    /// Gives what the control plane must now know of the reader, if anything.
    pub(super) fn deliver(&mut self, id: SequenceId, update: Update, now: Instant) -> Option<Event> {
        if update.is_last() {
            let reader = self.remove(id)?;
            let last = match update {
                Update::Failed(failure) => {
                    let status = errors::failed(&failure);
                    reader.telemetry.request.note_failure(&status);
                    Err(status.into())
                }
                update => Ok(update),
            };
            let _ = reader.channel.try_send(last);
            return None;
        }
        let reader = self.readers.get_mut(&id)?;
        reader.telemetry.note(&update, now, &self.metrics);
        if reader.channel.try_send(Ok(update)).is_ok() {
            return reader.changed_backlog(id);
        }
        self.remove(id);
        Some(Event::Cancel(id))
    }

    /// Finds the readers that have left or caught up, among the next few. One that has left is also noticed at its next
    /// token.
    pub(super) fn check_some(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        let mut checked = 0;
        for (&id, reader) in self.readers.range_mut((Excluded(self.last_checked), Unbounded)).take(CHECKED_PER_TICK) {
            events.extend(if reader.channel.is_closed() {
                Some(Event::Cancel(id))
            } else {
                reader.changed_backlog(id)
            });
            self.last_checked = id;
            checked += 1;
        }
        if checked < CHECKED_PER_TICK {
            self.last_checked = 0;
        }
        for event in &events {
            if let Event::Cancel(id) = event {
                self.remove(*id);
            }
        }
        events
    }

    /// Counts a step for the sequences that are traced, and gives the parents of its spans.
    pub(super) fn note_step(&mut self, pipeline: PipelineId, sequences: &[SequenceId]) -> Vec<String> {
        if self.traced == 0 {
            return Vec::new();
        }
        sequences.iter().filter_map(|id| self.readers.get_mut(id)?.telemetry.note_step(pipeline)).collect()
    }

    /// Has the log say why the sequences that are left were cut off.
    pub(super) fn note_stop(&self) {
        for reader in self.readers.values() {
            reader.telemetry.request.note_failure(&stopping());
        }
    }

    fn remove(&mut self, id: SequenceId) -> Option<Reader> {
        let reader = self.readers.remove(&id)?;
        self.traced -= usize::from(reader.telemetry.is_traced());
        Some(reader)
    }
}

impl Reader {
    /// The backlog, if it has changed. The update that was sent last does not count: any reader needs a moment.
    fn changed_backlog(&mut self, id: SequenceId) -> Option<Event> {
        let unread = (self.channel.max_capacity() - self.channel.capacity()).saturating_sub(1);
        if unread == self.reported {
            return None;
        }
        self.reported = unread;
        Some(Event::Backlog(id, unread))
    }
}
