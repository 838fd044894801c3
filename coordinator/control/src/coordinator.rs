//! One coordinator as a whole: its calls, whether it runs their jobs or forwards them, and how it stops.

use std::time::{Duration, Instant};

use crate::action::Outbox;
use crate::admission::Admission;
use crate::peers::{Election, Followers, Forwarding, Guest};
use crate::scheduler::Queued;
use crate::serving::Serving;
use crate::{
    Action, CallId, CoordinatorId, Event, Failure, FollowerId, Job, Member, ModelId, Owner, Refusal, Role, SequenceId,
    Settings, Standing, Submission, ToFollower, ToLeader, Update, WorkerId,
};

/// After its port has closed, a coordinator waits this long for the calls that were already on their way.
const LAST_ARRIVALS: Duration = Duration::from_millis(500);

/// How the coordinator as a whole stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Health {
    Serving,
    /// Calls are admitted, and wait for a pipeline.
    NoPipeline,
    /// The calls that were admitted are being finished.
    Stopping,
    /// The same, and its clients have had time to turn to the pool's other coordinators. It is to close its port.
    Closing,
    /// The last call has ended, or the time for that has.
    Stopped,
    /// A fixed pool has shown that it cannot run a model.
    Hopeless,
}

/// What became of a job that was submitted.
#[derive(Debug, Clone, Copy)]
pub struct Submitted {
    pub id: SequenceId,
    /// If so, its first update is [`Update::Queued`] or a failure.
    pub may_be_refused: bool,
}

pub struct Control {
    settings: Settings,
    pub(crate) admission: Admission,
    pub(crate) election: Election,
    /// It has workers and sequences only while this coordinator leads.
    pub(crate) serving: Serving,
    followers: Followers,
    pub(crate) forwarding: Forwarding,
    stop: Option<Stop>,
    next_sequence: SequenceId,
    pub(crate) out: Outbox,
}

#[derive(Clone, Copy)]
struct Stop {
    since: Instant,
    /// While another coordinator will run the jobs, no call needs to be refused.
    is_relieved: bool,
}

impl Control {
    /// A coordinator that shares its pool with others has an `own_id`. The ids that workers see count from `first_id`.
    /// Both should be random, so that nobody mistakes them for an earlier coordinator's.
    pub fn new(settings: Settings, own_id: Option<CoordinatorId>, first_id: u64, now: Instant) -> Self {
        Self {
            admission: Admission::new(&settings),
            election: Election::new(own_id, settings.eviction_timeout, now),
            serving: Serving::new(settings.clone(), now),
            followers: Followers::default(),
            forwarding: Forwarding::new(settings.clone(), now),
            stop: None,
            next_sequence: 0,
            out: Outbox::new(first_id),
            settings,
        }
    }

    /// Lets a call in, before its body is read. It stays admitted until [`Event::CallEnded`].
    pub fn admit(&mut self, owner: Owner) -> Result<CallId, Refusal> {
        self.check_open()?;
        if self.election.is_cut_off() {
            return Err(Refusal::CutOff);
        }
        self.admission.admit(owner, self.queued(owner), self.standing().free_slots)
    }

    /// Lets in a call that needs no slot, however long the queue is. It is still finished before the server stops.
    pub fn admit_light(&mut self, owner: Owner) -> Result<CallId, Refusal> {
        self.check_open()?;
        Ok(self.admission.admit_light(owner))
    }

    /// Queues a job. Only a call's first can be refused, since its length was not known at admission.
    pub fn submit(&mut self, call: CallId, job: Job, now: Instant) -> Result<Submitted, Refusal> {
        let (owner, is_first) = self.admission.find(call)?;
        let is_leading = self.election.is_leading();
        if is_first && is_leading {
            self.admission.check_first_job(job.prompt.len(), self.queued(owner))?;
        }
        self.admission.accept(call);

        let id = self.new_sequence();
        let may_be_refused = is_first && !is_leading;
        let submission = Submission { owner, job, may_be_refused, has_started: false, unread: 0 };
        if is_leading {
            self.run(id, submission, now);
        } else {
            self.forwarding.submit(id, submission, now, &mut self.out);
        }
        Ok(Submitted { id, may_be_refused })
    }

    pub fn handle(&mut self, event: Event, now: Instant) {
        let is_leading = self.election.is_leading();
        let Self { admission, election, serving, followers, forwarding, out, .. } = self;
        match event {
            Event::Joined(worker, _) if !is_leading => out.push(Action::Dismiss { worker, released: false }),
            Event::Joined(worker, member) => serving.pool.handle_join(worker, member, now, out),
            Event::Left(worker) => serving.handle_left(worker, now, out),
            Event::Drain(worker) => serving.pool.handle_drain(worker, now, out),
            Event::Described { worker, model, fit } => serving.pool.handle_described(worker, model, fit, now),
            Event::Report { pipeline, stage, report } => serving.handle_report(pipeline, stage, report, now, out),
            Event::Transferred { pipeline, transfer, outcome } => {
                serving.handle_transferred(pipeline, transfer, outcome, now, out);
            }
            Event::AdapterLoaded { pipeline, key, outcome } => {
                serving.handle_adapter_loaded(pipeline, key, outcome, now, out)
            }
            Event::AddModel(model, settings, commitment) => serving.add_model(model, settings, commitment, now, out),
            Event::RemoveModel(model) => serving.remove_model(model, now, out),

            Event::Cancel(id) if is_leading => serving.schedulers.cancel(id, out),
            Event::Cancel(id) => forwarding.cancel(id, out),
            Event::Backlog(id, unread) if is_leading => serving.schedulers.handle_backlog(id, unread, now),
            Event::Backlog(id, unread) => forwarding.handle_backlog(id, unread, out),
            Event::Permit(id, permit) if is_leading => serving.schedulers.handle_permit(id, permit),
            Event::Permit(id, permit) => forwarding.handle_permit(id, permit, out),
            Event::Owners(count) => admission.set_owners(count),
            Event::CallEnded(call) => admission.end(call),

            Event::StoreRead(reading) => {
                if let Some(role) = election.handle_reading(reading, now) {
                    self.change_role(role, now);
                }
                self.advance_election(now);
            }
            Event::LinkOpened => self.handle_link_opened(now),
            Event::LinkEnded(end) => {
                forwarding.handle_link_ended();
                election.handle_link_end(end, now, out);
                self.advance_election(now);
            }
            Event::FromLeader(message) => self.handle_from_leader(message, now),
            Event::FollowerJoined(follower) => followers.join(follower),
            Event::FollowerLeft(follower) => {
                for id in followers.remove(follower) {
                    serving.schedulers.cancel(id, out);
                }
                // It may have left because it leads now.
                election.hurry(now);
                self.advance_election(now);
            }
            Event::FromFollower(follower, message) => self.handle_from_follower(follower, message, now),

            Event::Stop => self.begin_stop(now),
            Event::Tick => self.handle_tick(now),
        }
    }

    /// The next thing to do. Steps are made only when nothing else is left, so that they see all that has happened.
    pub fn poll(&mut self, now: Instant) -> Option<Action> {
        if self.out.is_empty() {
            self.serving.schedule(now, &mut self.out);
        }
        match self.out.pop()? {
            Action::Deliver(id, update) => Some(self.deliver(id, update, now)),
            action => Some(action),
        }
    }

    pub fn health(&self, now: Instant) -> Health {
        if self.serving.pool.hopeless_model().is_some() {
            return Health::Hopeless;
        }
        let Some(Stop { since, is_relieved }) = self.stop else {
            return if self.standing().is_serving { Health::Serving } else { Health::NoPipeline };
        };
        // Followers that are stopping too may still have jobs for their leader.
        let is_done = !self.admission.has_calls() && self.followers.is_empty();
        let closes_at = since + self.settings.settle_time;
        if now - since > self.settings.drain_timeout || (is_done && (!is_relieved || now > closes_at + LAST_ARRIVALS)) {
            Health::Stopped
        } else if is_relieved && now > closes_at && self.forwarding.is_linked() {
            // Without a leader it may have to lead itself, and the workers would then need its port.
            Health::Closing
        } else {
            Health::Stopping
        }
    }

    /// Why no pipeline is serving.
    pub fn detail(&self) -> String {
        match (self.election.role(), self.election.disagreement()) {
            (Role::Leading(_), _) => self.serving.pool.detail(),
            (_, Some(reason)) => format!("this coordinator stays out of the pool: {reason}"),
            (Role::Searching, None) => "the state store has not said which coordinator leads".into(),
            (Role::Following(term), None) => format!("the leading coordinator, at {}, does not answer", term.address),
        }
    }

    pub fn role(&self) -> &Role {
        self.election.role()
    }

    pub fn members(&self) -> impl Iterator<Item = (WorkerId, &Member)> {
        self.serving.pool.members().iter()
    }

    pub fn models(&self) -> impl Iterator<Item = ModelId> {
        self.serving.pool.models().map(|(id, _)| id)
    }

    fn check_open(&self) -> Result<(), Refusal> {
        if self.stop.is_some_and(|stop| !stop.is_relieved) {
            return Err(Refusal::Stopping);
        }
        if self.election.disagreement().is_some() {
            return Err(Refusal::Outside);
        }
        Ok(())
    }

    fn standing(&self) -> Standing {
        if self.election.is_leading() { self.serving.standing() } else { self.forwarding.standing() }
    }

    fn queued(&self, owner: Owner) -> Queued {
        if self.election.is_leading() { self.serving.schedulers.queued(owner) } else { self.forwarding.queued(owner) }
    }

    fn new_sequence(&mut self) -> SequenceId {
        self.next_sequence += 1;
        self.next_sequence
    }

    /// Gives a job to this coordinator's own scheduler.
    fn run(&mut self, id: SequenceId, submission: Submission, now: Instant) {
        if submission.may_be_refused {
            let queued = self.serving.schedulers.queued(submission.owner);
            if let Err(refusal) = self.admission.check_first_job(submission.job.prompt.len(), queued) {
                return self.out.push(Action::Deliver(id, Update::Failed(Failure::Refused(refusal))));
            }
            self.out.push(Action::Deliver(id, Update::Queued));
        }
        self.serving.schedulers.submit(id, submission, now, &mut self.out);
    }

    /// Sends an update to the reader here, or to the follower whose job it is.
    fn deliver(&mut self, id: SequenceId, update: Update, now: Instant) -> Action {
        let Some(guest) = self.followers.guest(id) else { return Action::Deliver(id, update) };
        let Guest { follower, id: its_id, .. } = *guest;
        if update.is_last() {
            self.followers.remove_guest(id);
        } else if matches!(update, Update::Token(..)) {
            guest.unread += 1;
            self.serving.schedulers.handle_backlog(id, guest.unread, now);
        }
        Action::ToFollower(follower, ToFollower::Update(its_id, update))
    }

    fn handle_from_follower(&mut self, follower: FollowerId, message: ToLeader, now: Instant) {
        let Self { serving: Serving { schedulers, .. }, followers, out, .. } = self;
        match message {
            ToLeader::Submit(its_id, submission) => {
                if followers.has(follower) && followers.sequence(follower, its_id).is_none() {
                    let id = self.new_sequence();
                    self.followers.add_guest(id, Guest { follower, id: its_id, unread: submission.unread });
                    self.run(id, *submission, now);
                }
            }
            ToLeader::Permit(its_id, permit) => {
                if let Some(id) = followers.sequence(follower, its_id) {
                    schedulers.handle_permit(id, permit);
                }
            }
            ToLeader::Taken(its_id, count) => {
                if let Some(id) = followers.sequence(follower, its_id)
                    && let Some(guest) = followers.guest(id)
                {
                    guest.unread = guest.unread.saturating_sub(count);
                    schedulers.handle_backlog(id, guest.unread, now);
                }
            }
            ToLeader::Cancel(its_id) => {
                if let Some(id) = followers.sequence(follower, its_id) {
                    followers.remove_guest(id);
                    schedulers.cancel(id, out);
                }
            }
            ToLeader::Stopping => followers.note_stopping(follower),
        }
    }

    fn handle_link_opened(&mut self, now: Instant) {
        self.election.note_heard(now);
        self.forwarding.handle_link_opened(now, &mut self.out);
        if self.stop.is_some() {
            self.forwarding.send(ToLeader::Stopping, &mut self.out);
        }
    }

    fn handle_from_leader(&mut self, message: ToFollower, now: Instant) {
        self.election.note_heard(now);
        match message {
            ToFollower::Update(id, update) => self.forwarding.handle_update(id, update, &mut self.out),
            ToFollower::Standing(standing) => self.forwarding.handle_standing(standing, now),
            ToFollower::TakeOver => {
                self.election.handle_take_over(now);
                self.advance_election(now);
            }
        }
    }

    /// This coordinator's own jobs go on in its new role. Those of its followers are theirs to submit again.
    fn change_role(&mut self, role: Role, now: Instant) {
        self.out.info(match &role {
            Role::Following(term) => format!("the coordinator at {} leads, in epoch {}", term.address, term.epoch),
            Role::Leading(epoch) => format!("this coordinator leads, in epoch {epoch}"),
            Role::Searching => return,
        });
        self.out.push(Action::Become(role));
        self.forwarding.handle_link_ended();
        let mut followers = std::mem::take(&mut self.followers);
        let mut jobs = self.serving.resign(now, &mut self.out);
        jobs.retain(|(id, _)| followers.guest(*id).is_none());
        jobs.extend(self.forwarding.take_all());
        jobs.sort_by_key(|(id, _)| *id);
        for (id, submission) in jobs {
            if self.election.is_leading() {
                self.run(id, submission, now);
            } else {
                self.forwarding.submit(id, submission, now, &mut self.out);
            }
        }
    }

    fn begin_stop(&mut self, now: Instant) {
        let is_relieved = self.is_relieved();
        self.stop.get_or_insert(Stop { since: now, is_relieved });
        self.election.stop();
        self.forwarding.send(ToLeader::Stopping, &mut self.out);
        self.followers.find_successor(now, &mut self.out);
    }

    fn is_relieved(&self) -> bool {
        match self.election.role() {
            Role::Searching => false,
            // Its link may be down for a moment, while the lead changes hands.
            Role::Following(_) => self.election.disagreement().is_none(),
            // A successor leaves before the store has told the old leader of it.
            Role::Leading(_) => {
                self.followers.has_successor()
                    || (!self.election.is_sure() && self.stop.is_some_and(|stop| stop.is_relieved))
            }
        }
    }

    fn handle_tick(&mut self, now: Instant) {
        self.advance_election(now);
        self.stop = self.stop.map(|stop| Stop { is_relieved: self.is_relieved(), ..stop });
        if !self.election.is_leading() {
            return self.forwarding.handle_tick(&self.detail(), now, &mut self.out);
        }
        self.serving.handle_tick(now, &mut self.out);
        self.followers.tell(self.serving.standing(), now, &mut self.out);
        if self.stop.is_some() {
            self.followers.find_successor(now, &mut self.out);
        }
    }

    fn advance_election(&mut self, now: Instant) {
        let has_workers = self.members().next().is_some();
        self.election.advance(has_workers, now, &mut self.out);
    }
}
