//! What a back end makes of a logit row, and how the last stage gives each row of the step its part of that.

use bytemuck::{Pod, Zeroable};

use super::{Logprobs, MAX_TOP_LOGPROBS, OutputKind, Row, RowOutput};

/// The result of one logit row. GPUs write it as it lies here, and only the parts that the row asked for.
#[repr(C)]
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
pub struct Sampled {
    /// The token that was sampled, or a score's target.
    token: Logprob,
    top: [Logprob; MAX_TOP_LOGPROBS],
}

#[repr(C)]
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
struct Logprob {
    id: u32,
    /// The token's is NaN if a logit was not finite.
    value: f32,
}

impl Sampled {
    /// Stands for a token that could not be sampled, because a logit was not finite.
    pub const NOT_FINITE: u32 = u32::MAX;

    pub fn new(token: u32, logprobs: Option<Logprobs>) -> Self {
        let mut sampled = Self::zeroed();
        sampled.token.id = token;
        if let Some(logprobs) = logprobs {
            sampled.token.value = logprobs.logprob;
            for (entry, (id, value)) in sampled.top.iter_mut().zip(logprobs.top) {
                *entry = Logprob { id, value };
            }
        }
        sampled
    }

    fn logprobs(&self, count: usize) -> Logprobs {
        let top = self.top[..count].iter().map(|entry| (entry.id, entry.value));
        Logprobs { logprob: self.token.value, top: top.collect() }
    }
}

/// `logits` are those of the first logit rows, which the host reads, and `sampled` has an entry for each of the others.
pub(super) fn row_outputs(rows: &[Row], mut sampled: &[Sampled], mut logits: &[f32], vocab: usize) -> Vec<RowOutput> {
    let mut outputs = Vec::with_capacity(rows.len());
    for row in rows {
        let count = row.logit_rows() as usize;
        outputs.push(if row.output == OutputKind::Logits {
            RowOutput::Logits(logits.split_off(..count * vocab).unwrap_or_default().to_vec())
        } else {
            row_output(row.output, sampled.split_off(..count).unwrap_or_default(), vocab)
        });
    }
    outputs
}

fn row_output(kind: OutputKind, sampled: &[Sampled], vocab: usize) -> RowOutput {
    let top = kind.top_logprobs().min(vocab);
    let output = match (kind, sampled) {
        (_, [only]) if only.token.id == Sampled::NOT_FINITE => RowOutput::NotFinite,
        (OutputKind::Sample, [only]) => RowOutput::Sampled(only.token.id, None),
        (OutputKind::SampleWithLogprobs { .. }, [only]) => {
            RowOutput::Sampled(only.token.id, Some(only.logprobs(top).into()))
        }
        (OutputKind::Score { .. }, _) => RowOutput::Scored(sampled.iter().map(|entry| entry.logprobs(top)).collect()),
        _ => RowOutput::Nothing,
    };
    if output.logprobs().iter().all(|entry| entry.logprob.is_finite()) { output } else { RowOutput::NotFinite }
}
