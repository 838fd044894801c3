//! AVX-512 and AVX2, each with and without VNNI.
//!
//! VNNI multiplies unsigned bytes by signed ones. So each code gets 128 added as it is loaded, and
//! [`Dot::carry`] takes 128 times the inputs' total off again.

use std::arch::x86_64::*;

use super::super::simd::{has_avx2, has_avx512};
use super::block::Split;
use super::dots::{Dot, Level};
use super::{MatrixUnit, Panel};

pub(super) const AVX512_VNNI: Level = Level {
    name: "AVX-512 VNNI",
    is_present: || has_avx512() && is_x86_feature_detected!("avx512vnni"),
    split: Split::Bytes,
    // SAFETY: the level is present.
    multiply: |panel| unsafe { multiply_avx512_vnni(panel, None) },
};

pub(super) const AVX512: Level =
    Level { name: "AVX-512", is_present: has_avx512, split: Split::Pairs, multiply: multiply_avx512 };

pub(super) const AVX_VNNI: Level = Level {
    name: "AVX-VNNI",
    is_present: || has_avx2() && is_x86_feature_detected!("avxvnni"),
    split: Split::Bytes,
    multiply: multiply_avx_vnni,
};

pub(super) const AVX2: Level =
    Level { name: "AVX2", is_present: has_avx2, split: Split::Pairs, multiply: multiply_avx2 };

#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
pub(super) unsafe fn multiply_avx512_vnni(panel: Panel<'_>, matrix_unit: Option<MatrixUnit>) {
    panel.multiply::<Avx512<true>, 4, 4>(matrix_unit);
}

#[target_feature(enable = "avx512f,avx512bw")]
unsafe fn multiply_avx512(panel: Panel<'_>) {
    panel.multiply::<Avx512<false>, 4, 4>(None);
}

#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
unsafe fn multiply_avx_vnni(panel: Panel<'_>) {
    panel.multiply::<Avx2<true>, 8, 2>(None);
}

#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn multiply_avx2(panel: Panel<'_>) {
    panel.multiply::<Avx2<false>, 8, 2>(None);
}

struct Avx512<const VNNI: bool>;

impl<const VNNI: bool> Dot for Avx512<VNNI> {
    type Floats = __m512;
    type Codes = __m512i;
    type Sums = __m512i;

    #[inline(always)]
    unsafe fn load(from: *const u8, pass: usize) -> __m512i {
        let codes = _mm512_loadu_si512(from.cast());
        if VNNI {
            _mm512_xor_si512(codes, _mm512_set1_epi8(i8::MIN))
        } else if pass == 0 {
            _mm512_srai_epi16(_mm512_slli_epi16(codes, 8), 8)
        } else {
            _mm512_srai_epi16(codes, 8)
        }
    }

    #[inline(always)]
    unsafe fn zero() -> __m512i {
        _mm512_setzero_si512()
    }

    #[inline(always)]
    unsafe fn add(sums: __m512i, codes: __m512i, word: u32) -> __m512i {
        let inputs = _mm512_set1_epi32(word.cast_signed());
        if VNNI {
            _mm512_dpbusd_epi32(sums, codes, inputs)
        } else {
            _mm512_add_epi32(sums, _mm512_madd_epi16(codes, inputs))
        }
    }

    #[inline(always)]
    unsafe fn to_floats(sums: __m512i) -> __m512 {
        _mm512_cvtepi32_ps(sums)
    }

    #[inline(always)]
    unsafe fn carry(sums: __m512i, total: i32) -> __m512i {
        if VNNI { _mm512_sub_epi32(_mm512_slli_epi32(sums, 8), _mm512_set1_epi32(128 * total)) } else { sums }
    }
}

struct Avx2<const VNNI: bool>;

impl<const VNNI: bool> Dot for Avx2<VNNI> {
    type Floats = __m256;
    type Codes = __m256i;
    type Sums = __m256i;

    #[inline(always)]
    unsafe fn load(from: *const u8, pass: usize) -> __m256i {
        let codes = _mm256_loadu_si256(from.cast());
        if VNNI {
            _mm256_xor_si256(codes, _mm256_set1_epi8(i8::MIN))
        } else if pass == 0 {
            _mm256_srai_epi16(_mm256_slli_epi16(codes, 8), 8)
        } else {
            _mm256_srai_epi16(codes, 8)
        }
    }

    #[inline(always)]
    unsafe fn zero() -> __m256i {
        _mm256_setzero_si256()
    }

    #[inline(always)]
    unsafe fn add(sums: __m256i, codes: __m256i, word: u32) -> __m256i {
        let inputs = _mm256_set1_epi32(word.cast_signed());
        if VNNI {
            _mm256_dpbusd_avx_epi32(sums, codes, inputs)
        } else {
            _mm256_add_epi32(sums, _mm256_madd_epi16(codes, inputs))
        }
    }

    #[inline(always)]
    unsafe fn to_floats(sums: __m256i) -> __m256 {
        _mm256_cvtepi32_ps(sums)
    }

    #[inline(always)]
    unsafe fn carry(sums: __m256i, total: i32) -> __m256i {
        if VNNI { _mm256_sub_epi32(_mm256_slli_epi32(sums, 8), _mm256_set1_epi32(128 * total)) } else { sums }
    }
}
