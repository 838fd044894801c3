//! Every kernel, with its source and the cards that can run it.

use skein_model::Quant;

use super::*;
use crate::cuda::class::Abilities;
use crate::cuda::slots::Fill;

pub(in crate::cuda) struct Source {
    pub(in crate::cuda) file: &'static str,
    pub(in crate::cuda) text: &'static str,
    /// Each with the size of the parameter that its launcher passes. Compiling fails if the kernel's differs.
    pub(in crate::cuda) kernels: &'static [(&'static str, usize)],
    /// The formats of matrix for which it is compiled, one at a time.
    pub(in crate::cuda) formats: &'static [Option<Quant>],
    pub(in crate::cuda) runs_on: fn(Abilities) -> bool,
    pub(in crate::cuda) has_dynamic_shared: bool,
}

macro_rules! source {
    ($file:literal, $($parameter:ty: $($kernel:ident)+),+) => {
        Source {
            file: $file,
            text: include_str!($file),
            kernels: &[$($((stringify!($kernel), size_of::<$parameter>())),+),+],
            formats: &[None],
            runs_on: |_| true,
            has_dynamic_shared: false,
        }
    };
}

const QUANTISED: &[Option<Quant>] = &[Some(Quant::Int8), Some(Quant::Nf4), Some(Quant::Fp8)];
const EVERY_FORMAT: &[Option<Quant>] = &[None, Some(Quant::Int8), Some(Quant::Nf4), Some(Quant::Fp8)];

pub(in crate::cuda) static SOURCES: &[Source] = &[
    source!("activate.cu", activate::Activate: activate_in_place),
    source!("adapt.cu", adapt::Adapt: adapt_down adapt_up),
    source!("blend.cu", blend::Blend: blend),
    source!("convert.cu", convert::Convert: convert),
    source!("deep_embed.cu", deep_embed::DeepEmbed: deep_embed),
    source!("embed.cu", embed::Embed: embed),
    source!("fill.cu", Fill: fill),
    source!("gate.cu", gate::Gate: gate),
    Source {
        runs_on: Abilities::has_wgmma,
        has_dynamic_shared: true,
        ..source!("gemm.cu", gemm::Gemm: gemm_16 gemm_32 gemm_64 gemm_128 gemm_256
            gemm_16_by_input gemm_32_by_input gemm_64_by_input gemm_128_by_input gemm_256_by_input)
    },
    Source {
        runs_on: Abilities::has_wgmma,
        has_dynamic_shared: true,
        ..source!("gemm_large.cu", gemm_large::GemmLarge: gemm_large)
    },
    Source {
        formats: EVERY_FORMAT,
        runs_on: |card| !card.has_wgmma(),
        has_dynamic_shared: true,
        ..source!("gemm_mma.cu", gemm_mma::GemmMma: gemm_mma_16 gemm_mma_32 gemm_mma_64 gemm_mma_128)
    },
    Source {
        formats: QUANTISED,
        runs_on: Abilities::has_wgmma,
        has_dynamic_shared: true,
        ..source!("gemm_quantised.cu", gemm_quantised::GemmQuantised:
            gemm_quantised_16 gemm_quantised_32 gemm_quantised_64 gemm_quantised_128 gemm_quantised_192
            gemm_quantised_256)
    },
    source!("gla_decode.cu",
        decaying::Decaying: gla_decode_64_f16 gla_decode_64_f32 gla_decode_128_f16 gla_decode_128_f32),
    Source {
        has_dynamic_shared: true,
        ..source!("gla_prefill.cu",
            decaying::Decaying: gla_prefill_64_f16 gla_prefill_64_f32 gla_prefill_128_f16 gla_prefill_128_f32)
    },
    Source { formats: EVERY_FORMAT, ..source!("matvec.cu", matvec::Matvec: matvec) },
    Source { runs_on: Abilities::overlaps_launches, ..source!("matvec_one.cu", matvec::Matvec: matvec_one) },
    source!("norm.cu",
        norm::Norm: norm_mix_1 norm_mix_2 norm_mix_3 norm_mix_4 norm_mix_5 norm_mix_6
            norm_mix_3_wide norm_mix_5_wide norm_mix_6_wide norm_plain norm_plain_wide,
        norm::Residual: add),
    Source { runs_on: Abilities::has_fp8, ..source!("quantise.cu", quantise::Quantise: quantise_fp8) },
    source!("sample.cu", sample::Sample: sample),
    source!("scale.cu", scale::Scale: scale),
    Source { formats: EVERY_FORMAT, ..source!("sparse.cu", sparse::Sparse: sparse) },
    source!("wkv4.cu", wkv4::Wkv4: wkv4),
    source!("wkv6.cu", decaying::Decaying: wkv6_64_f16 wkv6_64_f32 wkv6_8_f16 wkv6_8_f32),
    Source {
        has_dynamic_shared: true,
        ..source!("wkv6_prefill.cu", decaying::Decaying: wkv6_prefill_64_f16 wkv6_prefill_64_f32)
    },
    source!("wkv7_decode.cu", wkv7::Wkv7: wkv7_decode_f16 wkv7_decode_f32),
    source!("wkv7_deferred.cu", wkv7::Wkv7Deferred: wkv7_deferred),
    source!("wkv7_merge.cu", wkv7_merge::Wkv7Merge: wkv7_merge),
    Source { has_dynamic_shared: true, ..source!("wkv7_prefill.cu", wkv7::Wkv7: wkv7_prefill_f16 wkv7_prefill_f32) },
    source!("wkv7_serial.cu", wkv7::Wkv7Serial: wkv7_serial_f16 wkv7_serial_f32),
];

/// Every source gets `common.cuh` without asking.
pub(in crate::cuda) const HEADERS: [(&str, &str); 14] = [
    ("barrier.cuh", include_str!("barrier.cuh")),
    ("common.cuh", include_str!("common.cuh")),
    ("decaying.cuh", include_str!("decaying.cuh")),
    ("fragments.cuh", include_str!("fragments.cuh")),
    ("gla.cuh", include_str!("gla.cuh")),
    ("hopper.cuh", include_str!("hopper.cuh")),
    ("matvec.cuh", include_str!("matvec.cuh")),
    ("quant.cuh", include_str!("quant.cuh")),
    ("scan.cuh", include_str!("scan.cuh")),
    ("tile.cuh", include_str!("tile.cuh")),
    ("values.cuh", include_str!("values.cuh")),
    ("wkv7.cuh", include_str!("wkv7.cuh")),
    ("wkv7_chunk.cuh", include_str!("wkv7_chunk.cuh")),
    ("wkv7_log.cuh", include_str!("wkv7_log.cuh")),
];
