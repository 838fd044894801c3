//! Ranges of bytes in a file or in memory, which are read only when they are wanted.
//!
//! Files are read, not mapped. A map shows whatever is later written into its file, and ends the process with SIGBUS
//! if the file shrinks. A read can be checked: it counts only if the file is still as it was when it was opened.

use std::fs::{File, Metadata};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use rayon::prelude::*;

use crate::Result;
use crate::error::{ensure, invalid};

/// A longer read is shared among threads, since one core copies more slowly than a GPU takes weights.
const BYTES_PER_THREAD: usize = 2 << 20;

/// Clones and slices share the file or the memory.
#[derive(Clone)]
pub(super) enum Span {
    Memory(Bytes),
    File(Arc<OpenFile>, Range<usize>),
}

impl Span {
    /// A whole file. It stays open, so another may take its name without harm.
    pub(super) fn open(path: &Path) -> Result<Self> {
        // Opening a pipe would block, so its kind is checked first.
        let metadata = path.metadata().map_err(|error| invalid!("{error}"))?;
        ensure!(metadata.is_file(), "it is not a plain file");
        let file = OpenFile::open(path).map_err(|error| invalid!("{error}"))?;
        let length = file.stamp.length as usize;
        Ok(Self::File(Arc::new(file), 0..length))
    }

    pub(super) fn len(&self) -> usize {
        match self {
            Self::Memory(bytes) => bytes.len(),
            Self::File(_, range) => range.len(),
        }
    }

    /// The `length` bytes from `start` on, or `None` if they are not all there.
    pub(super) fn slice(&self, start: usize, length: usize) -> Option<Self> {
        let end = start.checked_add(length).filter(|&end| end <= self.len())?;
        Some(match self {
            Self::Memory(bytes) => Self::Memory(bytes.slice(start..end)),
            Self::File(file, range) => Self::File(file.clone(), range.start + start..range.start + end),
        })
    }

    pub(super) fn read(&self) -> Result<Bytes> {
        self.read_part(0..self.len())
    }

    /// Reads as much of `part` as lies inside the span.
    pub(super) fn read_part(&self, part: Range<usize>) -> Result<Bytes> {
        let end = part.end.min(self.len());
        let start = part.start.min(end);
        match self {
            Self::Memory(bytes) => Ok(bytes.slice(start..end)),
            Self::File(file, range) => file.read(range.start + start..range.start + end),
        }
    }

    /// For libraries that parse a stream.
    pub(super) fn reader(&self) -> impl Read + Seek + use<> {
        BufReader::new(Reader { span: self.clone(), position: 0 })
    }
}

pub(super) struct OpenFile {
    file: File,
    path: PathBuf,
    stamp: Stamp,
}

/// What every write changes, and what renaming, deleting or a new owner leaves alone.
#[derive(PartialEq)]
struct Stamp {
    length: u64,
    modified: Option<SystemTime>,
}

impl From<Metadata> for Stamp {
    fn from(metadata: Metadata) -> Self {
        Self { length: metadata.len(), modified: metadata.modified().ok() }
    }
}

impl OpenFile {
    fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let stamp = file.metadata()?.into();
        Ok(Self { file, path: path.into(), stamp })
    }

    fn read(&self, range: Range<usize>) -> Result<Bytes> {
        let mut bytes = vec![0; range.len()];
        let read = bytes.par_chunks_mut(BYTES_PER_THREAD).enumerate().try_for_each(|(index, chunk)| {
            let offset = range.start + index * BYTES_PER_THREAD;
            read_exact_at(&self.file, chunk, offset as u64)
        });
        // The system stamps a file before it writes into it, so a check after the read sees any write that the read saw.
        let unreadable = |error| invalid!("cannot read {:?}: {error}", self.path);
        ensure!(
            Stamp::from(self.file.metadata().map_err(unreadable)?) == self.stamp,
            "the file {:?} has changed since Skein opened it; restart the server to load it as it is now",
            self.path
        );
        read.map_err(unreadable)?;
        Ok(bytes.into())
    }
}

#[cfg(unix)]
fn read_exact_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, buffer, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    let mut filled = 0;
    while filled < buffer.len() {
        match std::os::windows::fs::FileExt::seek_read(file, &mut buffer[filled..], offset + filled as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => filled += count,
        }
    }
    Ok(())
}

struct Reader {
    span: Span,
    position: u64,
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let start = self.position as usize;
        let bytes = self.span.read_part(start..start.saturating_add(buffer.len())).map_err(io::Error::other)?;
        buffer[..bytes.len()].copy_from_slice(&bytes);
        self.position += bytes.len() as u64;
        Ok(bytes.len())
    }
}

impl Seek for Reader {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        let position = match target {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => (self.span.len() as u64).checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_that_threads_share_gives_the_bytes_in_order() {
        let bytes: Vec<u8> = (0..3 * BYTES_PER_THREAD).map(|index| (index % 251) as u8).collect();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, &bytes).unwrap();
        let span = Span::open(file.path()).unwrap().slice(7, bytes.len() - 9).unwrap();
        assert!(span.read_part(3..usize::MAX).unwrap() == bytes[10..bytes.len() - 2]);
        assert!(span.slice(1, span.len()).is_none());
    }
}
