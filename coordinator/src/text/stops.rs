//! Finds stop strings in a stream of bytes, however it is cut into tokens.

use memchr::memmem;

#[derive(Default)]
pub(super) struct Stops {
    stops: Vec<Vec<u8>>,
    /// The end of the stream so far, if it could be the start of a stop.
    held: Vec<u8>,
}

/// A stop that has been completed.
pub(super) struct Found {
    pub(super) stop: Vec<u8>,
    pub(super) after: Vec<u8>,
}

impl Stops {
    /// No stop may be empty.
    pub(super) fn new(stops: Vec<Vec<u8>>) -> Self {
        Self { stops, held: Vec::new() }
    }

    /// Looks for this stop too, in the bytes that are pushed from now on.
    pub(super) fn add(&mut self, stop: &str) {
        self.stops.push(stop.into());
    }

    /// Gives the bytes that are now known to come before any stop, and the stop if one was completed.
    pub(super) fn push(&mut self, bytes: &[u8]) -> (Vec<u8>, Option<Found>) {
        let mut text = self.flush();
        text.extend_from_slice(bytes);
        let end_and_start = |stop: &Vec<u8>| memmem::find(&text, stop).map(|start| (start + stop.len(), start));
        if let Some((end, start)) = self.stops.iter().filter_map(end_and_start).min() {
            let after = text.split_off(end);
            let stop = text.split_off(start);
            return (text, Some(Found { stop, after }));
        }
        let open = (0..text.len()).find(|&start| self.stops.iter().any(|stop| stop.starts_with(&text[start..])));
        self.held = text.split_off(open.unwrap_or(text.len()));
        (text, None)
    }

    pub(super) fn drop_start_of(&mut self, stop: &[u8]) {
        if let Some(start) = (0..self.held.len()).find(|&start| stop.starts_with(&self.held[start..])) {
            self.held.truncate(start);
        }
    }

    /// Gives up the bytes that were held back.
    pub(super) fn flush(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn letters(lengths: std::ops::Range<usize>) -> impl Strategy<Value = Vec<u8>> {
        prop::collection::vec(b'a'..=b'c', lengths)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_cutting_ends_at_the_first_completed_stop(
            stops in prop::collection::vec(letters(1..6), 0..4),
            tokens in prop::collection::vec(letters(0..5), 0..12),
        ) {
            let whole = tokens.concat();
            let cut = (0..=whole.len()).find_map(|end| {
                stops.iter().filter(|stop| whole[..end].ends_with(stop)).map(|stop| end - stop.len()).min()
            });

            let (mut matcher, mut shown) = (Stops::new(stops), Vec::new());
            let stopped = tokens.iter().any(|token| {
                let (before, found) = matcher.push(token);
                shown.extend(before);
                found.is_some()
            });
            shown.extend(matcher.flush());
            prop_assert_eq!((stopped, &shown[..]), (cut.is_some(), &whole[..cut.unwrap_or(whole.len())]));
        }
    }
}
