//! The protocol between coordinators and workers, `skein.cluster.v1`, and its conversions to and from `skein-model`.
//! These Rust items are internal to Skein.

mod convert;
mod tensors;

pub use convert::status_of;
pub use tensors::{Assembler, chunks, receive};

include!(concat!(env!("OUT_DIR"), "/skein.cluster.v1.rs"));

/// An encoded `FileDescriptorSet`, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/cluster.bin"));

/// The revision that this release speaks. A later one adds to it, and goes on understanding this one.
pub const PROTOCOL: u32 = 6;
/// The revision of the first release whose protocol only grows.
pub const OLDEST_PROTOCOL: u32 = 6;
