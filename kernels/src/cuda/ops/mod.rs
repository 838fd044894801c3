//! The operations. Each `.cu` file opens with its formula and the bytes that it moves, and the `.rs` file of the same
//! name launches it. Their `#[repr(C)]` structs mirror the kernels' parameters, field for field.

mod activate;
mod blas;
mod blend;
mod convert;
mod embed;
mod gate;
mod gemm;
mod gemm_large;
mod matvec;
mod multiply;
mod norm;
mod sample;
mod sparse;
mod tensor_map;
mod widen;
mod wkv4;
mod wkv6;
mod wkv7;

pub(super) use blas::blas_error;
pub(super) use blend::blend;
pub(super) use convert::Uploader;
pub(super) use embed::embed;
pub(super) use gate::gate;
pub(super) use multiply::{Multiplier, multiply};
pub(super) use norm::{add, norm};
pub(super) use sample::{run_head, sample};
pub(super) use wkv4::wkv4;
pub(super) use wkv6::wkv6;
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

pub(super) static SOURCES: [Source; 18] = [
    source!("activate.cu": activate_in_place),
    source!("blend.cu": blend),
    source!("convert.cu": convert),
    source!("embed.cu": embed),
    source!("sample.cu": sample),
    source!("gate.cu": gate),
    Source {
        needs_hopper: true,
        has_dynamic_shared: true,
        ..source!("gemm.cu": gemm_16 gemm_32 gemm_64 gemm_128 gemm_256
            gemm_16_by_input gemm_32_by_input gemm_64_by_input gemm_128_by_input gemm_256_by_input)
    },
    Source { needs_hopper: true, has_dynamic_shared: true, ..source!("gemm_large.cu": gemm_large) },
    source!("matvec.cu": matvec_8 matvec_16 matvec_8_int8 matvec_16_int8 matvec_8_nf4 matvec_16_nf4),
    Source { needs_hopper: true, ..source!("matvec_one.cu": matvec_one matvec_one_int8 matvec_one_nf4) },
    source!("norm.cu": norm_mix_1 norm_mix_2 norm_mix_3 norm_mix_4 norm_mix_6 norm_plain norm_plain_wide add),
    source!("fill.cu": fill),
    source!("sparse.cu": sparse sparse_int8 sparse_nf4),
    source!("widen.cu": widen_int8 widen_nf4),
    source!("wkv4.cu": wkv4),
    source!("wkv6.cu": wkv6_64_f16 wkv6_64_f32 wkv6_8_f16 wkv6_8_f32),
    source!("wkv7_decode.cu": wkv7_decode_f16 wkv7_decode_f32),
    Source { has_dynamic_shared: true, ..source!("wkv7_prefill.cu": wkv7_prefill_f16 wkv7_prefill_f32) },
];

/// Every source gets `common.cuh` without asking.
pub(super) const HEADERS: [(&str, &str); 7] = [
    ("common.cuh", include_str!("common.cuh")),
    ("hopper.cuh", include_str!("hopper.cuh")),
    ("matvec.cuh", include_str!("matvec.cuh")),
    ("quant.cuh", include_str!("quant.cuh")),
    ("tile.cuh", include_str!("tile.cuh")),
    ("wkv7.cuh", include_str!("wkv7.cuh")),
    ("wkv7_chunk.cuh", include_str!("wkv7_chunk.cuh")),
];
