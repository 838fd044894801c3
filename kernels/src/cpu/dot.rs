//! Dot products of f16, bf16 or f32 weights with f32 inputs, in the widest vectors that the processor has.
//!
//! A tile of rows and tokens shares its loads. Each pair still has its own accumulator, so a result does not depend on
//! the tile that it fell in.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::array::from_fn;

use half::{bf16, f16};
use skein_model::{DType, Tensor};

/// An instruction set that this processor is known to have.
#[derive(Debug, Clone, Copy)]
pub(super) struct Simd(Level);

#[derive(Debug, Clone, Copy)]
enum Level {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Portable,
}

impl Simd {
    pub(super) fn detect() -> Self {
        Self::available().next().unwrap_or(Self(Level::Portable))
    }

    fn available() -> impl Iterator<Item = Self> {
        let levels = [
            #[cfg(target_arch = "x86_64")]
            (Level::Avx512, is_x86_feature_detected!("avx512f")),
            #[cfg(target_arch = "x86_64")]
            (
                Level::Avx2,
                is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c"),
            ),
            (Level::Portable, true),
        ];
        levels.into_iter().filter_map(|(level, present)| present.then_some(Self(level)))
    }

    pub(super) fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => "AVX2",
            Level::Portable => "portable vectors",
        }
    }

    /// `inputs [tokens, columns] · weights [rows, columns]ᵀ`.
    pub(super) fn multiply(self, weights: &Tensor, inputs: &[f32]) -> Vec<f32> {
        // SAFETY: a `Simd` is only made for a level that the processor has.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                Level::Avx512 => multiply_avx512(weights, inputs),
                #[cfg(target_arch = "x86_64")]
                Level::Avx2 => multiply_avx2(weights, inputs),
                Level::Portable => multiply::<[f32; 8], 1>(weights, inputs),
            }
        }
    }
}

/// A short dot product, in a form that the compiler vectorises.
pub(super) fn dot(left: &[f32], right: &[f32]) -> f32 {
    let mut sums = [0.; 8];
    for (left, right) in left.as_chunks::<8>().0.iter().zip(right.as_chunks::<8>().0) {
        (0..8).for_each(|lane| sums[lane] += left[lane] * right[lane]);
    }
    (left.len() / 8 * 8..left.len()).fold(sums.iter().sum(), |sum, index| sum + left[index] * right[index])
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
fn multiply_avx512(weights: &Tensor, inputs: &[f32]) -> Vec<f32> {
    // SAFETY: this function has the features.
    unsafe { multiply::<__m512, 6>(weights, inputs) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma,f16c")]
fn multiply_avx2(weights: &Tensor, inputs: &[f32]) -> Vec<f32> {
    // SAFETY: this function has the features.
    unsafe { multiply::<__m256, 2>(weights, inputs) }
}

const TILE_ROWS: usize = 4;

/// # Safety
/// The processor must have `V`'s instructions.
#[inline(always)]
unsafe fn multiply<V: Vector, const TOKENS: usize>(weights: &Tensor, inputs: &[f32]) -> Vec<f32> {
    // SAFETY: the caller vouches for the instructions. Each arm is compiled for its own type.
    unsafe {
        match weights.desc().dtype {
            DType::F32 => multiply_as::<V, TOKENS>(DType::F32, weights, inputs),
            DType::F16 => multiply_as::<V, TOKENS>(DType::F16, weights, inputs),
            DType::Bf16 => multiply_as::<V, TOKENS>(DType::Bf16, weights, inputs),
        }
    }
}

/// # Safety
/// The processor must have `V`'s instructions.
#[inline(always)]
unsafe fn multiply_as<V: Vector, const TOKENS: usize>(dtype: DType, weights: &Tensor, inputs: &[f32]) -> Vec<f32> {
    let (rows, columns, bytes) = (weights.desc().shape[0], weights.desc().shape[1], &weights.bytes()[..]);
    let tokens = inputs.len() / columns;
    let row_bytes = columns * dtype.size();
    let mut output = vec![0.; tokens * rows];
    let mut token = 0;
    while token < tokens {
        let count = if tokens - token >= TOKENS { TOKENS } else { 1 };
        for first in (0..rows).step_by(TILE_ROWS) {
            // A tile that hangs over the edge repeats the last row.
            let tile_rows: [usize; TILE_ROWS] = from_fn(|row| (first + row).min(rows - 1));
            let weights = tile_rows.map(|row| &bytes[row * row_bytes..][..row_bytes]);
            let input = |offset: usize| &inputs[(token + offset) * columns..][..columns];
            let mut store = |sums: &[[f32; TILE_ROWS]]| {
                for (sums, token) in sums.iter().zip(token..) {
                    tile_rows.iter().zip(sums).for_each(|(&row, &sum)| output[token * rows + row] = sum);
                }
            };
            // SAFETY: the caller vouches for the instructions, and every slice has `columns` values.
            unsafe {
                if count == TOKENS {
                    store(&tile::<V, TOKENS>(dtype, weights, from_fn(input)));
                } else {
                    store(&tile::<V, 1>(dtype, weights, from_fn(input)));
                }
            }
        }
        token += count;
    }
    output
}

/// # Safety
/// The processor must have `V`'s instructions, and all slices must hold the same number of values.
#[inline(always)]
unsafe fn tile<V: Vector, const TOKENS: usize>(
    dtype: DType,
    weights: [&[u8]; TILE_ROWS],
    inputs: [&[f32]; TOKENS],
) -> [[f32; TILE_ROWS]; TOKENS] {
    let columns = inputs[0].len();
    let whole = columns / V::LANES * V::LANES;
    let mut results = [[0.; TILE_ROWS]; TOKENS];
    // SAFETY: each load ends at or before `whole`.
    unsafe {
        let mut sums = [[V::zero(); TILE_ROWS]; TOKENS];
        for column in (0..whole).step_by(V::LANES) {
            let mut loaded = [V::zero(); TILE_ROWS];
            for (loaded, row) in loaded.iter_mut().zip(weights) {
                *loaded = V::load(dtype, row.as_ptr().add(column * dtype.size()));
            }
            for (sums, input) in sums.iter_mut().zip(inputs) {
                let input = V::load(DType::F32, input.as_ptr().add(column).cast());
                for (sum, weight) in sums.iter_mut().zip(loaded) {
                    *sum = sum.add_product(weight, input);
                }
            }
        }
        for token in 0..TOKENS {
            for row in 0..TILE_ROWS {
                let product =
                    |column: usize| value(dtype, &weights[row][column * dtype.size()..]) * inputs[token][column];
                results[token][row] =
                    (whole..columns).map(product).fold(sums[token][row].sum(), |sum, rest| sum + rest);
            }
        }
    }
    results
}

#[inline(always)]
fn value(dtype: DType, bytes: &[u8]) -> f32 {
    match dtype {
        DType::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
        DType::F16 => f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
        DType::Bf16 => bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
    }
}

/// A vector of f32. Each method needs its instruction set, and `load` needs `LANES` values, at any alignment.
trait Vector: Copy {
    const LANES: usize;
    unsafe fn zero() -> Self;
    unsafe fn load(dtype: DType, from: *const u8) -> Self;
    unsafe fn add_product(self, left: Self, right: Self) -> Self;
    unsafe fn sum(self) -> f32;
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_op_in_unsafe_fn)]
impl Vector for __m512 {
    const LANES: usize = 16;

    #[inline(always)]
    unsafe fn zero() -> Self {
        _mm512_setzero_ps()
    }

    #[inline(always)]
    unsafe fn load(dtype: DType, from: *const u8) -> Self {
        match dtype {
            DType::F32 => _mm512_loadu_ps(from.cast()),
            DType::F16 => _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())),
            DType::Bf16 => {
                _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())), 16))
            }
        }
    }

    #[inline(always)]
    unsafe fn add_product(self, left: Self, right: Self) -> Self {
        _mm512_fmadd_ps(left, right, self)
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        _mm512_reduce_add_ps(self)
    }
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_op_in_unsafe_fn)]
impl Vector for __m256 {
    const LANES: usize = 8;

    #[inline(always)]
    unsafe fn zero() -> Self {
        _mm256_setzero_ps()
    }

    #[inline(always)]
    unsafe fn load(dtype: DType, from: *const u8) -> Self {
        match dtype {
            DType::F32 => _mm256_loadu_ps(from.cast()),
            DType::F16 => _mm256_cvtph_ps(_mm_loadu_si128(from.cast())),
            DType::Bf16 => {
                _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())), 16))
            }
        }
    }

    #[inline(always)]
    unsafe fn add_product(self, left: Self, right: Self) -> Self {
        _mm256_fmadd_ps(left, right, self)
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        let four = _mm_add_ps(_mm256_castps256_ps128(self), _mm256_extractf128_ps(self, 1));
        let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
    }
}

#[allow(unsafe_op_in_unsafe_fn)]
impl Vector for [f32; 8] {
    const LANES: usize = 8;

    #[inline(always)]
    unsafe fn zero() -> Self {
        [0.; 8]
    }

    #[inline(always)]
    unsafe fn load(dtype: DType, from: *const u8) -> Self {
        let bytes = std::slice::from_raw_parts(from, 8 * dtype.size());
        from_fn(|lane| value(dtype, &bytes[lane * dtype.size()..]))
    }

    #[inline(always)]
    unsafe fn add_product(self, left: Self, right: Self) -> Self {
        from_fn(|lane| self[lane] + left[lane] * right[lane])
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        self.iter().sum()
    }
}

#[cfg(test)]
mod tests {
    use skein_model::TensorDesc;

    use super::*;

    #[test]
    fn every_level_and_type_is_exact_on_small_integers() {
        let (rows, columns, tokens) = (7, 43, 9);
        let integers = |count: usize, step: usize| (0..count).map(move |index| (index * step % 17) as f32 - 8.);
        let (weights, inputs): (Vec<_>, Vec<_>) =
            (integers(rows * columns, 5).collect(), integers(tokens * columns, 3).collect());
        let products = |input| weights.chunks(columns).map(move |row| row.iter().zip(input).map(|(w, x)| w * x).sum());
        let expected: Vec<f32> = inputs.chunks(columns).flat_map(products).collect();

        for dtype in [DType::F32, DType::F16, DType::Bf16] {
            let encode = |&weight: &f32| match dtype {
                DType::F32 => weight.to_le_bytes().to_vec(),
                DType::F16 => f16::from_f32(weight).to_le_bytes().to_vec(),
                DType::Bf16 => bf16::from_f32(weight).to_le_bytes().to_vec(),
            };
            let desc = TensorDesc::new("weights", dtype, &[rows, columns]);
            let tensor = Tensor::new(desc, weights.iter().flat_map(encode).collect()).unwrap();
            for simd in Simd::available() {
                assert_eq!(simd.multiply(&tensor, &inputs), expected, "{simd:?} {dtype}");
            }
        }
    }
}
