//! Large buffers that are lent out as the bytes of tensors, and come back. Fresh memory costs more in page faults than a
//! hop between two stages costs in copies.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use bytes::Bytes;

/// It keeps no more buffers than were ever out at once.
pub struct Recycler<T> {
    returned: Arc<Mutex<Vec<T>>>,
}

impl<T: AsRef<[u8]> + Send + 'static> Recycler<T> {
    /// The buffer that came back last, with its old content.
    pub fn take(&self) -> Option<T> {
        self.returned.lock().unwrap_or_else(PoisonError::into_inner).pop()
    }

    /// The buffer comes back when the last clone or slice of these bytes is dropped.
    pub fn lend(&self, buffer: T) -> Bytes {
        Bytes::from_owner(Loan { buffer: Some(buffer), lender: Arc::downgrade(&self.returned) })
    }
}

impl<T> Default for Recycler<T> {
    fn default() -> Self {
        Self { returned: Arc::default() }
    }
}

impl<T> Clone for Recycler<T> {
    fn clone(&self) -> Self {
        Self { returned: self.returned.clone() }
    }
}

struct Loan<T> {
    buffer: Option<T>,
    lender: Weak<Mutex<Vec<T>>>,
}

impl<T: AsRef<[u8]>> AsRef<[u8]> for Loan<T> {
    fn as_ref(&self) -> &[u8] {
        self.buffer.as_ref().map_or(&[], T::as_ref)
    }
}

impl<T> Drop for Loan<T> {
    fn drop(&mut self) {
        if let Some(returned) = self.lender.upgrade() {
            returned.lock().unwrap_or_else(PoisonError::into_inner).extend(self.buffer.take());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_comes_back_only_when_nobody_can_read_it() {
        let recycler = Recycler::default();
        let end = recycler.lend(vec![1, 2, 3]).slice(1..);
        assert_eq!((recycler.take(), &end[..]), (None, &[2, 3][..]));
        drop(end);
        assert_eq!(recycler.take(), Some(vec![1, 2, 3]));
    }
}
