//! Plain arrays, for any other processor. The compiler vectorises what it can.
#![allow(unsafe_op_in_unsafe_fn)]

use std::array::from_fn;

use half::{bf16, f16};

use super::{Cache, Element, Vector};

impl<const LANES: usize> Vector for [f32; LANES] {
    const LANES: usize = LANES;
    type Pairs = [[i8; 2]; LANES];
    type Sums = [i32; LANES];

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        [value; LANES]
    }

    #[inline(always)]
    unsafe fn load(element: Element, from: *const u8) -> Self {
        match element {
            Element::F32 => from.cast::<Self>().read_unaligned(),
            Element::F16 => from.cast::<[f16; LANES]>().read_unaligned().map(f16::to_f32),
            Element::Bf16 => from.cast::<[bf16; LANES]>().read_unaligned().map(bf16::to_f32),
            Element::I8 => from.cast::<[i8; LANES]>().read().map(f32::from),
        }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        to.cast::<Self>().write(self);
    }

    #[inline(always)]
    unsafe fn add_product(self, left: Self, right: Self) -> Self {
        from_fn(|lane| self[lane] + left[lane] * right[lane])
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        self.iter().sum()
    }

    #[inline(always)]
    unsafe fn load_pairs(from: *const u8) -> Self::Pairs {
        from.cast::<Self::Pairs>().read()
    }

    #[inline(always)]
    unsafe fn no_sums() -> Self::Sums {
        [0; LANES]
    }

    #[inline(always)]
    unsafe fn add_pairs(sums: Self::Sums, pairs: Self::Pairs, input: [i16; 2]) -> Self::Sums {
        let product = |lane: usize, half: usize| i32::from(pairs[lane][half]) * i32::from(input[half]);
        from_fn(|lane| sums[lane] + product(lane, 0) + product(lane, 1))
    }

    #[inline(always)]
    unsafe fn from_sums(sums: Self::Sums) -> Self {
        sums.map(|sum| sum as f32)
    }

    #[inline(always)]
    unsafe fn look_up(table: &[i8; 16], halves: &[u8; 32]) -> [u8; 64] {
        from_fn(|at| table[usize::from(halves[at % 32] >> (at / 32 * 4) & 15)].cast_unsigned())
    }

    #[inline(always)]
    unsafe fn prefetch(_: *const u8, _: Cache) {}
}
