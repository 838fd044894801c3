//! Where results go. A file of them is its own record of how far a run has come.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::Lines;
use crate::output;

/// How every result begins, even one that was cut off.
const OPENING: &[u8] = br#"{"line":"#;
const MAX_RESULT_BYTES: u64 = 1 << 30;

#[derive(Default)]
pub(super) struct Results {
    /// With its path.
    file: Option<(File, String)>,
    pub(super) rows: u64,
    pub(super) failed: u64,
}

impl Results {
    pub(super) fn open(path: Option<&str>) -> Result<Self> {
        let file = path.map(|path| lock(path).map(|file| (file, path.to_owned())).with_context(|| unusable(path)));
        Ok(Self { file: file.transpose()?, ..Self::default() })
    }

    /// Skips the lines that the file has results for.
    pub(super) fn resume(&mut self, lines: &mut Lines, setup: &blake3::Hash) -> Result<()> {
        let Some((file, path)) = self.file.take() else { return Ok(()) };
        self.check(&file, lines, setup).with_context(|| unusable(&path))?;
        self.file = Some((file, path));
        Ok(())
    }

    pub(super) fn push(&mut self, result: &Value) -> Result<()> {
        match &mut self.file {
            Some((file, _)) => file.write_all(format!("{result}\n").as_bytes()).context("cannot write the results")?,
            None => output::line(result)?,
        }
        self.count(result);
        Ok(())
    }

    /// Counts the whole results, and cuts off what follows them.
    fn check(&mut self, file: &File, lines: &mut Lines, setup: &blake3::Hash) -> Result<()> {
        let (mut reader, mut whole_bytes, mut bytes) = (BufReader::new(file), 0, Vec::new());
        while (&mut reader).take(MAX_RESULT_BYTES).read_until(b'\n', &mut bytes)? > 0 && bytes.ends_with(b"\n") {
            let (result, line) =
                (serde_json::from_slice::<Value>(&bytes).unwrap_or_default(), lines.next().transpose()?);
            let is_this_lines = line.is_some_and(|line| result["input_hash"] == line.hash(setup));
            ensure!(
                is_this_lines,
                "its line {} is the result of another row, model or options; name another file",
                self.rows + 1
            );
            self.count(&result);
            whole_bytes += std::mem::take(&mut bytes).len() as u64;
        }
        ensure!(
            bytes.starts_with(OPENING) || OPENING.starts_with(&bytes),
            "it holds something else; name another file"
        );
        Ok(file.set_len(whole_bytes)?)
    }

    fn count(&mut self, result: &Value) {
        self.rows += 1;
        self.failed += u64::from(result.get("error").is_some());
    }
}

fn lock(path: &str) -> Result<File> {
    let file = File::options().read(true).append(true).create(true).open(path)?;
    ensure!(file.metadata()?.is_file(), "it is not a file");
    ensure!(!matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock)), "another run is writing to it");
    Ok(file)
}

fn unusable(path: &str) -> String {
    format!("cannot use {path:?} for the results")
}
