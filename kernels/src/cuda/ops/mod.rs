//! The operations. Each `.cu` file opens with its formula and the bytes that it moves, and the `.rs` file of the same
//! name launches it. Their `#[repr(C)]` structs mirror the kernels' parameters, field for field.

mod blas;
mod convert;
mod embed;
mod emit;
mod gemm;
mod matvec;
mod multiply;
mod norm;
mod sparse;
mod wkv7;

pub(super) use blas::blas_error;
pub(super) use convert::{Matrix, Uploader};
pub(super) use embed::embed;
pub(super) use emit::emit;
pub(super) use multiply::{Multiplier, multiply};
pub(super) use norm::{add, norm};
pub(super) use wkv7::{Recurrence, wkv7};

pub(super) struct Source {
    pub(super) file: &'static str,
    pub(super) text: &'static str,
    pub(super) kernels: &'static [&'static str],
    pub(super) needs_hopper: bool,
    pub(super) has_dynamic_shared: bool,
}

macro_rules! source {
    ($file:literal: $($kernel:ident)+) => {
        Source {
            file: $file,
            text: include_str!($file),
            kernels: &[$(stringify!($kernel)),+],
            needs_hopper: false,
            has_dynamic_shared: false,
        }
    };
}

pub(super) static SOURCES: [Source; 11] = [
    source!("activate.cu": activate_in_place),
    source!("convert.cu": convert),
    source!("embed.cu": embed),
    source!("emit.cu": emit),
    Source {
        needs_hopper: true,
        has_dynamic_shared: true,
        ..source!("gemm.cu": gemm_16 gemm_32 gemm_64 gemm_128 gemm_256
            gemm_16_by_input gemm_32_by_input gemm_64_by_input gemm_128_by_input gemm_256_by_input)
    },
    source!("matvec.cu": matvec_8 matvec_16),
    source!("norm.cu": norm_mix_1 norm_mix_6 norm_plain add),
    source!("fill.cu": fill),
    source!("sparse.cu": sparse),
    source!("wkv7_decode.cu": wkv7_decode_f16 wkv7_decode_f32),
    Source { has_dynamic_shared: true, ..source!("wkv7_prefill.cu": wkv7_prefill_f16 wkv7_prefill_f32) },
];

/// Every source gets `common.cuh` without asking.
pub(super) const HEADERS: [(&str, &str); 3] = [
    ("common.cuh", include_str!("common.cuh")),
    ("hopper.cuh", include_str!("hopper.cuh")),
    ("wkv7.cuh", include_str!("wkv7.cuh")),
];
