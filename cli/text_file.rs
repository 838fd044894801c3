//! Text as editors and shells really save it: UTF-8 or UTF-16, with or without a byte-order mark, with CRLF.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Context, Result, ensure};
use encoding_rs::{UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;

/// For settings, keys and schemas.
const MAX_FILE_BYTES: u64 = 1 << 20;

pub(crate) fn read(path: &str) -> Result<String> {
    read_from(File::open(path)?, MAX_FILE_BYTES)
}

/// All of the text, with LF for CRLF.
pub(crate) fn read_from(source: impl Read, limit: u64) -> Result<String> {
    let mut bytes = Vec::new();
    decode(source)?.take(limit).read_to_end(&mut bytes)?;
    ensure!((bytes.len() as u64) < limit, "it is larger than {limit} bytes");
    Ok(String::from_utf8(bytes).ok().context("it is neither UTF-8 nor UTF-16")?.replace("\r\n", "\n"))
}

/// Turns UTF-16 into UTF-8, and drops a byte-order mark. Other bytes pass as they are.
pub(crate) fn decode(source: impl Read) -> io::Result<impl BufRead> {
    let mut source = BufReader::new(source);
    let unmarked = match source.fill_buf()? {
        [1..0x80, 0, ..] => Some(UTF_16LE),
        [0, 1..0x80, ..] => Some(UTF_16BE),
        _ => None,
    };
    Ok(BufReader::new(
        DecodeReaderBytesBuilder::new().encoding(unmarked).utf8_passthru(true).strip_bom(true).build(source),
    ))
}
