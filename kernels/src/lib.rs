//! Skein's native back ends, CUDA and CPU. Both are always built, and CUDA's libraries are found at run time.
//!
//! This crate is internal to Skein: its items change with the `skein` binary. Programs use `skein-sdk`.

mod cpu;
mod cuda;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use skein_model::engine::{Capacity, Engine, Footprint, Plan, Stage};
use skein_model::{DType, Result, Shape, Weights};

use cpu::Cpu;
use cuda::{Cuda, Gpu};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BackendChoice {
    /// CUDA if it works, and otherwise the CPU, with a warning that says why.
    Auto,
    Cuda,
    /// CUDA with only the kernels that every card has, so that one Hopper card can test them too.
    PortableCuda,
    Cpu,
}

/// Something to compute on. Clones share it.
#[derive(Clone)]
pub struct Device {
    gpu: Option<Arc<Gpu>>,
}

impl Device {
    /// `index` chooses among GPUs. Opening one compiles the kernels for it, unless they are cached.
    pub fn open(choice: BackendChoice, index: usize) -> Result<Self> {
        let gpu = match choice {
            BackendChoice::Cpu => None,
            BackendChoice::Cuda => Some(Gpu::open(index, false)?),
            BackendChoice::PortableCuda => Some(Gpu::open(index, true)?),
            // Whoever names a card does not mean the CPU.
            BackendChoice::Auto if index > 0 => Some(Gpu::open(index, false)?),
            BackendChoice::Auto => Gpu::open(index, false)
                .inspect_err(|why| tracing::warn!("running on the CPU, because {why}. `--backend cpu` silences this."))
                .ok(),
        };
        Ok(Self { gpu: gpu.map(Arc::new) })
    }

    pub fn cuda_count() -> usize {
        Gpu::count().unwrap_or(0)
    }

    pub fn backend(&self) -> &'static str {
        if self.gpu.is_some() { "cuda" } else { "cpu" }
    }

    pub fn name(&self) -> String {
        self.gpu.as_ref().map_or_else(cpu::name, |gpu| gpu.name.clone())
    }

    pub fn free_memory(&self) -> Result<u64> {
        self.gpu.as_ref().map_or_else(cpu::free_memory, |gpu| gpu.memory().map(|(free, _)| free))
    }

    /// All that is in use on a GPU, by any process.
    pub fn used_gpu_memory(&self) -> Result<Option<u64>> {
        self.gpu.as_ref().map(|gpu| gpu.memory().map(|(free, total)| total - free)).transpose()
    }

    /// The largest step that is worth running, with one slot.
    pub fn max_step(&self) -> Capacity {
        if self.gpu.is_some() { cuda::MAX_STEP } else { cpu::MAX_STEP }
    }

    /// What a model whose matrices are `stored` would take here. Fails if it cannot run here.
    pub fn footprint(&self, shape: Shape, stored: DType, state: Option<DType>) -> Result<Footprint> {
        let state = self.state_dtype(state);
        let costs = if self.gpu.is_some() { cuda::costs(&shape, state)? } else { cpu::costs(&shape, stored, state) };
        Footprint::new(shape, self.max_step(), &costs)
    }

    /// The engine belongs to the calling thread.
    pub fn load(&self, plan: Plan, state: Option<DType>, weights: &dyn Weights) -> Result<Box<dyn Engine>> {
        let state = self.state_dtype(state);
        Ok(match &self.gpu {
            Some(gpu) => {
                let backend = Cuda::new(gpu.clone(), &plan, state)?;
                Box::new(Stage::load(plan, backend, weights)?)
            }
            None => {
                let backend = Cpu::new(plan.layout(), state);
                Box::new(Stage::load(plan, backend, weights)?)
            }
        })
    }

    /// On a GPU, the state is most of the traffic of a large batch, and f16 halves it.
    fn state_dtype(&self, asked: Option<DType>) -> DType {
        asked.unwrap_or(if self.gpu.is_some() { DType::F16 } else { DType::F32 })
    }
}
