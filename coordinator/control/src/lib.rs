//! Everything that a coordinator decides, as one state machine: [`Event`]s and the time go in, and [`Action`]s come
//! out. It does no I/O and sees no text, so the simulation runs this very code on a virtual clock.
//!
//! - `coordinator` is the whole, and `admission` lets its calls in.
//! - `peers` decides which of several coordinators leads, and carries the others' jobs to it.
//! - `serving` is the leader's work. In it, `pool` forms pipelines from the workers and ends those that fail, and a
//!   `scheduler` for each model gives sequences their slots and puts their rows into steps.
//!
//! This crate is internal to Skein: its items change with the `skein` binary. Programs use `skein-sdk`.

mod action;
mod admission;
mod coordinator;
mod event;
mod job;
mod peers;
pub mod planner;
mod pool;
mod scheduler;
mod serving;
mod settings;
#[cfg(test)]
mod simulation;
pub mod status;

use std::ops::Range;
use std::sync::Arc;

use skein_model::Tensor;

pub use action::{Action, Parked, Transfer, Trial};
pub use admission::Refusal;
pub use coordinator::{Control, Health, Submitted};
pub use event::{AdapterOutcome, Commitment, Event, Fault, Outcome, Progress, Report};
pub use job::{Failure, InitialState, Job, Permit, SamplingParams, Task, Update};
pub use peers::{LinkEnd, Pulse, Reading, Role, Standing, StoreCall, Submission, Term, ToFollower, ToLeader};
pub use pool::{Fit, Member};
pub use settings::{AdapterSettings, ModelSettings, Settings};
pub use skein_model::engine::Logprobs;

/// New at each start of a coordinator.
pub type CoordinatorId = u64;
/// One link from a follower to this leader.
pub type FollowerId = u64;
pub type WorkerId = u64;
/// One set of weights with its settings, or an adapter on one. A model that is replaced gets another, and all
/// coordinators agree on it.
pub type ModelId = u64;
/// The workers know it as their assignment's id.
pub type PipelineId = u64;
/// A client's call, which may need any number of sequences.
pub type CallId = u64;
/// Ids grow, so a lower one is an older sequence.
pub type SequenceId = u64;
/// A pipeline's workers, each with its layers.
pub type Stages = Arc<[(WorkerId, Range<usize>)]>;
/// One sequence's state in all layers.
pub type State = Arc<[Tensor]>;

/// Whose call it is, by a number that all coordinators agree on. Owners get fair shares of the queue and the slots, and
/// never share a cached prefix.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner(pub u128);
