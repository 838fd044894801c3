//! What a worker needs of a device, whichever back end drives it.

use std::fmt::Display;
use std::sync::Arc;

use super::{Capacity, Costs, Engine, Plan};
use crate::error::invalid;
use crate::{DType, Result, Shape, Weights};

/// Something to compute on, which shows as its name. Any number of engines may share it.
pub trait Processor: Display + Send + Sync {
    /// As `--backend` spells it.
    fn backend(&self) -> &'static str;

    /// Whether it can run [`crate::Quant::Fp8`].
    fn has_fp8(&self) -> bool {
        false
    }

    /// The free bytes of its own memory, unless it uses the host's.
    fn free_memory(&self) -> Result<Option<u64>>;

    /// All that is in use of a card's memory, by any process.
    fn used_memory(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// The largest step that is worth running, with one slot.
    fn max_step(&self) -> Capacity;

    /// The same for one model, whose buffers may be too large for that.
    fn max_step_for(&self, _shape: &Shape) -> Capacity {
        self.max_step()
    }

    /// How it stores WKV state unless told otherwise. On a GPU, that is most of the traffic of a large batch.
    fn state_dtype(&self) -> DType;

    /// How it would spend bytes on a model whose matrices are `stored`. Fails if the model cannot run here.
    fn costs(&self, shape: &Shape, stored: DType, state: DType) -> Result<Costs>;

    /// The engine belongs to the calling thread.
    fn load(self: Arc<Self>, plan: Plan, state: DType, weights: &dyn Weights) -> Result<Box<dyn Engine>>;
}

/// The dimensions that a GPU back end's kernels are written for. They take every other size in multiples of 8.
pub struct ShapeLimits {
    /// The subject of a refusal, such as "the CUDA kernels".
    pub kernels: &'static str,
    pub head_sizes: &'static [usize],
    pub width_multiple: usize,
    pub max_width: usize,
}

impl ShapeLimits {
    /// Names the first dimension that does not fit.
    pub fn check(&self, shape: &Shape) -> Result<()> {
        let &Self { kernels, head_sizes, width_multiple, max_width } = self;
        let refuse = |need: String, found: usize| {
            let family = shape.version.family();
            Err(invalid!("{kernels} need {need}, and this {family} has {found}; use --backend cpu"))
        };
        if !head_sizes.contains(&shape.head_size) {
            let sizes: Vec<_> = head_sizes.iter().map(usize::to_string).collect();
            return refuse(format!("a head size of {}", sizes.join(" or ")), shape.head_size);
        }
        if shape.width > max_width || !shape.width.is_multiple_of(width_multiple) {
            return refuse(format!("a width that is a multiple of {width_multiple}, up to {max_width}"), shape.width);
        }
        if !shape.hidden.is_multiple_of(8) {
            return refuse("a hidden width that is a multiple of 8".into(), shape.hidden);
        }
        match shape.named_ranks().into_iter().find(|(_, rank)| !rank.is_multiple_of(8)) {
            Some((name, rank)) => refuse(format!("a rank {name} that is a multiple of 8"), rank),
            None => Ok(()),
        }
    }
}
