//! Large matmuls through cuBLASLt, which has no activations. Each shape is planned once.
//!
//! cuBLASLt is column-major, so it sees `outputᵀ [rows, tokens] = matrix [rows, k] · inputᵀ [k, tokens]`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::ptr;

use cudarc::cublaslt::result::{self as lt, CublasError};
use cudarc::cublaslt::sys::{self, cudaDataType_t as Type};
use skein_model::{Error, Result};

use super::multiply::Matmul;
use crate::cuda::Cuda;
use crate::cuda::driver::{Address, Memory};
use crate::cuda::scratch::{is_f32, stride};

/// What NVIDIA recommends for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;

pub(super) struct Blas {
    workspace: Memory,
    plans: RefCell<HashMap<Problem, Plan>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Problem {
    rows: u64,
    k: u64,
    tokens: u64,
    stride: u64,
    by_input: bool,
    is_f32: bool,
}

impl Blas {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { workspace: Memory::new(WORKSPACE_BYTES)?, plans: RefCell::default() })
    }

    pub(super) fn launch(&self, cuda: &Cuda, matmul: &Matmul<'_>, tokens: usize) -> Result<()> {
        let &Matmul { matrix, input, output, .. } = matmul;
        let problem = Problem {
            rows: matrix.form.rows as u64,
            k: matrix.form.columns as u64,
            tokens: tokens as u64,
            stride: stride(output) as u64,
            by_input: matrix.form.by_input,
            is_f32: is_f32(output),
        };
        let mut plans = self.plans.borrow_mut();
        let plan = match plans.entry(problem) {
            Entry::Occupied(plan) => plan.into_mut(),
            Entry::Vacant(entry) => entry.insert(Plan::new(cuda.gpu.blas, problem).map_err(blas_error)?),
        };

        let pointer = |address: Address| ptr::without_provenance_mut::<c_void>(address as usize);
        let (values, [matrix_layout, input_layout, output_layout]) = (cuda.scratch.address(output), plan.layouts);
        // SAFETY: the plan was made for the shapes of these buffers.
        let launched = unsafe {
            lt::matmul(
                cuda.gpu.blas,
                plan.operation,
                ptr::from_ref(&1f32).cast(),
                ptr::from_ref(&0f32).cast(),
                pointer(matrix.address()),
                matrix_layout,
                pointer(cuda.scratch.address(input)),
                input_layout,
                pointer(values),
                output_layout,
                pointer(values),
                output_layout,
                &plan.algorithm,
                pointer(self.workspace.address()),
                WORKSPACE_BYTES,
                cuda.stream.fenced().cast(),
            )
        };
        launched.map_err(blas_error)
    }
}

struct Plan {
    operation: sys::cublasLtMatmulDesc_t,
    layouts: [sys::cublasLtMatrixLayout_t; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

impl Plan {
    fn new(handle: sys::cublasLtHandle_t, problem: Problem) -> Result<Self, CublasError> {
        use sys::cublasLtMatmulPreferenceAttributes_t as Preference;
        let Problem { rows, k, tokens, stride, by_input, is_f32 } = problem;
        let (stored_rows, stored_columns) = if by_input { (rows, k) } else { (k, rows) };
        let mut plan = Self {
            operation: lt::create_matmul_desc(sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, Type::CUDA_R_32F)?,
            layouts: [
                lt::create_matrix_layout(Type::CUDA_R_16F, stored_rows, stored_columns, stored_rows as i64)?,
                lt::create_matrix_layout(Type::CUDA_R_16F, k, tokens, k as i64)?,
                lt::create_matrix_layout(
                    if is_f32 { Type::CUDA_R_32F } else { Type::CUDA_R_16F },
                    rows,
                    tokens,
                    stride as i64,
                )?,
            ],
            algorithm: sys::cublasLtMatmulAlgo_t { data: [0; 8] },
        };
        let transposed = i32::from(!by_input);
        // Partial sums stay f32, whatever the output is.
        let reductions = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        let [matrix, input, output] = plan.layouts;
        let preference = lt::create_matmul_pref()?;
        // SAFETY: the descriptors are live, and each attribute has the size that is passed with it.
        unsafe {
            let attribute = sys::cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_TRANSA;
            lt::set_matmul_desc_attribute(plan.operation, attribute, ptr::from_ref(&transposed).cast(), 4)?;
            let attribute = Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
            lt::set_matmul_pref_attribute(preference, attribute, ptr::from_ref(&WORKSPACE_BYTES).cast(), 8)?;
            let attribute = Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK;
            lt::set_matmul_pref_attribute(preference, attribute, ptr::from_ref(&reductions).cast(), 4)?;
            let found =
                lt::get_matmul_algo_heuristic(handle, plan.operation, matrix, input, output, output, preference);
            lt::destroy_matmul_pref(preference)?;
            plan.algorithm = found?.algo;
        }
        Ok(plan)
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        // SAFETY: the descriptors are live, and not used again.
        let _ = unsafe {
            (lt::destroy_matmul_desc(self.operation), self.layouts.map(|layout| lt::destroy_matrix_layout(layout)))
        };
    }
}

pub(in crate::cuda) fn blas_error(error: CublasError) -> Error {
    Error::Failed(format!("cuBLASLt failed with {:?}", error.0))
}
