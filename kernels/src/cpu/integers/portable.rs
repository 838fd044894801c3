//! Plain arrays, for any other processor. The compiler vectorises what it can.

use std::array::from_fn;

use super::Panel;
use super::block::Split;
use super::dots::{Dot, Level};

pub(super) const PORTABLE: Level =
    Level { name: "portable vectors", is_present: || true, split: Split::Pairs, multiply };

unsafe fn multiply(panel: Panel<'_>) {
    panel.multiply::<Pairs, 8, 1>(None);
}

struct Pairs;

impl Dot for Pairs {
    type Floats = [f32; 8];
    type Codes = [[i8; 2]; 8];
    type Sums = [i32; 8];

    #[inline(always)]
    unsafe fn load(from: *const u8, pass: usize) -> Self::Codes {
        let quads = from.cast::<[[i8; 4]; 8]>().read();
        from_fn(|lane| [quads[lane][pass], quads[lane][pass + 2]])
    }

    #[inline(always)]
    unsafe fn zero() -> Self::Sums {
        [0; 8]
    }

    #[inline(always)]
    unsafe fn add(sums: Self::Sums, codes: Self::Codes, word: u32) -> Self::Sums {
        let inputs: [i16; 2] = bytemuck::cast(word);
        let term = |lane: usize, index: usize| i32::from(codes[lane][index]) * i32::from(inputs[index]);
        from_fn(|lane| sums[lane] + term(lane, 0) + term(lane, 1))
    }

    #[inline(always)]
    unsafe fn to_floats(sums: Self::Sums) -> Self::Floats {
        sums.map(|sum| sum as f32)
    }
}

/// AVX-512 VNNI's arithmetic and tile sizes in arrays, so that every machine tests them.
#[cfg(test)]
pub(super) mod twin {
    use super::*;

    pub(in super::super) const VNNI_TWIN: Level =
        Level { name: "VNNI in arrays", is_present: || true, split: Split::Bytes, multiply };

    unsafe fn multiply(panel: Panel<'_>) {
        panel.multiply::<Bytes, 4, 4>(None);
    }

    struct Bytes;

    impl Dot for Bytes {
        type Floats = [f32; 16];
        type Codes = [[u8; 4]; 16];
        type Sums = [i32; 16];

        unsafe fn load(from: *const u8, _: usize) -> Self::Codes {
            from.cast::<Self::Codes>().read().map(|quad| quad.map(|code| code ^ 0x80))
        }

        unsafe fn zero() -> Self::Sums {
            [0; 16]
        }

        #[inline(never)]
        unsafe fn add(sums: Self::Sums, codes: Self::Codes, word: u32) -> Self::Sums {
            let inputs: [i8; 4] = bytemuck::cast(word);
            let dot = |quad: [u8; 4]| (0..4).map(|k| i32::from(quad[k]) * i32::from(inputs[k])).sum();
            from_fn(|lane| sums[lane].wrapping_add(dot(codes[lane])))
        }

        unsafe fn to_floats(sums: Self::Sums) -> Self::Floats {
            sums.map(|sum| sum as f32)
        }

        unsafe fn carry(sums: Self::Sums, total: i32) -> Self::Sums {
            sums.map(|sum| (sum << 8).wrapping_sub(128 * total))
        }
    }
}
