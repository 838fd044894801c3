//! What the control plane is told.

use skein_model::engine::{AdapterKey, RowOutput, StepTime};

use crate::{
    CallId, Fit, FollowerId, LinkEnd, Member, ModelId, ModelSettings, Permit, PipelineId, Reading, SequenceId, State,
    ToFollower, ToLeader, WorkerId,
};

#[derive(Debug)]
pub enum Event {
    Joined(WorkerId, Member),
    /// Its connection closed, or it stopped answering.
    Left(WorkerId),
    Drain(WorkerId),
    Described {
        worker: WorkerId,
        model: ModelId,
        fit: Result<Fit, String>,
    },
    AddModel(ModelId, ModelSettings, Commitment),
    /// Any sequences that it still has fail.
    RemoveModel(ModelId),
    /// How many owners share the queue.
    Owners(usize),
    Report {
        pipeline: PipelineId,
        stage: usize,
        report: Report,
    },
    Transferred {
        pipeline: PipelineId,
        transfer: u64,
        outcome: Outcome,
    },
    AdapterLoaded {
        pipeline: PipelineId,
        key: AdapterKey,
        outcome: AdapterOutcome,
    },
    /// Nobody reads the sequence's updates any more.
    Cancel(SequenceId),
    /// How many of its updates the sequence's reader has not taken yet.
    Backlog(SequenceId, usize),
    Permit(SequenceId, Permit),
    /// The last byte of the call's response is out, or its client has left.
    CallEnded(CallId),
    /// What the store says of the leader, unless it gave no answer.
    StoreRead(Option<Reading>),
    /// The leader has let this coordinator in.
    LinkOpened,
    /// The link to the leader has ended, or could not be opened.
    LinkEnded(LinkEnd),
    FromLeader(ToFollower),
    FollowerJoined(FollowerId),
    FollowerLeft(FollowerId),
    FromFollower(FollowerId, ToLeader),
    /// The coordinator is to finish the calls that it has, and take no more.
    Stop,
    /// Deadlines are checked at each of these.
    Tick,
}

/// How hard the pool tries to run a model.
#[derive(Debug, Clone, PartialEq)]
pub enum Commitment {
    /// For ever. A fixed pool that cannot run it at its first try is hopeless.
    Required,
    /// For ever.
    Kept,
    /// Once, and it is kept if that works. The models that it `replaces` will be removed after that.
    Trial { replaces: Vec<ModelId> },
}

/// What a stage says.
#[derive(Debug)]
pub enum Report {
    /// The share of its weights that it has loaded.
    Loaded(f32),
    Ready(StepTime),
    Progress(Progress),
    /// The outputs of a step, which come from the last stage.
    Result {
        number: u64,
        rows: Vec<RowOutput>,
    },
    Failed(Fault, String),
}

/// Where a stage is in its stream of steps. From this the watchdog tells a stuck stage from a dark link.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Progress {
    /// Steps that have arrived whole, and steps that the device has finished.
    pub received: u64,
    pub finished: u64,
    /// The chunks of activations that have arrived. On a slow link, these show that a large step is on its way.
    pub chunks: u64,
    /// Whether it is the first stage, and holds a step back for a token that the last has not returned.
    pub awaits_token: bool,
    /// Whether the device is busy with another model. The worker's own watchdog bounds that.
    pub awaits_turn: bool,
    /// The share of the last second or so in which the device had work.
    pub busy: f32,
}

/// Where a stage's failure lies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    Own,
    /// The link by which it gets its steps.
    LinkBefore,
    /// The link by which it feeds the next stage. The last stage's leads back to the first.
    LinkAfter,
    /// The worker no longer answers.
    Gone,
}

/// How the load of an adapter into a pipeline ended.
#[derive(Debug)]
pub enum AdapterOutcome {
    Loaded,
    /// A stage said no, and serves on. Others may have loaded it.
    Refused(String),
    /// A stage has gone, or has lost its assignment.
    Broken,
}

/// How a [`crate::Transfer`] ended.
#[derive(Debug)]
pub enum Outcome {
    /// With the state, if it was a snapshot.
    Done(Option<State>),
    /// Every stage answered, and at least one said no.
    Refused,
    /// A stage did not answer, so it may still act later.
    Unknown,
}
