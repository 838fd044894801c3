//! cuBLASLt, in a version that has kernels for the card at hand.

use std::ffi::{c_int, c_void};
use std::path::Path;

use cudarc::cublaslt::sys::{
    self, cublasComputeType_t as ComputeType, cublasLtHandle_t as Handle, cublasLtMatmulAlgo_t as Algorithm,
    cublasLtMatmulDesc_t as Operation, cublasLtMatmulDescAttributes_t as OperationAttribute,
    cublasLtMatmulHeuristicResult_t as Heuristic, cublasLtMatmulPreference_t as Preference,
    cublasLtMatmulPreferenceAttributes_t as PreferenceAttribute, cublasLtMatrixLayout_t as Layout,
    cublasStatus_t as Status, cudaDataType_t as Type, cudaStream_t as Stream,
};
use libloading::Library;
use skein_model::{Error, Result};

use super::libraries::{CudaLibrary, Version, first_release_for};

/// Declares the functions that are used. The compiler holds each type against cudarc's, which is made from the header.
macro_rules! functions {
    ($($name:ident: fn($($parameter:ty),*) -> $result:ty;)+) => {
        #[allow(non_snake_case)]
        pub(super) struct CublasLt {
            $(pub(super) $name: unsafe extern "C" fn($($parameter),*) -> $result,)+
            _library: Library,
        }

        $(const _: unsafe fn($($parameter),*) -> $result = sys::$name;)+

        impl CublasLt {
            fn of(library: Library) -> Option<Self> {
                // SAFETY: each type is the function's own, and the library stays loaded beside them.
                unsafe { Some(Self { $($name: *library.get(stringify!($name)).ok()?,)+ _library: library }) }
            }
        }
    };
}

functions! {
    cublasLtGetVersion: fn() -> usize;
    cublasLtCreate: fn(*mut Handle) -> Status;
    cublasLtDestroy: fn(Handle) -> Status;
    cublasLtMatrixLayoutCreate: fn(*mut Layout, Type, u64, u64, i64) -> Status;
    cublasLtMatrixLayoutDestroy: fn(Layout) -> Status;
    cublasLtMatmulDescCreate: fn(*mut Operation, ComputeType, Type) -> Status;
    cublasLtMatmulDescSetAttribute: fn(Operation, OperationAttribute, *const c_void, usize) -> Status;
    cublasLtMatmulDescDestroy: fn(Operation) -> Status;
    cublasLtMatmulPreferenceCreate: fn(*mut Preference) -> Status;
    cublasLtMatmulPreferenceSetAttribute: fn(Preference, PreferenceAttribute, *const c_void, usize) -> Status;
    cublasLtMatmulPreferenceDestroy: fn(Preference) -> Status;
    cublasLtMatmulAlgoGetHeuristic:
        fn(Handle, Operation, Layout, Layout, Layout, Layout, Preference, c_int, *mut Heuristic, *mut c_int) -> Status;
    cublasLtMatmul: fn(
        Handle, Operation, *const c_void, *const c_void, Layout, *const c_void, Layout, *const c_void, *const c_void,
        Layout, *mut c_void, Layout, *const Algorithm, *mut c_void, usize, Stream
    ) -> Status;
}

impl CudaLibrary for CublasLt {
    const NAME: &str = "cuBLASLt";
    const STEM: &str = "cublasLt";
    const PACKAGE: &str = "nvidia-cublas";
    const DLLS: [&str; 2] = ["cublasLt64_13.dll", "cublasLt64_12.dll"];

    fn load(file: &Path) -> Option<Self> {
        // SAFETY: this is NVIDIA's library, whose initialisers are sound.
        Self::of(unsafe { Library::new(file) }.ok()?)
    }

    fn version(&self) -> Version {
        // SAFETY: it takes no arguments, and gives 120405 for 12.4.5.
        let version = unsafe { (self.cublasLtGetVersion)() } as c_int;
        (version / 10_000, version / 100 % 100)
    }

    fn knows(&self, capability: usize) -> bool {
        self.version() >= first_release_for(capability)
    }
}

/// Calls cuBLASLt, and names the call if it fails.
macro_rules! call_cublas {
    ($library:expr, $function:ident($($argument:expr),* $(,)?)) => {{
        // SAFETY: callers pass live descriptors, and pointers that are valid for the call.
        let status = unsafe { ($library.$function)($($argument),*) };
        $crate::cuda::cublas::check(status, stringify!($function))
    }};
}
pub(super) use call_cublas;

pub(super) fn check(status: Status, function: &str) -> Result<()> {
    status.result().map_err(|_| Error::Failed(format!("{function} failed with {status:?}")))
}
