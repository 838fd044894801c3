//! One stage of a pipeline: a range of layers, a table of state slots, and the steps that run through them.
//!
//! [`Plan`] lays out a stage's buffers and state. [`Stage`] loads its weights into a [`Backend`], and runs `layer.rs`
//! on it, with the time mix of `rwkv4.rs`, `rwkv6.rs` or `rwkv7.rs`. Workers see only the [`Engine`] trait.

mod backend;
mod layer;
mod layout;
mod outputs;
mod parts;
mod plan;
mod processor;
mod rwkv4;
mod rwkv6;
mod rwkv7;
mod scratch;
mod stage;
mod step;

pub use backend::{
    Activation, Backend, Blend, Finished, Job, MatrixUse, Norm, NormKind, NormOutput, Pass, Product, Wkv4, Wkv6, Wkv7,
};
pub use layout::{Buffer, Capacity, Field, Layout, Per, Phase, Precision};
pub use plan::{Costs, Footprint, Plan};
pub use processor::Processor;
pub use stage::Stage;
pub use step::{Command, Emit, Mask, Output, Pick, Row, Step, Want};

use crate::{Result, Tensor};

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

    /// Empties every slot.
    fn clear(&mut self) -> Result<()>;

    /// A slot's state after every submitted step, layer by layer, as [`crate::Shape::state_tensors`] lists it.
    fn read_state(&mut self, slot: u32) -> Result<Vec<Tensor>>;

    /// Replaces a slot's state, given whole and in any order. One that is invalid changes nothing.
    fn write_state(&mut self, slot: u32, state: &[Tensor]) -> Result<()>;
}
