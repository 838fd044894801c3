//! Skein's WGPU back end, for any GPU that has a Vulkan driver: f16 or quantised matrices, and f32 sums and residual
//! stream.
//!
//! This crate is internal to Skein: its items change with the `skein` binary. Programs use `skein-sdk`.

mod adapters;
mod backend;
mod budget;
mod downloads;
mod features;
mod gpu;
mod ops;
mod pace;
mod recorder;
mod scratch;
mod slots;
mod tables;
#[cfg(test)]
mod tests;
mod tuning;
mod weights;
mod wgsl;

use std::sync::Arc;

use skein_model::engine::{Capacity, Costs, Engine, Footprint, Layout, Plan, Processor, ShapeLimits, Stage};
use skein_model::sampling::Sampler;
use skein_model::{DType, Error, Quant, Result, Shape, Version, Weights};

use backend::Wgpu;
pub use features::Path;
pub use gpu::{Gpu, Options};
use scratch::Scratch;
use slots::Slots;
use tables::Tables;

/// For uploads, pipelines, and the rounding of rows and allocations.
const OVERHEAD_BYTES: usize = 256 << 20;

impl Gpu {
    /// What a model would take on any card that has f16 and large bindings. This needs none.
    pub fn footprint(shape: Shape, quant: Option<Quant>, state: Option<DType>) -> Result<Footprint> {
        Footprint::new(shape, quant, tuning::LARGE_STEP, &costs(&shape, state.unwrap_or(DType::F16), true)?)
    }
}

impl Processor for Gpu {
    fn backend(&self) -> &'static str {
        "wgpu"
    }

    fn free_memory(&self) -> Result<Option<u64>> {
        let unknown = || Error::Failed(format!("cannot tell how much memory is free on {self}; pass --memory"));
        self.is_card().then(|| budget::of(&self.adapter).map(|(free, _)| free).ok_or_else(unknown)).transpose()
    }

    fn used_memory(&self) -> Result<Option<u64>> {
        Ok(budget::of(&self.adapter).filter(|_| self.is_card()).map(|(free, total)| total - free))
    }

    fn max_step(&self) -> Capacity {
        if self.features.binding_limit >= 1 << 30 { tuning::LARGE_STEP } else { tuning::SMALL_STEP }
    }

    /// A step's buffers must fit one binding, which the logits of a large vocabulary can overfill.
    fn max_step_for(&self, shape: &Shape) -> Capacity {
        let is_too_large = |step| {
            let last = shape.layers.saturating_sub(1);
            let plan = Plan::new(*shape, last..last + 1, Capacity { slots: u16::MAX.into(), ..step });
            plan.is_ok_and(|plan| Scratch::bytes(plan.layout(), self.features.f16) > self.features.binding_limit)
        };
        let mut step = self.max_step();
        while step.tokens > 1 && is_too_large(step) {
            step = Capacity { slots: 1, tokens: step.tokens / 2, logit_rows: step.logit_rows / 2 };
        }
        step
    }

    fn state_dtype(&self) -> DType {
        DType::F16
    }

    fn costs(&self, shape: &Shape, _: DType, state: DType) -> Result<Costs> {
        costs(shape, state, self.features.f16)
    }

    fn load(self: Arc<Self>, plan: Plan, state: DType, weights: &dyn Weights) -> Result<Box<dyn Engine>> {
        check_shape(plan.shape())?;
        let backend = Wgpu::new(self, &plan, state)?;
        Ok(Box::new(Stage::load(plan, backend, weights)?))
    }
}

fn costs(shape: &Shape, state: DType, is_f16: bool) -> Result<Costs> {
    fn scratch<const F16: bool>(layout: &Layout) -> usize {
        Scratch::bytes(layout, F16) + Tables::bytes(layout) + OVERHEAD_BYTES
    }
    check_shape(shape)?;
    Ok(Costs {
        matrix_value: 2,
        wkv_value: state.size(),
        wkv_log: 0,
        sampler: Sampler::packed_bytes(shape.vocab),
        scratch: if is_f16 { scratch::<true> } else { scratch::<false> },
    })
}

/// Every published model passes.
fn check_shape(shape: &Shape) -> Result<()> {
    let head_sizes: &[_] = if shape.version == Version::V4 { &[1] } else { &[8, 16, 32, 64, 128] };
    ShapeLimits { kernels: "the WGPU shaders", head_sizes, width_multiple: 8, max_width: 16_384 }.check(shape)
}
