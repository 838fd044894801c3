//! Skein's gRPC protocols. The `.proto` files beside this crate are their reference.

#[cfg(feature = "cluster")]
pub mod cluster;
#[doc(hidden)]
pub mod security;
#[doc(hidden)]
pub mod transport;

/// The client API, `skein.v1`.
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/skein.v1.rs"));

    /// An encoded `FileDescriptorSet`, for reflection.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/client.bin"));
}
