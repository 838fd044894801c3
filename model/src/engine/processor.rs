//! What a worker needs of a device, whichever back end drives it.

use std::fmt::Display;
use std::sync::Arc;

use super::{Capacity, Costs, Engine, Plan};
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

    /// How it stores WKV state unless told otherwise. On a GPU, that is most of the traffic of a large batch.
    fn state_dtype(&self) -> DType;

    /// How it would spend bytes on a model whose matrices are `stored`. Fails if the model cannot run here.
    fn costs(&self, shape: &Shape, stored: DType, state: DType) -> Result<Costs>;

    /// The engine belongs to the calling thread.
    fn load(self: Arc<Self>, plan: Plan, state: DType, weights: &dyn Weights) -> Result<Box<dyn Engine>>;
}
