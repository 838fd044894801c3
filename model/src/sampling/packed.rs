//! A sampler as the GPU back ends keep it, in 32-bit words: its settings, its biases, the tokens that it has seen, and
//! last some room for a row of logits.

use super::{MAX_BIASES, Sampler};

const SETTINGS_WORDS: usize = 14;

impl Sampler {
    /// The words that are in use. The device adds to them as it samples.
    pub fn pack(&self) -> Vec<u32> {
        let sampling = &self.sampling;
        let temperature = if sampling.is_greedy() { 0. } else { sampling.temperature };
        // WGSL promises nothing about infinities.
        let log_min_p = sampling.min_p.ln().max(-1e37);
        let settings: [u32; SETTINGS_WORDS] = [
            temperature.to_bits(),
            sampling.top_p.to_bits(),
            log_min_p.to_bits(),
            sampling.presence_penalty.to_bits(),
            sampling.frequency_penalty.to_bits(),
            sampling.penalty_decay.to_bits(),
            sampling.repetition_penalty.to_bits(),
            sampling.top_k,
            sampling.key(),
            self.position,
            self.last.unwrap_or(u32::MAX),
            sampling.has_penalties().into(),
            self.biases.len() as u32,
            self.penalties.seen.len() as u32,
        ];
        let mut words = settings.to_vec();
        words.extend(self.biases.iter().flat_map(|&(id, bias)| [id, bias.to_bits()]));
        words.extend(self.penalties.seen.iter().flat_map(|(&id, seen)| [id, seen.count.to_bits(), seen.position]));
        words
    }

    /// The word at which the room for logits begins. Before it, there is room to have seen every id.
    pub fn spare_row(vocab: usize) -> usize {
        (SETTINGS_WORDS + 2 * MAX_BIASES + 3 * vocab).next_multiple_of(8)
    }

    /// What a device keeps for each slot.
    pub fn packed_bytes(vocab: usize) -> usize {
        4 * (Self::spare_row(vocab) + vocab.next_multiple_of(8))
    }
}
