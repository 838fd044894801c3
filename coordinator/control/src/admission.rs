//! Which calls are let in. A call is admitted once, and from then on all its jobs are run, even while the server stops.

use std::collections::{BTreeMap, HashMap};

use crate::scheduler::Queued;
use crate::{CallId, Owner, Settings};

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the server is stopping")]
    Stopping,
    /// The Python SDK knows by the first words of this and the next that a call has had no effect.
    #[error("this coordinator stays out of its pool, whose models or settings are others; its log says which")]
    Outside,
    #[error("this coordinator cannot reach the one that leads its pool; try another")]
    CutOff,
    #[error(
        "{} is at its limit of {limit} {unit} (--max-queued-{unit}); try again later",
        if *is_shared { "this key's share of the queue" } else { "the queue" }
    )]
    QueueFull { is_shared: bool, limit: usize, unit: &'static str },
    #[error("the call has ended")]
    CallEnded,
}

pub(crate) struct Admission {
    max_requests: usize,
    max_tokens: usize,
    /// Each has an equal share of the queue.
    owners: usize,
    calls: HashMap<CallId, Call>,
    /// How many of each owner's calls are [`CallPhase::Preparing`].
    preparing: BTreeMap<Owner, usize>,
    next_id: CallId,
}

struct Call {
    owner: Owner,
    phase: CallPhase,
}

#[derive(Clone, Copy, PartialEq)]
enum CallPhase {
    /// Its body is being read and tokenized. It counts as queued, which is what bounds that work.
    Preparing,
    /// It has queued a job, or will need none.
    Accepted,
}

impl Admission {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self {
            max_requests: settings.max_queued_requests,
            max_tokens: settings.max_queued_tokens,
            owners: 1,
            calls: HashMap::new(),
            preparing: BTreeMap::new(),
            next_id: 0,
        }
    }

    pub(crate) fn set_owners(&mut self, owners: usize) {
        self.owners = owners.max(1);
    }

    /// `queued` is what the owner has in the queue. As many calls as there are `free_slots` will not have to wait.
    pub(crate) fn admit(&mut self, owner: Owner, queued: Queued, free_slots: usize) -> Result<CallId, Refusal> {
        let preparing = self.preparing.get(&owner).copied().unwrap_or(0);
        if preparing + queued.sequences >= self.share(self.max_requests) + free_slots {
            return Err(self.full(self.max_requests, "requests"));
        }
        self.preparing.insert(owner, preparing + 1);
        Ok(self.insert(owner, CallPhase::Preparing))
    }

    pub(crate) fn admit_light(&mut self, owner: Owner) -> CallId {
        self.insert(owner, CallPhase::Accepted)
    }

    /// The call's owner, and whether its next job is its first.
    pub(crate) fn find(&self, call: CallId) -> Result<(Owner, bool), Refusal> {
        let call = self.calls.get(&call).ok_or(Refusal::CallEnded)?;
        Ok((call.owner, call.phase == CallPhase::Preparing))
    }

    /// A call's first job must fit the queue, which other calls' jobs may have filled since its admission. An empty
    /// queue takes any.
    pub(crate) fn check_first_job(&self, tokens: usize, queued: Queued) -> Result<(), Refusal> {
        if queued.sequences >= self.share(self.max_requests) {
            return Err(self.full(self.max_requests, "requests"));
        }
        if queued.sequences > 0 && queued.tokens + tokens > self.share(self.max_tokens) {
            return Err(self.full(self.max_tokens, "tokens"));
        }
        Ok(())
    }

    /// From here on, none of the call's jobs is refused.
    pub(crate) fn accept(&mut self, id: CallId) {
        if let Some(call) = self.calls.get_mut(&id)
            && call.phase == CallPhase::Preparing
        {
            call.phase = CallPhase::Accepted;
            self.preparing.entry(call.owner).and_modify(|count| *count -= 1);
        }
    }

    pub(crate) fn end(&mut self, id: CallId) {
        self.accept(id);
        self.calls.remove(&id);
    }

    pub(crate) fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    #[cfg(test)]
    pub(crate) fn is_empty(&self) -> bool {
        self.calls.is_empty() && self.preparing.values().all(|&count| count == 0)
    }

    fn insert(&mut self, owner: Owner, phase: CallPhase) -> CallId {
        self.next_id += 1;
        self.calls.insert(self.next_id, Call { owner, phase });
        self.next_id
    }

    fn share(&self, limit: usize) -> usize {
        limit.div_ceil(self.owners)
    }

    fn full(&self, limit: usize, unit: &'static str) -> Refusal {
        Refusal::QueueFull { is_shared: self.owners > 1, limit: self.share(limit), unit }
    }
}
