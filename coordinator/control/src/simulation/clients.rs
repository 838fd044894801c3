//! The simulated clients. They check what they get, and that each refusal and failure has a cause.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::solo::{permit, solo};
use super::workers::{POISON, Workers};
use super::world::{Agenda, Happening};
use crate::{CallId, Control, Event, Failure, Job, Owner, Refusal, SequenceId, Settings, Task, Update};

/// A pipeline takes no sequences while it parks its own for a successor, which the workers cannot see. A stuck one
/// does that until its watchdog ends it.
const LONGEST_HANDOVER: Duration = Duration::from_secs(4);
/// A paused sequence still gets the tokens of its rows in flight.
const TOKENS_IN_FLIGHT: usize = 2;

pub(super) struct Clients {
    settings: Settings,
    calls: Vec<Call>,
    /// One for each job that was submitted, so the index is its sequence's id less 1.
    pub(super) requests: Vec<Request>,
    pub(super) stopped_at: Option<Instant>,
    /// How often each kind of thing has happened.
    pub(super) seen: BTreeMap<&'static str, u64>,
}

struct Call {
    id: CallId,
    owner: Owner,
    jobs: VecDeque<Job>,
    has_submitted: bool,
    has_ended: bool,
}

pub(super) struct Request {
    pub(super) job: Job,
    pub(super) updates: Vec<Update>,
    call: usize,
    submitted: Instant,
    /// How many moves the workers had refused by then.
    refusals_before: u64,
    is_cancelled: bool,
    /// Since when its reader has taken nothing, and how many updates wait for it.
    stall: Option<(Instant, usize)>,
}

impl Request {
    fn has_ended(&self) -> bool {
        self.is_cancelled || self.updates.last().is_some_and(Update::is_last)
    }
}

impl Clients {
    pub(super) fn new(settings: Settings) -> Self {
        Self { settings, calls: Vec::new(), requests: Vec::new(), stopped_at: None, seen: BTreeMap::new() }
    }

    pub(super) fn call(&mut self, owner: Owner, jobs: Vec<Job>, control: &mut Control, agenda: &mut Agenda) {
        let share = self.settings.max_queued_requests / self.settings.owners;
        let open = self.calls.iter().filter(|call| call.owner == owner && !call.has_ended).count();
        match control.admit(owner) {
            Ok(id) => {
                assert_eq!(self.stopped_at, None, "a call was admitted after the stop");
                let slots: usize = control.status().pipelines.iter().map(|pipeline| pipeline.slots).sum();
                let unsubmitted =
                    self.calls.iter().filter(|call| call.owner == owner && !call.has_ended && !call.has_submitted);
                assert!(unsubmitted.count() < share + slots, "too many calls are being tokenized");
                self.calls.push(Call { id, owner, jobs: jobs.into(), has_submitted: false, has_ended: false });
                agenda.soon(Happening::NextJob(self.calls.len() - 1));
            }
            Err(Refusal::Stopping) if self.stopped_at.is_some() => self.note("stopping"),
            Err(Refusal::QueueFull { .. }) if open >= share => self.note("queue full"),
            Err(refusal) => panic!("a call was refused for no reason: {refusal}"),
        }
    }

    /// Submits the call's next job, or else ends the call.
    pub(super) fn next_job(
        &mut self,
        index: usize,
        workers: &Workers,
        control: &mut Control,
        now: Instant,
    ) -> Option<Event> {
        let call = &mut self.calls[index];
        if let Some(job) = call.jobs.pop_front() {
            let job = Job { call: call.id, ..job };
            match control.submit(job.clone(), now) {
                Ok(id) => {
                    call.has_submitted = true;
                    assert_eq!(id as usize, self.requests.len() + 1);
                    self.requests.push(Request {
                        job,
                        updates: Vec::new(),
                        call: index,
                        submitted: now,
                        refusals_before: workers.refusals,
                        is_cancelled: false,
                        stall: None,
                    });
                    return None;
                }
                Err(refusal) => {
                    assert!(!call.has_submitted, "a call was refused halfway: {refusal}");
                    let owner = call.owner;
                    let open = self
                        .requests
                        .iter()
                        .filter(|request| self.calls[request.call].owner == owner && !request.has_ended());
                    let tokens: Vec<_> = open.map(|request| request.job.prompt.len() + request.updates.len()).collect();
                    let Settings { max_queued_requests, max_queued_tokens, owners, .. } = self.settings;
                    let is_full = tokens.len() >= max_queued_requests / owners
                        || tokens.iter().sum::<usize>() + job.prompt.len() > max_queued_tokens / owners;
                    assert!(is_full, "a job was refused for no reason: {refusal}");
                    self.note("queue full");
                }
            }
        }
        self.calls[index].has_ended = true;
        Some(Event::CallEnded(self.calls[index].id))
    }

    pub(super) fn cancel(&mut self, index: usize, agenda: &mut Agenda) -> Option<SequenceId> {
        let request = self.requests.get_mut(index).filter(|request| !request.has_ended())?;
        request.is_cancelled = true;
        agenda.soon(Happening::NextJob(request.call));
        Some(index as u64 + 1)
    }

    pub(super) fn stall_reader(&mut self, index: usize, time: Duration, agenda: &mut Agenda) {
        if let Some(request) = self.requests.get_mut(index).filter(|request| request.stall.is_none()) {
            request.stall = Some((agenda.now, 0));
            agenda.after(time, Happening::ReaderWakes(index));
        }
    }

    pub(super) fn wake_reader(&mut self, index: usize) -> Event {
        self.requests[index].stall = None;
        Event::Backlog(index as u64 + 1, 0)
    }

    /// Gives the reader's backlog, if it has one.
    pub(super) fn deliver(
        &mut self,
        id: SequenceId,
        update: Update,
        workers: &Workers,
        agenda: &mut Agenda,
    ) -> Option<Event> {
        let index = id as usize - 1;
        assert!(!self.requests[index].has_ended(), "request {index} got {update:?} after its end");
        match &update {
            Update::Cached(_) => {
                self.note("cache hit");
                return None;
            }
            Update::Failed(failure) => {
                let kind = self.check_cause(index, failure, workers, agenda.now);
                self.note(kind);
            }
            _ => {}
        }
        let request = &mut self.requests[index];
        if update.is_last() {
            agenda.soon(Happening::NextJob(request.call));
        }
        request.updates.push(update);
        if matches!(&request.job.task, Task::Generate(params) if params.permit.mask.is_some()) {
            agenda.soon(Happening::Event(Event::Permit(id, permit(request.updates.len()))));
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
        let record = workers.record_of(index as u64 + 1);
        let (kind, has_cause) = match failure {
            Failure::Crashed(_) if request.job.prompt.contains(&POISON) => ("crashed", record.crashes >= 3),
            Failure::Crashed(_) => ("crashed, though innocent", record.crashes >= 3 && record.crashed_alone),
            Failure::NoPipeline { .. } => {
                let since = request.submitted.max(workers.last_usable - LONGEST_HANDOVER);
                ("no pipeline", now - since > self.settings.pipeline_timeout)
            }
            Failure::NoSlot(_) => {
                ("no slot", record.rows == 0 && now - request.submitted > self.settings.queue_timeout)
            }
            Failure::StateRefused => ("state refused", workers.refusals - request.refusals_before >= 4),
            Failure::SlowReader(_) => {
                ("slow reader", request.stall.is_some_and(|(since, _)| now - since > self.settings.reader_timeout))
            }
            Failure::NotFinite => ("not finite", false),
        };
        assert!(has_cause, "request {index} failed for no reason: {failure}");
        kind
    }

    /// The coordinator may exit only when its calls have ended, or the time for them has.
    pub(super) fn check_the_stop(&self, now: Instant) {
        let is_late = self.stopped_at.is_some_and(|since| now - since > self.settings.drain_timeout);
        assert!(is_late || self.calls.iter().all(|call| call.has_ended), "it stopped with a call unfinished");
    }

    pub(super) fn check_the_end(&self) {
        for (index, request) in self.requests.iter().enumerate() {
            let expected = solo(&request.job);
            let got = &request.updates[..];
            let is_right = match got.split_last() {
                _ if request.is_cancelled => expected.starts_with(got),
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
