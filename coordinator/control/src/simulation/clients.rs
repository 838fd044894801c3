//! The simulated clients. They check what they get, and that each refusal and failure has a cause.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::solo::{permit, solo};
use super::workers::{POISON, Workers};
use super::world::{Agenda, Happening, Node};
use crate::{
    CallId, Control, Event, Failure, Job, ModelId, Owner, Refusal, SequenceId, Settings, Submitted, Task, Update,
};

/// A pipeline takes no sequences while it parks its own for a successor, which the workers cannot see. A stuck one
/// does that until its watchdog ends it.
const LONGEST_HANDOVER: Duration = Duration::from_secs(4);
/// A paused sequence still gets the tokens of its rows in flight.
const TOKENS_IN_FLIGHT: usize = 2;

pub(super) struct Clients {
    settings: Settings,
    calls: Vec<Call>,
    /// One for each job that was submitted.
    pub(super) requests: Vec<Request>,
    indexes: BTreeMap<(Node, SequenceId), usize>,
    pub(super) stopping: BTreeSet<Node>,
    /// Whether jobs may run at another coordinator, whose ids for them the clients never learn.
    pub(super) is_pool: bool,
    /// How often each kind of thing has happened.
    pub(super) seen: BTreeMap<&'static str, u64>,
}

struct Call {
    node: Node,
    id: CallId,
    model: ModelId,
    owner: Owner,
    jobs: VecDeque<Job>,
    has_submitted: bool,
    has_ended: bool,
}

pub(super) struct Request {
    pub(super) job: Job,
    pub(super) updates: Vec<Update>,
    call: usize,
    id: SequenceId,
    /// Whether it has yet to hear that the leader has taken it.
    may_be_refused: bool,
    has_cache_hit: bool,
    submitted: Instant,
    /// How many moves the workers had refused by then, and how many pipelines had crashed.
    refusals_before: u64,
    crashes_before: u64,
    /// When it was cancelled, or lost with its coordinator.
    cancelled: Option<Instant>,
    /// Since when its reader has taken nothing, and how many updates wait for it.
    stall: Option<(Instant, usize)>,
}

impl Request {
    fn has_ended(&self) -> bool {
        self.cancelled.is_some() || self.updates.last().is_some_and(Update::is_last)
    }
}

impl Clients {
    pub(super) const OWNERS: usize = 2;

    pub(super) fn new(settings: Settings) -> Self {
        Self {
            settings,
            calls: Vec::new(),
            requests: Vec::new(),
            indexes: BTreeMap::new(),
            stopping: BTreeSet::new(),
            is_pool: false,
            seen: BTreeMap::new(),
        }
    }

    pub(super) fn call(
        &mut self,
        node: Node,
        owner: Owner,
        jobs: Vec<Job>,
        leader_unheard_for: Duration,
        control: &mut Control,
        agenda: &mut Agenda,
    ) {
        let share = self.settings.max_queued_requests / Self::OWNERS;
        let open = self.calls.iter().filter(|call| call.owner == owner && !call.has_ended);
        match control.admit(owner) {
            Ok(id) => {
                if !self.is_pool {
                    assert!(self.stopping.is_empty(), "a call was admitted after the stop");
                    let slots: usize = control.status().pipelines.iter().map(|pipeline| pipeline.slots).sum();
                    let unsubmitted = open.filter(|call| !call.has_submitted);
                    assert!(unsubmitted.count() < share + slots, "too many calls are being tokenized");
                }
                let model = jobs[0].model;
                self.calls.push(Call {
                    node,
                    id,
                    model,
                    owner,
                    jobs: jobs.into(),
                    has_submitted: false,
                    has_ended: false,
                });
                agenda.soon(Happening::NextJob(node, self.calls.len() - 1));
            }
            Err(Refusal::Stopping) if self.stopping.contains(&node) => self.note("stopping"),
            Err(Refusal::CutOff) if leader_unheard_for > self.settings.eviction_timeout => self.note("cut off"),
            Err(Refusal::QueueFull { .. }) if open.count() + self.lingering(owner, agenda.now).count() >= share => {
                self.note("queue full")
            }
            Err(refusal) => panic!("a call was refused for no reason: {refusal}"),
        }
    }

    /// Submits the call's next job, or else ends the call.
    pub(super) fn next_job(&mut self, index: usize, workers: &Workers, control: &mut Control, now: Instant) {
        let call = &mut self.calls[index];
        if let Some(job) = call.jobs.pop_front() {
            match control.submit(call.id, job.clone(), now) {
                Ok(Submitted { id, may_be_refused }) => {
                    assert!(!(may_be_refused && call.has_submitted), "a call may be refused halfway");
                    call.has_submitted = true;
                    self.indexes.insert((call.node, id), self.requests.len());
                    return self.requests.push(Request {
                        job,
                        updates: Vec::new(),
                        call: index,
                        id,
                        may_be_refused,
                        has_cache_hit: false,
                        submitted: now,
                        refusals_before: workers.refusals,
                        crashes_before: workers.crashes,
                        cancelled: None,
                        stall: None,
                    });
                }
                Err(refusal) => {
                    assert!(!call.has_submitted, "a call was refused halfway: {refusal}");
                    let owner = call.owner;
                    assert!(self.is_full(owner, &job, now), "a job was refused for no reason: {refusal}");
                    self.note("queue full");
                }
            }
        }
        self.calls[index].has_ended = true;
        control.handle(Event::CallEnded(self.calls[index].id), now);
    }

    /// The owner's requests of whose end the leader may not have heard, since their link has yet to time out.
    fn lingering(&self, owner: Owner, now: Instant) -> impl Iterator<Item = &Request> {
        let is_recent = move |time: Instant| self.is_pool && now - time <= self.settings.eviction_timeout;
        let recent = self.requests.iter().filter(move |request| request.cancelled.is_some_and(is_recent));
        recent.filter(move |request| self.calls[request.call].owner == owner)
    }

    fn is_full(&self, owner: Owner, job: &Job, now: Instant) -> bool {
        let open =
            self.requests.iter().filter(|request| self.calls[request.call].owner == owner && !request.has_ended());
        let open = open.chain(self.lingering(owner, now));
        let tokens: Vec<_> = open.map(|request| request.job.prompt.len() + self.most_written(request)).collect();
        tokens.len() >= self.settings.max_queued_requests / Self::OWNERS
            || tokens.iter().sum::<usize>() + job.prompt.len() > self.settings.max_queued_tokens / Self::OWNERS
    }

    /// In a pool, the leader also counts the tokens that a link has yet to deliver.
    fn most_written(&self, request: &Request) -> usize {
        if !self.is_pool {
            return request.updates.len();
        }
        let on_the_way = self.settings.reader_window(&request.job.task) + TOKENS_IN_FLIGHT;
        solo(&request.job).len().min(request.updates.len() + on_the_way)
    }

    /// The calls through a coordinator that has died end where they are.
    pub(super) fn lose_calls(&mut self, node: Node, now: Instant) {
        let is_lost = |request: &&mut Request| self.calls[request.call].node == node && !request.has_ended();
        for request in self.requests.iter_mut().filter(is_lost) {
            request.cancelled = Some(now);
        }
        for call in self.calls.iter_mut().filter(|call| call.node == node) {
            call.has_ended = true;
        }
    }

    pub(super) fn has_calls_at(&self, node: Node) -> bool {
        self.calls.iter().any(|call| call.node == node && !call.has_ended)
    }

    pub(super) fn uses(&self, model: ModelId) -> bool {
        self.calls.iter().any(|call| call.model == model && !call.has_ended)
    }

    pub(super) fn cancel(&mut self, index: usize, agenda: &mut Agenda) -> Option<(Node, SequenceId)> {
        let request = self.requests.get_mut(index).filter(|request| !request.has_ended())?;
        request.cancelled = Some(agenda.now);
        let node = self.calls[request.call].node;
        agenda.soon(Happening::NextJob(node, request.call));
        Some((node, request.id))
    }

    pub(super) fn stall_reader(&mut self, index: usize, time: Duration, agenda: &mut Agenda) {
        if let Some(request) = self.requests.get_mut(index).filter(|request| request.stall.is_none()) {
            request.stall = Some((agenda.now, 0));
            agenda.after(time, Happening::ReaderWakes(self.calls[request.call].node, index));
        }
    }

    pub(super) fn wake_reader(&mut self, index: usize) -> Event {
        self.requests[index].stall = None;
        Event::Backlog(self.requests[index].id, 0)
    }

    /// Gives the reader's backlog, if it has one.
    pub(super) fn deliver(
        &mut self,
        node: Node,
        id: SequenceId,
        update: Update,
        workers: &Workers,
        agenda: &mut Agenda,
    ) -> Option<Event> {
        let index = self.indexes[&(node, id)];
        // A cancellation waits while its coordinator is frozen.
        if self.is_pool && self.requests[index].cancelled.is_some() {
            return None;
        }
        assert!(!self.requests[index].has_ended(), "request {index} got {update:?} after its end");
        match &update {
            Update::Queued => {
                assert!(std::mem::take(&mut self.requests[index].may_be_refused), "request {index} was queued twice");
                return None;
            }
            Update::Cached(_) => {
                let request = &mut self.requests[index];
                assert!(
                    !request.has_cache_hit && request.updates.is_empty(),
                    "request {index} would miscount its usage"
                );
                request.has_cache_hit = true;
                self.note("cache hit");
                return None;
            }
            Update::Failed(failure) => {
                let kind = self.check_cause(index, failure, workers, agenda.now);
                self.note(kind);
            }
            _ => assert!(!self.requests[index].may_be_refused, "request {index} ran before it was queued"),
        }
        let request = &mut self.requests[index];
        if update.is_last() {
            agenda.soon(Happening::NextJob(node, request.call));
        }
        request.updates.push(update);
        if matches!(&request.job.task, Task::Generate(params) if params.permit.mask.is_some()) {
            agenda.soon(Happening::Event(node, Event::Permit(id, permit(request.updates.len()))));
        }

        let window = self.settings.reader_window(&request.job.task);
        let (_, unread) = request.stall.as_mut()?;
        *unread += 1;
        let unread = *unread;
        assert!(unread <= window + TOKENS_IN_FLIGHT + 1, "request {index} ran on past its reader");
        if unread == window {
            self.note("pause");
        }
        Some(Event::Backlog(id, unread))
    }

    /// Gives the name of the failure's kind.
    fn check_cause(&self, index: usize, failure: &Failure, workers: &Workers, now: Instant) -> &'static str {
        let request = &self.requests[index];
        let record = workers.record_of(request.id);
        let waited = now - request.submitted;
        let (kind, has_cause) = match failure {
            // In a pool, whatever holds up a link holds up the reader's acknowledgements too.
            Failure::SlowReader(timeout) if self.is_pool => ("slow reader", waited > *timeout),
            Failure::NoSlot(timeout) if self.is_pool => ("no slot", request.updates.is_empty() && waited > *timeout),
            Failure::NoPipeline { timeout, .. } if self.is_pool => ("no pipeline", waited > *timeout),
            Failure::Crashed(_) if self.is_pool => {
                ("crashed, though innocent", workers.crashes - request.crashes_before >= 3)
            }
            Failure::Crashed(_) if request.job.prompt.contains(&POISON) => ("crashed", record.crashes >= 3),
            Failure::Crashed(_) => ("crashed, though innocent", record.crashes >= 3 && record.crashed_alone),
            Failure::NoPipeline { .. } => {
                let since = request.submitted.max(workers.last_usable(request.job.model) - LONGEST_HANDOVER);
                ("no pipeline", now - since > self.settings.pipeline_timeout)
            }
            Failure::NoSlot(_) => {
                ("no slot", record.rows == 0 && now - request.submitted > self.settings.queue_timeout)
            }
            Failure::StateRefused => ("state refused", workers.refusals - request.refusals_before >= 4),
            Failure::SlowReader(_) => {
                ("slow reader", request.stall.is_some_and(|(since, _)| now - since > self.settings.reader_timeout))
            }
            Failure::Refused(_) => (
                "queue full",
                request.may_be_refused && self.is_full(self.calls[request.call].owner, &request.job, now),
            ),
            Failure::AdapterRefused(_) => ("no adapter", workers.seen.contains_key("refused adapter")),
            Failure::NotFinite | Failure::ModelGone | Failure::AtLeader { .. } => ("", false),
        };
        assert!(has_cause, "request {index} failed for no reason: {failure}");
        kind
    }

    pub(super) fn check_the_end(&self) {
        for (index, request) in self.requests.iter().enumerate() {
            let expected = solo(&request.job);
            let got = &request.updates[..];
            let is_right = match got.split_last() {
                _ if request.cancelled.is_some() => expected.starts_with(got),
                Some((Update::Failed(_), before)) => expected.starts_with(before) && before.len() < expected.len(),
                _ => got == expected,
            };
            assert!(is_right, "request {index} got {got:?} instead of {expected:?}");
        }
        assert!(self.calls.iter().all(|call| call.has_ended));
    }

    fn note(&mut self, what: &'static str) {
        *self.seen.entry(what).or_default() += 1;
    }
}
