//! One card: its context, its properties, and the kernels that were compiled for it.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::ptr;

use cudarc::cublaslt::sys::cublasLtHandle_t;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute as KernelAttribute};
use skein_model::{Error, Quant, Result};

use super::class::{Abilities, CudaKernels};
use super::compile::{self, Target, Unit};
use super::cublas::{CublasLt, call_cublas};
use super::driver::{Kernel, call};
use super::libraries;
use super::nvrtc::Nvrtc;

pub(crate) struct Gpu {
    pub(crate) name: String,
    pub(super) abilities: Abilities,
    pub(super) cublas: &'static CublasLt,
    /// One for all engines: destroying a handle waits for the whole card, which breaks a graph that is being recorded.
    pub(super) blas: cublasLtHandle_t,
    kernels: HashMap<(&'static str, Option<Quant>), Kernel>,
    modules: Vec<sys::CUmodule>,
    device: sys::CUdevice,
    context: sys::CUcontext,
}

// SAFETY: a context, its modules and cuBLASLt may be used from any thread, and these handles never change.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

impl Gpu {
    pub(crate) fn open(index: usize, class: CudaKernels) -> Result<Self> {
        let count = Self::count()?;
        if index >= count {
            return Err(Error::Invalid(format!("there is no GPU {index}: this machine has {count}, numbered from 0")));
        }
        let (mut device, mut driver_version, mut name) = (0, 0, [0u8; 128]);
        call!(cuDeviceGet(&mut device, index as i32))?;
        call!(cuDriverGetVersion(&mut driver_version))?;
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), 127, device))?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        let name = if class == CudaKernels::Auto { name.into() } else { format!("{name} with the {class} kernels") };
        let attribute = |attribute| {
            let mut value = 0;
            call!(cuDeviceGetAttribute(&mut value, attribute, device)).map(|()| value as usize)
        };
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let capability = 10 * major + minor;
        let multiprocessors = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let shared_bytes = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        let abilities = Abilities::new(capability, multiprocessors, shared_bytes, class)?;
        let (nvrtc, cublas) = libraries::load(capability, driver_version / 1000)?;

        let mut gpu = Self {
            name,
            abilities,
            cublas,
            blas: ptr::null_mut(),
            kernels: HashMap::new(),
            modules: Vec::new(),
            device,
            context: ptr::null_mut(),
        };
        call!(cuDevicePrimaryCtxRetain(&mut gpu.context, device))?;
        gpu.load_kernels(&nvrtc, Target { capability, abilities })?;
        call_cublas!(cublas, cublasLtCreate(&mut gpu.blas))?;
        Ok(gpu)
    }

    pub(crate) fn count() -> Result<usize> {
        // SAFETY: this only loads the driver's library.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::Failed("this machine has no NVIDIA driver (libcuda)".into()));
        }
        let mut count = 0;
        call!(cuInit(0)).map_err(|error| Error::Failed(format!("the NVIDIA driver finds no usable GPU: {error}")))?;
        call!(cuDeviceGetCount(&mut count)).map(|()| count as usize)
    }

    /// Makes this the card of the calling thread.
    pub(super) fn bind(&self) -> Result<()> {
        call!(cuCtxSetCurrent(self.context))
    }

    /// Free and total bytes.
    pub(crate) fn memory(&self) -> Result<(u64, u64)> {
        let (mut free, mut total) = (0, 0);
        self.bind()?;
        call!(cuMemGetInfo_v2(&mut free, &mut total)).map(|()| (free as u64, total as u64))
    }

    pub(crate) fn has_fp8(&self) -> bool {
        self.abilities.has_fp8()
    }

    pub(super) fn kernel(&self, name: &str) -> Result<Kernel> {
        self.kernel_for(name, None)
    }

    /// A kernel as it was compiled for that format of matrix.
    pub(super) fn kernel_for(&self, name: &str, quant: Option<Quant>) -> Result<Kernel> {
        let kernel = self.kernels.get(&(name, quant)).copied();
        kernel.ok_or_else(|| Error::Failed(format!("the CUDA back end has no kernel {name} for {quant:?}")))
    }

    fn load_kernels(&mut self, nvrtc: &Nvrtc, target: Target) -> Result<()> {
        self.bind()?;
        for (Unit { source, quant }, cubin) in compile::all(nvrtc, target)? {
            let mut module = ptr::null_mut();
            call!(cuModuleLoadData(&mut module, cubin.as_ptr().cast()))?;
            self.modules.push(module);
            for &(name, _) in source.kernels {
                let (mut kernel, symbol) = (ptr::null_mut(), CString::new(name).unwrap_or_default());
                call!(cuModuleGetFunction(&mut kernel, module, symbol.as_ptr()))?;
                if source.has_dynamic_shared {
                    let limit = KernelAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                    call!(cuFuncSetAttribute(kernel, limit, self.abilities.shared_bytes as i32))?;
                    if let Some(percent) = self.abilities.carveout {
                        let carveout = KernelAttribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
                        call!(cuFuncSetAttribute(kernel, carveout, percent as i32))?;
                    }
                }
                self.kernels.insert((name, quant), Kernel(kernel));
            }
        }
        Ok(())
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if !self.context.is_null() && self.bind().is_ok() {
            if !self.blas.is_null() {
                let _ = call_cublas!(self.cublas, cublasLtDestroy(self.blas));
            }
            for &module in &self.modules {
                let _ = call!(cuModuleUnload(module));
            }
            let _ = call!(cuDevicePrimaryCtxRelease_v2(self.device));
        }
    }
}
