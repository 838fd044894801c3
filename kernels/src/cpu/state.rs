//! The two things that a recurrence does with one head's state, `S[value, key]`.
#![allow(unsafe_op_in_unsafe_fn)]

use super::simd::{Element, Kernel, Vector};

/// `output = S · vector`.
pub(super) struct Read<'a> {
    pub(super) state: &'a [f32],
    pub(super) vector: &'a [f32],
    pub(super) output: &'a mut [f32],
}

/// `S = S · diag(decay) + Σ values · keysᵀ`, over the terms `(values, keys)`.
pub(super) struct Advance<'a, const TERMS: usize> {
    pub(super) state: &'a mut [f32],
    pub(super) decay: &'a [f32],
    pub(super) terms: [(&'a [f32], &'a [f32]); TERMS],
}

impl Kernel for Read<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector, const WIDE: usize, const NARROW: usize>(self) {
        let (size, vector) = (self.vector.len(), self.vector);
        let whole = size / V::LANES * V::LANES;
        for (row, output) in self.state.chunks_exact(size).zip(self.output) {
            let mut sums = V::splat(0.);
            for (row, vector) in row.chunks_exact(V::LANES).zip(vector.chunks_exact(V::LANES)) {
                sums = sums.add_product(load(row, 0), load(vector, 0));
            }
            *output = (whole..size).fold(sums.sum(), |sum, key| sum + row[key] * vector[key]);
        }
    }
}

impl<const TERMS: usize> Kernel for Advance<'_, TERMS> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector, const WIDE: usize, const NARROW: usize>(self) {
        let Self { state, decay, terms } = self;
        let (size, whole) = (decay.len(), decay.len() / V::LANES * V::LANES);
        assert!(terms.iter().all(|(_, keys)| keys.len() == size));
        for (value, row) in state.chunks_exact_mut(size).enumerate() {
            let terms = terms.map(|(values, keys)| (values[value], keys));
            for key in (0..whole / V::LANES).map(|vector| vector * V::LANES) {
                let mut sum = V::splat(0.).add_product(load(row, key), load(decay, key));
                for (value, keys) in terms {
                    sum = sum.add_product(V::splat(value), load(keys, key));
                }
                sum.store(row.as_mut_ptr().add(key));
            }
            for key in whole..size {
                row[key] = terms.iter().fold(row[key] * decay[key], |sum, (value, keys)| sum + value * keys[key]);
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
        const SIZE: usize = 35;
        let integers =
            |count: usize, step: usize| (0..count).map(|at| (at * step % 11) as f32 - 5.).collect::<Vec<_>>();
        let (before, [decay, values, keys, vector]) =
            (integers(SIZE * SIZE, 7), [2, 3, 4, 5].map(|step| integers(SIZE, step)));
        let after = |row: usize, key: usize| before[row * SIZE + key] * decay[key] + 2. * values[row] * keys[key];
        let expected: Vec<f32> =
            (0..SIZE).map(|row| (0..SIZE).map(|key| after(row, key) * vector[key]).sum()).collect();
        for simd in Simd::available() {
            let (mut state, mut output) = (before.clone(), vec![0.; SIZE]);
            simd.run(Advance { state: &mut state, decay: &decay, terms: [(&values[..], &keys[..]); 2] });
            simd.run(Read { state: &state, vector: &vector, output: &mut output });
            assert_eq!(output, expected, "{simd:?}");
        }
    }
}
