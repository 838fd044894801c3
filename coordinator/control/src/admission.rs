//! Which calls are let in. A call is admitted once, and from then on all its jobs are run, even while the server stops.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use crate::scheduler::Queued;
use crate::{CallId, Owner, Settings};

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the server is stopping")]
    Stopping,
    #[error("{queue} is at its limit of {limit} {unit} (--max-queued-{unit}); try again later")]
    QueueFull { queue: &'static str, limit: usize, unit: &'static str },
    #[error("the call has ended")]
    CallEnded,
}

pub(crate) struct Admission {
    /// Each owner has an equal share of the queue.
    max_requests: usize,
    max_tokens: usize,
    is_shared: bool,
    drain_timeout: Duration,
    calls: HashMap<CallId, Call>,
    /// How many of each owner's calls are [`CallPhase::Preparing`].
    preparing: BTreeMap<Owner, usize>,
    next_id: CallId,
    stopping_since: Option<Instant>,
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
            max_requests: settings.max_queued_requests.div_ceil(settings.owners),
            max_tokens: settings.max_queued_tokens.div_ceil(settings.owners),
            is_shared: settings.owners > 1,
            drain_timeout: settings.drain_timeout,
            calls: HashMap::new(),
            preparing: BTreeMap::new(),
            next_id: 0,
            stopping_since: None,
        }
    }

    /// `queued` is what the owner has in the queue. As many calls as there are `free_slots` will not have to wait.
    pub(crate) fn admit(&mut self, owner: Owner, queued: Queued, free_slots: usize) -> Result<CallId, Refusal> {
        let preparing = self.preparing.get(&owner).copied().unwrap_or(0);
        if !self.is_stopping() && preparing + queued.sequences >= self.max_requests + free_slots {
            return Err(self.full(self.max_requests, "requests"));
        }
        let call = self.insert(owner, CallPhase::Preparing)?;
        self.preparing.insert(owner, preparing + 1);
        Ok(call)
    }

    pub(crate) fn admit_light(&mut self, owner: Owner) -> Result<CallId, Refusal> {
        self.insert(owner, CallPhase::Accepted)
    }

    pub(crate) fn owner(&self, call: CallId) -> Result<Owner, Refusal> {
        self.calls.get(&call).map(|call| call.owner).ok_or(Refusal::CallEnded)
    }

    /// Takes a job of that many tokens. A call's first must fit the queue, which other calls' jobs may have filled since
    /// its admission. An empty queue takes any.
    pub(crate) fn accept(&mut self, id: CallId, tokens: usize, queued: Queued) -> Result<(), Refusal> {
        let is_first = self.calls.get(&id).is_some_and(|call| call.phase == CallPhase::Preparing);
        if is_first && queued.sequences >= self.max_requests {
            return Err(self.full(self.max_requests, "requests"));
        }
        if is_first && queued.sequences > 0 && queued.tokens + tokens > self.max_tokens {
            return Err(self.full(self.max_tokens, "tokens"));
        }
        self.stop_preparing(id);
        Ok(())
    }

    pub(crate) fn end(&mut self, id: CallId) {
        self.stop_preparing(id);
        self.calls.remove(&id);
    }

    pub(crate) fn stop(&mut self, now: Instant) {
        self.stopping_since.get_or_insert(now);
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stopping_since.is_some()
    }

    pub(crate) fn has_stopped(&self, now: Instant) -> bool {
        self.stopping_since.is_some_and(|since| self.calls.is_empty() || now - since > self.drain_timeout)
    }

    #[cfg(test)]
    pub(crate) fn is_empty(&self) -> bool {
        self.calls.is_empty() && self.preparing.values().all(|&count| count == 0)
    }

    fn insert(&mut self, owner: Owner, phase: CallPhase) -> Result<CallId, Refusal> {
        if self.is_stopping() {
            return Err(Refusal::Stopping);
        }
        self.next_id += 1;
        self.calls.insert(self.next_id, Call { owner, phase });
        Ok(self.next_id)
    }

    fn stop_preparing(&mut self, id: CallId) {
        if let Some(call) = self.calls.get_mut(&id)
            && call.phase == CallPhase::Preparing
        {
            call.phase = CallPhase::Accepted;
            self.preparing.entry(call.owner).and_modify(|count| *count -= 1);
        }
    }

    fn full(&self, limit: usize, unit: &'static str) -> Refusal {
        let queue = if self.is_shared { "this key's share of the queue" } else { "the queue" };
        Refusal::QueueFull { queue, limit, unit }
    }
}
