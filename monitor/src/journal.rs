//! The newest lines that this process has logged about its pool, for the live view.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Mutex;
use std::time::SystemTime;

use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

use crate::lock;

const MAX_ENTRIES: usize = 100;
const MAX_CHARACTERS: usize = 500;

static ENTRIES: Mutex<VecDeque<Entry>> = Mutex::new(VecDeque::new());

#[derive(Clone)]
pub struct Entry {
    pub time: SystemTime,
    pub is_warning: bool,
    pub text: String,
}

/// Oldest first.
pub fn recent() -> Vec<Entry> {
    lock(&ENTRIES).iter().cloned().collect()
}

/// Keeps what the coordinator's state machine logs, whatever the level of the log itself. No client's text reaches that.
pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>() -> impl Layer<S> {
    Journal.with_filter(Targets::new().with_target("skein_coordinator::control", Level::INFO))
}

struct Journal;

impl<S: Subscriber> Layer<S> for Journal {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            if field.name() == "message" {
                text = format!("{value:?}").chars().take(MAX_CHARACTERS).collect();
            }
        });
        let mut entries = lock(&ENTRIES);
        if entries.len() == MAX_ENTRIES {
            entries.pop_front();
        }
        entries.push_back(Entry { time: SystemTime::now(), is_warning: *event.metadata().level() < Level::INFO, text });
    }
}
