//! The operations. Each `.cu` file opens with its formula and the bytes that it moves, and the `.rs` file of
//! its operation launches it. Their `#[repr(C)]` structs mirror the kernels' parameters, field for field.

mod activate;
mod adapt;
mod blas;
mod blend;
mod choice;
mod convert;
mod decaying;
mod deep_embed;
mod embed;
mod gate;
mod gemm;
mod gemm_large;
mod gemm_mma;
mod gemm_quantised;
mod gla;
mod matvec;
mod multiply;
mod norm;
mod quantise;
mod sample;
mod scale;
mod sources;
mod sparse;
mod tensor_map;
mod wkv4;
mod wkv6;
mod wkv7;
mod wkv7_merge;

pub(super) use adapt::adapt;
pub(super) use blend::blend;
pub(super) use convert::Uploader;
pub(super) use deep_embed::deep_embed;
pub(super) use embed::embed;
pub(super) use gate::gate;
pub(super) use gla::gla;
pub(super) use multiply::{Multiplier, multiply};
pub(super) use norm::{add, norm};
pub(super) use sample::{run_head, sample};
pub(super) use scale::scale;
pub(super) use sources::{HEADERS, SOURCES, Source};
pub(super) use wkv4::wkv4;
pub(super) use wkv6::wkv6;
pub(super) use wkv7::{Recurrence, wkv7};
pub(super) use wkv7_merge::merge_logs;
#[cfg(test)]
pub(super) use {choice::Choice, choice::choose, multiply::describe};
