//! The choice of a device. This is the only place that knows every back end.

use std::sync::Arc;

use skein_kernels::{Card, CudaKernels, Host, Simulation};
use skein_model::engine::{Capacity, Engine, Footprint, Plan, Processor};
use skein_model::{DType, Error, Quant, Result, Shape, Weights};
use skein_shaders::{Gpu, Options};

/// Something to compute on. Clones share it.
#[derive(Clone)]
pub struct Device(Arc<dyn Processor>);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BackendChoice {
    /// CUDA if it works, then a GPU through WGPU, and otherwise the CPU. Each step down comes with a warning.
    Auto,
    Cuda(CudaKernels),
    Wgpu(Options),
    Cpu,
}

impl BackendChoice {
    /// All that an adapter has, even if it is no GPU.
    pub const WGPU: Self = Self::Wgpu(Options { allow_software: true, path: None, binding_limit: None });
}

impl Device {
    /// `index` chooses among a back end's GPUs.
    pub fn open(choice: BackendChoice, index: usize) -> Result<Self> {
        match choice {
            BackendChoice::Auto => Self::best(index),
            BackendChoice::Cuda(kernels) => Card::open(index, kernels).map(Self::new),
            BackendChoice::Wgpu(options) => Gpu::open(index, options).map(Self::new),
            BackendChoice::Cpu => Ok(Self::new(Host)),
        }
    }

    fn best(index: usize) -> Result<Self> {
        let no_cuda = match Card::open(index, CudaKernels::Auto) {
            Ok(card) => return Ok(Self::new(card)),
            Err(why) => why,
        };
        match Gpu::open(index, Options::default()) {
            Ok(gpu) => {
                tracing::warn!("running on {gpu}, because {no_cuda}. `--backend wgpu` silences this.");
                Ok(Self::new(gpu))
            }
            // Whoever names a card does not mean the CPU.
            Err(no_wgpu) if index > 0 => Err(Error::Failed(format!("{no_cuda}, and {no_wgpu}"))),
            Err(no_wgpu) => {
                tracing::warn!("running on the CPU, because {no_cuda}, and {no_wgpu}. `--backend cpu` silences this.");
                Ok(Self::new(Host))
            }
        }
    }

    pub fn simulated(simulation: Simulation) -> Self {
        Self::new(simulation)
    }

    fn new(processor: impl Processor + 'static) -> Self {
        Self(Arc::new(processor))
    }

    pub fn cuda_count() -> usize {
        Card::count()
    }

    pub fn wgpu_count() -> usize {
        Gpu::count()
    }

    /// What a model would take on any NVIDIA card. This needs none.
    pub fn cuda_footprint(shape: Shape, quant: Option<Quant>, state: Option<DType>) -> Result<Footprint> {
        Card::footprint(shape, quant, state)
    }

    pub fn backend(&self) -> &'static str {
        self.0.backend()
    }

    pub fn name(&self) -> String {
        self.0.to_string()
    }

    pub fn free_memory(&self) -> Result<u64> {
        self.0.free_memory()?.map_or_else(Host::available_memory, Ok)
    }

    /// All that is in use on a GPU, by any process.
    pub fn used_gpu_memory(&self) -> Result<Option<u64>> {
        self.0.used_memory()
    }

    /// The largest step that is worth running, with one slot.
    pub fn max_step(&self) -> Capacity {
        self.0.max_step()
    }

    /// What a model whose matrices are `stored` would take here. Fails if it cannot run here.
    pub fn footprint(
        &self,
        shape: Shape,
        stored: DType,
        quant: Option<Quant>,
        state: Option<DType>,
    ) -> Result<Footprint> {
        self.check_quant(quant)?;
        let costs = self.0.costs(&shape, stored, state.unwrap_or(self.0.state_dtype()))?;
        Footprint::new(shape, quant, self.max_step(), &costs)
    }

    /// The engine belongs to the calling thread.
    pub fn load(&self, plan: Plan, state: Option<DType>, weights: &dyn Weights) -> Result<Box<dyn Engine>> {
        self.check_quant(plan.quant())?;
        self.0.clone().load(plan, state.unwrap_or(self.0.state_dtype()), weights)
    }

    pub fn has_fp8(&self) -> bool {
        self.0.has_fp8()
    }

    fn check_quant(&self, quant: Option<Quant>) -> Result<()> {
        if quant == Some(Quant::Fp8) && !self.has_fp8() {
            return Err(Error::Invalid(format!(
                "--quant fp8 needs the CUDA kernels for compute capability 8.9 or later (Ada, Hopper or Blackwell), \
                 and this worker runs on {} without them; use --quant int8",
                self.name()
            )));
        }
        Ok(())
    }
}
