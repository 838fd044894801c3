//! What RWKV is: checkpoints, tokenizers, the sampling rule, the layer written once over a back-end trait, and the
//! plain reference that every back end is held against. This crate knows no network and no GPU.
//!
//! It is internal to Skein: its items change with the `skein` binary. Programs use `skein-sdk`.

mod adapter;
mod checkpoint;
pub mod engine;
mod error;
pub mod quant;
mod recycler;
pub mod reference;
pub mod sampling;
mod shape;
mod state_file;
mod tensor;
mod tokenizer;
mod version;
mod weights;

pub use adapter::{Adapter, AdapterSize, Factors};
pub use checkpoint::{ChatConfig, Checkpoint, Lora, listing, read_tensors};
pub use error::{Error, Result};
pub use quant::Quant;
pub use recycler::Recycler;
pub use shape::{Ranks, Shape, Switches};
pub use state_file::{Context, StateFile};
pub use tensor::{DType, Tensor, TensorDesc};
pub use tokenizer::Tokenizer;
pub use version::{FeedForward, LayerSpec, Mixer, Version};
pub use weights::{MatrixSource, Weights};
