//! What the kernels need to know of a step: its tokens, logit rows, rows and masks, packed for one upload. Keeping this in
//! device memory, and out of the launches, is what lets one graph serve every step of its size.

use std::collections::HashMap;

use skein_model::Result;
use skein_model::engine::{Batch, Capacity, Layout, Per};

use super::driver::{Address, Memory};

/// `Token`, `LogitRow` or `Row` of common.cuh.
pub(super) type Entry = [u32; 4];

pub(super) struct Tables {
    memory: Memory,
    capacity: Capacity,
    piece_tokens: u32,
    pub(super) tokens: Table,
    pub(super) logit_rows: Table,
    /// While the head runs, `logit_rows` is a window, which begins at this one of the step's.
    pub(super) first_logit_row: usize,
    /// The rows of one token, and the longer ones in pieces of at most `piece_tokens`.
    pub(super) singles: Table,
    pub(super) runs: Table,
    pub(super) longest_run: usize,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Table {
    pub(super) address: Address,
    /// With padding.
    pub(super) len: usize,
}

/// `Rows` of common.cuh.
#[repr(C)]
pub(super) struct Rows {
    pieces: Address,
    tokens: Address,
}

impl Tables {
    pub(super) fn new(layout: &Layout, piece_tokens: usize) -> Result<Self> {
        let (memory, capacity, none) = (Memory::new(Self::bytes(layout))?, layout.capacity, Table::default());
        Ok(Self {
            memory,
            capacity,
            piece_tokens: piece_tokens as u32,
            tokens: none,
            logit_rows: none,
            first_logit_row: 0,
            singles: none,
            runs: none,
            longest_run: 0,
        })
    }

    pub(super) fn bytes(layout: &Layout) -> usize {
        let Capacity { tokens, logit_rows, slots } = layout.capacity;
        let masks = logit_rows.min(slots) * layout.sampled_vocab.unwrap_or(0).div_ceil(128);
        size_of::<Entry>() * (1 + 2 * tokens + logit_rows + masks)
    }

    /// Where the packed entries belong. The first holds the address to which the step's results go.
    pub(super) fn address(&self) -> Address {
        self.memory.address()
    }

    pub(super) fn rows(&self, per: Per) -> usize {
        if per == Per::Token { self.tokens.len } else { self.logit_rows.len }
    }

    /// The singles and the runs, which lie end to end, and how many they are.
    pub(super) fn all_rows(&self) -> (Rows, usize) {
        (self.rows_from(self.singles), self.singles.len + self.runs.len)
    }

    /// The rows that begin with the singles, or with the runs.
    pub(super) fn rows_from(&self, pieces: Table) -> Rows {
        Rows { pieces: pieces.address, tokens: self.tokens.address }
    }

    /// `logged` has the length of each slot's log.
    pub(super) fn pack(&mut self, batch: &Batch<'_>, results: Address, logged: &[u8]) -> Vec<Entry> {
        let (mut tokens, mut singles, mut runs) = (Vec::<Entry>::new(), Vec::new(), Vec::new());
        for row in &batch.step.rows {
            let first = tokens.len();
            let pieces = (0..row.len).step_by(self.piece_tokens as usize).map(|offset| {
                let len = self.piece_tokens.min(row.len - offset);
                let (follows, continues) = (offset > 0, offset + len < row.len);
                let flags = [follows.into(), continues.into(), logged[row.slot as usize], 0];
                [first as u32 + offset, row.slot, len, u32::from_le_bytes(flags)]
            });
            if row.len == 1 { &mut singles } else { &mut runs }.extend(pieces);
            tokens.extend(
                (0..row.len).zip(&batch.step.tokens[first..]).map(|(offset, &id)| [id, row.slot, offset, row.len]),
            );
        }

        // Each size costs a graph, or a plan of cuBLASLt's, which takes milliseconds to load the kernel for it.
        let size = bucket(tokens.len()).min(self.capacity.tokens);
        tokens.resize(size, Entry::default());
        if runs.is_empty() {
            singles.resize(size, Entry::default());
        }
        let padded_logit_rows =
            bucket(batch.logit_rows.len()).max(if runs.is_empty() && !batch.logit_rows.is_empty() { size } else { 0 });
        let padded_logit_rows = padded_logit_rows.min(self.capacity.logit_rows);

        // The masks follow the tables. A logit row that samples names the entry at which its mask begins, or 0.
        let (first_mask, mut masks) = (1 + size + padded_logit_rows + singles.len() + runs.len(), Vec::<Entry>::new());
        // Equal masks arrive as one allocation, and go to the device once.
        let mut placed = HashMap::new();
        let mut place_mask = |index: usize| {
            let words = &batch.step.masks[index].1;
            *placed.entry(words.as_ptr()).or_insert_with(|| {
                let at = masks.len();
                masks.resize(at + words.len().div_ceil(4), Entry::default());
                masks[at..].as_flattened_mut()[..words.len()].copy_from_slice(words);
                (first_mask + at) as u32
            })
        };
        let mut logit_rows: Vec<Entry> = (batch.logit_rows.iter())
            .map(|row| [row.token, row.slot, row.packed_output(), row.mask.map_or(row.target, &mut place_mask)])
            .collect();
        logit_rows.resize(padded_logit_rows, Entry::default());
        self.longest_run = runs.iter().map(|run| run[2] as usize).max().unwrap_or(0);

        let mut packed = vec![[results as u32, (results >> 32) as u32, 0, 0]];
        [self.tokens, self.logit_rows, self.singles, self.runs] = [tokens, logit_rows, singles, runs].map(|entries| {
            let table = Table { address: self.memory.address() + size_of_val(&packed[..]) as u64, len: entries.len() };
            packed.extend(entries);
            table
        });
        packed.extend(masks);
        packed
    }
}

/// Small batches pay for every token in the sparse matmul. Beyond that, the tensor cores take whole tiles anyway.
fn bucket(rows: usize) -> usize {
    rows.next_multiple_of(match rows {
        0..=4 => 1,
        5..=128 => 8,
        129..=512 => 32,
        _ => 64,
    })
}
