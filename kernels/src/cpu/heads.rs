//! Shares a recurrence among threads: one task for each head of each row.

use std::ops::Range;

use rayon::prelude::*;
use skein_model::engine::{Buffer, Field};

use super::state::{Advance, Read};
use super::{Cpu, items_per_task};

/// One head of one row.
pub(super) struct Head<'a> {
    cpu: &'a Cpu,
    /// `[value, key]`.
    state: &'a mut [f32],
    pub(super) tokens: Range<usize>,
    first_channel: usize,
    pub(super) size: usize,
}

impl<'a> Head<'a> {
    /// This head's channels of one token.
    #[inline(always)]
    pub(super) fn read(&self, buffer: Buffer, token: usize) -> &'a [f32] {
        self.of(&self.cpu.read(buffer)[token * buffer.width..])
    }

    #[inline(always)]
    pub(super) fn of<'b>(&self, vector: &'b [f32]) -> &'b [f32] {
        &vector[self.first_channel..][..self.size]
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
    let mut end = 0;
    for (row, state) in cpu.rows.iter().zip(&mut states) {
        let tokens = end..end + row.len as usize;
        end = tokens.end;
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
    let results: Vec<_> = heads.par_iter_mut().with_min_len(items_per_task(work)).map(scan).collect();
    for (head, result) in heads.iter().zip(results) {
        for (token, y) in head.tokens.clone().zip(result.chunks(size)) {
            output[token * to.width..][head.first_channel..][..size].copy_from_slice(y);
        }
    }

    cpu.buffers[to.id] = output;
    for (row, state) in cpu.rows.iter().zip(states) {
        cpu.slots[row.slot as usize].put(field, state);
    }
}
