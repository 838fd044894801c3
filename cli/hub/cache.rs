//! One repository's folder in the standard cache:
//!
//! - `blobs/HASH` holds a file's bytes, and `blobs/HASH.incomplete` those of an unfinished download.
//! - `snapshots/COMMIT/PATH` is a link to a blob.
//! - `refs/REVISION` holds a commit.

use std::cmp::Reverse;
use std::fs::{self, File, TryLockError};
#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::name::MAIN;
use crate::output;

/// How long another process may take over a file that both need.
const LOCK_TIMEOUT: Duration = Duration::from_secs(4 * 3600);

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub(super) fn new(root: &Path, repository: &str) -> Self {
        let name = format!("models--{}", repository.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    /// The commits that can stand in for a revision, best first. A branch may have moved on for the sake of another
    /// file, so earlier snapshots count for the default one.
    pub(super) fn snapshots(&self, revision: &str) -> Vec<String> {
        let pointed = fs::read_to_string(self.folder.join("refs").join(revision)).unwrap_or(revision.into());
        let mut commits = names_in(&self.folder.join("snapshots"));
        commits.retain(|commit| commit == pointed.trim() || revision == MAIN);
        commits.sort_by_cached_key(|commit| {
            let changed = self.snapshot(commit).metadata().and_then(|metadata| metadata.modified()).ok();
            Reverse((commit == pointed.trim(), changed))
        });
        commits
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The paths of a snapshot's files.
    pub(super) fn files(&self, commit: &str) -> Vec<String> {
        let (snapshot, mut files) = (self.snapshot(commit), Vec::new());
        let mut pending = names_in(&snapshot);
        while let Some(path) = pending.pop() {
            let full = snapshot.join(&path);
            if full.is_file() {
                files.push(path);
            } else if !full.is_symlink() {
                pending.extend(names_in(&full).iter().map(|name| format!("{path}/{name}")));
            }
        }
        files
    }

    pub(super) fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join("blobs").join(hash)
    }

    /// Keeps other processes from writing this blob, until the file is dropped.
    pub(super) async fn lock(&self, hash: &str) -> Result<File> {
        make_room_for(&self.blob(hash))?;
        let path = self.locks.join(format!("{hash}.lock"));
        make_room_for(&path)?;
        let file = File::create(&path).with_context(|| cannot_write(&path))?;
        let mut waiting = None;
        // On a file system without locks, the hash still guards the result.
        while let Err(TryLockError::WouldBlock) = file.try_lock() {
            let since = waiting.get_or_insert_with(|| {
                output::note("Waiting for another process, which is downloading the same file");
                Instant::now()
            });
            ensure!(since.elapsed() < LOCK_TIMEOUT, "another process has held {path:?} for hours");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(file)
    }

    /// Shows a blob in a snapshot.
    pub(super) fn link(&self, commit: &str, path: &str, hash: &str) -> Result<()> {
        let link = self.snapshot(commit).join(path);
        if link.exists() {
            return Ok(());
        }
        make_room_for(&link)?;
        // A link is left dangling when its blob is deleted.
        let _ = fs::remove_file(&link);
        let blob = PathBuf::from_iter(path.split('/').map(|_| "..").chain(["..", "blobs", hash]));
        // Windows lets only some users make links, and some file systems have none.
        let linked = symlink(blob, &link).or_else(|_| fs::rename(self.blob(hash), &link));
        linked.with_context(|| cannot_write(&link))
    }

    /// Records the commit that a revision is at.
    pub(super) fn point(&self, revision: &str, commit: &str) -> Result<()> {
        let path = self.folder.join("refs").join(revision);
        if revision == commit || fs::read_to_string(&path).is_ok_and(|known| known == commit) {
            return Ok(());
        }
        make_room_for(&path)?;
        fs::write(&path, commit).with_context(|| cannot_write(&path))
    }
}

/// The repositories that have a folder in the cache, as `OWNER/NAME`.
pub(super) fn repositories(root: &Path) -> Vec<String> {
    names_in(root).iter().filter_map(|name| Some(name.strip_prefix("models--")?.replacen("--", "/", 1))).collect()
}

pub(super) fn cannot_write(path: &Path) -> String {
    format!("cannot write {path:?}; HF_HOME moves the cache")
}

/// Hashes and paths come from the hub, and become names of files.
pub(super) fn is_hash(text: &str) -> bool {
    [40, 64].contains(&text.len()) && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

pub(super) fn is_plain_path(path: &str) -> bool {
    let is_windows_path = cfg!(windows) && path.contains(['\\', ':']);
    !is_windows_path && path.split('/').all(|part| !["", ".", ".."].contains(&part))
}

fn make_room_for(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all).with_context(|| cannot_write(path))
}

fn names_in(folder: &Path) -> Vec<String> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect()
}
