//! Quantised matrices, defined once for every back end.
//!
//! A row is cut into blocks of [`BLOCK`] inputs, and its last block is padded with zeros. A block has one f16 scale,
//! its weight of the largest magnitude. A weight is a code for a level from -1 to 1: `weight = scale · level(code)`.
//! With FP8, all the blocks of a row have the same scale, so that tensor cores can sum a whole row before it is applied.

use std::fmt;
use std::ops::Range;

use half::f16;
use rayon::prelude::*;

use crate::error::invalid;
use crate::shape::layer_of;
use crate::{Result, Shape, Tensor, Weights};

/// The weights that share a scale.
pub const BLOCK: usize = 64;

/// The 4-bit NormalFloat levels of QLoRA (Dettmers et al., 2023), which are quantiles of a normal distribution, each as
/// the nearest int8 code. So a table of 16 bytes turns nf4 into int8, and the two can share their matmuls.
pub const NF4_CODES: [i8; 16] = [-127, -88, -67, -50, -36, -23, -12, 0, 10, 20, 31, 43, 56, 71, 92, 127];

pub const NF4_LEVELS: [f32; 16] = {
    let (mut levels, mut index) = ([0.; 16], 0);
    while index < 16 {
        levels[index] = NF4_CODES[index] as f32 / 127.;
        index += 1;
    }
    levels
};

/// The largest value of FP8.
pub const FP8_MAX: f32 = 448.;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Quant {
    /// A code is a signed byte, and its level is `code / 127`.
    Int8,
    /// A code is an index into [`NF4_LEVELS`]. Two share a byte, the earlier one in the low half.
    Nf4,
    /// A code is an E4M3 float, and its level is `code / 448`. A back end may round the inputs to FP8 too, with a scale
    /// for each token.
    Fp8,
}

impl Quant {
    /// The format of the named tensor in a model that is quantised this way. Embeddings and the low-rank matrices
    /// have none. The head's errors reach the logits undamped, so it is never below int8, and never FP8.
    pub fn of(self, name: &str) -> Option<Self> {
        const LARGE: [&str; 5] =
            [".receptance.weight", ".key.weight", ".value.weight", ".gate.weight", ".output.weight"];
        match layer_of(name) {
            Some(_) => LARGE.iter().any(|end| name.ends_with(end)).then_some(self),
            None => (name == "head.weight" && self != Self::Fp8).then_some(Self::Int8),
        }
    }

    /// The bytes of one block's codes.
    pub const fn block_bytes(self) -> usize {
        match self {
            Self::Int8 | Self::Fp8 => BLOCK,
            Self::Nf4 => BLOCK / 2,
        }
    }

    /// The bytes of a matrix's codes and scales.
    pub fn bytes(self, rows: usize, columns: usize) -> usize {
        rows * columns.div_ceil(BLOCK) * (self.block_bytes() + size_of::<f16>())
    }

    /// Quantises a matrix, or some of its rows. A block that is not finite gets a scale of NaN.
    pub fn encode(self, matrix: &Tensor) -> Result<Quantised> {
        let [rows, columns @ 1..=usize::MAX] = matrix.desc().shape[..] else {
            return Err(invalid!("tensor {} is no matrix", matrix.desc()));
        };
        let blocks = columns.div_ceil(BLOCK);
        let (mut codes, mut scales) = (vec![0; rows * blocks * self.block_bytes()], vec![f16::ZERO; rows * blocks]);
        let encoded = codes.par_chunks_mut(blocks * self.block_bytes()).zip(scales.par_chunks_mut(blocks));
        encoded.enumerate().with_min_len(16).try_for_each(|(row, (codes, scales))| {
            let mut weights = matrix.rows(row..row + 1)?.to_f32();
            weights.resize(blocks * BLOCK, 0.);
            let row_scale = (self == Self::Fp8).then(|| scale_of(&weights));
            let codes = codes.chunks_mut(self.block_bytes());
            for ((weights, codes), scale) in weights.as_chunks::<BLOCK>().0.iter().zip(codes).zip(scales) {
                *scale = row_scale.unwrap_or_else(|| scale_of(weights));
                self.encode_block(weights, *scale, codes);
            }
            Ok(())
        })?;
        Ok(Quantised { quant: self, rows, columns, codes, scales })
    }

    fn encode_block(self, weights: &[f32; BLOCK], scale: f16, codes: &mut [u8]) {
        let inverse = if scale.to_f32().abs() > 0. { scale.to_f32().recip() } else { 0. };
        match self {
            Self::Int8 => {
                // Adding 1.5 · 2²³ leaves the nearest integer in the lowest bits.
                let code = |weight: f32| ((weight * inverse).clamp(-1., 1.) * 127. + 12_582_912.).to_bits() as u8;
                codes.iter_mut().zip(weights).for_each(|(byte, &weight)| *byte = code(weight));
            }
            Self::Nf4 => {
                let (levels, mut nearest) = (weights.map(|weight| weight * inverse), [0u32; BLOCK]);
                for border in NF4_LEVELS.array_windows().map(|[below, above]| (below + above) / 2.) {
                    nearest.iter_mut().zip(&levels).for_each(|(code, &level)| *code += u32::from(level > border));
                }
                codes.iter_mut().zip(nearest.as_chunks().0).for_each(|(byte, [a, b])| *byte = (a | b << 4) as u8);
            }
            Self::Fp8 => {
                for (byte, weight) in codes.iter_mut().zip(weights) {
                    *byte = fp8_code(weight * inverse * FP8_MAX);
                }
            }
        }
    }
}

/// The weight of the largest magnitude, or NaN if one is not finite.
fn scale_of(weights: &[f32]) -> f16 {
    // With the sign moved to the lowest bit, floats order by magnitude as integers do, and NaN comes last.
    let largest = weights.iter().fold(0, |largest, weight| weight.to_bits().rotate_left(1).max(largest));
    let largest = f32::from_bits(largest.rotate_right(1));
    if largest.is_finite() { f16::from_f32(largest.clamp(-65_504., 65_504.)) } else { f16::NAN }
}

/// The nearest E4M3 float, with ties to even. It is always finite.
#[inline]
pub fn fp8_code(value: f32) -> u8 {
    let magnitude = value.abs().min(FP8_MAX);
    let bits = magnitude.to_bits();
    let code = if magnitude < 1. / 64. {
        // Subnormals count in steps of 2⁻⁹, and adding 2²³ leaves the nearest count in the lowest bits.
        (magnitude * 512. + 8_388_608.).to_bits()
    } else {
        // Three bits of the mantissa stay, and the exponent's bias goes from 127 to 7.
        ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20) - (120 << 3)
    };
    code as u8 | (value.to_bits() >> 24) as u8 & 0x80
}

pub fn fp8_value(code: u8) -> f32 {
    // As the upper bits of an f16, whose exponent has one more bit, the code stands for 2⁻⁸ of its value.
    let code = u16::from(code);
    f16::from_bits((code & 0x80) << 8 | (code & 0x7f) << 7).to_f32() * 256.
}

impl fmt::Display for Quant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Int8 => "int8",
            Self::Nf4 => "nf4",
            Self::Fp8 => "fp8",
        })
    }
}

/// A quantised matrix. Both its parts are row-major, and a back end may repack them.
pub struct Quantised {
    pub quant: Quant,
    pub rows: usize,
    pub columns: usize,
    /// `[rows, blocks, block_bytes]`.
    pub codes: Vec<u8>,
    /// `[rows, blocks]`.
    pub scales: Vec<f16>,
}

impl Quantised {
    /// The blocks of each row.
    pub fn blocks(&self) -> usize {
        self.columns.div_ceil(BLOCK)
    }

    #[inline]
    pub fn code(&self, row: usize, column: usize) -> u8 {
        let index = row * self.blocks() * BLOCK + column;
        match self.quant {
            Quant::Int8 | Quant::Fp8 => self.codes[index],
            Quant::Nf4 => self.codes[index / 2] >> (index % 2 * 4) & 15,
        }
    }

    /// The weights that the codes stand for, `[rows, columns]`.
    pub fn to_f32(&self) -> Vec<f32> {
        let weight = |row: usize, column: usize| {
            let level = match self.quant {
                Quant::Int8 => f32::from(self.code(row, column).cast_signed()) / 127.,
                Quant::Nf4 => NF4_LEVELS[usize::from(self.code(row, column))],
                Quant::Fp8 => fp8_value(self.code(row, column)) / FP8_MAX,
            };
            self.scales[row * self.blocks() + column / BLOCK].to_f32() * level
        };
        let mut weights = vec![0.; self.rows * self.columns];
        weights.par_chunks_mut(self.columns).enumerate().with_min_len(16).for_each(|(row, weights)| {
            weights.iter_mut().enumerate().for_each(|(column, slot)| *slot = weight(row, column));
        });
        weights
    }
}

/// A model with the weights that quantising leaves it, in f32: what the reference runs to check a quantised engine.
pub struct Rounded<'a>(pub &'a dyn Weights, pub Option<Quant>);

impl Weights for Rounded<'_> {
    fn shape(&self) -> &Shape {
        self.0.shape()
    }

    fn read(&self, name: &str, rows: Range<usize>) -> Result<Tensor> {
        let tensor = self.0.read(name, rows)?;
        let Some(quant) = self.1.and_then(|quant| quant.of(name)) else { return Ok(tensor) };
        Tensor::from_f32(name, &tensor.desc().shape, quant.encode(&tensor)?.to_f32())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode(quant: Quant, rows: usize, weights: &[f32]) -> Quantised {
        quant.encode(&Tensor::from_f32("m", &[rows, weights.len() / rows], weights.to_vec()).unwrap()).unwrap()
    }

    #[test]
    fn has_the_layout_that_back_ends_read() {
        let weights = [-2., 0.5, 2., 0., 0.25, 0., -0.125, 0.];
        let (int8, nf4) = (encode(Quant::Int8, 2, &weights), encode(Quant::Nf4, 2, &weights));
        assert_eq!(int8.scales, [-2., 0.25].map(f16::from_f32));
        assert_eq!((&int8.codes[..5], int8.codes[64], int8.codes.len()), (&[127, 224, 129, 0, 0][..], 127, 128));
        assert_eq!((&nf4.codes[..3], &nf4.codes[32..34]), (&[0x4f, 0x70, 0x77][..], &[0x7f, 0x72][..]));
        assert_eq!(nf4.codes.len() + 2 * nf4.scales.len(), Quant::Nf4.bytes(2, 4));
    }

    #[test]
    fn each_weight_gets_its_nearest_level() {
        let weights: Vec<f32> = (0..3 * 200).map(|index| (index as f32).sin() * (index / 50) as f32).collect();
        let int8_levels: Vec<f32> = (-127..=127).map(|code| code as f32 / 127.).collect();
        let fp8_levels: Vec<f32> = (0..=255).map(|code| fp8_value(code) / FP8_MAX).filter(|l| l.abs() <= 1.).collect();
        for (quant, levels) in [(Quant::Int8, &int8_levels[..]), (Quant::Nf4, &NF4_LEVELS), (Quant::Fp8, &fp8_levels)] {
            let encoded = encode(quant, 3, &weights);
            for (index, (weight, rounded)) in weights.iter().zip(encoded.to_f32()).enumerate() {
                let scale = encoded.scales[index / 200 * 4 + index % 200 / BLOCK].to_f32();
                let best = levels.iter().map(|level| (scale * level - weight).abs()).fold(f32::MAX, f32::min);
                assert!((rounded - weight).abs() <= best + 1e-5, "{quant} {index}");
            }
        }
    }

    #[test]
    fn fp8_is_e4m3_with_one_scale_for_a_row() {
        let known = [(0., 0), (1. / 512., 1), (1. / 64., 8), (1., 0x38), (-1.125, 0xb9), (448., 0x7e)];
        for (value, code) in known {
            assert_eq!((fp8_code(value), fp8_value(code)), (code, value));
        }
        assert_eq!([1.0625, 1.1875, 1e9].map(fp8_code), [0x38, 0x3a, 0x7e]);

        let weights: Vec<f32> = (0..2 * 128).map(|index| index as f32).collect();
        assert_eq!(encode(Quant::Fp8, 2, &weights).scales, [127., 127., 255., 255.].map(f16::from_f32));
        assert_eq!(Quant::Fp8.of("head.weight"), None);
    }

    #[test]
    fn zeros_stay_zero_and_damage_stays_visible() {
        for quant in [Quant::Int8, Quant::Nf4, Quant::Fp8] {
            let rounded = encode(quant, 4, &[0., 0., 1e-30, 0., 1., f32::NAN, f32::INFINITY, 1.]).to_f32();
            assert!(rounded[..4] == [0.; 4] && rounded[4..].iter().all(|weight| weight.is_nan()), "{rounded:?}");
        }
    }
}
