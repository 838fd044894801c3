//! Adds each row's adapter to the results of matmuls: see [`Adaptation`]. A row's sums depend on no other row.

use std::collections::HashMap;

use rayon::prelude::*;
use skein_model::Factors;
use skein_model::engine::{Adaptation, AdapterKey, Batch, Per};

use super::matmul::activate;
use super::{Cpu, items_per_task};

/// A dot product is this many sums side by side, which the compiler makes a vector of.
const LANES: usize = 16;

#[derive(Default)]
pub(super) struct Adapters {
    /// Each one's factors, by target.
    loaded: HashMap<AdapterKey, Vec<Option<Pair>>>,
    /// The batch's adapters, and that of each token and each logit row. All are empty in a batch that has none.
    in_use: Vec<AdapterKey>,
    of_tokens: Vec<Option<AdapterKey>>,
    of_logit_rows: Vec<Option<AdapterKey>>,
}

struct Pair {
    down: Vec<f32>,
    up: Vec<f32>,
}

impl Adapters {
    pub(super) fn load(&mut self, key: AdapterKey, factors: &[Option<&Factors>]) {
        let pair = |factors: &Factors| Pair { down: factors.down.to_f32(), up: factors.up.to_f32() };
        self.loaded.insert(key, factors.iter().map(|factors| factors.map(pair)).collect());
    }

    pub(super) fn unload(&mut self, key: AdapterKey) {
        self.loaded.remove(&key);
    }

    pub(super) fn begin(&mut self, batch: &Batch<'_>) {
        self.in_use = batch.adapters_in_use();
        self.of_tokens = batch.row_adapters(Per::Token);
        self.of_logit_rows = batch.row_adapters(Per::LogitRow);
    }

    pub(super) fn change(&self, target: usize) -> bool {
        self.in_use.iter().any(|&key| self.pair(key, target).is_some())
    }

    fn pair(&self, key: AdapterKey, target: usize) -> Option<&Pair> {
        self.loaded.get(&key)?[target].as_ref()
    }
}

pub(super) fn run(cpu: &mut Cpu, &Adaptation { target, input, activation, output }: &Adaptation) {
    let mut values = cpu.take(output);
    let adapters = &cpu.adapters;
    let keys = if input.per == Per::Token { &adapters.of_tokens } else { &adapters.of_logit_rows };
    let rows = values.par_chunks_mut(output.width).zip(cpu.read(input).par_chunks(input.width)).zip(keys);
    rows.with_min_len(items_per_task(8 * (input.width + output.width))).for_each(|((sums, x), key)| {
        let pair = key.and_then(|key| adapters.pair(key, target));
        cpu.simd.vectorise(
            #[inline(always)]
            || {
                if let Some(pair) = pair {
                    add_term(pair, x, sums);
                }
                activate(activation, sums);
            },
        );
    });
    cpu.buffers[output.id] = values;
}

#[inline(always)]
fn add_term(Pair { down, up }: &Pair, x: &[f32], sums: &mut [f32]) {
    for (down, up) in down.chunks(x.len()).zip(up.chunks(sums.len())) {
        let share = dot(down, x);
        for (sum, weight) in sums.iter_mut().zip(up) {
            *sum += share * weight;
        }
    }
}

#[inline(always)]
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (a, a_rest) = a.as_chunks::<LANES>();
    let (b, b_rest) = b.as_chunks::<LANES>();
    let mut lanes = [0.; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            lanes[lane] += a[lane] * b[lane];
        }
    }
    lanes.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}
