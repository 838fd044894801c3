//! NEON, with and without its dot products of bytes.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::Panel;
use super::block::Split;
use super::dots::{Dot, Level};

pub(super) const DOT_PRODUCT: Level = Level {
    name: "NEON dot products",
    is_present: || is_aarch64_feature_detected!("dotprod"),
    split: Split::Bytes,
    multiply: multiply_bytes,
};

pub(super) const NEON: Level = Level {
    name: "NEON",
    is_present: || is_aarch64_feature_detected!("neon"),
    split: Split::Pairs,
    multiply: multiply_pairs,
};

#[target_feature(enable = "dotprod")]
unsafe fn multiply_bytes(panel: Panel<'_>) {
    panel.multiply::<Bytes, 16, 4>(None);
}

unsafe fn multiply_pairs(panel: Panel<'_>) {
    panel.multiply::<Pairs, 16, 4>(None);
}

struct Bytes;

impl Dot for Bytes {
    type Floats = float32x4_t;
    type Codes = int8x16_t;
    type Sums = int32x4_t;

    #[inline(always)]
    unsafe fn load(from: *const u8, _: usize) -> int8x16_t {
        vld1q_s8(from.cast())
    }

    #[inline(always)]
    unsafe fn zero() -> int32x4_t {
        vdupq_n_s32(0)
    }

    #[inline(always)]
    unsafe fn add(sums: int32x4_t, codes: int8x16_t, word: u32) -> int32x4_t {
        sdot(sums, codes, vdupq_n_u32(word))
    }

    #[inline(always)]
    unsafe fn to_floats(sums: int32x4_t) -> float32x4_t {
        vcvtq_f32_s32(sums)
    }

    #[inline(always)]
    unsafe fn carry(sums: int32x4_t, _: i32) -> int32x4_t {
        vshlq_n_s32(sums, 8)
    }
}

/// Rust has no stable intrinsic for this.
#[inline]
#[target_feature(enable = "dotprod")]
unsafe fn sdot(mut sums: int32x4_t, codes: int8x16_t, inputs: uint32x4_t) -> int32x4_t {
    asm!(
        "sdot {:v}.4s, {:v}.16b, {:v}.16b",
        inout(vreg) sums,
        in(vreg) codes,
        in(vreg) inputs,
        options(pure, nomem, nostack, preserves_flags),
    );
    sums
}

struct Pairs;

impl Dot for Pairs {
    type Floats = float32x4_t;
    /// The first of each lane's pair, and then the second.
    type Codes = int16x8_t;
    type Sums = int32x4_t;

    #[inline(always)]
    unsafe fn load(from: *const u8, pass: usize) -> int16x8_t {
        let even = vcreate_u8(u64::from_le_bytes([0, 4, 8, 12, 2, 6, 10, 14]));
        vmovl_s8(vqtbl1_s8(vld1q_s8(from.cast()), vadd_u8(even, vdup_n_u8(pass as u8))))
    }

    #[inline(always)]
    unsafe fn zero() -> int32x4_t {
        vdupq_n_s32(0)
    }

    #[inline(always)]
    unsafe fn add(sums: int32x4_t, codes: int16x8_t, word: u32) -> int32x4_t {
        let inputs = vreinterpret_s16_u32(vdup_n_u32(word));
        vmlal_high_lane_s16(vmlal_lane_s16(sums, vget_low_s16(codes), inputs, 0), codes, inputs, 1)
    }

    #[inline(always)]
    unsafe fn to_floats(sums: int32x4_t) -> float32x4_t {
        vcvtq_f32_s32(sums)
    }
}
