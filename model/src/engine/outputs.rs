//! The last stage's work on the host: it puts what the back end emitted in the order of the rows, and ranks logits.

use rayon::prelude::*;

use super::{Output, Row, Want};
use crate::sampling::ranked;
use crate::{Result, Tensor};

/// `logits` are those of the first picks, and `emitted` has a value for each of the others.
pub(super) fn collect(rows: &[Row], targets: &[u32], emitted: &[u32], logits: &[f32], vocab: usize) -> Result<Output> {
    let (mut emitted, mut targets, mut logits) =
        (emitted.iter().copied(), targets.iter().copied(), logits.chunks(vocab));
    let (mut output, mut to_rank, mut wanted) = (Output::default(), Vec::new(), Vec::new());
    for row in rows {
        let len = row.len as usize;
        let mut ids: Vec<u32> = targets.by_ref().take(if row.want.scores() { len } else { 0 }).collect();
        match row.want {
            Want::Nothing | Want::Hidden => {}
            Want::Sample => output.tokens.extend(emitted.next()),
            Want::RankedSample => ids.extend(emitted.next().inspect(|&id| output.tokens.push(id))),
            Want::Score => output.logprobs.extend(emitted.by_ref().take(len).map(f32::from_bits)),
            Want::RankedScore => {}
            Want::Logits => wanted.extend(logits.by_ref().take(len).flatten()),
        }
        for (id, logits) in ids.into_iter().filter(|_| row.want.ranks()).zip(&mut logits) {
            to_rank.push((output.logprobs.len(), id, logits));
            output.logprobs.push(f32::NAN);
        }
    }

    let rank = |(index, id, logits)| (index, ranked(logits, id, Output::RANKS));
    for (index, (logprob, ranks)) in to_rank.into_par_iter().map(rank).collect::<Vec<_>>() {
        output.logprobs[index] = logprob;
        output.ranks.extend(ranks);
    }
    if !wanted.is_empty() {
        output.tensors.push(Tensor::from_f32("logits", &[wanted.len() / vocab, vocab], wanted)?);
    }
    Ok(output)
}
