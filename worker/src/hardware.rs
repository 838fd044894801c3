//! The choice of a device. This is the only place that knows every back end.

use std::sync::{Arc, OnceLock};

use skein_kernels::{Card, CudaKernels, Host, Simulation};
use skein_model::engine::{Capacity, Engine, Footprint, Plan, Processor};
use skein_model::{DType, Error, Quant, Result, Shape, Weights};
use skein_shaders::{Gpu, Options};

/// Something to compute on. Clones share it.
#[derive(Clone)]
pub struct Device {
    processor: Arc<dyn Processor>,
    max_step: Capacity,
    /// Only a device that [`BackendChoice::Auto`] chose has one.
    fallback: Option<Arc<Fallback>>,
}

/// The next best device, for a model that the one before cannot run. It is opened when it is first needed.
struct Fallback {
    open: Box<dyn Fn() -> Option<Device> + Send + Sync>,
    opened: OnceLock<Option<Device>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BackendChoice {
    /// CUDA if it works, then a GPU through WGPU, and otherwise the CPU. Each step down comes with a warning. A model
    /// that one of them cannot run goes on to the next: see [`Device::for_model`].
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
            Ok(card) => return Ok(Self::new(card).or(move || Self::after_cuda(index))),
            Err(why) => why,
        };
        match Gpu::open(index, Options::default()) {
            Ok(gpu) => {
                tracing::warn!("running on {gpu}, because {no_cuda}. `--backend wgpu` silences this.");
                Ok(Self::new(gpu).or(move || Self::after_wgpu(index)))
            }
            // Whoever names a card does not mean the CPU.
            Err(no_wgpu) if index > 0 => Err(Error::Failed(format!("{no_cuda}, and {no_wgpu}"))),
            Err(no_wgpu) => {
                tracing::warn!("running on the CPU, because {no_cuda}, and {no_wgpu}. `--backend cpu` silences this.");
                Ok(Self::new(Host))
            }
        }
    }

    fn after_cuda(index: usize) -> Option<Self> {
        match Gpu::open(index, Options::default()) {
            Ok(gpu) => Some(Self::new(gpu).or(move || Self::after_wgpu(index))),
            Err(_) => Self::after_wgpu(index),
        }
    }

    fn after_wgpu(index: usize) -> Option<Self> {
        (index == 0).then(|| Self::new(Host))
    }

    /// The device that runs a model of this shape: this one, unless it cannot and has another to fall back on. Its
    /// largest step is that model's.
    pub fn for_model(&self, shape: &Shape) -> Self {
        let device = self.first_that_runs(shape);
        Self { max_step: device.processor.max_step_for(shape), ..device.clone() }
    }

    fn first_that_runs(&self, shape: &Shape) -> &Self {
        let Some(fallback) = &self.fallback else { return self };
        let Err(why) = self.processor.costs(shape, DType::F16, DType::F16) else { return self };
        let next = fallback.opened.get_or_init(|| {
            let next = (fallback.open)()?;
            tracing::warn!("going on to {}, because {why}", next.name());
            Some(next)
        });
        next.as_ref().map_or(self, |next| next.first_that_runs(shape))
    }

    pub fn simulated(simulation: Simulation) -> Self {
        Self::new(simulation)
    }

    fn new(processor: impl Processor + 'static) -> Self {
        Self { max_step: processor.max_step(), processor: Arc::new(processor), fallback: None }
    }

    fn or(self, open: impl Fn() -> Option<Self> + Send + Sync + 'static) -> Self {
        Self { fallback: Some(Arc::new(Fallback { open: Box::new(open), opened: OnceLock::new() })), ..self }
    }

    pub fn cuda_count() -> usize {
        Card::count()
    }

    pub fn wgpu_count() -> usize {
        Gpu::count()
    }

    /// What a model would take on any NVIDIA card: with CUDA if that can run it, and otherwise through WGPU, which has
    /// no FP8. This needs no card.
    pub fn card_footprint(shape: Shape, quant: Option<Quant>, state: Option<DType>) -> Result<Footprint> {
        match Card::footprint(shape, quant, state) {
            Err(why) if quant == Some(Quant::Fp8) => Err(Error::Invalid(format!("--quant fp8 needs CUDA, but {why}"))),
            Err(_) => Gpu::footprint(shape, quant, state),
            with_cuda => with_cuda,
        }
    }

    pub fn backend(&self) -> &'static str {
        self.processor.backend()
    }

    pub fn name(&self) -> String {
        self.processor.to_string()
    }

    pub fn free_memory(&self) -> Result<u64> {
        self.processor.free_memory()?.map_or_else(Host::available_memory, Ok)
    }

    /// All that is in use on a GPU, by any process.
    pub fn used_gpu_memory(&self) -> Result<Option<u64>> {
        self.processor.used_memory()
    }

    /// The largest step that is worth running, with one slot.
    pub fn max_step(&self) -> Capacity {
        self.max_step
    }

    /// What a model whose matrices are `stored` would take here. Fails if it cannot run here.
    pub fn footprint(
        &self,
        shape: Shape,
        stored: DType,
        quant: Option<Quant>,
        state: Option<DType>,
    ) -> Result<Footprint> {
        let device = self.for_model(&shape);
        device.check_quant(quant)?;
        let costs = device.processor.costs(&shape, stored, state.unwrap_or(device.processor.state_dtype()))?;
        Footprint::new(shape, quant, device.max_step(), &costs)
    }

    /// The engine belongs to the calling thread.
    pub fn load(&self, plan: Plan, state: Option<DType>, weights: &dyn Weights) -> Result<Box<dyn Engine>> {
        let device = self.first_that_runs(plan.shape());
        device.check_quant(plan.quant())?;
        device.processor.clone().load(plan, state.unwrap_or(device.processor.state_dtype()), weights)
    }

    pub fn has_fp8(&self) -> bool {
        self.processor.has_fp8()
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

#[cfg(test)]
mod tests {
    use skein_model::Checkpoint;

    use super::*;

    /// The CUDA kernels take no width of 8,192 in an RWKV-7, and the WGPU shaders do.
    #[test]
    fn a_shape_that_cuda_cannot_run_is_counted_as_wgpu_holds_it() {
        let shape = Shape { width: 8192, ..*Checkpoint::open("tiny").unwrap().shape() };
        assert_eq!(Device::card_footprint(shape, None, None).unwrap(), Gpu::footprint(shape, None, None).unwrap());
        let refusal = Device::card_footprint(shape, Some(Quant::Fp8), None).unwrap_err().to_string();
        assert!(refusal.contains("fp8 needs CUDA") && refusal.contains("this RWKV-7 has 8192"), "{refusal}");
    }

    /// The WGPU shaders take no hidden width of 100, and the CPU takes any.
    #[test]
    fn a_model_goes_on_to_a_device_that_can_run_it() {
        let gpu = match Device::open(BackendChoice::WGPU, 0) {
            Ok(gpu) => gpu,
            Err(why) => {
                assert!(std::env::var_os("SKEIN_TEST_NO_SKIPS").is_none(), "{why}");
                // The test runner would swallow `eprintln!`.
                let _ = std::io::Write::write_all(&mut std::io::stderr(), format!("SKIPPED: {why}\n").as_bytes());
                return;
            }
        };
        let usual = *Checkpoint::open("tiny").unwrap().shape();
        let odd = Checkpoint::random(Shape { hidden: 100, ..usual }).unwrap();
        let load = |device: &Device| {
            let plan = Plan::new(*odd.shape(), 0..1, device.for_model(odd.shape()).max_step()).unwrap();
            device.load(plan, None, &odd).map(drop)
        };

        let auto = gpu.clone().or(|| Device::after_wgpu(0));
        assert_eq!([&usual, odd.shape()].map(|shape| auto.for_model(shape).backend()), ["wgpu", "cpu"]);
        assert_eq!(load(&auto), Ok(()));
        for named in [gpu.clone(), gpu.or(|| Device::after_wgpu(1))] {
            assert!(load(&named).unwrap_err().to_string().contains("use --backend cpu"));
        }
    }
}
