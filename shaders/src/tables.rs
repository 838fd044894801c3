//! What the shaders need to know of a step, packed for one upload: its counts, then a token, a pick and a row in turn,
//! and last its masks. So an entry's place follows from its index alone, as common.wgsl reads it.

use skein_model::Result;
use skein_model::engine::{Capacity, Emit, Job, Layout, Per};

use crate::Gpu;

/// What a pick wants.
pub(crate) const READ: u32 = 0;
pub(crate) const SAMPLE: u32 = 1;
const SCORE: u32 = 2;

type Entry = [u32; 4];

pub(crate) struct Tables {
    pub(crate) memory: wgpu::Buffer,
    /// The counts of the step that is being recorded.
    pub(crate) tokens: usize,
    pub(crate) picks: usize,
    pub(crate) rows: usize,
}

impl Tables {
    pub(crate) fn new(gpu: &Gpu, layout: &Layout) -> Result<Self> {
        let bytes = Self::bytes(layout);
        gpu.check_binding("a step's tables", bytes)?;
        Ok(Self { memory: gpu.storage("tables", bytes), tokens: 0, picks: 0, rows: 0 })
    }

    pub(crate) fn bytes(layout: &Layout) -> usize {
        let Capacity { tokens, picks, slots } = layout.capacity;
        let masks = picks.min(slots) * layout.sampled_vocab.unwrap_or(0).div_ceil(128);
        size_of::<Entry>() * (1 + 3 * tokens.max(picks) + masks)
    }

    pub(crate) fn count(&self, per: Per) -> usize {
        if per == Per::Token { self.tokens } else { self.picks }
    }

    pub(crate) fn upload(&mut self, gpu: &Gpu, &Job { step, picks, .. }: &Job<'_>) {
        (self.tokens, self.picks, self.rows) = (step.tokens.len(), picks.len(), step.rows.len());
        let mut entries = vec![Entry::default(); 1 + 3 * self.tokens.max(self.picks)];
        entries[0] = [self.tokens as u32, self.picks as u32, 0, 0];
        for (index, (row, end)) in step.rows_with_ends().enumerate() {
            let first = end - row.len;
            entries[3 * index + 3] = [first, row.slot, row.len, 0];
            for (token, offset) in (first as usize..end as usize).zip(0..) {
                entries[3 * token + 1] = [step.tokens[token], row.slot, offset, row.len];
            }
        }
        for (index, pick) in picks.iter().enumerate() {
            let (want, argument) = match pick.emit {
                Emit::Logits => (READ, 0),
                Emit::Score { target } => (SCORE, target),
                Emit::Sample { mask: None } => (SAMPLE, 0),
                Emit::Sample { mask: Some(mask) } => {
                    let (at, words) = (entries.len(), &step.masks[mask].1);
                    entries.resize(at + words.len().div_ceil(4), Entry::default());
                    entries[at..].as_flattened_mut()[..words.len()].copy_from_slice(words);
                    (SAMPLE, at as u32)
                }
            };
            entries[3 * index + 2] = [pick.token, pick.slot, want, argument];
        }
        gpu.queue.write_buffer(&self.memory, 0, bytemuck::cast_slice(&entries));
    }
}
