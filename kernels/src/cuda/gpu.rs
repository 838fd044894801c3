//! One card: its context, its properties, and the kernels that were compiled for it.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::ptr;

use cudarc::cublaslt::{result as lt, sys as sys_lt};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute as KernelAttribute};
use skein_model::{Error, Result};

use super::compile::{self, Target};
use super::driver::{Kernel, call};
use super::libraries;
use super::ops::blas_error;

/// What a kernel with dynamic shared memory may also have of the static kind.
const STATIC_SHARED_BYTES: usize = 1024;

pub(crate) struct Gpu {
    pub(crate) name: String,
    pub(super) is_hopper: bool,
    pub(super) multiprocessors: usize,
    /// The most dynamic shared memory that a block can have.
    pub(super) shared_bytes: usize,
    /// One for all engines: destroying a handle waits for the whole card, which breaks a graph that is being recorded.
    pub(super) blas: sys_lt::cublasLtHandle_t,
    kernels: HashMap<&'static str, Kernel>,
    modules: Vec<sys::CUmodule>,
    device: sys::CUdevice,
    context: sys::CUcontext,
}

// SAFETY: a context, its modules and cuBLASLt may be used from any thread, and these handles never change.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

impl Gpu {
    pub(crate) fn open(index: usize, portable: bool) -> Result<Self> {
        let count = Self::count()?;
        if index >= count {
            return Err(Error::Invalid(format!("there is no GPU {index}: this machine has {count}, numbered from 0")));
        }
        let (mut device, mut driver_version, mut name) = (0, 0, [0u8; 128]);
        call!(cuDeviceGet(&mut device, index as i32))?;
        call!(cuDriverGetVersion(&mut driver_version))?;
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), 127, device))?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        let attribute = |attribute| {
            let mut value = 0;
            call!(cuDeviceGetAttribute(&mut value, attribute, device)).map(|()| value as usize)
        };
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        if (major, minor) < (7, 5) {
            return Err(Error::Invalid(format!(
                "the {name} has compute capability {major}.{minor}, and Skein needs 7.5"
            )));
        }
        libraries::load(driver_version / 1000)?;

        let target = Target { capability: 10 * major + minor, portable };
        let mut gpu = Self {
            name,
            is_hopper: target.is_hopper(),
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
                - STATIC_SHARED_BYTES,
            blas: ptr::null_mut(),
            kernels: HashMap::new(),
            modules: Vec::new(),
            device,
            context: ptr::null_mut(),
        };
        call!(cuDevicePrimaryCtxRetain(&mut gpu.context, device))?;
        gpu.load_kernels(target)?;
        gpu.blas = lt::create_handle().map_err(blas_error)?;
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

    pub(super) fn kernel(&self, name: &str) -> Result<Kernel> {
        self.kernels.get(name).copied().ok_or_else(|| Error::Failed(format!("the CUDA back end has no kernel {name}")))
    }

    fn load_kernels(&mut self, target: Target) -> Result<()> {
        self.bind()?;
        for (source, cubin) in compile::all(target)? {
            let mut module = ptr::null_mut();
            call!(cuModuleLoadData(&mut module, cubin.as_ptr().cast()))?;
            self.modules.push(module);
            for &name in source.kernels {
                let (mut kernel, symbol) = (ptr::null_mut(), CString::new(name).unwrap_or_default());
                call!(cuModuleGetFunction(&mut kernel, module, symbol.as_ptr()))?;
                if source.has_dynamic_shared {
                    let limit = KernelAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                    call!(cuFuncSetAttribute(kernel, limit, self.shared_bytes as i32))?;
                }
                self.kernels.insert(name, Kernel(kernel));
            }
        }
        Ok(())
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if !self.context.is_null() && self.bind().is_ok() {
            if !self.blas.is_null() {
                // SAFETY: the handle is live, and not used again.
                let _ = unsafe { lt::destroy_handle(self.blas) };
            }
            for &module in &self.modules {
                let _ = call!(cuModuleUnload(module));
            }
            let _ = call!(cuDevicePrimaryCtxRelease_v2(self.device));
        }
    }
}
