//! What one owner has in the store, kept in memory so that a save need not list all of it.
//!
//! This coordinator's own changes are entered as they happen. Those of others that share the store show at the next
//! count, which is a listing of the owner's files.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::record::{Record, now};

/// Up to this many files, which are two for most states, are listed before each save, which keeps the quota exact at a small and bounded cost.
const FEW_FILES: usize = 200;
/// A count is good for this many times as long as it took, so counting takes at most a hundredth of the time.
const COUNT_LIFETIME_FACTOR: u32 = 100;
const SHORTEST_COUNT_LIFETIME: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Ledger {
    files: HashMap<String, Entry>,
    /// The sum over `files`.
    bytes: u64,
    /// When states expire, by their names.
    expiries: HashMap<String, u64>,
    /// There is none before the first count.
    next_count: Option<Instant>,
}

struct Entry {
    bytes: u64,
    /// When the file was last known to be there. There is none while it is being written.
    seen: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Count {
    /// The files must be counted before the next save.
    Needed,
    /// They should be counted again, but a save need not wait for that.
    Stale,
    Fresh,
}

impl Ledger {
    pub(super) fn count(&self) -> Count {
        match self.next_count {
            None => Count::Needed,
            Some(_) if self.files.len() <= FEW_FILES => Count::Needed,
            Some(time) if time <= Instant::now() => Count::Stale,
            Some(_) => Count::Fresh,
        }
    }

    /// Keeps other saves from starting a count while one is under way.
    pub(super) fn begin_count(&mut self) {
        self.next_count = Some(Instant::now() + SHORTEST_COUNT_LIFETIME);
    }

    /// Takes a listing of files and their sizes. What was written since it was `started` may be missing from it.
    pub(super) fn finish_count(&mut self, started: Instant, listing: impl Iterator<Item = (String, u64)>) {
        self.files.retain(|_, entry| entry.seen.is_none_or(|seen| seen >= started));
        for (file, bytes) in listing {
            self.files.entry(file).or_insert(Entry { bytes, seen: Some(started) });
        }
        self.bytes = self.files.values().map(|entry| entry.bytes).sum();
        let lifetime = SHORTEST_COUNT_LIFETIME.max(started.elapsed() * COUNT_LIFETIME_FACTOR);
        self.next_count = Some(Instant::now() + lifetime);
    }

    /// Enters the files that are about to be written, or gives the bytes in use if they would pass the quota.
    pub(super) fn begin_write(&mut self, record: &Record, quota: u64) -> Result<(), u64> {
        if self.bytes.saturating_add(record.stored_bytes()) > quota {
            return Err(self.bytes);
        }
        for (file, bytes) in record.files() {
            self.remove_file(&file);
            self.files.insert(file, Entry { bytes, seen: None });
            self.bytes += bytes;
        }
        Ok(())
    }

    /// How many states there are, and their bytes.
    pub(super) fn usage(&self) -> (u64, u64) {
        (self.files.keys().filter(|file| file.ends_with(".safetensors")).count() as u64, self.bytes)
    }

    pub(super) fn finish_write(&mut self, file: &str) {
        if let Some(entry) = self.files.get_mut(file) {
            entry.seen = Some(Instant::now());
        }
    }

    pub(super) fn remove_file(&mut self, file: &str) {
        if let Some(entry) = self.files.remove(file) {
            self.bytes -= entry.bytes;
        }
    }

    pub(super) fn set_expiry(&mut self, name: &str, expires: Option<u64>) {
        match expires {
            Some(time) => self.expiries.insert(name.to_owned(), time),
            None => self.expiries.remove(name),
        };
    }

    /// Forgets the states whose time has come, and gives their names.
    pub(super) fn take_expired(&mut self) -> Vec<String> {
        let now = now();
        self.expiries.extract_if(|_, time| *time <= now).map(|(name, _)| name).collect()
    }
}
