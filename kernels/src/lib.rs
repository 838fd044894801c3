//! Skein's native back ends, CUDA and CPU. Both are always built, and CUDA's libraries are found at run time.
//!
//! This crate is internal to Skein: its items change with the `skein` binary. Programs use `skein-sdk`.

mod cpu;
mod cuda;
mod simulated;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

use skein_model::engine::{Capacity, Costs, Engine, Footprint, Plan, Processor, Stage};
use skein_model::{DType, Quant, Result, Shape, Weights};

use cpu::Cpu;
pub use cuda::CudaKernels;
use cuda::{Cuda, Gpu};
use simulated::Simulated;
pub use simulated::Simulation;

/// This machine's cores and memory.
pub struct Host;

impl Host {
    /// The memory that this process could take, within its container's limit.
    pub fn available_memory() -> Result<u64> {
        cpu::free_memory()
    }
}

/// An NVIDIA card.
pub struct Card(Arc<Gpu>);

impl Card {
    /// Compiles the kernels, unless they are cached.
    pub fn open(index: usize, kernels: CudaKernels) -> Result<Self> {
        Gpu::open(index, kernels).map(|gpu| Self(Arc::new(gpu)))
    }

    pub fn count() -> usize {
        Gpu::count().unwrap_or(0)
    }

    /// What a model would take on any card. This needs none.
    pub fn footprint(shape: Shape, quant: Option<Quant>, state: Option<DType>) -> Result<Footprint> {
        Footprint::new(shape, quant, cuda::MAX_STEP, &cuda::costs(&shape, state.unwrap_or(DType::F16))?)
    }
}

impl Processor for Host {
    fn backend(&self) -> &'static str {
        "cpu"
    }

    fn free_memory(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    fn max_step(&self) -> Capacity {
        cpu::MAX_STEP
    }

    fn state_dtype(&self) -> DType {
        DType::F32
    }

    fn costs(&self, shape: &Shape, stored: DType, state: DType) -> Result<Costs> {
        Ok(cpu::costs(shape, stored, state))
    }

    fn load(self: Arc<Self>, plan: Plan, state: DType, weights: &dyn Weights) -> Result<Box<dyn Engine>> {
        let backend = Cpu::new(&plan, state);
        Ok(Box::new(Stage::load(plan, backend, weights)?))
    }
}

impl Processor for Card {
    fn backend(&self) -> &'static str {
        "cuda"
    }

    fn has_fp8(&self) -> bool {
        self.0.has_fp8()
    }

    fn free_memory(&self) -> Result<Option<u64>> {
        self.0.memory().map(|(free, _)| Some(free))
    }

    fn used_memory(&self) -> Result<Option<u64>> {
        self.0.memory().map(|(free, total)| Some(total - free))
    }

    fn max_step(&self) -> Capacity {
        cuda::MAX_STEP
    }

    fn state_dtype(&self) -> DType {
        DType::F16
    }

    fn costs(&self, shape: &Shape, _: DType, state: DType) -> Result<Costs> {
        cuda::costs(shape, state)
    }

    fn load(self: Arc<Self>, plan: Plan, state: DType, weights: &dyn Weights) -> Result<Box<dyn Engine>> {
        let backend = Cuda::new(self.0.clone(), &plan, state)?;
        Ok(Box::new(Stage::load(plan, backend, weights)?))
    }
}

/// It takes a card's steps, and counts bytes as the CPU does.
impl Processor for Simulation {
    fn backend(&self) -> &'static str {
        "simulated"
    }

    fn has_fp8(&self) -> bool {
        true
    }

    fn free_memory(&self) -> Result<Option<u64>> {
        Ok(Some(1 << 40))
    }

    fn max_step(&self) -> Capacity {
        cuda::MAX_STEP
    }

    fn state_dtype(&self) -> DType {
        Host.state_dtype()
    }

    fn costs(&self, shape: &Shape, stored: DType, state: DType) -> Result<Costs> {
        Host.costs(shape, stored, state)
    }

    fn load(self: Arc<Self>, plan: Plan, _: DType, _: &dyn Weights) -> Result<Box<dyn Engine>> {
        Ok(Box::new(Simulated::load(*self, plan)))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&cpu::name())
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.name)
    }
}

impl fmt::Display for Simulation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a simulated device, {:?} a layer", self.layer)
    }
}
