//! What a card can do. Kernels are compiled and chosen by this, never by a card's name.

use std::fmt;

use skein_model::{Error, Result};

/// What a kernel with dynamic shared memory may also have of the static kind.
const STATIC_SHARED_BYTES: usize = 1024;

/// The class of card whose instructions and shared memory the kernels keep to. So one card can test them all.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum CudaKernels {
    /// All that the card has.
    #[default]
    Auto,
    /// Turing, the oldest that Skein runs on.
    Sm75,
    /// Ampere, as in an A100.
    Sm80,
    /// Blackwell, as in the RTX 50 series.
    Sm120,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Abilities {
    /// The compute capability whose instructions may be used: 75 for 7.5.
    pub(super) sm: usize,
    pub(super) multiprocessors: usize,
    /// The most dynamic shared memory that a block can have.
    pub(super) shared_bytes: usize,
    /// The percentage of a multiprocessor's shared memory that kernels with dynamic shared memory ask for. Without it, a
    /// card that stands in for an RTX 50 would put blocks together for which that has no room.
    pub(super) carveout: Option<usize>,
}

impl Abilities {
    /// Those of a card with this compute capability and this much shared memory for a block, within a class.
    pub(super) fn new(sm: usize, multiprocessors: usize, shared_bytes: usize, class: CudaKernels) -> Result<Self> {
        // The kernels for Blackwell use nothing that Hopper lacks.
        let (class_sm, least_sm, class_bytes) = match class {
            CudaKernels::Auto => (sm, 75, shared_bytes),
            CudaKernels::Sm75 => (75, 75, 64 << 10),
            CudaKernels::Sm80 => (80, 80, 163 << 10),
            CudaKernels::Sm120 => (120, 90, 99 << 10),
        };
        if sm < least_sm {
            let needer = if least_sm == 75 { "Skein".to_owned() } else { format!("--cuda-kernels {class}") };
            let (has, needs) = (sm as f32 / 10., least_sm as f32 / 10.);
            return Err(Error::Invalid(format!(
                "the GPU has compute capability {has:.1}, and {needer} needs {needs:.1}"
            )));
        }
        let allowed_bytes = shared_bytes.min(class_bytes);
        let carveout = (class == CudaKernels::Sm120).then(|| 100 * allowed_bytes / shared_bytes);
        Ok(Self { sm: class_sm, multiprocessors, shared_bytes: allowed_bytes - STATIC_SHARED_BYTES, carveout })
    }

    /// Whether threads can copy into shared memory without waiting.
    pub(super) fn has_async_copies(self) -> bool {
        self.sm >= 80
    }

    pub(super) fn has_fp8(self) -> bool {
        self.sm >= 89
    }

    /// Whether a kernel can start while the one before still runs.
    pub(super) fn overlaps_launches(self) -> bool {
        self.sm >= 90
    }

    /// Whether blocks can run as a team and reach each other's shared memory.
    pub(super) fn has_clusters(self) -> bool {
        self.sm >= 90
    }

    /// Only Hopper has warp-group matmuls. Later cards dropped them.
    pub(super) fn has_wgmma(self) -> bool {
        self.sm == 90
    }
}

impl fmt::Display for CudaKernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Sm75 => "sm75",
            Self::Sm80 => "sm80",
            Self::Sm120 => "sm120",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_takes_away_and_never_adds() {
        let hopper = |class| Abilities::new(90, 132, 227 << 10, class).unwrap();
        let [auto, sm80, sm120] = [CudaKernels::Auto, CudaKernels::Sm80, CudaKernels::Sm120].map(hopper);
        assert!(auto.has_wgmma() && !sm120.has_wgmma() && sm120.has_fp8() && sm120.overlaps_launches());
        assert!(sm80.has_async_copies() && !sm80.has_fp8() && !sm80.has_clusters());
        assert_eq!([auto, sm80, sm120].map(|card| card.shared_bytes >> 10), [226, 162, 98]);

        let ampere = |class| Abilities::new(86, 82, 99 << 10, class);
        assert_eq!(ampere(CudaKernels::Sm80).unwrap().shared_bytes, 98 << 10);
        let error = ampere(CudaKernels::Sm120).unwrap_err().to_string();
        assert!(error.contains("8.6, and --cuda-kernels sm120 needs 9.0"), "{error}");
        let error = Abilities::new(70, 80, 96 << 10, CudaKernels::Auto).unwrap_err().to_string();
        assert!(error.contains("7.0, and Skein needs 7.5"), "{error}");
    }
}
