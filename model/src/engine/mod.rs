//! One stage of a pipeline: a range of layers, a table of state slots, and the steps that run through them.
//!
//! [`Plan`] lays out a stage's buffers and state. [`Stage`] loads its weights into a [`Backend`], and runs `layer.rs`
//! on it, with the time mix of `rwkv4.rs`, `rwkv6.rs` or `rwkv7.rs`, and `feed_forward.rs`. Workers see only the
//! [`Engine`] trait.

mod backend;
mod feed_forward;
mod held;
mod layer;
mod layout;
mod output;
mod parts;
mod plan;
mod processor;
mod rwkv4;
mod rwkv6;
mod rwkv7;
mod sampled;
mod scratch;
mod stage;
mod step;
mod timing;

pub use backend::{
    Activation, Adaptation, Backend, Batch, Blend, DeepEmbed, Factor, Finished, Gla, Input, Matmul, MatrixUse, Norm,
    NormKind, NormOutput, Pass, Route, Wkv4, Wkv6, Wkv7, head_windows,
};
pub use layout::{Buffer, Capacity, Field, Layout, Per, Phase, Precision};
pub use output::{Logprobs, MAX_TOP_LOGPROBS, Output, OutputKind, RowOutput};
pub use plan::{Costs, Footprint, Plan};
pub use processor::{Processor, ShapeLimits};
pub use sampled::Sampled;
pub use stage::Stage;
pub use step::{AdapterKey, Command, LogitRow, Mask, Row, Step};
pub use timing::StepTime;

use crate::{Adapter, Result, Tensor};

/// A loaded stage on some device. Steps finish in the order in which they were submitted.
pub trait Engine {
    /// Starts a step. `inputs` are the tensors that the stage before put out, if there is one. A step that is
    /// [`crate::Error::Invalid`] changes nothing.
    fn submit(&mut self, step: &Step, inputs: &[Tensor]) -> Result<()>;

    /// Whether another step may be submitted before the oldest is polled.
    fn has_room(&self) -> bool;

    /// The oldest step's output, if it has finished. This does not wait.
    fn poll(&mut self) -> Result<Option<Output>>;

    /// Submits a step to an idle engine, and waits for its output.
    fn run(&mut self, step: &Step, inputs: &[Tensor]) -> Result<Output> {
        self.submit(step, inputs)?;
        loop {
            if let Some(output) = self.poll()? {
                return Ok(output);
            }
        }
    }

    /// Takes the stage's share of an adapter for its model's shape. If this fails, the engine is as it was.
    fn load_adapter(&mut self, key: AdapterKey, adapter: &Adapter) -> Result<()>;

    /// Frees an adapter, if it is loaded. A later row of a slot that still has it is invalid.
    fn unload_adapter(&mut self, key: AdapterKey) -> Result<()>;

    /// What the loaded adapters take of the device's memory, at most.
    fn adapter_bytes(&self) -> u64;

    /// Empties every slot, and frees every adapter.
    fn clear(&mut self) -> Result<()>;

    /// The same weights with another number of slots, all of them empty, and no adapter. The engine must be idle.
    fn with_slots(self: Box<Self>, slots: usize) -> Result<Box<dyn Engine>>;

    /// One layer of a slot's state after every submitted step, as [`crate::Shape::state_tensors`] lists it. State moves a
    /// layer at a time, so that steps can run in between.
    fn read_state(&mut self, slot: u32, layer: usize) -> Result<Vec<Tensor>>;

    /// Replaces one layer of a slot's state, given in the same order. One that is invalid changes nothing.
    fn write_state(&mut self, slot: u32, layer: usize, state: &[Tensor]) -> Result<()>;
}
