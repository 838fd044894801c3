//! sums[token, output] = Σ input[token, k] · matrix[output, k], for one panel of a matrix that takes f32 inputs: one
//! that is not quantised, or whose inputs are mostly zero.
//!
//! Each weight is read from memory once, and a tile stays in the nearest cache while every token passes over it. A sum
//! takes a tile's inputs in order, is scaled, and is then added to those of the tiles before. Tokens share loads but
//! never arithmetic, so a result does not depend on the batch.
#![allow(unsafe_op_in_unsafe_fn)]

use std::mem::MaybeUninit;

use skein_model::quant::NF4_CODES;
use skein_model::{DType, Quant};

use super::matrix::{Aligned, Format, Line, Packed, STRAND, TILE, load_scales};
use super::simd::{Cache, Element, Kernel, Vector};

/// From this many tokens on, a tile is converted to f32 once, and not by each of them.
const WIDENED_TOKENS: usize = 16;
/// How many tiles ahead the lines of a sparse matmul are asked for.
const SPARSE_AHEAD: usize = 4;

/// One of [`Packed::panels`], with its inputs.
pub(super) struct Panel<'a> {
    pub(super) matrix: &'a Packed,
    pub(super) bytes: &'a [u8],
    pub(super) inputs: Inputs<'a>,
    /// One for each token, which the panel's sums are added to.
    pub(super) sums: &'a mut [Aligned<Line>],
}

/// Each is `[tile, token]`, so that a tile's inputs lie together.
#[derive(Clone, Copy)]
pub(super) enum Inputs<'a> {
    Dense(&'a [Line]),
    Sparse(&'a [SparseLine]),
}

pub(super) struct SparseLine {
    /// A bit for each value that is not zero.
    present: u64,
    values: Line,
}

impl SparseLine {
    #[inline(always)]
    pub(super) fn new(values: &Line) -> Self {
        let present = (0..TILE).fold(0, |present, k| present | u64::from(values[k] != 0.) << k);
        Self { present, values: *values }
    }
}

/// One tile, in a form that vectors load.
#[derive(Clone, Copy)]
struct Tile<'a> {
    /// 64 lines of 64.
    weights: *const u8,
    scales: &'a Line,
    /// The inputs that the matrix has.
    inputs: usize,
    /// The bytes from a weight to one that should be on its way from memory.
    ahead: usize,
}

impl Kernel for Panel<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector, const WIDE: usize, const NARROW: usize>(self) {
        let Self { matrix, bytes, inputs, sums } = self;
        let format = matrix.format;
        let tile_bytes = format.tile_bytes();
        let tokens = sums.len();
        let mut scales = Aligned([1.; TILE]);
        let mut codes = Aligned([[0; TILE]; TILE]);
        let mut widened = MaybeUninit::<Aligned<[Line; TILE]>>::uninit();

        for index in 0..bytes.len() / tile_bytes {
            let mut weights = bytes.as_ptr().add(index * tile_bytes);
            let mut ahead = tile_bytes;
            let mut used = u64::MAX;
            if let Inputs::Sparse(inputs) = inputs {
                used = used_by(inputs, index, tokens);
                let line_bytes = format.line_bytes();
                for k in Bits(used_by(inputs, index + SPARSE_AHEAD, tokens)) {
                    prefetch::<V>(weights, SPARSE_AHEAD * tile_bytes + k * line_bytes, line_bytes, Cache::Second);
                }
                ahead = 0;
            }
            let mut element = match format {
                Format::Plain(DType::F32) => Element::F32,
                Format::Plain(DType::F16) => Element::F16,
                Format::Plain(DType::Bf16) => Element::Bf16,
                Format::Quantised(quant) => {
                    let stored = weights.add(tile_bytes - STRAND);
                    prefetch::<V>(stored, SPARSE_AHEAD * tile_bytes, STRAND, Cache::Second);
                    scales = load_scales::<V>(stored);
                    if quant == Quant::Nf4 {
                        for k in Bits(used) {
                            codes.0[k] = V::look_up(&NF4_CODES, &*weights.add(32 * k).cast());
                        }
                        weights = codes.0.as_ptr().cast();
                    }
                    Element::I8
                }
            };
            if tokens >= WIDENED_TOKENS && element != Element::F32 {
                for at in (0..TILE * TILE).step_by(V::LANES) {
                    let from = weights.add(at * element.size());
                    prefetch::<V>(from, ahead, 1, Cache::First);
                    V::load(element, from).store(widened.as_mut_ptr().cast::<f32>().add(at));
                }
                element = Element::F32;
                weights = widened.as_ptr().cast();
                ahead = 0;
            }

            let tile = Tile { weights, scales: &scales.0, inputs: TILE.min(matrix.columns - index * TILE), ahead };
            // Each arm is compiled for its own type.
            match element {
                Element::F32 => tile.multiply::<V, WIDE, NARROW>(Element::F32, inputs, index, sums),
                Element::F16 => tile.multiply::<V, WIDE, NARROW>(Element::F16, inputs, index, sums),
                Element::Bf16 => tile.multiply::<V, WIDE, NARROW>(Element::Bf16, inputs, index, sums),
                Element::I8 => tile.multiply::<V, WIDE, NARROW>(Element::I8, inputs, index, sums),
            }
        }
    }
}

impl Tile<'_> {
    #[inline(always)]
    unsafe fn multiply<V: Vector, const WIDE: usize, const NARROW: usize>(
        self,
        element: Element,
        inputs: Inputs<'_>,
        index: usize,
        sums: &mut [Aligned<Line>],
    ) {
        let tokens = sums.len();
        match inputs {
            Inputs::Sparse(lines) => {
                for (line, sums) in lines[index * tokens..].iter().zip(sums.chunks_mut(1)) {
                    self.add_sums::<V, WIDE, 1>(element, [&line.values], Bits(line.present), sums);
                }
            }
            Inputs::Dense(_) if element == Element::I8 => unreachable!("dense codes take integer inputs"),
            Inputs::Dense(lines) => {
                let mut done = 0;
                while done < tokens {
                    let lines = &lines[index * tokens + done..];
                    let sums = &mut sums[done..];
                    done += match sums.len() {
                        1 => self.dense::<V, WIDE, 1>(element, lines, sums),
                        2 | 3 => self.dense::<V, NARROW, 2>(element, lines, sums),
                        4 | 5 | 8 => self.dense::<V, NARROW, 4>(element, lines, sums),
                        _ => self.dense::<V, NARROW, 6>(element, lines, sums),
                    };
                }
            }
        }
    }

    /// Multiplies the first `T` tokens, and returns `T`.
    #[inline(always)]
    unsafe fn dense<V: Vector, const N: usize, const T: usize>(
        self,
        element: Element,
        lines: &[Line],
        sums: &mut [Aligned<Line>],
    ) -> usize {
        let lines = &lines[..T];
        self.add_sums::<V, N, T>(element, std::array::from_fn(|t| &lines[t]), 0..self.inputs.min(TILE), sums);
        T
    }

    /// Takes the `used` inputs of `T` tokens, for `N` vectors of outputs at a time.
    #[inline(always)]
    unsafe fn add_sums<V: Vector, const N: usize, const T: usize>(
        self,
        element: Element,
        inputs: [&Line; T],
        used: impl Iterator<Item = usize> + Clone,
        sums: &mut [Aligned<Line>],
    ) {
        for first in (0..TILE).step_by(N * V::LANES) {
            let mut totals = [[V::splat(0.); N]; T];
            for k in used.clone() {
                let line = self.weights.add((k * TILE + first) * element.size());
                if self.ahead > 0 {
                    prefetch::<V>(line, self.ahead, N * V::LANES * element.size(), Cache::First);
                }
                let mut weights = [V::splat(0.); N];
                for (n, weights) in weights.iter_mut().enumerate() {
                    *weights = V::load(element, line.add(n * V::LANES * element.size()));
                }
                for (totals, inputs) in totals.iter_mut().zip(inputs) {
                    let input = V::splat(inputs[k]);
                    for (total, weights) in totals.iter_mut().zip(weights) {
                        *total = total.add_product(weights, input);
                    }
                }
            }
            for (totals, sums) in totals.into_iter().zip(&mut sums[..T]) {
                for (n, total) in totals.into_iter().enumerate() {
                    let output = first + n * V::LANES;
                    let scales = V::load(Element::F32, self.scales.as_ptr().add(output).cast());
                    let sums = sums.0.as_mut_ptr().add(output);
                    V::load(Element::F32, sums.cast()).add_product(total, scales).store(sums);
                }
            }
        }
    }
}

/// The inputs of a tile that any token has. After the last tile comes the next panel's first.
#[inline(always)]
fn used_by(inputs: &[SparseLine], tile: usize, tokens: usize) -> u64 {
    // A prompt uses nearly all of them, and looking would bring its inputs through the cache once more.
    if tokens >= 4 * WIDENED_TOKENS {
        return u64::MAX;
    }
    inputs[tile * tokens % inputs.len()..][..tokens].iter().fold(0, |used, line| used | line.present)
}

/// Codes and scattered lines come faster through the second cache, and a sweep over floats through the first.
#[inline(always)]
unsafe fn prefetch<V: Vector>(from: *const u8, offset: usize, bytes: usize, into: Cache) {
    for line in 0..bytes.div_ceil(64) {
        V::prefetch(from.wrapping_add(offset + 64 * line), into);
    }
}

/// The positions of the bits that are set.
#[derive(Clone)]
struct Bits(u64);

impl Iterator for Bits {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        let position = std::num::NonZero::new(self.0)?.trailing_zeros() as usize;
        self.0 &= self.0 - 1;
        Some(position)
    }
}
