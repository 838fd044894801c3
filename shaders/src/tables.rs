//! What the shaders need to know of a step, packed for one upload: its counts, then a token, a logit row and a row in
//! turn, and last its masks. So an entry's place follows from its index alone, as common.wgsl reads it.

use std::ops::Range;

use skein_model::Result;
use skein_model::engine::{Batch, Capacity, Layout, Per};

use crate::Gpu;

type Entry = [u32; 4];

pub(crate) struct Tables {
    pub(crate) memory: wgpu::Buffer,
    /// The counts of the step that is being recorded.
    pub(crate) tokens: usize,
    pub(crate) logit_rows: usize,
    pub(crate) rows: usize,
    /// Whether any row has one token, and whether any has more.
    pub(crate) has_single_tokens: bool,
    pub(crate) has_longer_rows: bool,
    /// The logit rows that the head is being recorded for.
    pub(crate) head_window: Range<usize>,
}

impl Tables {
    pub(crate) fn new(gpu: &Gpu, layout: &Layout) -> Result<Self> {
        let bytes = Self::bytes(layout);
        gpu.check_binding("a step's tables", bytes)?;
        Ok(Self {
            memory: gpu.storage("tables", bytes),
            tokens: 0,
            logit_rows: 0,
            rows: 0,
            has_single_tokens: false,
            has_longer_rows: false,
            head_window: 0..0,
        })
    }

    pub(crate) fn bytes(layout: &Layout) -> usize {
        let Capacity { tokens, logit_rows, slots } = layout.capacity;
        let masks = logit_rows.min(slots) * layout.sampled_vocab.unwrap_or(0).div_ceil(128);
        size_of::<Entry>() * (1 + 3 * tokens.max(logit_rows) + masks)
    }

    pub(crate) fn count(&self, per: Per) -> usize {
        if per == Per::Token { self.tokens } else { self.head_window.len() }
    }

    pub(crate) fn upload(&mut self, gpu: &Gpu, &Batch { step, logit_rows, .. }: &Batch<'_>) {
        self.tokens = step.tokens.len();
        self.logit_rows = logit_rows.len();
        self.rows = step.rows.len();
        self.has_single_tokens = step.rows.iter().any(|row| row.len == 1);
        self.has_longer_rows = step.rows.iter().any(|row| row.len > 1);
        let mut entries = vec![Entry::default(); 1 + 3 * self.tokens.max(self.logit_rows)];
        // In a short last window, the head's matmul may fill rows that nothing reads.
        entries[0] = [self.tokens as u32, self.logit_rows.min(Capacity::HEAD_ROWS) as u32, 0, 0];
        for (index, (row, end)) in step.rows_with_ends().enumerate() {
            let first = end - row.len;
            entries[3 * index + 3] = [first, row.slot, row.len, 0];
            for (token, offset) in (first as usize..end as usize).zip(0..) {
                entries[3 * token + 1] = [step.tokens[token], row.slot, offset, row.len];
            }
        }
        for (index, logit_row) in logit_rows.iter().enumerate() {
            let mut argument = logit_row.target;
            if let Some(mask) = logit_row.mask {
                let (at, words) = (entries.len(), &step.masks[mask].1);
                entries.resize(at + words.len().div_ceil(4), Entry::default());
                entries[at..].as_flattened_mut()[..words.len()].copy_from_slice(words);
                argument = at as u32;
            }
            entries[3 * index + 2] = [logit_row.token, logit_row.slot, logit_row.packed_output(), argument];
        }
        gpu.queue.write_buffer(&self.memory, 0, bytemuck::cast_slice(&entries));
    }
}
