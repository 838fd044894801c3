//! Several coordinators in one pool. Each takes calls, and the one that leads runs all their jobs.
//!
//! `election` decides who leads. A follower keeps its jobs in `forwarding`, so that it can submit them again to the next
//! leader, and a leader keeps track of `followers`.

mod election;
mod followers;
mod forwarding;

use std::time::Duration;

pub(crate) use election::Election;
pub use election::{LinkEnd, Pulse, Reading, Role, StoreCall, Term};
pub(crate) use followers::{Followers, Guest};
pub(crate) use forwarding::Forwarding;

use crate::{Job, Owner, Permit, SequenceId, Update};

/// A leader tells its followers how it stands this often, which also shows that it lives.
const STANDING_INTERVAL: Duration = Duration::from_millis(250);

/// A job with all that a scheduler needs to take it up, for the first time or from another.
#[derive(Debug, Clone)]
pub struct Submission {
    pub owner: Owner,
    pub job: Job,
    /// Whether it is a call's first, and has not been accepted yet.
    pub may_be_refused: bool,
    /// Whether its reader has had news of it from a slot.
    pub has_started: bool,
    /// How many updates its reader has not taken yet.
    pub unread: usize,
}

/// The ids in these messages are the follower's own.
#[derive(Debug, Clone)]
pub enum ToLeader {
    Submit(SequenceId, Box<Submission>),
    Permit(SequenceId, Permit),
    /// The reader has taken this many more updates. The leader sends only a window's worth beyond those.
    Taken(SequenceId, usize),
    Cancel(SequenceId),
    /// The follower is stopping, and so is no successor.
    Stopping,
}

#[derive(Debug, Clone)]
pub enum ToFollower {
    Update(SequenceId, Update),
    Standing(Standing),
    /// The leader is stopping, and this follower is to succeed it.
    TakeOver,
}

/// What a follower needs to know of the pool, to admit calls and to answer probes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Standing {
    pub is_serving: bool,
    pub free_slots: usize,
}
