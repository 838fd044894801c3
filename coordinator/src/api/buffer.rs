//! A response's bytes, in chunks. It grows without moving what it holds, and gives its memory back as it is sent.

use std::collections::VecDeque;
use std::io;

use bytes::Bytes;

/// A reader must take this much in each `--reader-timeout`.
pub(super) const CHUNK_BYTES: usize = 256 << 10;

#[derive(Default, Clone)]
pub(crate) struct Buffer {
    full: VecDeque<Bytes>,
    /// The last chunk, which is still being written.
    open: Vec<u8>,
    len: usize,
}

impl Buffer {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn put(&mut self, bytes: &[u8]) {
        for part in bytes.chunks(CHUNK_BYTES) {
            if self.open.len() + part.len() > CHUNK_BYTES {
                self.seal();
            }
            self.open.extend_from_slice(part);
        }
        self.len += bytes.len();
    }

    /// Copies at most one chunk.
    pub(crate) fn append(&mut self, mut other: Self) {
        if !other.full.is_empty() {
            self.seal();
            self.len += other.len - other.open.len();
            self.full.append(&mut other.full);
        }
        self.put(&other.open);
    }

    fn seal(&mut self) {
        if !self.open.is_empty() {
            self.full.push_back(std::mem::take(&mut self.open).into_boxed_slice().into());
        }
    }
}

/// Takes the chunks out, from the first.
impl Iterator for Buffer {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        let chunk = self.full.pop_front().unwrap_or_else(|| std::mem::take(&mut self.open).into());
        self.len -= chunk.len();
        if chunk.is_empty() { None } else { Some(chunk) }
    }
}

impl io::Write for Buffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.put(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_come_out_in_order_and_in_bounded_chunks() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut whole = Buffer::default();
        let mut expected = Vec::new();
        for fill in 0..40 {
            let mut part = Buffer::default();
            for _ in 0..3 {
                let longest = if rng.bool() { 9 } else { 2 * CHUNK_BYTES };
                let bytes = vec![fill ^ rng.u8(..); rng.usize(..longest)];
                part.put(&bytes);
                expected.extend(bytes);
            }
            whole.append(part);
            assert_eq!(whole.len(), expected.len());
        }
        let chunks: Vec<_> = whole.collect();
        assert!(chunks.iter().all(|chunk| chunk.len() <= CHUNK_BYTES) && chunks.concat() == expected);
    }
}
