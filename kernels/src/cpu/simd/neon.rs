//! NEON, as every 64-bit Arm processor has it.
#![allow(unsafe_op_in_unsafe_fn)]

use std::arch::aarch64::*;
use std::arch::asm;

use super::{Cache, Element, Vector};

impl Vector for float32x4_t {
    const LANES: usize = 4;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        vdupq_n_f32(value)
    }

    #[inline(always)]
    unsafe fn load(element: Element, from: *const u8) -> Self {
        match element {
            Element::F32 => vreinterpretq_f32_u8(vld1q_u8(from)),
            Element::F16 => {
                let values;
                asm!("fcvtl {:v}.4s, {:v}.4h", out(vreg) values, in(vreg) vld1_u8(from), options(pure, nomem, nostack));
                values
            }
            Element::Bf16 => vreinterpretq_f32_u32(vshll_n_u16(vreinterpret_u16_u8(vld1_u8(from)), 16)),
            Element::I8 => {
                let bytes = vreinterpret_s8_u32(vdup_n_u32(from.cast::<u32>().read_unaligned()));
                vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))))
            }
        }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        vst1q_f32(to, self);
    }

    #[inline(always)]
    unsafe fn add_product(self, left: Self, right: Self) -> Self {
        vfmaq_f32(self, left, right)
    }

    #[inline(always)]
    unsafe fn look_up(table: &[i8; 16], halves: &[u8; 32]) -> [u8; 64] {
        let (table, uint8x16x2_t(first, second)) = (vld1q_s8(table.as_ptr()), vld1q_u8_x2(halves.as_ptr()));
        let half = vdupq_n_u8(15);
        let indices = [vandq_u8(first, half), vandq_u8(second, half), vshrq_n_u8(first, 4), vshrq_n_u8(second, 4)];
        std::mem::transmute(indices.map(|indices| vqtbl1q_s8(table, indices)))
    }

    #[inline(always)]
    unsafe fn prefetch(address: *const u8, into: Cache) {
        match into {
            Cache::First => asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)),
            Cache::Second => asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)),
        }
    }
}
