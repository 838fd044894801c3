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
    file: Option<File>,
    pub(super) rows: u64,
    pub(super) failed: u64,
}

impl Results {
    /// Skips the lines that the file has results for.
    pub(super) fn open(path: Option<&str>, lines: &mut Lines) -> Result<Self> {
        path.map_or(Ok(Self::default()), |path| {
            Self::resume(path, lines).with_context(|| format!("cannot use {path:?} for the results"))
        })
    }

    pub(super) fn push(&mut self, result: &Value) -> Result<()> {
        match &mut self.file {
            Some(file) => file.write_all(format!("{result}\n").as_bytes()).context("cannot write the results")?,
            None => output::line(result)?,
        }
        self.count(result);
        Ok(())
    }

    fn resume(path: &str, lines: &mut Lines) -> Result<Self> {
        let file = File::options().read(true).append(true).create(true).open(path)?;
        ensure!(file.metadata()?.is_file(), "it is not a file");
        ensure!(!matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock)), "another run is writing to it");
        let (mut results, mut reader, mut whole_bytes, mut bytes) =
            (Self::default(), BufReader::new(&file), 0, Vec::new());
        while (&mut reader).take(MAX_RESULT_BYTES).read_until(b'\n', &mut bytes)? > 0 && bytes.ends_with(b"\n") {
            let (result, line) =
                (serde_json::from_slice::<Value>(&bytes).unwrap_or_default(), lines.next().transpose()?);
            let is_this_lines = line.is_some_and(|line| result["input_hash"] == line.hash());
            ensure!(
                is_this_lines,
                "its line {} is not the result of this input's row; name another file",
                results.rows + 1
            );
            results.count(&result);
            whole_bytes += std::mem::take(&mut bytes).len() as u64;
        }
        ensure!(
            bytes.starts_with(OPENING) || OPENING.starts_with(&bytes),
            "it holds something else; name another file"
        );
        file.set_len(whole_bytes)?;
        Ok(Self { file: Some(file), ..results })
    }

    fn count(&mut self, result: &Value) {
        self.rows += 1;
        self.failed += u64::from(result.get("error").is_some());
    }
}
