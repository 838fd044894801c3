//! The inputs of an integer matmul.

use super::super::matrix::{Line, TILE};
use super::QUADS;

/// The largest magnitude that two signed bytes hold as `256 · high + low`.
const LIMIT: f32 = 32_639.;

/// One token's inputs for one tile, as 16-bit integers. Rounding moves an input by about 2⁻¹⁶ of the largest at most.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(in crate::cpu) struct Block {
    /// Four integers fill two words, one for each pass over the codes. The [`Split`] says how.
    pub(super) words: [[u32; QUADS]; 2],
    pub(super) scale: f32,
    /// The sum of the integers.
    pub(super) total: i32,
}

/// How four integers are shared between the two passes.
#[derive(Debug, Clone, Copy)]
pub(super) enum Split {
    /// The first and third integer, and then the second and fourth.
    Pairs,
    /// The four high bytes, and then the four low bytes. All are signed.
    Bytes,
}

impl Block {
    /// An input that is not finite makes the scale so too.
    #[inline(always)]
    pub(super) fn round(line: &Line, split: Split) -> Self {
        // Magnitudes order as their bits do, and NaN comes last.
        let largest = f32::from_bits(line.iter().fold(0, |largest, x| x.abs().to_bits().max(largest)));
        let inverse = LIMIT / largest;
        let mut integers = [0i16; TILE];
        for (integer, x) in integers.iter_mut().zip(line) {
            // Adding 1.5 · 2²³ leaves the nearest integer in the lowest bits.
            *integer = (x * inverse + 12_582_912.).to_bits() as i16;
        }

        let words = match split {
            Split::Pairs => {
                let mut pairs = [[0i16; TILE / 2]; 2];
                for (index, &[even, odd]) in integers.as_chunks().0.iter().enumerate() {
                    pairs[0][index] = even;
                    pairs[1][index] = odd;
                }
                bytemuck::cast(pairs)
            }
            Split::Bytes => {
                let mut bytes = [[0i8; TILE]; 2];
                for (index, &integer) in integers.iter().enumerate() {
                    bytes[0][index] = (integer.wrapping_add(128) >> 8) as i8;
                    bytes[1][index] = integer as i8;
                }
                bytemuck::cast(bytes)
            }
        };
        Self { words, scale: largest / LIMIT, total: integers.iter().map(|&integer| i32::from(integer)).sum() }
    }
}
