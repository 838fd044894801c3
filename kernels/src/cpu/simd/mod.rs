//! The processor's vectors, chosen at run time. Kernels are written once over [`Vector`].

#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(target_arch = "x86_64")]
pub(super) use x86::{has_avx2, has_avx512};

/// An instruction set that this processor is known to have.
#[derive(Debug, Clone, Copy)]
pub(super) struct Simd(Level);

#[derive(Debug, Clone, Copy)]
enum Level {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

impl Simd {
    pub(super) fn detect() -> Self {
        Self::available().next().unwrap_or(Self(Level::Portable))
    }

    /// The best comes first.
    pub(super) fn available() -> impl Iterator<Item = Self> {
        let levels = [
            #[cfg(target_arch = "x86_64")]
            (Level::Avx512, x86::has_avx512()),
            #[cfg(target_arch = "x86_64")]
            (Level::Avx2, x86::has_avx2()),
            #[cfg(target_arch = "aarch64")]
            (Level::Neon, std::arch::is_aarch64_feature_detected!("neon")),
            (Level::Portable, true),
        ];
        levels.into_iter().filter_map(|(level, present)| present.then_some(Self(level)))
    }

    pub(super) fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => "AVX2",
            #[cfg(target_arch = "aarch64")]
            Level::Neon => "NEON",
            Level::Portable => "portable vectors",
        }
    }

    pub(super) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        // SAFETY: a `Simd` is only made for a level that the processor has.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                Level::Avx512 => x86::run_avx512(kernel),
                #[cfg(target_arch = "x86_64")]
                Level::Avx2 => x86::run_avx2(kernel),
                #[cfg(target_arch = "aarch64")]
                Level::Neon => kernel.run::<std::arch::aarch64::float32x4_t, 16, 4>(),
                Level::Portable => kernel.run::<[f32; 8], 8, 1>(),
            }
        }
    }

    /// Lets the compiler vectorise plain code for this level. The closure, and all that it calls, must be
    /// `#[inline(always)]`.
    pub(super) fn vectorise<T>(self, code: impl FnOnce() -> T) -> T {
        struct Plain<F>(F);
        impl<T, F: FnOnce() -> T> Kernel for Plain<F> {
            type Output = T;

            #[inline(always)]
            unsafe fn run<V: Vector, const WIDE: usize, const NARROW: usize>(self) -> T {
                self.0()
            }
        }
        self.run(Plain(code))
    }
}

/// Asks for the cache lines of some values.
#[inline(always)]
pub(super) fn prefetch(values: &[f32]) {
    for line in values.chunks(16) {
        #[cfg(target_arch = "x86_64")]
        type Native = std::arch::x86_64::__m256;
        #[cfg(target_arch = "aarch64")]
        type Native = std::arch::aarch64::float32x4_t;
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        type Native = [f32; 8];
        // SAFETY: every processor of the architecture has this instruction.
        unsafe { Native::prefetch(line.as_ptr().cast(), Cache::Second) };
    }
}

/// Code that is compiled for every level. `run`, and all that it calls, must be `#[inline(always)]`.
pub(super) trait Kernel {
    type Output;

    /// `WIDE` vectors hold 64 values. `NARROW` vectors for each of six tokens fit the registers.
    ///
    /// # Safety
    /// The processor must have `V`'s instructions.
    unsafe fn run<V: Vector, const WIDE: usize, const NARROW: usize>(self) -> Self::Output;
}

/// How the values behind a pointer are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Element {
    F32,
    F16,
    Bf16,
    I8,
}

impl Element {
    #[inline(always)]
    pub(super) fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::I8 => 1,
        }
    }
}

/// A vector of f32. Each method needs its instruction set, and a pointer needs `LANES` values, at any alignment.
pub(super) trait Vector: Copy {
    const LANES: usize;

    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(element: Element, from: *const u8) -> Self;
    unsafe fn store(self, to: *mut f32);
    unsafe fn add_product(self, left: Self, right: Self) -> Self;

    /// Looks up the low halves of the bytes, and then the high halves.
    unsafe fn look_up(table: &[i8; 16], halves: &[u8; 32]) -> [u8; 64];

    /// Asks for a cache line. Any address will do.
    unsafe fn prefetch(address: *const u8, into: Cache);
}

/// Where a prefetched line goes. On Zen 4, scattered lines come twice as fast into the second cache as into the first.
#[derive(Clone, Copy)]
pub(super) enum Cache {
    First,
    Second,
}
