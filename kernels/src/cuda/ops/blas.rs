//! Large matmuls through cuBLASLt, which has no activations. Each shape is planned once.
//!
//! cuBLASLt is column-major, so it sees `outputᵀ [rows, tokens] = matrix [rows, k] · inputᵀ [k, tokens]`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::ptr;

use cudarc::cublaslt::sys::{self, cublasLtMatmulPreferenceAttributes_t as Preference, cudaDataType_t as Type};
use skein_model::{Error, Result};

use super::multiply::Matmul;
use crate::cuda::Cuda;
use crate::cuda::cublas::{CublasLt, call_cublas, check};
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
            Entry::Vacant(entry) => entry.insert(Plan::new(cuda.gpu.cublas, cuda.gpu.blas, problem)?),
        };

        let pointer = |address: Address| ptr::without_provenance_mut::<c_void>(address as usize);
        let (values, [matrix_layout, input_layout, output_layout]) = (cuda.scratch.address(output), plan.layouts);
        let (matrix, input) = (pointer(matrix.address()), pointer(cuda.scratch.address(input)));
        let (values, workspace) = (pointer(values), pointer(self.workspace.address()));
        let (alpha, beta, stream) = (1f32, 0f32, cuda.stream.fenced());
        call_cublas!(
            plan.cublas,
            cublasLtMatmul(
                cuda.gpu.blas,
                plan.operation,
                ptr::from_ref(&alpha).cast(),
                matrix,
                matrix_layout,
                input,
                input_layout,
                ptr::from_ref(&beta).cast(),
                values,
                output_layout,
                values,
                output_layout,
                &plan.algorithm,
                workspace,
                WORKSPACE_BYTES,
                stream.cast(),
            )
        )
    }
}

/// A descriptor is null until it has been made.
struct Plan {
    cublas: &'static CublasLt,
    operation: sys::cublasLtMatmulDesc_t,
    layouts: [sys::cublasLtMatrixLayout_t; 3],
    preference: sys::cublasLtMatmulPreference_t,
    algorithm: sys::cublasLtMatmulAlgo_t,
}

impl Plan {
    fn new(cublas: &'static CublasLt, handle: sys::cublasLtHandle_t, problem: Problem) -> Result<Self> {
        let mut plan = Self {
            cublas,
            operation: ptr::null_mut(),
            layouts: [ptr::null_mut(); 3],
            preference: ptr::null_mut(),
            algorithm: sys::cublasLtMatmulAlgo_t { data: [0; 8] },
        };
        plan.describe(problem)?;
        plan.choose_algorithm(handle)?;
        Ok(plan)
    }

    fn describe(&mut self, Problem { rows, k, tokens, stride, by_input, is_f32 }: Problem) -> Result<()> {
        let (stored_rows, stored_columns) = if by_input { (rows, k) } else { (k, rows) };
        let shapes = [
            (Type::CUDA_R_16F, stored_rows, stored_columns, stored_rows),
            (Type::CUDA_R_16F, k, tokens, k),
            (if is_f32 { Type::CUDA_R_32F } else { Type::CUDA_R_16F }, rows, tokens, stride),
        ];
        for (layout, (dtype, rows, columns, stride)) in self.layouts.iter_mut().zip(shapes) {
            call_cublas!(self.cublas, cublasLtMatrixLayoutCreate(layout, dtype, rows, columns, stride as i64))?;
        }

        let sums = sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
        call_cublas!(self.cublas, cublasLtMatmulDescCreate(&mut self.operation, sums, Type::CUDA_R_32F))?;
        let transposed = i32::from(!by_input);
        let (name, value) = (sys::cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_TRANSA, &raw const transposed);
        call_cublas!(self.cublas, cublasLtMatmulDescSetAttribute(self.operation, name, value.cast(), 4))?;

        call_cublas!(self.cublas, cublasLtMatmulPreferenceCreate(&mut self.preference))?;
        self.prefer(Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES as u64)?;
        // Partial sums stay f32, whatever the output is.
        let reductions = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        self.prefer(Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reductions)
    }

    fn prefer<T>(&self, name: Preference, value: T) -> Result<()> {
        let value = ptr::from_ref(&value).cast();
        call_cublas!(self.cublas, cublasLtMatmulPreferenceSetAttribute(self.preference, name, value, size_of::<T>()))
    }

    fn choose_algorithm(&mut self, handle: sys::cublasLtHandle_t) -> Result<()> {
        let Self { cublas, operation, layouts: [matrix, input, output], preference, algorithm: algo } = *self;
        let state = sys::cublasStatus_t::CUBLAS_STATUS_SUCCESS;
        let mut best =
            sys::cublasLtMatmulHeuristicResult_t { algo, workspaceSize: 0, state, wavesCount: 0., reserved: [0; 4] };
        let mut found = 0;
        call_cublas!(
            cublas,
            cublasLtMatmulAlgoGetHeuristic(
                handle, operation, matrix, input, output, output, preference, 1, &mut best, &mut found
            )
        )?;
        if found == 0 {
            return Err(Error::Failed("cuBLASLt has no kernel for a matmul of this model".into()));
        }
        self.algorithm = best.algo;
        check(best.state, "cublasLtMatmulAlgoGetHeuristic")
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        for layout in self.layouts.into_iter().filter(|layout| !layout.is_null()) {
            let _ = call_cublas!(self.cublas, cublasLtMatrixLayoutDestroy(layout));
        }
        if !self.operation.is_null() {
            let _ = call_cublas!(self.cublas, cublasLtMatmulDescDestroy(self.operation));
        }
        if !self.preference.is_null() {
            let _ = call_cublas!(self.cublas, cublasLtMatmulPreferenceDestroy(self.preference));
        }
    }
}
