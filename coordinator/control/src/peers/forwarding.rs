//! A follower's jobs. Each is kept with the tokens that it has generated, so any leader can take it up.

use std::collections::BTreeMap;
use std::time::Instant;

use super::{Standing, Submission, ToLeader};
use crate::action::Outbox;
use crate::scheduler::Queued;
#[cfg(test)]
use crate::simulation::{Bug, is_planted};
use crate::{Action, Failure, Owner, Permit, SequenceId, Settings, Task, Update};

pub(crate) struct Forwarding {
    settings: Settings,
    jobs: BTreeMap<SequenceId, Forwarded>,
    /// What the leader last said, while there is a link to it.
    standing: Option<Standing>,
    last_heard: Instant,
}

struct Forwarded {
    submission: Submission,
    since: Instant,
    /// The updates that the leader counts as unread.
    unacknowledged: usize,
}

impl Forwarding {
    pub(crate) fn new(settings: Settings, now: Instant) -> Self {
        Self { settings, jobs: BTreeMap::new(), standing: None, last_heard: now }
    }

    pub(crate) fn submit(&mut self, id: SequenceId, submission: Submission, now: Instant, out: &mut Outbox) {
        let mut forwarded = Forwarded { submission, since: now, unacknowledged: 0 };
        if self.is_linked() {
            forwarded.send(id, out);
        }
        self.jobs.insert(id, forwarded);
    }

    /// The leader forgets a link's jobs when that ends, so a new link gets them all.
    pub(crate) fn handle_link_opened(&mut self, now: Instant, out: &mut Outbox) {
        self.handle_standing(Standing::default(), now);
        for (&id, forwarded) in &mut self.jobs {
            forwarded.send(id, out);
        }
    }

    pub(crate) fn handle_link_ended(&mut self) {
        self.standing = None;
    }

    pub(crate) fn handle_standing(&mut self, standing: Standing, now: Instant) {
        self.standing = Some(standing);
        self.last_heard = now;
    }

    pub(crate) fn handle_update(&mut self, id: SequenceId, update: Update, out: &mut Outbox) {
        let Some(forwarded) = self.jobs.get_mut(&id) else { return };
        let submission = &mut forwarded.submission;
        match &update {
            Update::Queued => submission.may_be_refused = false,
            Update::Cached(_) => submission.has_started = true,
            Update::Token(token, _) => {
                submission.has_started = true;
                submission.job.generated.push(*token);
                forwarded.unacknowledged += 1;
            }
            _ => {}
        }
        if update.is_last() {
            self.jobs.remove(&id);
        } else {
            self.acknowledge(id, out);
        }
        out.push(Action::Deliver(id, update));
    }

    pub(crate) fn handle_backlog(&mut self, id: SequenceId, unread: usize, out: &mut Outbox) {
        if let Some(forwarded) = self.jobs.get_mut(&id) {
            forwarded.submission.unread = unread;
            self.acknowledge(id, out);
        }
    }

    pub(crate) fn handle_permit(&mut self, id: SequenceId, permit: Permit, out: &mut Outbox) {
        if let Some(forwarded) = self.jobs.get_mut(&id)
            && let Task::Generate(params) = &mut forwarded.submission.job.task
        {
            params.permit = permit.clone();
            self.send(ToLeader::Permit(id, permit), out);
        }
    }

    pub(crate) fn cancel(&mut self, id: SequenceId, out: &mut Outbox) {
        if self.jobs.remove(&id).is_some() {
            self.send(ToLeader::Cancel(id), out);
        }
    }

    /// Fails the jobs that have been without a leader for too long. `detail` says why they are.
    pub(crate) fn handle_tick(&mut self, detail: &str, now: Instant, out: &mut Outbox) {
        let timeout = self.settings.pipeline_timeout;
        if now - self.last_heard <= timeout {
            return;
        }
        let late = self.jobs.iter().filter(|(_, forwarded)| now - forwarded.since > timeout);
        for id in late.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.cancel(id, out);
            out.push(Action::Deliver(id, Update::Failed(Failure::NoPipeline { timeout, detail: detail.into() })));
        }
    }

    /// For a coordinator that now leads itself.
    pub(crate) fn take_all(&mut self) -> Vec<(SequenceId, Submission)> {
        std::mem::take(&mut self.jobs).into_iter().map(|(id, forwarded)| (id, forwarded.submission)).collect()
    }

    /// The owner's jobs that no leader has taken yet.
    pub(crate) fn queued(&self, owner: Owner) -> Queued {
        let mut queued = Queued::default();
        for Forwarded { submission, .. } in self.jobs.values() {
            if submission.owner == owner && submission.may_be_refused {
                queued.sequences += 1;
                queued.tokens += submission.job.prompt.len();
            }
        }
        queued
    }

    pub(crate) fn standing(&self) -> Standing {
        self.standing.unwrap_or_default()
    }

    pub(crate) fn is_linked(&self) -> bool {
        self.standing.is_some()
    }

    #[cfg(test)]
    pub(crate) fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub(crate) fn send(&self, message: ToLeader, out: &mut Outbox) {
        if self.is_linked() {
            out.push(Action::ToLeader(message));
        }
    }

    /// Tells the leader what the reader has taken: a quarter of a window at a time, or any at all if it has paused.
    fn acknowledge(&mut self, id: SequenceId, out: &mut Outbox) {
        let Some(Forwarded { submission, unacknowledged, .. }) = self.jobs.get_mut(&id) else { return };
        let window = self.settings.reader_window(&submission.job.task);
        let taken = unacknowledged.saturating_sub(submission.unread);
        if taken > 0 && (taken >= window / 4 || *unacknowledged >= window) {
            *unacknowledged -= taken;
            self.send(ToLeader::Taken(id, taken), out);
        }
    }
}

impl Forwarded {
    fn send(&mut self, id: SequenceId, out: &mut Outbox) {
        #[cfg(test)]
        if is_planted(Bug::ForgetsTheLastToken) {
            self.submission.job.generated.pop();
        }
        self.unacknowledged = self.submission.unread;
        out.push(Action::ToLeader(ToLeader::Submit(id, Box::new(self.submission.clone()))));
    }
}
