//! The copy engine's descriptions of matrices of 16-bit values. It moves boxes of `box_rows` by 64 columns.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ptr;

use cudarc::driver::sys;
use skein_model::Result;
use skein_model::engine::Buffer;

use crate::cuda::Matrix;
use crate::cuda::driver::{Address, call};
use crate::cuda::scratch::Scratch;

/// A swizzled box lies at a multiple of this in shared memory. A kernel gets as much to spare, and aligns its boxes.
pub(super) const ALIGNMENT: usize = 1024;

#[repr(C, align(64))]
#[derive(Clone, Copy, Default)]
pub(super) struct TensorMap([u64; 16]);

/// An address, a shape, and the rows of a box.
type View = (Address, [usize; 2], usize);

#[derive(Default)]
pub(super) struct TensorMaps(RefCell<HashMap<View, TensorMap>>);

impl TensorMaps {
    pub(super) fn of_matrix(&self, matrix: &Matrix, box_rows: usize) -> Result<TensorMap> {
        self.get(matrix.address(), matrix.form.stored_shape(), box_rows)
    }

    pub(super) fn of_buffer(&self, scratch: &Scratch, buffer: Buffer, box_rows: usize) -> Result<TensorMap> {
        self.get(scratch.address(buffer), [scratch.capacity.rows(buffer.per), buffer.width], box_rows)
    }

    pub(super) fn get(&self, address: Address, shape: [usize; 2], box_rows: usize) -> Result<TensorMap> {
        if let Some(map) = self.0.borrow().get(&(address, shape, box_rows)) {
            return Ok(*map);
        }
        let [rows, columns] = shape.map(|size| size as u64);
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        call!(cuTensorMapEncodeTiled(
            &mut map,
            sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
            2,
            ptr::without_provenance_mut(address as usize),
            [columns, rows].as_ptr(),
            [2 * columns].as_ptr(),
            [64, box_rows as u32].as_ptr(),
            [1, 1].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        ))?;
        self.0.borrow_mut().insert((address, shape, box_rows), TensorMap(map.opaque));
        Ok(TensorMap(map.opaque))
    }
}
