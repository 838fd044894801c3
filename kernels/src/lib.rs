//! Skein's native back ends, CUDA and CPU. Both are always built, and CUDA's libraries are found at run time.
//!
//! This crate is internal to Skein: its items change with the `skein` binary. Programs use `skein-sdk`.

mod cpu;
mod cuda;
mod simulated;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use skein_model::engine::{Capacity, Engine, Footprint, Plan, Stage};
use skein_model::{DType, Quant, Result, Shape, Weights};

use cpu::Cpu;
use cuda::{Cuda, Gpu};
use simulated::Simulated;
pub use simulated::Simulation;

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
pub struct Device(Kind);

#[derive(Clone)]
enum Kind {
    Cpu,
    Cuda(Arc<Gpu>),
    Simulated(Simulation),
}

impl Device {
    /// `index` chooses among GPUs. Opening one compiles the kernels for it, unless they are cached.
    pub fn open(choice: BackendChoice, index: usize) -> Result<Self> {
        let cuda = |portable| Gpu::open(index, portable).map(|gpu| Kind::Cuda(Arc::new(gpu)));
        Ok(Self(match choice {
            BackendChoice::Cpu => Kind::Cpu,
            BackendChoice::Cuda => cuda(false)?,
            BackendChoice::PortableCuda => cuda(true)?,
            // Whoever names a card does not mean the CPU.
            BackendChoice::Auto if index > 0 => cuda(false)?,
            BackendChoice::Auto => cuda(false).unwrap_or_else(|why| {
                tracing::warn!("running on the CPU, because {why}. `--backend cpu` silences this.");
                Kind::Cpu
            }),
        }))
    }

    pub fn simulated(simulation: Simulation) -> Self {
        Self(Kind::Simulated(simulation))
    }

    pub fn cuda_count() -> usize {
        Gpu::count().unwrap_or(0)
    }

    /// What a model would take on any NVIDIA card. This needs none.
    pub fn cuda_footprint(shape: Shape, quant: Option<Quant>, state: Option<DType>) -> Result<Footprint> {
        Footprint::new(shape, quant, cuda::MAX_STEP, &cuda::costs(&shape, state.unwrap_or(DType::F16))?)
    }

    pub fn backend(&self) -> &'static str {
        match self.0 {
            Kind::Cpu => "cpu",
            Kind::Cuda(_) => "cuda",
            Kind::Simulated(_) => "simulated",
        }
    }

    pub fn name(&self) -> String {
        match &self.0 {
            Kind::Cpu => cpu::name(),
            Kind::Cuda(gpu) => gpu.name.clone(),
            Kind::Simulated(simulation) => format!("a simulated device, {:?} a layer", simulation.layer),
        }
    }

    pub fn free_memory(&self) -> Result<u64> {
        match &self.0 {
            Kind::Cpu => cpu::free_memory(),
            Kind::Cuda(gpu) => gpu.memory().map(|(free, _)| free),
            Kind::Simulated(_) => Ok(1 << 40),
        }
    }

    /// All that is in use on a GPU, by any process.
    pub fn used_gpu_memory(&self) -> Result<Option<u64>> {
        let Kind::Cuda(gpu) = &self.0 else { return Ok(None) };
        gpu.memory().map(|(free, total)| Some(total - free))
    }

    /// The largest step that is worth running, with one slot.
    pub fn max_step(&self) -> Capacity {
        if let Kind::Cpu = self.0 { cpu::MAX_STEP } else { cuda::MAX_STEP }
    }

    /// What a model whose matrices are `stored` would take here. Fails if it cannot run here.
    pub fn footprint(
        &self,
        shape: Shape,
        stored: DType,
        quant: Option<Quant>,
        state: Option<DType>,
    ) -> Result<Footprint> {
        match self.0 {
            Kind::Cuda(_) => Self::cuda_footprint(shape, quant, state),
            _ => Footprint::new(shape, quant, self.max_step(), &cpu::costs(&shape, stored, self.state_dtype(state))),
        }
    }

    /// The engine belongs to the calling thread.
    pub fn load(&self, plan: Plan, state: Option<DType>, weights: &dyn Weights) -> Result<Box<dyn Engine>> {
        let state = self.state_dtype(state);
        Ok(match &self.0 {
            Kind::Cpu => {
                let backend = Cpu::new(plan.layout(), state);
                Box::new(Stage::load(plan, backend, weights)?)
            }
            Kind::Cuda(gpu) => {
                let backend = Cuda::new(gpu.clone(), &plan, state)?;
                Box::new(Stage::load(plan, backend, weights)?)
            }
            Kind::Simulated(simulation) => Box::new(Simulated::load(*simulation, plan)),
        })
    }

    /// On a GPU, the state is most of the traffic of a large batch, and f16 halves it.
    fn state_dtype(&self, asked: Option<DType>) -> DType {
        asked.unwrap_or(if let Kind::Cuda(_) = self.0 { DType::F16 } else { DType::F32 })
    }
}
