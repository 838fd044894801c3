//! One sequence's state. A field takes no memory until it is written.

use std::{hint, iter, mem};

use half::f16;
use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use skein_model::DType;
use skein_model::engine::Field;
use skein_model::sampling::{Sampler, Sampling};

#[derive(Clone)]
pub(super) struct Slot {
    pub(super) fields: Vec<Stored>,
    pub(super) wkv_dtype: DType,
    pub(super) sampler: Sampler,
}

#[derive(Clone, Default)]
pub(super) enum Stored {
    #[default]
    Zeros,
    F32(Vec<f32>),
    F16(Vec<f16>),
}

impl Slot {
    pub(super) fn new(fields: usize, wkv_dtype: DType) -> Self {
        Self { fields: vec![Stored::Zeros; fields], wkv_dtype, sampler: Sampler::new(Sampling::GREEDY, &[]) }
    }

    pub(super) fn reset(&mut self) {
        self.fields.fill(Stored::Zeros);
    }

    /// Takes a field out, to be changed and [put](Self::put) back.
    pub(super) fn take(&mut self, field: Field) -> Vec<f32> {
        match mem::take(&mut self.fields[field.id]) {
            // The zeros are written here. Untouched pages would fault twice, and interrupt every thread of the pool.
            Stored::Zeros => iter::repeat_n(hint::black_box(0.), field.len).collect(),
            Stored::F32(values) => values,
            Stored::F16(values) => values.to_f32_vec(),
        }
    }

    pub(super) fn put(&mut self, field: Field, values: Vec<f32>) {
        let halved = field.is_wkv && self.wkv_dtype == DType::F16;
        self.fields[field.id] = if halved { Stored::F16(Vec::from_f32_slice(&values)) } else { Stored::F32(values) };
    }
}
