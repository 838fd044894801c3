//! What a sampler remembers of the tokens that it penalises.
//!
//! Every count decays at every token, but one is only brought up to date when it is read. So recording a token touches
//! one entry, and a sampler that is rebuilt from its history does the same arithmetic as one that never stopped.

use std::collections::BTreeMap;

use super::Sampling;

/// The tokens of the prompt and of the reply so far.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Penalties {
    pub(super) seen: BTreeMap<u32, Seen>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Seen {
    /// The token's decayed count when it was last sampled, or 0 if it is only in the prompt.
    pub(super) count: f32,
    /// The length of the reply then.
    pub(super) position: u32,
}

impl Penalties {
    pub(super) fn add_prompt(&mut self, ids: &[u32]) {
        for &id in ids {
            self.seen.entry(id).or_default();
        }
    }

    /// Counts the token that made the reply `position` tokens long.
    pub(super) fn record(&mut self, token: u32, position: u32, decay: f32) {
        let seen = self.seen.entry(token).or_default();
        *seen = Seen { count: seen.count_at(position, decay) + 1., position };
    }

    /// Penalises the logits that follow a reply of `position` tokens.
    pub(super) fn apply(&self, logits: &mut [f32], sampling: &Sampling, position: u32) {
        for (&id, seen) in &self.seen {
            let logit = &mut logits[id as usize];
            if *logit > 0. {
                *logit /= sampling.repetition_penalty;
            } else {
                *logit *= sampling.repetition_penalty;
            }
            if seen.count > 0. {
                let count = seen.count_at(position, sampling.penalty_decay);
                *logit -= sampling.presence_penalty + sampling.frequency_penalty * count;
            }
        }
    }
}

impl Seen {
    /// The power is taken by squaring, since plain multiplications give the same bits on every device.
    fn count_at(self, position: u32, mut decay: f32) -> f32 {
        let mut count = self.count;
        let mut steps = position - self.position;
        while steps > 0 {
            if steps % 2 == 1 {
                count *= decay;
            }
            decay *= decay;
            steps /= 2;
        }
        count
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Sampler, mix};
    use super::*;

    const REPEATING: Sampling = Sampling { repetition_penalty: 2., ..Sampling::GREEDY };

    fn penalised(sampler: &Sampler, mut logits: [f32; 5]) -> [f32; 5] {
        sampler.penalties.apply(&mut logits, &sampler.sampling, sampler.position);
        logits
    }

    #[test]
    fn repetition_divides_a_positive_logit_and_multiplies_a_negative_one_once() {
        let sampler = Sampler::new(REPEATING, &[2, 3, 3, 0]).with_prompt(&[0, 1]);
        assert_eq!(penalised(&sampler, [4., -4., 3., -3., 5.]), [2., -8., 1.5, -6., 5.]);
    }

    #[test]
    fn the_other_penalties_follow_repetition_and_spare_the_prompt() {
        let sampling = Sampling { presence_penalty: 1., frequency_penalty: 0.5, penalty_decay: 0.5, ..REPEATING };
        let sampler = Sampler::new(sampling, &[1, 2, 2]).with_prompt(&[0, 1]);
        assert_eq!(penalised(&sampler, [4.; 5]), [2., 2. - 1.125, 2. - 1.75, 4., 4.]);
    }

    #[test]
    fn counts_are_those_of_decaying_each_one_at_every_token() {
        for decay in [0., 0.5, 0.996, 1.] {
            let mut penalties = Penalties::default();
            let mut expected = [0f64; 300];
            for position in 1..=3000 {
                let token = mix(position) % 300;
                penalties.record(token, position, decay);
                expected = expected.map(|count| count * f64::from(decay));
                expected[token as usize] += 1.;
            }
            for (&id, seen) in &penalties.seen {
                let error = f64::from(seen.count_at(3000, decay)) - expected[id as usize];
                assert!(error.abs() < 2e-5, "token {id} is off by {error:e} with a decay of {decay}");
            }
        }
    }

    #[test]
    fn a_rebuilt_sampler_has_the_bits_of_one_that_never_stopped() {
        let sampling = Sampling { top_p: 1., repetition_penalty: 1.1, ..Sampling::PRESET };
        let mut sampler = Sampler::new(sampling, &[]).with_prompt(&[3, 4]);
        let history: Vec<u32> = (0..2000).map(|_| sampler.sample(&[1.; 50], None).unwrap()).collect();
        assert_eq!(Sampler::new(sampling, &history).with_prompt(&[3, 4]).pack(), sampler.pack());
    }

    #[test]
    fn a_sampler_without_penalties_remembers_only_its_place() {
        let mut sampler = Sampler::new(Sampling::GREEDY, &[1, 2, 3]).with_prompt(&[4]);
        assert_eq!(sampler.sample(&[0., 1., 0., 0., 0.], None), Some(1));
        assert_eq!((sampler.penalties, sampler.position, sampler.last), (Penalties::default(), 4, Some(1)));
    }
}
