//! Plain arrays, for any other processor. The compiler vectorises what it can.
#![allow(unsafe_op_in_unsafe_fn)]

use std::array::from_fn;

use half::{bf16, f16};

use super::{Cache, Element, Vector};

impl<const LANES: usize> Vector for [f32; LANES] {
    const LANES: usize = LANES;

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
    unsafe fn look_up(table: &[i8; 16], halves: &[u8; 32]) -> [u8; 64] {
        from_fn(|at| table[usize::from(halves[at % 32] >> (at / 32 * 4) & 15)].cast_unsigned())
    }

    #[inline(always)]
    unsafe fn prefetch(_: *const u8, _: Cache) {}
}
