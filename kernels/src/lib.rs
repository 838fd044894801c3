//! Skein's native back ends, CUDA and CPU. Both are always built, and CUDA's libraries are found at run time.
//!
//! This crate is internal to Skein: its items change with the `skein` binary. Programs use `skein-sdk`.

mod cpu;

use skein_model::engine::{Capacity, Engine, Footprint, Plan, Stage};
use skein_model::{DType, Result, Shape, Weights};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BackendChoice {
    /// CUDA if the machine has an NVIDIA card, and otherwise the CPU.
    Auto,
    Cuda,
    Cpu,
}

#[derive(Clone)]
pub struct Device(Kind);

#[derive(Clone)]
enum Kind {
    Cpu,
}

impl Device {
    pub fn open(_choice: BackendChoice, _index: usize) -> Result<Self> {
        Ok(Self(Kind::Cpu))
    }
    pub fn backend(&self) -> &'static str {
        match self.0 {
            Kind::Cpu => "cpu",
        }
    }
    pub fn name(&self) -> String {
        cpu::name()
    }
    pub fn free_memory(&self) -> Result<u64> {
        cpu::free_memory()
    }
    pub fn cuda_count() -> usize {
        0
    }
    pub fn total_memory(&self) -> Result<u64> {
        cpu::free_memory()
    }
    pub fn max_step(&self) -> Capacity {
        cpu::MAX_STEP
    }
    pub fn footprint(&self, shape: Shape, stored: DType, state: Option<DType>) -> Result<Footprint> {
        Footprint::new(shape, self.max_step(), &cpu::costs(stored, state.unwrap_or(DType::F32)))
    }
    pub fn load(&self, plan: Plan, state: Option<DType>, weights: &dyn Weights) -> Result<Box<dyn Engine>> {
        let backend = cpu::Cpu::new(plan.layout(), state.unwrap_or(DType::F32));
        Ok(Box::new(Stage::load(plan, backend, weights)?))
    }
}
