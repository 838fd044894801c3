//! sums[token, output] = Σ input[token, k] · matrix[output, k], for one panel of a matrix.
//!
//! Each weight is read from memory once, and a tile stays in the nearest cache while every token passes over it. A sum
//! takes a tile's inputs in order, is scaled, and is then added to those of the tiles before. Tokens share loads but
//! never arithmetic, so a result does not depend on the batch.
#![allow(unsafe_op_in_unsafe_fn)]

use skein_model::quant::NF4_CODES;
use skein_model::{DType, Quant};

use super::matrix::{Format, Packed, STRAND, TILE, braided};
use super::simd::{Cache, Element, Kernel, Simd, Vector};

/// From this many tokens on, a tile is converted to f32 once, and not by each of them.
const WIDENED_TOKENS: usize = 16;
/// How many tiles ahead the lines of a sparse product are asked for.
const SPARSE_AHEAD: usize = 4;

type Line = [f32; TILE];

/// A product's inputs, in the form that its matrix takes. Each is `[tile, token]`, so that a tile's lie together.
pub(super) enum Inputs {
    Dense(Vec<Line>),
    /// With a bit for each input that is not zero.
    Sparse(Vec<(u64, Line)>),
    /// 16-bit integers and their scale. Rounding moves an input by at most 2⁻¹⁶ of the largest in its tile.
    Integers(Vec<(f32, [[i16; 2]; TILE / 2])>),
}

/// A matrix, with its inputs.
pub(super) struct Operands<'a> {
    matrix: &'a Packed,
    inputs: Inputs,
    tokens: usize,
}

impl<'a> Operands<'a> {
    /// `values` is `[tokens, columns]`.
    pub(super) fn new(simd: Simd, matrix: &'a Packed, values: &[f32]) -> Self {
        let (columns, tokens) = (matrix.columns, values.len() / matrix.columns);
        let mut lines = vec![[0.; TILE]; columns.div_ceil(TILE) * tokens];
        for (token, row) in values.chunks(columns).enumerate() {
            for (tile, values) in row.chunks(TILE).enumerate() {
                lines[tile * tokens + token][..values.len()].copy_from_slice(values);
            }
        }
        let inputs = match matrix.format {
            _ if matrix.is_sparse => Inputs::Sparse(simd.vectorise(
                #[inline(always)]
                || convert(&lines, with_presence),
            )),
            Format::Quantised(_) => Inputs::Integers(simd.vectorise(
                #[inline(always)]
                || convert(&lines, to_integers),
            )),
            Format::Plain(_) => Inputs::Dense(lines),
        };
        Self { matrix, inputs, tokens }
    }

    /// Each token's sums for one of [`Packed::panels`].
    pub(super) fn multiply(&self, simd: Simd, panel: &[u8]) -> Vec<Line> {
        simd.run(Panel(self, panel))
    }
}

#[inline(always)]
fn convert<T>(lines: &[Line], convert: fn(&Line) -> T) -> Vec<T> {
    let mut converted = Vec::with_capacity(lines.len());
    for line in lines {
        converted.push(convert(line));
    }
    converted
}

#[inline(always)]
fn with_presence(line: &Line) -> (u64, Line) {
    ((0..TILE).fold(0, |present, k| present | u64::from(line[k] != 0.) << k), *line)
}

#[inline(always)]
fn to_integers(line: &Line) -> (f32, [[i16; 2]; TILE / 2]) {
    // Magnitudes order as their bits do, and NaN comes last.
    let largest = f32::from_bits(line.iter().fold(0, |largest, x| x.abs().to_bits().max(largest)));
    let (inverse, mut integers) = (32_767. / largest, [0i16; TILE]);
    for (integer, x) in integers.iter_mut().zip(line) {
        // Adding 1.5 · 2²³ leaves the nearest integer in the lowest bits.
        *integer = (x * inverse + 12_582_912.).to_bits() as i16;
    }
    (largest / 32_767., bytemuck::cast(integers))
}

struct Panel<'a>(&'a Operands<'a>, &'a [u8]);

/// One tile, in a form that vectors load.
#[derive(Clone, Copy)]
struct Tile<'a> {
    /// 64 lines of 64.
    weights: *const u8,
    /// For codes in pairs, the bytes from the first strand to the second, and to the third.
    strands: [isize; 2],
    scales: &'a Line,
    /// The inputs that the matrix has.
    inputs: usize,
    /// The bytes from a weight to one that should be on its way from memory.
    ahead: usize,
}

#[repr(align(64))]
struct Aligned<T>(T);

impl Kernel for Panel<'_> {
    type Output = Vec<Line>;

    #[inline(always)]
    unsafe fn run<V: Vector, const WIDE: usize, const NARROW: usize>(self) -> Vec<Line> {
        let Self(&Operands { matrix: &Packed { format, is_braided, columns, .. }, ref inputs, tokens }, panel) = self;
        let tile_bytes = format.tile_bytes();
        let (mut sums, mut scales) = (vec![[0.; TILE]; tokens], [1.; TILE]);
        let mut codes = Aligned([[0; TILE]; TILE]);
        let mut widened = std::mem::MaybeUninit::<Aligned<[Line; TILE]>>::uninit();

        for index in 0..panel.len() / tile_bytes {
            let at = |offset| {
                let offset = index * tile_bytes + offset;
                panel.as_ptr().add(if is_braided { braided(panel.len(), offset) } else { offset })
            };
            let mut weights = at(0);
            let strands = [1, 2].map(|strand| at(strand * STRAND).offset_from(weights));
            // Each half of a braid goes on in that half of the next panel.
            let is_ending = is_braided && (index + 2) * tile_bytes >= panel.len();
            let mut ahead = tile_bytes + if is_ending { panel.len() / 2 } else { 0 };
            let mut used = u64::MAX;
            if let Inputs::Sparse(inputs) = inputs {
                used = used_by(inputs, index, tokens);
                for k in Bits(used_by(inputs, index + SPARSE_AHEAD, tokens)) {
                    prefetch::<V>(
                        weights,
                        SPARSE_AHEAD * ahead + k * format.line_bytes(),
                        format.line_bytes(),
                        Cache::Second,
                    );
                }
                ahead = 0;
            }
            let mut element = match format {
                Format::Plain(DType::F32) => Element::F32,
                Format::Plain(DType::F16) => Element::F16,
                Format::Plain(DType::Bf16) => Element::Bf16,
                Format::Quantised(quant) => {
                    let stored = at(TILE * quant.block_bytes());
                    prefetch::<V>(
                        stored,
                        if is_braided { ahead } else { SPARSE_AHEAD * tile_bytes },
                        STRAND,
                        Cache::Second,
                    );
                    for at in (0..TILE).step_by(V::LANES) {
                        let scale = V::load(Element::F16, stored.add(2 * at));
                        V::splat(0.).add_product(scale, V::splat(1. / 127.)).store(scales.as_mut_ptr().add(at));
                    }
                    if quant == Quant::Nf4 {
                        for k in Bits(used) {
                            prefetch::<V>(weights, 2 * ahead + 32 * k, 32, Cache::Second);
                            codes.0[k] = V::look_up(&NF4_CODES, &*weights.add(32 * k).cast());
                        }
                        (weights, ahead) = (codes.0.as_ptr().cast(), 0);
                    }
                    Element::I8
                }
            };
            if tokens >= WIDENED_TOKENS && element != Element::F32 && !matches!(inputs, Inputs::Integers(_)) {
                for at in (0..TILE * TILE).step_by(V::LANES) {
                    let from = weights.add(at * element.size());
                    prefetch::<V>(from, ahead, 1, Cache::First);
                    V::load(element, from).store(widened.as_mut_ptr().cast::<f32>().add(at));
                }
                (element, weights, ahead) = (Element::F32, widened.as_ptr().cast(), 0);
            }

            let tile = Tile { weights, strands, scales: &scales, inputs: TILE.min(columns - index * TILE), ahead };
            // Each arm is compiled for its own type.
            match element {
                Element::F32 => tile.multiply::<V, WIDE, NARROW>(Element::F32, inputs, index, &mut sums),
                Element::F16 => tile.multiply::<V, WIDE, NARROW>(Element::F16, inputs, index, &mut sums),
                Element::Bf16 => tile.multiply::<V, WIDE, NARROW>(Element::Bf16, inputs, index, &mut sums),
                Element::I8 => tile.multiply::<V, WIDE, NARROW>(Element::I8, inputs, index, &mut sums),
            }
        }
        sums
    }
}

impl Tile<'_> {
    #[inline(always)]
    unsafe fn multiply<V: Vector, const WIDE: usize, const NARROW: usize>(
        self,
        element: Element,
        inputs: &Inputs,
        index: usize,
        sums: &mut [Line],
    ) {
        let (first, mut token) = (index * sums.len(), 0);
        while token < sums.len() {
            let (at, sums) = (first + token, &mut sums[token..]);
            token += match (inputs, sums.len()) {
                (Inputs::Sparse(inputs), _) => {
                    self.floats::<V, WIDE, 1>(element, [&inputs[at].1], Bits(inputs[at].0), sums);
                    1
                }
                (_, 1) => self.group::<V, WIDE, 1>(element, inputs, at, sums),
                (_, 2 | 3) => self.group::<V, NARROW, 2>(element, inputs, at, sums),
                (_, 4 | 5 | 8) => self.group::<V, NARROW, 4>(element, inputs, at, sums),
                _ => self.group::<V, NARROW, 6>(element, inputs, at, sums),
            };
        }
    }

    /// Takes `T` tokens, and says so.
    #[inline(always)]
    unsafe fn group<V: Vector, const N: usize, const T: usize>(
        self,
        element: Element,
        inputs: &Inputs,
        at: usize,
        sums: &mut [Line],
    ) -> usize {
        match (inputs, element) {
            (Inputs::Integers(inputs), Element::I8) => self.integers::<V, N, T>(&inputs[at..][..T], sums),
            (Inputs::Dense(inputs), Element::F32 | Element::F16 | Element::Bf16) => {
                let inputs = &inputs[at..][..T];
                self.floats::<V, N, T>(element, std::array::from_fn(|t| &inputs[t]), 0..self.inputs.min(TILE), sums);
            }
            _ => unreachable!("the inputs were made for this matrix"),
        }
        T
    }

    /// `N` vectors of outputs at a time, for `T` tokens.
    #[inline(always)]
    unsafe fn floats<V: Vector, const N: usize, const T: usize>(
        self,
        element: Element,
        inputs: [&Line; T],
        used: impl Iterator<Item = usize> + Clone,
        sums: &mut [Line],
    ) {
        for first in (0..TILE).step_by(N * V::LANES) {
            let mut totals = [[V::splat(0.); N]; T];
            for k in used.clone() {
                let line = self.weights.add((k * TILE + first) * element.size());
                prefetch::<V>(line, self.ahead, N * V::LANES * element.size(), Cache::First);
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
                    self.add(total, first + n * V::LANES, sums);
                }
            }
        }
    }

    /// The same for codes that lie in pairs. A tile's sum is exact, and below 2²⁸.
    #[inline(always)]
    unsafe fn integers<V: Vector, const N: usize, const T: usize>(
        self,
        inputs: &[(f32, [[i16; 2]; TILE / 2])],
        sums: &mut [Line],
    ) {
        for first in (0..TILE).step_by(N * V::LANES) {
            let mut totals = [[V::no_sums(); N]; T];
            // A bound that the compiler cannot know keeps it from unrolling, which would spill the sums.
            for pair in 0..self.inputs.min(TILE).div_ceil(2) {
                let strand = (pair % 2) as isize * self.strands[0] + (pair / 2) as isize * self.strands[1];
                let line = self.weights.offset(strand).add(2 * first);
                prefetch::<V>(line, self.ahead, 2 * N * V::LANES, Cache::Second);
                let mut weights = [V::load_pairs(line); N];
                for (n, weights) in weights.iter_mut().enumerate() {
                    *weights = V::load_pairs(line.add(2 * n * V::LANES));
                }
                for (totals, (_, inputs)) in totals.iter_mut().zip(inputs) {
                    for (total, weights) in totals.iter_mut().zip(weights) {
                        *total = V::add_pairs(*total, weights, inputs[pair]);
                    }
                }
            }
            for ((totals, sums), &(scale, _)) in totals.into_iter().zip(&mut sums[..T]).zip(inputs) {
                for (n, total) in totals.into_iter().enumerate() {
                    self.add(
                        V::splat(0.).add_product(V::from_sums(total), V::splat(scale)),
                        first + n * V::LANES,
                        sums,
                    );
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn add<V: Vector>(self, total: V, output: usize, sums: &mut Line) {
        let (sums, scales) =
            (sums.as_mut_ptr().add(output), V::load(Element::F32, self.scales.as_ptr().add(output).cast()));
        V::load(Element::F32, sums.cast()).add_product(total, scales).store(sums);
    }
}

/// The inputs of a tile that any token has. After the last tile comes the next panel's first.
#[inline(always)]
fn used_by(inputs: &[(u64, Line)], tile: usize, tokens: usize) -> u64 {
    inputs[tile * tokens % inputs.len()..][..tokens].iter().fold(0, |used, (present, _)| used | present)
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

#[cfg(test)]
mod tests {
    use half::{bf16, f16};
    use skein_model::reference::relative_error;
    use skein_model::sampling::mix;
    use skein_model::{Tensor, TensorDesc};

    use super::super::matrix::Arena;
    use super::*;

    const ROWS: usize = 70;
    const COLUMNS: usize = 151;

    /// Multiples of 1/64, which every type holds exactly. A third are zero.
    fn numbers(count: usize, seed: u32) -> Vec<f32> {
        let number = |bits: u32| if bits.is_multiple_of(3) { 0. } else { (bits >> 24) as f32 / 64. - 2. };
        (0..count as u32).map(|index| number(mix(seed << 20 | index))).collect()
    }

    /// The matrix, packed from two pieces, and the weights that it stands for.
    fn matrix(format: Format, is_sparse: bool) -> (Packed, Vec<f32>) {
        let (weights, dtype) =
            (numbers(ROWS * COLUMNS, 1), if let Format::Plain(dtype) = format { dtype } else { DType::F32 });
        let encode = |&weight: &f32| match dtype {
            DType::F32 => weight.to_le_bytes().to_vec(),
            DType::F16 => f16::from_f32(weight).to_le_bytes().to_vec(),
            DType::Bf16 => bf16::from_f32(weight).to_le_bytes().to_vec(),
        };
        let tensor =
            Tensor::new(TensorDesc::new("m", dtype, &[ROWS, COLUMNS]), weights.iter().flat_map(encode).collect())
                .unwrap();
        let mut packed = Packed::new(&mut Arena::default(), format, is_sparse, ROWS, COLUMNS);
        for rows in [0..9, 9..ROWS] {
            packed.fill(rows.start, &tensor.rows(rows).unwrap()).unwrap();
        }
        (packed, if let Format::Quantised(quant) = format { quant.encode(&tensor).unwrap().to_f32() } else { weights })
    }

    fn for_every_kernel(check: impl Fn(&dyn Fn(&[f32]) -> Vec<f32>, &[f32], String)) {
        let plain = [DType::F32, DType::F16, DType::Bf16].map(Format::Plain);
        for format in plain.into_iter().chain([Quant::Int8, Quant::Nf4].map(Format::Quantised)) {
            for is_sparse in [false, true] {
                let (matrix, weights) = matrix(format, is_sparse);
                // With no level, arrays stand in for AVX-512's vectors, so that every machine checks those tile sizes.
                for simd in Simd::available().map(Some).chain([None]) {
                    let multiply = |inputs: &[f32]| {
                        let operands = Operands::new(simd.unwrap_or_else(Simd::detect), &matrix, inputs);
                        let sums = |panel| match simd {
                            Some(simd) => operands.multiply(simd, panel),
                            // SAFETY: arrays need no instructions.
                            None => unsafe { Panel(&operands, panel).run::<[f32; 16], 4, 4>() },
                        };
                        let panels: Vec<_> = matrix.panels().map(sums).collect();
                        let row =
                            |token| panels.iter().flat_map(move |panel: &Vec<Line>| panel[token] as Line).take(ROWS);
                        (0..operands.tokens).flat_map(row).collect()
                    };
                    check(&multiply, &weights, format!("{format:?}, sparse {is_sparse}, {simd:?}"));
                }
            }
        }
    }

    #[test]
    fn every_level_and_format_is_right_and_ignores_the_batch() {
        let inputs: Vec<f32> = numbers(19 * COLUMNS, 2).iter().map(|x| x.sin()).collect();
        for_every_kernel(|multiply, weights, context| {
            let products =
                |input| weights.chunks(COLUMNS).map(move |row| row.iter().zip(input).map(|(w, x)| w * x).sum());
            let (whole, expected): (_, Vec<f32>) =
                (multiply(&inputs), inputs.chunks(COLUMNS).flat_map(products).collect());
            let limit = if context.contains("Quantised") { 3e-5 } else { 1e-6 };
            assert!(relative_error(&whole, &expected) < limit, "{context}");
            for tokens in [1, 3, 5, 8, 13] {
                assert_eq!(inputs.chunks(tokens * COLUMNS).flat_map(multiply).collect::<Vec<_>>(), whole, "{context}");
            }
        });
    }

    #[test]
    fn an_input_that_is_not_finite_spoils_its_own_token_alone() {
        let mut inputs = numbers(4 * COLUMNS, 3);
        (inputs[7], inputs[COLUMNS + 150]) = (f32::NAN, f32::INFINITY);
        inputs[3 * COLUMNS..].fill(0.);
        for_every_kernel(|multiply, _, context| {
            let sums = multiply(&inputs);
            let (spoilt, sound) = sums.split_at(2 * ROWS);
            assert!(spoilt.iter().all(|sum| !sum.is_finite()) && sound.iter().all(|sum| sum.is_finite()), "{context}");
        });
    }
}
