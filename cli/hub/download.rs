//! Brings one file into the cache. It resumes where it was cut, and appears under its name only once its hash is right.

use std::fs::{self, OpenOptions};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use reqwest::header::CONTENT_RANGE;
use ring::digest;

use super::cache::{Cache, cannot_write};
use super::client::{Client, Failure, File, Patience};
use crate::output;

const BAR: &str = "{bar:40} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left";

pub(super) async fn into_cache(client: &Client, cache: &Cache, commit: &str, file: &File) -> Result<()> {
    let hash = file.hash()?;
    let (_lock, blob) = (cache.lock(hash).await?, cache.blob(hash));
    if !blob.exists() && !cache.snapshot(commit).join(&file.path).exists() {
        output::note(format_args!("Downloading {:?} ({})", file.path, HumanBytes(file.size)));
        let partial = blob.with_extension("incomplete");
        let bar = if client.settings.progress_bars { ProgressBar::new(file.size) } else { ProgressBar::hidden() };
        let bar = bar.with_style(ProgressStyle::with_template(BAR)?).with_finish(ProgressFinish::AndClear);
        Download { client, commit, file, partial: partial.clone(), bar }.run().await?;
        fs::rename(partial, &blob).with_context(|| cannot_write(&blob))?;
    }
    cache.link(commit, &file.path, hash)
}

struct Download<'a> {
    client: &'a Client,
    commit: &'a str,
    file: &'a File,
    partial: PathBuf,
    bar: ProgressBar,
}

impl Download<'_> {
    async fn run(&self) -> Result<()> {
        let expected = self.file.hash()?;
        loop {
            // What an earlier run left may be what is wrong, which is worth one fresh start.
            let is_resumed = self.received() > 0;
            self.complete().await?;
            let hash = hash_like(expected, &self.partial).with_context(|| format!("cannot read {:?}", self.partial))?;
            if hash.eq_ignore_ascii_case(expected) {
                return Ok(());
            }
            fs::remove_file(&self.partial).with_context(|| cannot_write(&self.partial))?;
            if !is_resumed {
                bail!("the download has the hash {hash} instead of {expected}, so it was deleted; try again");
            }
        }
    }

    /// Keeps asking for the rest. A connection that brought new bytes does not count as a failure.
    async fn complete(&self) -> Result<()> {
        let (mut patience, mut furthest) = (Patience::FULL, self.received());
        while let Err(failure) = self.append().await {
            if self.received() > furthest {
                (patience, furthest) = (Patience::FULL, self.received());
            }
            patience.wait(failure).await?;
        }
        Ok(())
    }

    async fn append(&self) -> Result<(), Failure> {
        let unwritten = |error| Failure::Permanent(anyhow::Error::new(error).context(cannot_write(&self.partial)));
        let mut partial = OpenOptions::new().create(true).append(true).open(&self.partial).map_err(unwritten)?;
        let (mut at, size) = (self.received(), self.file.size);
        if at < size {
            let mut response = self.client.content(self.commit, &self.file.path, at).await?;
            if !response.headers().contains_key(CONTENT_RANGE) {
                partial.set_len(0).map_err(unwritten)?;
                at = 0;
            }
            self.bar.set_position(at);
            self.bar.reset_eta();
            // A file that is too long is cut short here, and fails by its hash.
            while at <= size
                && let Some(chunk) = response.chunk().await?
            {
                partial.write_all(&chunk).map_err(unwritten)?;
                at += chunk.len() as u64;
                self.bar.set_position(at);
            }
        }
        if at < size {
            return Err(Failure::Temporary(anyhow!("the hub sent only {at} of {size} bytes"), None));
        }
        partial.sync_all().map_err(unwritten)
    }

    fn received(&self) -> u64 {
        self.partial.metadata().map_or(0, |metadata| metadata.len())
    }
}

/// The file's hash, of the kind that `example` is: SHA-256, or the SHA-1 that Git gives a blob.
fn hash_like(example: &str, path: &Path) -> io::Result<String> {
    let mut file = fs::File::open(path)?;
    let mut hasher = digest::Context::new(&digest::SHA256);
    if example.len() == 40 {
        hasher = digest::Context::new(&digest::SHA1_FOR_LEGACY_USE_ONLY);
        hasher.update(format!("blob {}\0", file.metadata()?.len()).as_bytes());
    }
    let mut buffer = vec![0; 1 << 20];
    while let length @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..length]);
    }
    Ok(hasher.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
