//! The two things that a recurrence does with one head's state. It lies `[key, value]`, so sums over the keys run down
//! the lanes of a vector and need no shuffle.
#![allow(unsafe_op_in_unsafe_fn)]

use super::simd::{Element, Kernel, Vector};

/// `output[value] = Σ S[key, value] · vector[key]`.
pub(super) struct Read<'a> {
    pub(super) state: &'a [f32],
    pub(super) vector: &'a [f32],
    pub(super) output: &'a mut [f32],
}

/// `S[key, value] = S[key, value] · decay[key] + Σ values[value] · keys[key]`, over the terms `(values, keys)`.
pub(super) struct Advance<'a, const TERMS: usize> {
    pub(super) state: &'a mut [f32],
    pub(super) decay: &'a [f32],
    pub(super) terms: [(&'a [f32], &'a [f32]); TERMS],
}

impl Kernel for Read<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector, const WIDE: usize, const NARROW: usize>(self) {
        let Self { state, vector, output } = self;
        let size = vector.len();
        assert!(state.len() == size * size && output.len() == size);
        let whole = size - size % (WIDE * V::LANES);
        for first in (0..whole).step_by(WIDE * V::LANES) {
            let mut sums = [V::splat(0.); WIDE];
            for (key, &factor) in vector.iter().enumerate() {
                for (n, sum) in sums.iter_mut().enumerate() {
                    *sum = sum.add_product(load(state, key * size + first + n * V::LANES), V::splat(factor));
                }
            }
            for (n, sum) in sums.into_iter().enumerate() {
                sum.store(output.as_mut_ptr().add(first + n * V::LANES));
            }
        }

        // Only a small head has values left.
        if whole < size {
            output[whole..].fill(0.);
            for (row, factor) in state.chunks_exact(size).zip(vector) {
                for (sum, value) in output[whole..].iter_mut().zip(&row[whole..]) {
                    *sum += value * factor;
                }
            }
        }
    }
}

impl<const TERMS: usize> Kernel for Advance<'_, TERMS> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector, const WIDE: usize, const NARROW: usize>(self) {
        let Self { state, decay, terms } = self;
        let size = decay.len();
        assert!(state.len() == size * size);
        assert!(terms.iter().all(|(values, keys)| values.len() == size && keys.len() == size));
        let whole = size - size % (NARROW * V::LANES);
        for first in (0..whole).step_by(NARROW * V::LANES) {
            let mut held = [[V::splat(0.); NARROW]; TERMS];
            for (held, (values, _)) in held.iter_mut().zip(terms) {
                for (n, held) in held.iter_mut().enumerate() {
                    *held = load(values, first + n * V::LANES);
                }
            }
            for (key, &decay) in decay.iter().enumerate() {
                let start = key * size + first;
                let mut sums = [V::splat(0.); NARROW];
                for (n, sum) in sums.iter_mut().enumerate() {
                    *sum = sum.add_product(load(state, start + n * V::LANES), V::splat(decay));
                }
                for (held, (_, keys)) in held.iter().zip(terms) {
                    for (sum, &values) in sums.iter_mut().zip(held) {
                        *sum = sum.add_product(values, V::splat(keys[key]));
                    }
                }
                for (n, sum) in sums.into_iter().enumerate() {
                    sum.store(state.as_mut_ptr().add(start + n * V::LANES));
                }
            }
        }

        if whole < size {
            for (key, row) in state.chunks_exact_mut(size).enumerate() {
                for (value, entry) in row.iter_mut().enumerate().skip(whole) {
                    *entry =
                        terms.iter().fold(*entry * decay[key], |sum, (values, keys)| sum + values[value] * keys[key]);
                }
            }
        }
    }
}

/// Turns each head's `[value, key]`, as a state travels, into `[key, value]`, or back.
pub(super) fn transpose_heads(values: &mut [f32], size: usize) {
    for head in values.chunks_exact_mut(size * size) {
        for row in 0..size {
            for column in 0..row {
                head.swap(row * size + column, column * size + row);
            }
        }
    }
}

#[inline(always)]
unsafe fn load<V: Vector>(values: &[f32], at: usize) -> V {
    V::load(Element::F32, values.as_ptr().add(at).cast())
}

#[cfg(test)]
mod tests {
    use super::super::simd::Simd;
    use super::*;

    #[test]
    fn every_level_is_exact_on_small_integers() {
        const SIZE: usize = 67;
        let integers =
            |count: usize, step: usize| (0..count).map(|at| (at * step % 11) as f32 - 5.).collect::<Vec<_>>();
        let before = integers(SIZE * SIZE, 7);
        let [decay, values, keys, vector] = [2, 3, 4, 5].map(|step| integers(SIZE, step));
        let after = |row: usize, key: usize| before[row * SIZE + key] * decay[key] + 2. * values[row] * keys[key];
        let expected: Vec<f32> =
            (0..SIZE).map(|row| (0..SIZE).map(|key| after(row, key) * vector[key]).sum()).collect();
        for simd in Simd::available() {
            let mut state = before.clone();
            let mut output = vec![f32::NAN; SIZE];
            transpose_heads(&mut state, SIZE);
            simd.run(Advance { state: &mut state, decay: &decay, terms: [(&values[..], &keys[..]); 2] });
            simd.run(Read { state: &state, vector: &vector, output: &mut output });
            assert_eq!(output, expected, "{simd:?}");
        }
    }
}
