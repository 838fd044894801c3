//! The last stage's work on the host: it gives each row its part of what the back end emitted.

use rayon::prelude::*;

use super::{Finished, Logprobs, OutputKind, Row, RowOutput};
use crate::sampling::top_logprobs;

/// `logits` are those of the first logit rows, and `emitted` has a value for each of the others.
pub(super) fn collect(rows: &[Row], targets: &[u32], emitted: &[u32], logits: &[f32], vocab: usize) -> Vec<RowOutput> {
    let mut rest = Share { targets, emitted, logits };
    let shares: Vec<_> = rows.iter().map(|row| rest.split_off(row, vocab)).collect();
    if logits.is_empty() {
        rows.iter().zip(shares).map(|(row, share)| share.output(row.output, vocab)).collect()
    } else {
        rows.par_iter().zip(shares).map(|(row, share)| share.output(row.output, vocab)).collect()
    }
}

/// The results that belong to some rows.
struct Share<'a> {
    targets: &'a [u32],
    emitted: &'a [u32],
    logits: &'a [f32],
}

impl Share<'_> {
    /// Takes the first row's share.
    fn split_off(&mut self, row: &Row, vocab: usize) -> Self {
        let targets = if row.output.scores() { row.len as usize } else { 0 };
        let read = row.logit_rows_for_the_host() as usize;
        let emitted = row.logit_rows() as usize - read;
        Self {
            targets: self.targets.split_off(..targets).unwrap_or_default(),
            emitted: self.emitted.split_off(..emitted).unwrap_or_default(),
            logits: self.logits.split_off(..read * vocab).unwrap_or_default(),
        }
    }

    fn output(self, kind: OutputKind, vocab: usize) -> RowOutput {
        let top = kind.top_logprobs();
        let output = match (kind, self.emitted) {
            (OutputKind::Sample | OutputKind::SampleWithLogprobs { .. }, [Finished::NOT_FINITE]) => {
                RowOutput::NotFinite
            }
            (OutputKind::Sample, &[token]) => RowOutput::Sampled(token, None),
            (OutputKind::SampleWithLogprobs { .. }, &[token]) => {
                RowOutput::Sampled(token, Some(top_logprobs(self.logits, token, top).into()))
            }
            (OutputKind::Score { top: 0 }, emitted) => {
                let alone = |&bits| Logprobs { logprob: f32::from_bits(bits), top: Vec::new() };
                RowOutput::Scored(emitted.iter().map(alone).collect())
            }
            (OutputKind::Score { .. }, _) => {
                let positions = self.logits.par_chunks(vocab).zip(self.targets);
                RowOutput::Scored(positions.map(|(logits, &target)| top_logprobs(logits, target, top)).collect())
            }
            (OutputKind::Logits, _) => RowOutput::Logits(self.logits.to_vec()),
            _ => RowOutput::Nothing,
        };
        if output.logprobs().iter().all(|entry| entry.logprob.is_finite()) { output } else { RowOutput::NotFinite }
    }
}
