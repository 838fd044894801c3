//! Shares a recurrence among threads: one task for each head of each row.

use std::ops::Range;

use rayon::prelude::*;
use skein_model::engine::{Buffer, Field};

use super::{Cpu, items_per_task};

/// One head of one row.
pub(super) struct Head<'a> {
    cpu: &'a Cpu,
    /// `[value, key]`.
    pub(super) state: &'a mut [f32],
    pub(super) tokens: Range<usize>,
    pub(super) channels: Range<usize>,
}

impl<'a> Head<'a> {
    /// This head's channels of one token.
    pub(super) fn read(&self, buffer: Buffer, token: usize) -> &'a [f32] {
        &self.cpu.read(buffer)[token * buffer.width..][self.channels.clone()]
    }
}

/// `scan` advances a head's state, and gives the output of each of its tokens. It is [vectorised](super::Simd::vectorise).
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
            heads.push(Head { cpu, state, tokens: tokens.clone(), channels: first..first + size });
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
            output[token * to.width..][head.channels.clone()].copy_from_slice(y);
        }
    }

    cpu.buffers[to.id] = output;
    for (row, state) in cpu.rows.iter().zip(states) {
        cpu.slots[row.slot as usize].put(field, state);
    }
}
