//! The processor's integer dot products, chosen at run time. The kernel is written once over [`Dot`].

use super::super::matrix::Line;
use super::super::simd::Vector;
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
use super::amx;
use super::block::Split;
#[cfg(target_arch = "aarch64")]
use super::neon;
#[cfg(target_arch = "x86_64")]
use super::x86;
use super::{Block, Panel, portable};

/// Instructions for dot products that this processor is known to have.
#[derive(Debug, Clone, Copy)]
pub(in crate::cpu) struct Dots(&'static Level);

#[derive(Debug)]
pub(super) struct Level {
    pub(super) name: &'static str,
    pub(super) is_present: fn() -> bool,
    pub(super) split: Split,
    /// It may be called only if the level is present.
    pub(super) multiply: unsafe fn(Panel<'_>),
}

/// The best comes first.
const LEVELS: &[Level] = &[
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    amx::AMX,
    #[cfg(target_arch = "x86_64")]
    x86::AVX512_VNNI,
    #[cfg(target_arch = "x86_64")]
    x86::AVX512,
    #[cfg(target_arch = "x86_64")]
    x86::AVX_VNNI,
    #[cfg(target_arch = "x86_64")]
    x86::AVX2,
    #[cfg(target_arch = "aarch64")]
    neon::DOT_PRODUCT,
    #[cfg(target_arch = "aarch64")]
    neon::NEON,
    portable::PORTABLE,
    #[cfg(test)]
    portable::twin::VNNI_TWIN,
];

impl Dots {
    pub(in crate::cpu) fn detect() -> Self {
        Self::available().next().unwrap_or(Self(&portable::PORTABLE))
    }

    pub(in crate::cpu) fn available() -> impl Iterator<Item = Self> {
        LEVELS.iter().filter(|level| (level.is_present)()).map(Self)
    }

    pub(in crate::cpu) fn name(self) -> &'static str {
        self.0.name
    }

    /// Makes the inputs that [`Self::multiply`] takes.
    #[inline(always)]
    pub(in crate::cpu) fn round(self, line: &Line) -> Block {
        Block::round(line, self.0.split)
    }

    pub(in crate::cpu) fn multiply(self, panel: Panel<'_>) {
        // SAFETY: a `Dots` is only made for a level that is present.
        unsafe { (self.0.multiply)(panel) }
    }
}

/// Dot products of int8 codes with 16-bit inputs, for one output in each lane. No instruction takes four of each at
/// once, so the kernel goes over the codes twice, with the two words of a [`Split`].
///
/// Each method needs its instruction set, and must be `#[inline(always)]`.
pub(super) trait Dot {
    type Floats: Vector;
    type Codes: Copy;
    /// An i32 in each lane.
    type Sums: Copy;

    /// Loads what pass 0 or 1 needs of four codes for each lane.
    unsafe fn load(from: *const u8, pass: usize) -> Self::Codes;
    unsafe fn zero() -> Self::Sums;
    unsafe fn add(sums: Self::Sums, codes: Self::Codes, word: u32) -> Self::Sums;
    unsafe fn to_floats(sums: Self::Sums) -> Self::Floats;

    /// Turns the first pass's sums into those that the second starts from. `total` is the sum of the inputs.
    #[inline(always)]
    unsafe fn carry(sums: Self::Sums, _total: i32) -> Self::Sums {
        sums
    }
}
