//! Logprobs in their plain form. They are those of the model's own logits, before any penalty, bias or mask.

use super::highest;
use crate::engine::Logprobs;

/// The log-softmax of one token. It is NaN if any logit is not finite.
pub fn log_probability(logits: &[f32], token: u32) -> f32 {
    log_softmax(logits)(token)
}

/// That, and the `count` most likely tokens with theirs. The best comes first, and of equals the lowest id.
pub fn top_logprobs(logits: &[f32], token: u32, count: usize) -> Logprobs {
    let mut best: Vec<u32> = Vec::with_capacity(count + 1);
    for (&logit, id) in logits.iter().zip(0..) {
        if best.len() < count || best.last().is_some_and(|&last| logit > logits[last as usize]) {
            best.insert(best.partition_point(|&other| logits[other as usize] >= logit), id);
            best.truncate(count);
        }
    }
    let logprob_of = log_softmax(logits);
    Logprobs { logprob: logprob_of(token), top: best.into_iter().map(|id| (id, logprob_of(id))).collect() }
}

fn log_softmax(logits: &[f32]) -> impl Fn(u32) -> f32 {
    let max = if logits.iter().all(|logit| logit.is_finite()) { highest(logits) } else { f32::NAN };
    let total = logits.iter().map(|logit| f64::from((logit - max).exp())).sum::<f64>().ln() as f32;
    move |token| logits.get(token as usize).map_or(f32::NAN, |logit| logit - max - total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_comes_first_and_of_equals_the_lowest_id() {
        let Logprobs { logprob, top } = top_logprobs(&[0.1, 0.25, 0.4, 0.25].map(f32::ln), 0, 3);
        assert_eq!(top.iter().map(|&(id, _)| id).collect::<Vec<_>>(), [2, 1, 3]);
        assert!((logprob.exp() - 0.1).abs() < 1e-6 && (top[1].1.exp() - 0.25).abs() < 1e-6);
    }
}
