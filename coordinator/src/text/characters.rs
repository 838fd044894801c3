//! Joins bytes into whole characters, however they are cut into tokens.

#[derive(Default)]
pub(super) struct Characters {
    /// The start of a character whose other bytes are still to come.
    partial: Vec<u8>,
}

impl Characters {
    pub(super) fn push(&mut self, bytes: &[u8], text: &mut String) {
        self.partial.extend_from_slice(bytes);
        let tail = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.partial.len() - if unfinished { tail.len() } else { 0 };
        text.push_str(&String::from_utf8_lossy(&self.partial[..whole]));
        self.partial.drain(..whole);
    }

    /// A character that was cut off becomes U+FFFD.
    pub(super) fn finish(&mut self, text: &mut String) {
        text.push_str(&String::from_utf8_lossy(&std::mem::take(&mut self.partial)));
    }
}
