//! The sampling rule of the model author's package, in its plain form. Device samplers are held against it.
//!
//! 1. Each token of the prompt or the reply so far has a positive logit divided by `repetition`, and a negative one
//!    multiplied by it. Each token of the reply then loses `presence + frequency × count`. Biases are added, and the
//!    tokens that a mask rules out lose [`MASKED`].
//! 2. The top-p set of the softmax is kept, with the token that crosses the threshold and its ties; then the top k; then
//!    those that are at least `min_p` times as likely as the best.
//! 3. Temperature applies after that cut, and a token is sampled. Temperature 0 or top-p 0 is the arg-max.
//! 4. Every count is multiplied by `decay`, and the sampled token's grows by 1.
//!
//! The sample is the arg-max of `logit + temperature × noise`, where the Gumbel noise is a hash of seed, position
//! and id. So it needs no running generator, and a replay on another worker samples the same tokens.

mod logprobs;
mod packed;
mod penalties;

use std::sync::Arc;

pub use logprobs::{log_probability, top_logprobs};
use penalties::Penalties;

use crate::Result;
use crate::error::ensure;

/// Enough to rule a token out, and yet finite.
pub const MASKED: f32 = 1e30;
/// The most biases that a sampler holds.
pub const MAX_BIASES: usize = 4096;

/// What is added to some tokens' logits, in the order of their ids.
pub type Biases = Arc<[(u32, f32)]>;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sampling {
    pub temperature: f32,
    pub top_p: f32,
    /// 0 keeps every token.
    pub top_k: u32,
    pub min_p: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub penalty_decay: f32,
    /// 1 changes nothing.
    pub repetition_penalty: f32,
    pub seed: u64,
}

impl Sampling {
    /// The model author's preset for chat.
    pub const PRESET: Self = Self {
        temperature: 1.,
        top_p: 0.3,
        top_k: 0,
        min_p: 0.,
        presence_penalty: 0.5,
        frequency_penalty: 0.5,
        penalty_decay: 0.996,
        repetition_penalty: 1.,
        seed: 0,
    };
    pub const GREEDY: Self = Self { temperature: 0., ..Self::PRESET.without_penalties() };

    pub const fn without_penalties(self) -> Self {
        Self { presence_penalty: 0., frequency_penalty: 0., repetition_penalty: 1., ..self }
    }

    fn has_penalties(&self) -> bool {
        *self != self.without_penalties()
    }

    /// The distinct ids of a prompt, if a penalty applies to them, and otherwise none.
    pub fn penalised_ids(&self, prompt: &[u32]) -> Vec<u32> {
        if self.repetition_penalty == 1. {
            return Vec::new();
        }
        let mut ids = prompt.to_vec();
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    pub fn is_greedy(&self) -> bool {
        self.temperature == 0. || self.top_p == 0.
    }

    pub fn validate(&self) -> Result<()> {
        let ranges = [
            ("temperature", self.temperature, 0., 100.),
            ("top_p", self.top_p, 0., 1.),
            ("min_p", self.min_p, 0., 1.),
            ("presence_penalty", self.presence_penalty, -100., 100.),
            ("frequency_penalty", self.frequency_penalty, -100., 100.),
            ("penalty_decay", self.penalty_decay, 0., 1.),
            ("repetition_penalty", self.repetition_penalty, 0.01, 100.),
        ];
        for (name, value, min, max) in ranges {
            ensure!((min..=max).contains(&value), "{name} must be from {min} to {max}, not {value}");
        }
        Ok(())
    }

    /// The seed, folded to the 32 bits that the noise is made from.
    pub fn key(&self) -> u32 {
        mix(mix(self.seed as u32) ^ (self.seed >> 32) as u32)
    }
}

/// One sequence's sampling settings, and what it has generated so far.
#[derive(Debug, Clone)]
pub struct Sampler {
    sampling: Sampling,
    biases: Biases,
    penalties: Penalties,
    /// How many tokens have been sampled.
    position: u32,
    pub last: Option<u32>,
}

impl Sampler {
    /// The sampler that has already generated `history`.
    pub fn new(sampling: Sampling, history: &[u32]) -> Self {
        let mut penalties = Penalties::default();
        if sampling.has_penalties() {
            for (&token, position) in history.iter().zip(1..) {
                penalties.record(token, position, sampling.penalty_decay);
            }
        }
        let position = history.len() as u32;
        Self { sampling, biases: Biases::default(), penalties, position, last: history.last().copied() }
    }

    pub fn with_biases(self, biases: Biases) -> Self {
        Self { biases, ..self }
    }

    /// Applies the repetition penalty to these ids too.
    pub fn with_prompt(mut self, ids: &[u32]) -> Self {
        if self.sampling.repetition_penalty != 1. {
            self.penalties.add_prompt(ids);
        }
        self
    }

    /// Samples the next token, or `None` if a logit is not finite. A mask has a bit for each id that may be sampled.
    pub fn sample(&mut self, logits: &[f32], mask: Option<&[u32]>) -> Option<u32> {
        if !logits.iter().all(|logit| logit.is_finite()) {
            return None;
        }
        let mut scores = logits.to_vec();
        self.penalties.apply(&mut scores, &self.sampling, self.position);
        for &(token, bias) in self.biases.iter() {
            scores[token as usize] += bias;
        }
        for (scores, word) in scores.chunks_mut(32).zip(mask.unwrap_or_default()) {
            for (bit, score) in scores.iter_mut().enumerate() {
                if word >> bit & 1 == 0 {
                    *score -= MASKED;
                }
            }
        }
        if !self.sampling.is_greedy() {
            let cutoff = self.cutoff(&scores);
            let key = mix(self.sampling.key().wrapping_add(self.position));
            let temperature = self.sampling.temperature;
            for (score, id) in scores.iter_mut().zip(0..) {
                *score = if *score < cutoff { f32::MIN } else { *score + temperature * gumbel(key, id) };
            }
        }
        let token = arg_max(&scores);
        self.record(token);
        Some(token)
    }

    /// The lowest logit that top-p, top-k and min-p keep.
    fn cutoff(&self, logits: &[f32]) -> f32 {
        let Sampling { top_p, top_k, min_p, .. } = self.sampling;
        let mut rest = &mut logits.to_vec()[..];
        let descending = |a: &f32, b: &f32| b.total_cmp(a);
        let best = highest(logits);
        let mass = |logits: &[f32]| logits.iter().map(|logit| f64::from((logit - best).exp())).sum::<f64>();

        let mut cutoff = best + min_p.ln();
        if (1..rest.len()).contains(&(top_k as usize)) {
            cutoff = cutoff.max(*rest.select_nth_unstable_by(top_k as usize - 1, descending).1);
        }
        if top_p == 1. {
            return cutoff;
        }
        // The token that crosses the threshold is found by halving, which needs no sort.
        let mut missing = f64::from(top_p) * mass(rest);
        while rest.len() > 1 {
            rest.select_nth_unstable_by(rest.len() / 2, descending);
            let (above, below) = rest.split_at_mut(rest.len() / 2);
            let left = missing - mass(above);
            (rest, missing) = if left <= 0. { (above, missing) } else { (below, left) };
        }
        cutoff.max(rest[0])
    }

    fn record(&mut self, token: u32) {
        self.position += 1;
        if self.sampling.has_penalties() {
            self.penalties.record(token, self.position, self.sampling.penalty_decay);
        }
        self.last = Some(token);
    }
}

/// The first of the highest values.
pub fn arg_max(values: &[f32]) -> u32 {
    let highest = highest(values);
    values.iter().position(|&value| value == highest).unwrap_or(0) as u32
}

fn highest(values: &[f32]) -> f32 {
    values.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

/// Scrambles 32 bits, with the constants of Chris Wellons's `lowbias32`.
pub fn mix(mut bits: u32) -> u32 {
    bits = (bits ^ (bits >> 16)).wrapping_mul(0x7feb_352d);
    bits = (bits ^ (bits >> 15)).wrapping_mul(0x846c_a68b);
    bits ^ (bits >> 16)
}

/// The winning samples are those near 0, where f32 is finest.
fn gumbel(key: u32, id: u32) -> f32 {
    let uniform =
        ((mix(key.wrapping_add(id.wrapping_mul(0x9e37_79b9))) as f32 + 0.5) / 4_294_967_296.).min(0.999_999_94);
    -(-(-uniform).ln_1p()).ln()
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: Sampling = Sampling { top_p: 1., ..Sampling::PRESET.without_penalties() };

    fn assert_shares(sampling: Sampling, probabilities: [f32; 4], expected: [f32; 4]) {
        let mut sampler = Sampler::new(sampling, &[]);
        let mut shares = [0f32; 4];
        for _ in 0..20_000 {
            shares[sampler.sample(&probabilities.map(f32::ln), None).unwrap() as usize] += 1. / 20_000.;
        }
        for (share, wanted) in shares.iter().zip(expected) {
            assert!((share - wanted).abs() < 0.012 && (*share == 0.) == (wanted == 0.), "{shares:?} for {expected:?}");
        }
    }

    #[test]
    fn draws_follow_the_softmax() {
        assert_shares(PLAIN, [0.1, 0.4, 0.3, 0.2], [0.1, 0.4, 0.3, 0.2]);
    }

    #[test]
    fn top_p_keeps_the_crossing_token_and_its_ties() {
        assert_shares(Sampling { top_p: 0.5, ..PLAIN }, [0.1, 0.4, 0.25, 0.25], [0., 0.444, 0.278, 0.278]);
    }

    #[test]
    fn top_k_cuts_further() {
        assert_shares(Sampling { top_p: 0.8, top_k: 2, ..PLAIN }, [0.1, 0.4, 0.3, 0.2], [0., 0.571, 0.429, 0.]);
    }

    #[test]
    fn min_p_cuts_relative_to_the_best() {
        assert_shares(Sampling { min_p: 0.45, ..PLAIN }, [0.1, 0.4, 0.3, 0.2], [0., 0.444, 0.333, 0.222]);
    }

    #[test]
    fn a_mask_beats_a_bias() {
        let mut sampler = Sampler::new(Sampling::GREEDY, &[]).with_biases([(1, 100.)].into());
        assert_eq!([None, Some(&[0b101][..])].map(|mask| sampler.sample(&[1., 0., 2.], mask)), [Some(1), Some(2)]);
    }

    #[test]
    fn temperature_applies_after_the_cut() {
        let sampling = Sampling { top_p: 0.7, temperature: 2., ..PLAIN };
        assert_shares(sampling, [0.64, 0.16, 0.11, 0.09], [0.667, 0.333, 0., 0.]);
    }

    #[test]
    fn counts_decay_but_presence_does_not() {
        let sampling = Sampling { temperature: 0., ..Sampling::PRESET };
        for (later, penalty) in [(0, 1.), (100, 0.835)] {
            let history = [vec![0], vec![2; later]].concat();
            let choose = |lead: f32| Sampler::new(sampling, &history).sample(&[lead, 0., -9.], None);
            assert_eq!((choose(penalty + 0.001), choose(penalty - 0.001)), (Some(0), Some(1)));
        }
    }

    #[test]
    fn a_replay_draws_the_same_tokens() {
        let sampling = Sampling { top_p: 0.9, seed: 7, ..Sampling::PRESET };
        let sample =
            |mut sampler: Sampler, count| (0..count).map(|_| sampler.sample(&[0.; 50], None).unwrap()).collect();
        let whole: Vec<u32> = sample(Sampler::new(sampling, &[]), 30);
        assert_eq!(sample(Sampler::new(sampling, &whole[..12]), 18), whole[12..]);
        assert_ne!(sample(Sampler::new(Sampling { seed: 8, ..sampling }, &[]), 30), whole);
    }

    #[test]
    fn non_finite_logits_give_nothing() {
        assert_eq!(Sampler::new(Sampling::GREEDY, &[]).sample(&[1., f32::NAN], None), None);
        assert!(log_probability(&[1., f32::NEG_INFINITY], 0).is_nan());
    }
}
