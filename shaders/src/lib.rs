//! Skein's WGPU back end.
