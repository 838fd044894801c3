//! Intel's AMX, which multiplies 16 tokens by 16 outputs over a tile's 64 inputs in one instruction. The tokens that
//! are left over go to AVX-512 VNNI. Rust has no stable intrinsics for AMX, and its compiler leaves the registers alone.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::MaybeUninit;
use std::sync::LazyLock;

use super::super::matrix::{Aligned, Line, TILE};
use super::block::Split;
use super::dots::Level;
use super::x86::{AVX512_VNNI, multiply_avx512_vnni};
use super::{Block, Panel, QUADS, Tile};

/// The rows of a register, and the sums in each.
const SIDE: usize = 16;

pub(super) const AMX: Level = Level { name: "AMX", is_present: || *IS_PRESENT, split: Split::Bytes, multiply };

static IS_PRESENT: LazyLock<bool> = LazyLock::new(|| {
    const TILES_AND_INT8: u32 = 0b11 << 24;
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    if !(AVX512_VNNI.is_present)() || __cpuid_count(7, 0).edx & TILES_AND_INT8 != TILES_AND_INT8 {
        return false;
    }
    // SAFETY: this only asks Linux to let the process use the registers.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
});

/// What `ldtilecfg` reads: all eight registers have 16 rows of 64 bytes.
static SHAPES: Aligned<[u8; 64]> = {
    let mut bytes = [0; 64];
    bytes[0] = 1;
    let mut register = 0;
    while register < 8 {
        bytes[16 + 2 * register] = 64;
        bytes[48 + register] = SIDE as u8;
        register += 1;
    }
    Aligned(bytes)
};

/// For the high bytes and then the low bytes, `[token, output]`.
type Totals = [[__m512i; SIDE]; 2];

unsafe fn multiply(panel: Panel<'_>) {
    if panel.sums.len() < SIDE {
        return multiply_avx512_vnni(panel, None);
    }
    asm!("ldtilecfg [{}]", in(reg) &SHAPES, options(readonly, nostack, preserves_flags));
    multiply_avx512_vnni(panel, Some(multiply_tile));
    asm!("tilerelease", options(nomem, nostack, preserves_flags));
}

/// Multiplies 16 outputs' codes by the inputs in registers 0 and 1, with three more registers, and stores the totals.
macro_rules! multiply_codes {
    ($tile:expr, $first:expr, $totals:expr, $codes:literal, $high:literal, $low:literal) => {
        asm!(
            concat!("tileloadd ", $codes, ", [{codes} + {stride}]"),
            concat!("tilezero ", $high),
            concat!("tilezero ", $low),
            concat!("tdpbssd ", $high, ", tmm0, ", $codes),
            concat!("tdpbssd ", $low, ", tmm1, ", $codes),
            concat!("tilestored [{totals} + {row}], ", $high),
            concat!("tilestored [{totals} + {row} + 1024], ", $low),
            codes = in(reg) $tile.codes(0, $first),
            stride = in(reg) $tile.stride,
            totals = in(reg) $totals,
            row = in(reg) 64usize,
            options(nostack, preserves_flags),
        )
    };
}

#[target_feature(enable = "avx512f")]
unsafe fn multiply_tile(tile: &Tile, blocks: &[Block], sums: &mut [Aligned<Line>]) -> usize {
    let (blocks, _) = blocks.as_chunks::<SIDE>();
    let (sums, _) = sums.as_chunks_mut::<SIDE>();
    let mut memory = MaybeUninit::<[Totals; TILE / SIDE]>::uninit();
    let totals = memory.as_mut_ptr().cast::<Totals>();

    for (index, (group, sums)) in blocks.iter().zip(sums).enumerate() {
        // The groups of tokens take turns to ask for the codes that come next.
        for quad in (index..QUADS).step_by(blocks.len()) {
            for first in (0..TILE).step_by(SIDE) {
                _mm_prefetch(tile.codes(quad, first).wrapping_add(tile.ahead).cast(), _MM_HINT_T2);
            }
        }
        asm!(
            "tileloadd tmm0, [{words} + {stride}]",
            "tileloadd tmm1, [{words} + {stride} + 64]",
            words = in(reg) group.as_ptr(),
            stride = in(reg) size_of::<Block>(),
            options(readonly, nostack, preserves_flags),
        );
        // The matrix unit stays ahead of the vector units, which scale what it has stored.
        multiply_codes!(tile, 0, totals, "tmm2", "tmm3", "tmm4");
        multiply_codes!(tile, SIDE, totals.add(1), "tmm5", "tmm6", "tmm7");
        add(tile, 0, &*totals, group, sums);
        multiply_codes!(tile, 2 * SIDE, totals.add(2), "tmm2", "tmm3", "tmm4");
        add(tile, SIDE, &*totals.add(1), group, sums);
        multiply_codes!(tile, 3 * SIDE, totals.add(3), "tmm5", "tmm6", "tmm7");
        add(tile, 2 * SIDE, &*totals.add(2), group, sums);
        add(tile, 3 * SIDE, &*totals.add(3), group, sums);
    }
    SIDE * blocks.len()
}

#[inline(always)]
unsafe fn add(tile: &Tile, first: usize, totals: &Totals, blocks: &[Block; SIDE], sums: &mut [Aligned<Line>; SIDE]) {
    for token in 0..SIDE {
        let whole = _mm512_add_epi32(_mm512_slli_epi32(totals[0][token], 8), totals[1][token]);
        tile.add(_mm512_cvtepi32_ps(whole), &blocks[token], first, &mut sums[token]);
    }
}
