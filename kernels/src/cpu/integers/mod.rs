//! sums[token, output] = Σ input[token, k] · matrix[output, k], for one panel of a dense quantised matrix.
//!
//! Inputs are rounded to 16-bit integers, with a scale for each 64 of them. A tile's sum is then an exact integer below
//! 2²⁸, whichever instructions make it. It is scaled, and added to those of the tiles before. So a result depends
//! neither on the batch nor on the [`Dots`].
#![allow(unsafe_op_in_unsafe_fn)]

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod amx;
mod block;
mod dots;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use skein_model::Quant;
use skein_model::quant::NF4_CODES;

pub(super) use block::Block;
use dots::Dot;
pub(super) use dots::Dots;

use super::matrix::{Aligned, Format, Line, Packed, STRAND, TILE, braided, load_scales};
use super::simd::{Cache, Element, Vector};

/// A tile's inputs go in fours, since one lane of a dot product takes four bytes.
const QUADS: usize = TILE / 4;

/// One of [`Packed::panels`], with its inputs.
pub(super) struct Panel<'a> {
    pub(super) matrix: &'a Packed,
    pub(super) bytes: &'a [u8],
    /// `[tile, token]`.
    pub(super) inputs: &'a [Block],
    /// One for each token, which the panel's sums are added to.
    pub(super) sums: &'a mut [Aligned<Line>],
}

/// A tile's int8 codes, which lie `[quad, output, 4]`.
struct Tile {
    /// The first quad's codes for the first 32 outputs, and for the others.
    halves: [*const u8; 2],
    /// The bytes from one quad to the next.
    stride: usize,
    /// The quads that the matrix has.
    quads: usize,
    scales: Aligned<Line>,
    /// The bytes from a code to one that should be on its way from memory.
    ahead: usize,
}

/// Multiplies a tile by as many of the first tokens as suit a matrix unit, and returns their number.
type MatrixUnit = unsafe fn(&Tile, &[Block], &mut [Aligned<Line>]) -> usize;

impl Panel<'_> {
    /// `WIDE` vectors hold 64 sums. `NARROW` vectors for each of six tokens fit the registers.
    #[inline(always)]
    unsafe fn multiply<D: Dot, const WIDE: usize, const NARROW: usize>(self, matrix_unit: Option<MatrixUnit>) {
        let tokens = self.sums.len();
        let mut expanded = Aligned([[0; TILE]; TILE]);
        for (index, blocks) in self.inputs.chunks(tokens).enumerate() {
            let tile = self.tile::<D::Floats>(index, &mut expanded.0);
            let mut done = match matrix_unit {
                Some(multiply) => multiply(&tile, blocks, self.sums),
                None => 0,
            };
            while done < tokens {
                let blocks = &blocks[done..];
                let sums = &mut self.sums[done..];
                done += match blocks.len() {
                    1 => tile.multiply::<D, WIDE, 1>(blocks, sums),
                    2 | 3 => tile.multiply::<D, NARROW, 2>(blocks, sums),
                    4 | 5 | 8 => tile.multiply::<D, NARROW, 4>(blocks, sums),
                    _ => tile.multiply::<D, NARROW, 6>(blocks, sums),
                };
            }
        }
    }

    /// Finds a tile. One of nf4 is first turned into int8, in `expanded`.
    #[inline(always)]
    unsafe fn tile<V: Vector>(&self, index: usize, expanded: &mut [[u8; TILE]; TILE]) -> Tile {
        let format = self.matrix.format;
        let tile_bytes = format.tile_bytes();
        let start = index * tile_bytes;
        let quads = TILE.min(self.matrix.columns - index * TILE).div_ceil(4);

        if format == Format::Quantised(Quant::Nf4) {
            let stored = self.bytes.as_ptr().add(start);
            for offset in (0..tile_bytes).step_by(64) {
                V::prefetch(stored.wrapping_add(2 * tile_bytes + offset), Cache::Second);
            }
            for (line, codes) in expanded.iter_mut().enumerate() {
                *codes = V::look_up(&NF4_CODES, &*stored.add(32 * line).cast());
            }
            let codes = expanded.as_ptr().cast::<u8>();
            let scales = load_scales::<V>(stored.add(tile_bytes - STRAND));
            return Tile { halves: [codes, codes.add(STRAND)], stride: 2 * STRAND, quads, scales, ahead: 0 };
        }

        let strand = |offset: usize| self.bytes.as_ptr().add(braided(self.bytes.len(), start + offset));
        // Each half of a braid goes on in that half of the next panel.
        let is_ending = start + 2 * tile_bytes >= self.bytes.len();
        let ahead = if is_ending { tile_bytes + self.bytes.len() / 2 } else { tile_bytes };
        let scales = strand(tile_bytes - STRAND);
        for offset in [0, 64] {
            V::prefetch(scales.wrapping_add(ahead + offset), Cache::Second);
        }
        Tile { halves: [strand(0), strand(STRAND)], stride: STRAND, quads, scales: load_scales::<V>(scales), ahead }
    }
}

impl Tile {
    /// Multiplies the first `T` tokens, `N` vectors of outputs at a time. Returns `T`.
    #[inline(always)]
    unsafe fn multiply<D: Dot, const N: usize, const T: usize>(
        &self,
        blocks: &[Block],
        sums: &mut [Aligned<Line>],
    ) -> usize {
        let blocks = &blocks[..T];
        let sums = &mut sums[..T];
        for first in (0..TILE).step_by(N * D::Floats::LANES) {
            let mut totals = [[D::zero(); N]; T];
            self.pass::<D, N, T>(0, first, blocks, &mut totals);
            for (totals, block) in totals.iter_mut().zip(blocks) {
                for total in totals {
                    *total = D::carry(*total, block.total);
                }
            }
            self.pass::<D, N, T>(1, first, blocks, &mut totals);

            for ((totals, block), sums) in totals.into_iter().zip(blocks).zip(&mut *sums) {
                for (n, total) in totals.into_iter().enumerate() {
                    self.add(D::to_floats(total), block, first + n * D::Floats::LANES, sums);
                }
            }
        }
        T
    }

    /// Goes once over the codes of the outputs from `first` on, with one half of each token's words.
    #[inline(always)]
    unsafe fn pass<D: Dot, const N: usize, const T: usize>(
        &self,
        pass: usize,
        first: usize,
        blocks: &[Block],
        totals: &mut [[D::Sums; N]; T],
    ) {
        // A bound that the compiler cannot know keeps it from unrolling, which would spill the sums.
        for quad in 0..self.quads.min(QUADS) {
            let mut codes = [D::load(self.codes(quad, first), pass); N];
            for (n, codes) in codes.iter_mut().enumerate() {
                let output = first + n * D::Floats::LANES;
                *codes = D::load(self.codes(quad, output), pass);
                // Each pass asks for every other cache line, so that memory is busy all the time.
                if output % 32 == 16 * pass {
                    D::Floats::prefetch(self.codes(quad, output).wrapping_add(self.ahead), Cache::Second);
                }
            }
            for (totals, block) in totals.iter_mut().zip(blocks) {
                for (total, codes) in totals.iter_mut().zip(codes) {
                    *total = D::add(*total, codes, block.words[pass][quad]);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn codes(&self, quad: usize, output: usize) -> *const u8 {
        self.halves[output / 32 % 2].add(quad * self.stride + output % 32 * 4)
    }

    /// Scales the integer sums of the outputs from `first` on, and adds them to a token's sums.
    #[inline(always)]
    unsafe fn add<V: Vector>(&self, totals: V, block: &Block, first: usize, sums: &mut Aligned<Line>) {
        let totals = V::splat(0.).add_product(totals, V::splat(block.scale));
        let scales = V::load(Element::F32, self.scales.0.as_ptr().add(first).cast());
        let sums = sums.0.as_mut_ptr().add(first);
        V::load(Element::F32, sums.cast()).add_product(totals, scales).store(sums);
    }
}
