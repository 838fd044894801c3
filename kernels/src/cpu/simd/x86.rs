//! AVX-512 and AVX2.
#![allow(unsafe_op_in_unsafe_fn)]

use std::arch::x86_64::*;

use super::{Cache, Element, Kernel, Vector};

pub(in crate::cpu) fn has_avx512() -> bool {
    has_avx2() && is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw")
}

pub(in crate::cpu) fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

#[target_feature(enable = "avx512f,avx512bw")]
pub(super) unsafe fn run_avx512<K: Kernel>(kernel: K) -> K::Output {
    kernel.run::<__m512, 4, 4>()
}

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) unsafe fn run_avx2<K: Kernel>(kernel: K) -> K::Output {
    kernel.run::<__m256, 8, 2>()
}

impl Vector for __m512 {
    const LANES: usize = 16;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        _mm512_set1_ps(value)
    }

    #[inline(always)]
    unsafe fn load(element: Element, from: *const u8) -> Self {
        match element {
            Element::F32 => _mm512_loadu_ps(from.cast()),
            Element::F16 => _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())),
            Element::Bf16 => {
                _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())), 16))
            }
            Element::I8 => _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()))),
        }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        _mm512_storeu_ps(to, self);
    }

    #[inline(always)]
    unsafe fn add_product(self, left: Self, right: Self) -> Self {
        _mm512_fmadd_ps(left, right, self)
    }

    #[inline(always)]
    unsafe fn look_up(table: &[i8; 16], halves: &[u8; 32]) -> [u8; 64] {
        __m256::look_up(table, halves)
    }

    #[inline(always)]
    unsafe fn prefetch(address: *const u8, into: Cache) {
        __m256::prefetch(address, into);
    }
}

impl Vector for __m256 {
    const LANES: usize = 8;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        _mm256_set1_ps(value)
    }

    #[inline(always)]
    unsafe fn load(element: Element, from: *const u8) -> Self {
        match element {
            Element::F32 => _mm256_loadu_ps(from.cast()),
            Element::F16 => _mm256_cvtph_ps(_mm_loadu_si128(from.cast())),
            Element::Bf16 => {
                _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())), 16))
            }
            Element::I8 => _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast()))),
        }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        _mm256_storeu_ps(to, self);
    }

    #[inline(always)]
    unsafe fn add_product(self, left: Self, right: Self) -> Self {
        _mm256_fmadd_ps(left, right, self)
    }

    #[inline(always)]
    unsafe fn look_up(table: &[i8; 16], halves: &[u8; 32]) -> [u8; 64] {
        let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
        let (halves, half) = (_mm256_loadu_si256(halves.as_ptr().cast()), _mm256_set1_epi8(15));
        let (low, high) = (_mm256_and_si256(halves, half), _mm256_and_si256(_mm256_srli_epi16(halves, 4), half));
        bytemuck::cast([_mm256_shuffle_epi8(table, low), _mm256_shuffle_epi8(table, high)])
    }

    #[inline(always)]
    unsafe fn prefetch(address: *const u8, into: Cache) {
        match into {
            Cache::First => _mm_prefetch(address.cast(), _MM_HINT_T0),
            Cache::Second => _mm_prefetch(address.cast(), _MM_HINT_T2),
        }
    }
}
