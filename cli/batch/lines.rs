//! The input's lines, but for blank ones, read one at a time.

use std::io::{self, BufRead, Read};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use crate::text_file;

/// Four times the largest request that a server takes by default.
const MAX_LINE_BYTES: usize = 16 << 20;

pub(super) struct Lines {
    reader: Box<dyn BufRead + Send>,
    number: u64,
}

pub(super) struct Line {
    /// From 1, as an editor counts.
    pub(super) number: u64,
    bytes: Vec<u8>,
}

impl Lines {
    pub(super) fn new(source: Box<dyn Read + Send>) -> io::Result<Self> {
        Ok(Self { reader: Box::new(text_file::decode(source)?), number: 0 })
    }

    fn read(&mut self) -> io::Result<Option<Line>> {
        let mut bytes = Vec::new();
        while bytes.trim_ascii().is_empty() {
            bytes.clear();
            if (&mut self.reader).take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut bytes)? == 0 {
                return Ok(None);
            } else if bytes.len() == MAX_LINE_BYTES && !bytes.ends_with(b"\n") {
                self.reader.skip_until(b'\n')?;
            }
            self.number += 1;
        }
        Ok(Some(Line { number: self.number, bytes }))
    }
}

impl Iterator for Lines {
    type Item = io::Result<Line>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}

impl Line {
    pub(super) fn fields(&self) -> Result<Map<String, Value>> {
        ensure!(self.bytes.len() < MAX_LINE_BYTES, "the line is longer than {MAX_LINE_BYTES} bytes");
        serde_json::from_slice(self.content()).context("the line is not a JSON object")
    }

    /// By which a result is known to be this line's, in a run with that setup.
    pub(super) fn hash(&self, setup: &blake3::Hash) -> String {
        blake3::keyed_hash(setup.as_bytes(), self.content()).to_hex()[..12].into()
    }

    /// Files that were joined have a byte-order mark in the middle.
    fn content(&self) -> &[u8] {
        self.bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.bytes).trim_ascii()
    }
}
