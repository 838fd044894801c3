//! Results go to standard output, and all else to standard error.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result};

static NOTES_GO_TO_LOG: AtomicBool = AtomicBool::new(false);

/// Nobody reads standard output any more.
#[derive(Debug)]
pub(crate) struct Closed;

impl Display for Closed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output is closed")
    }
}

impl std::error::Error for Closed {}

pub(crate) fn write(text: impl Display) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match write!(stdout, "{text}").and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(Closed.into()),
        written => written.context("cannot write the output"),
    }
}

pub(crate) fn line(text: impl Display) -> Result<()> {
    write(format_args!("{text}\n"))
}

/// Writes to standard error. If that fails, there is nowhere left to say so.
pub(crate) fn aside(text: impl Display) {
    let _ = write!(io::stderr(), "{text}");
}

pub(crate) fn note(text: impl Display) {
    if NOTES_GO_TO_LOG.load(Relaxed) { tracing::warn!("{text}") } else { aside(format_args!("{text}\n")) }
}

pub(crate) fn failure(error: &anyhow::Error) {
    if NOTES_GO_TO_LOG.load(Relaxed) { tracing::error!("{error:#}") } else { note(format_args!("error: {error:#}")) }
}

/// For a log that programs read, in which every line must have the same form.
pub(crate) fn send_notes_to_log() {
    NOTES_GO_TO_LOG.store(true, Relaxed);
}
