//! Shares a recurrence among threads: one task for each head of each row.

use std::ops::Range;

use rayon::prelude::*;
use skein_model::engine::{Buffer, Field};

use super::simd::prefetch;
use super::state::{Advance, Read};
use super::{Cpu, items_per_task};

/// How many tokens ahead a head's inputs are asked for. They lie far apart, and other cores wrote them.
const TOKENS_AHEAD: usize = 2;
/// From this many tokens on, it pays to work on a copy of the state that begins with a cache line.
const ALIGNED_TOKENS: usize = 8;

/// One head of one row.
pub(super) struct Head<'a> {
    cpu: &'a Cpu,
    /// `[key, value]`.
    state: &'a mut [f32],
    pub(super) tokens: Range<usize>,
    first_channel: usize,
    pub(super) size: usize,
}

impl<'a> Head<'a> {
    /// This head's channels of one token.
    #[inline(always)]
    pub(super) fn read(&self, buffer: Buffer, token: usize) -> &'a [f32] {
        let values = self.cpu.read(buffer);
        if token + TOKENS_AHEAD < self.tokens.end {
            prefetch(self.of(&values[(token + TOKENS_AHEAD) * buffer.width..]));
        }
        self.of(&values[token * buffer.width..])
    }

    #[inline(always)]
    pub(super) fn of<'b>(&self, vector: &'b [f32]) -> &'b [f32] {
        &vector[self.first_channel..][..self.size]
    }

    /// Like [`Self::read`], for a buffer that has one head for each `group` of them.
    #[inline(always)]
    pub(super) fn read_shared(&self, buffer: Buffer, token: usize, group: usize) -> &'a [f32] {
        self.shared_of(&self.cpu.read(buffer)[token * buffer.width..], group)
    }

    #[inline(always)]
    pub(super) fn shared_of<'b>(&self, vector: &'b [f32], group: usize) -> &'b [f32] {
        &vector[self.first_channel / self.size / group * self.size..][..self.size]
    }

    /// `output = S · vector`.
    pub(super) fn multiply(&self, vector: &[f32], output: &mut [f32]) {
        self.cpu.simd.run(Read { state: self.state, vector, output });
    }

    /// See [`Advance`].
    pub(super) fn advance<const TERMS: usize>(&mut self, decay: &[f32], terms: [(&[f32], &[f32]); TERMS]) {
        self.cpu.simd.run(Advance { state: self.state, decay, terms });
    }
}

/// `scan` advances a head's state, and gives the output of each of its tokens.
/// It is [vectorised](super::Simd::vectorise).
pub(super) fn run(
    cpu: &mut Cpu,
    field: Field,
    size: usize,
    to: Buffer,
    scan: impl Fn(&mut Head<'_>) -> Vec<f32> + Sync,
) {
    let mut output = cpu.take(to);
    let mut states: Vec<_> = cpu.rows.iter().map(|row| cpu.slots[row.slot as usize].take(field)).collect();

    let mut heads = Vec::new();
    // For each token, its row's first head and its place in the row.
    let mut places = Vec::new();
    for (row, state) in cpu.rows.iter().zip(&mut states) {
        let tokens = places.len()..places.len() + row.len as usize;
        places.extend((0..tokens.len()).map(|offset| (heads.len(), offset)));
        for (state, first) in state.chunks_mut(size * size).zip((0..).step_by(size)) {
            heads.push(Head { cpu, state, tokens: tokens.clone(), first_channel: first, size });
        }
    }
    let work = 8 * size * size * cpu.tokens.len() / cpu.rows.len();
    let scan = |head: &mut Head<'_>| {
        cpu.simd.vectorise(
            #[inline(always)]
            || scan(head),
        )
    };
    let lots = heads.into_par_iter().with_min_len(items_per_task(work));
    let results: Vec<_> = lots.map(|head| with_aligned_state(head, scan)).collect();
    let rows = output.par_chunks_mut(to.width).zip(places).with_min_len(items_per_task(4 * to.width));
    rows.for_each(|(row, (first_head, offset))| {
        for (target, result) in row.chunks_mut(size).zip(&results[first_head..]) {
            target.copy_from_slice(&result[offset * size..][..size]);
        }
    });

    cpu.buffers[to.id] = output;
    for (row, state) in cpu.rows.iter().zip(states) {
        cpu.slots[row.slot as usize].put(field, state);
    }
}

fn with_aligned_state(mut head: Head<'_>, scan: impl Fn(&mut Head<'_>) -> Vec<f32>) -> Vec<f32> {
    if head.tokens.len() < ALIGNED_TOKENS {
        return scan(&mut head);
    }
    let mut memory = vec![0f32; head.state.len() + 15];
    let start = memory.as_ptr().addr().wrapping_neg() % 64 / size_of::<f32>();
    let copy = &mut memory[start..][..head.state.len()];
    copy.copy_from_slice(head.state);
    let output = scan(&mut Head { state: &mut *copy, ..head });
    head.state.copy_from_slice(copy);
    output
}
