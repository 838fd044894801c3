//! What the control plane has decided, for its driver to carry out.

use std::collections::VecDeque;

use skein_model::engine::{AdapterKey, Capacity, Step};

use crate::status::Totals;
use crate::{
    FollowerId, ModelId, PipelineId, Role, SequenceId, Stages, State, StoreCall, ToFollower, ToLeader, Update, WorkerId,
};

#[derive(Debug)]
pub enum Action {
    /// Asks a worker what the model would cost on it. The answer is [`crate::Event::Described`].
    Describe {
        worker: WorkerId,
        model: ModelId,
    },
    /// Makes a worker that stage of the pipeline, which takes that many `bytes` of its memory.
    Assign {
        pipeline: PipelineId,
        model: ModelId,
        bytes: u64,
        stages: Stages,
        stage: usize,
        capacity: Capacity,
    },
    /// All stages are ready: open the stream of steps.
    Open {
        pipeline: PipelineId,
        stages: Stages,
    },
    /// `sequences` says whose each row is.
    Step {
        pipeline: PipelineId,
        number: u64,
        step: Step,
        sequences: Vec<SequenceId>,
    },
    /// Ends the pipeline's streams and transfers.
    Close(PipelineId),
    Transfer {
        pipeline: PipelineId,
        stages: Stages,
        id: u64,
        slot: u32,
        kind: Transfer,
    },
    Discard(Parked),
    /// Gives each stage its share. The answer is [`crate::Event::AdapterLoaded`]. A pipeline has one load at a time.
    LoadAdapter {
        pipeline: PipelineId,
        stages: Stages,
        adapter: ModelId,
        key: AdapterKey,
    },
    UnloadAdapter {
        pipeline: PipelineId,
        stages: Stages,
        key: AdapterKey,
    },
    /// Ends a membership. A worker that is released exits, and any other joins again if it can.
    Dismiss {
        worker: WorkerId,
        released: bool,
    },
    Deliver(SequenceId, Update),
    /// A model's trial has ended. Unless it is ready, the control plane has forgotten the model.
    Tried(ModelId, Trial),
    /// The answer is [`crate::Event::StoreRead`]. There is one call at a time.
    Store(StoreCall),
    /// Ends all links to other coordinators. A follower then opens one to its leader, and again whenever that ends.
    Become(Role),
    ToLeader(ToLeader),
    ToFollower(FollowerId, ToFollower),
    /// Tells the operator of a change in the pool. No client's text gets into these.
    Log {
        text: String,
        is_warning: bool,
    },
}

/// How the first load of a model ended.
#[derive(Debug, Clone, PartialEq)]
pub enum Trial {
    Ready,
    /// It would fit once the models that it replaces have gone.
    NeedsRoom,
    Failed(String),
}

/// A move of one slot's state, on all stages of its pipeline.
#[derive(Debug, Clone)]
pub enum Transfer {
    /// To the workers' own host memory, under the transfer's id.
    Park,
    /// From other workers' host memory.
    Pull(Parked),
    /// To the coordinator.
    Snapshot,
    /// From the coordinator.
    Restore(State),
}

/// A state that waits in the host memory of those stages' workers.
#[derive(Debug, Clone)]
pub struct Parked {
    pub key: u64,
    pub stages: Stages,
}

/// Where the parts of the state machine put what they decide, and count it.
pub(crate) struct Outbox {
    actions: VecDeque<Action>,
    next_id: u64,
    pub(crate) totals: Totals,
}

impl Outbox {
    pub(crate) fn new(first_id: u64) -> Self {
        Self { actions: VecDeque::new(), next_id: first_id, totals: Totals::default() }
    }

    pub(crate) fn push(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    pub(crate) fn info(&mut self, text: String) {
        self.push(Action::Log { text, is_warning: false });
    }

    pub(crate) fn warn(&mut self, text: String) {
        self.push(Action::Log { text, is_warning: true });
    }

    pub(crate) fn pop(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.actions.is_empty()
    }

    /// An id for a pipeline, a transfer or the load of an adapter.
    pub(crate) fn new_id(&mut self) -> u64 {
        self.next_id = self.next_id.wrapping_add(1);
        self.next_id
    }
}
