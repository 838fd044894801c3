//! Who leads. A coordinator does so by creating the next epoch's record in the store, which only one can do. Workers obey
//! the highest epoch that they have seen, so all that is decided here is when to try, and no clock can make it unsafe.
//!
//! A follower that hears its leader never tries. One that does not must tell a dead leader from a cut link, so the leader
//! also keeps a pulse in the store.

use std::time::{Duration, Instant};

use crate::action::Outbox;
use crate::{Action, CoordinatorId};

/// How often the store is read while the leader is in doubt.
const READ_INTERVAL: Duration = Duration::from_millis(250);
/// A link that has been quiet for this long puts the leader in doubt.
const QUIET: Duration = Duration::from_secs(1);
/// For this long after it was deposed, a coordinator believes nothing but a pulse that has stopped.
const WARY_FOR: Duration = Duration::from_secs(60);
/// A leader's pulse beats this often within the time for which it may stand still.
const BEATS_PER_TIMEOUT: u32 = 3;

/// An epoch's record in the store.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Term {
    pub epoch: u64,
    pub leader: CoordinatorId,
    pub address: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Pulse {
    pub count: u64,
    pub has_workers: bool,
}

/// The highest epoch in the store, if it has any, and that leader's pulse.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Reading {
    pub term: Option<Term>,
    pub pulse: Pulse,
}

/// Each ends with a [`Reading`], which alone says who leads. So an answer that was lost does no harm.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StoreCall {
    Read,
    /// Creates that epoch's record, unless it exists.
    Claim(u64),
    Pulse(u64, Pulse),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Role {
    /// It has not yet learnt who leads.
    Searching,
    Following(Term),
    /// A lone coordinator's epoch is 0.
    Leading(u64),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LinkEnd {
    /// It broke, or got no answer.
    Lost,
    /// The leader's machine answered, and its process is not there.
    Gone,
    /// The leader's models or settings are others, as this says.
    Disagrees(String),
}

pub(crate) struct Election {
    own_id: CoordinatorId,
    /// How long a pulse must stand still.
    timeout: Duration,
    role: Role,
    leader: Evidence,
    pulses: u64,
    is_calling: bool,
    next_call: Instant,
    deposed_at: Option<Instant>,
    is_stopping: bool,
}

/// What a follower knows of the leader of the present term.
#[derive(Default)]
struct Evidence {
    /// When it last spoke on a link that is still open.
    heard: Option<Instant>,
    /// Whether a refused connection means that it has died. That holds once it has been reached, or at a start. A
    /// firewall refuses too, and would otherwise have two coordinators depose each other for ever.
    was_reachable: bool,
    /// Its pulse, and since when the store has shown that.
    pulse: Option<(Pulse, Instant)>,
    /// Since when its pulse has said that it has no workers.
    idle_since: Option<Instant>,
    /// How often its pulse has beaten, with workers, since it was last heard.
    beats_unheard: u32,
    disagreement: Option<String>,
    /// Whether it has died, or has asked to be succeeded.
    is_over: bool,
}

impl Election {
    /// Without an id, the coordinator is alone, and leads for good.
    pub(crate) fn new(own_id: Option<CoordinatorId>, timeout: Duration, now: Instant) -> Self {
        Self {
            own_id: own_id.unwrap_or_default(),
            timeout,
            role: if own_id.is_some() { Role::Searching } else { Role::Leading(0) },
            leader: Evidence::default(),
            pulses: 0,
            is_calling: false,
            next_call: now,
            deposed_at: None,
            is_stopping: false,
        }
    }

    pub(crate) fn role(&self) -> &Role {
        &self.role
    }

    pub(crate) fn is_leading(&self) -> bool {
        matches!(self.role, Role::Leading(_))
    }

    pub(crate) fn disagreement(&self) -> Option<&str> {
        self.leader.disagreement.as_deref()
    }

    pub(crate) fn hears_leader(&self, now: Instant) -> bool {
        self.leader.heard.is_some_and(|heard| now - heard < QUIET)
    }

    /// Whether the pool is doing well without this coordinator, so that its clients should turn to another.
    pub(crate) fn is_cut_off(&self) -> bool {
        self.leader.beats_unheard > 2 * BEATS_PER_TIMEOUT
    }

    /// Whether no call to the store is under way, whose answer could change the role.
    pub(crate) fn is_sure(&self) -> bool {
        !self.is_calling
    }

    /// Makes the next call to the store, if one is due.
    pub(crate) fn advance(&mut self, has_workers: bool, now: Instant, out: &mut Outbox) {
        if self.is_calling || now < self.next_call {
            return;
        }
        let (call, pause) = match &self.role {
            Role::Leading(0) => return,
            &Role::Leading(epoch) => {
                self.pulses += 1;
                (StoreCall::Pulse(epoch, Pulse { count: self.pulses, has_workers }), self.timeout / BEATS_PER_TIMEOUT)
            }
            Role::Following(term) if self.leader.is_over => (StoreCall::Claim(term.epoch + 1), READ_INTERVAL),
            Role::Following(_) if self.hears_leader(now) => {
                self.leader.pulse = None;
                self.leader.idle_since = None;
                return;
            }
            Role::Searching if self.leader.is_over => (StoreCall::Claim(1), READ_INTERVAL),
            Role::Following(_) | Role::Searching => (StoreCall::Read, READ_INTERVAL),
        };
        self.is_calling = true;
        self.next_call = now + pause;
        out.push(Action::Store(call));
    }

    /// Has the next call made at once.
    pub(crate) fn hurry(&mut self, now: Instant) {
        self.next_call = now;
    }

    /// Gives the new role, if it has changed.
    pub(crate) fn handle_reading(&mut self, reading: Option<Reading>, now: Instant) -> Option<Role> {
        self.is_calling = false;
        let Some(Reading { term, pulse }) = reading else {
            // The leader may not have been able to write either.
            self.leader.pulse = None;
            return None;
        };
        let known = match &self.role {
            Role::Searching => 0,
            Role::Following(term) => term.epoch,
            Role::Leading(epoch) => *epoch,
        };
        match term {
            Some(term) if term.epoch > known => return Some(self.begin_term(term, now)),
            None if self.role == Role::Searching => self.end_term(now),
            _ if matches!(self.role, Role::Following(_)) => self.judge_pulse(pulse, now),
            _ => {}
        }
        None
    }

    pub(crate) fn note_heard(&mut self, now: Instant) {
        self.leader.heard = Some(now);
        self.leader.was_reachable = true;
        self.leader.beats_unheard = 0;
        self.leader.disagreement = None;
    }

    pub(crate) fn handle_link_end(&mut self, end: LinkEnd, now: Instant, out: &mut Outbox) {
        if self.leader.heard.take().is_some() {
            self.hurry(now);
        }
        match end {
            LinkEnd::Lost => {}
            LinkEnd::Gone => {
                if self.leader.was_reachable && !self.is_wary(now) && !self.is_reluctant() {
                    self.end_term(now);
                }
            }
            LinkEnd::Disagrees(reason) => {
                if self.leader.disagreement.as_ref() != Some(&reason) {
                    out.warn(format!("this coordinator stays out of the pool: {reason}"));
                }
                self.leader.disagreement = Some(reason);
            }
        }
    }

    pub(crate) fn handle_take_over(&mut self, now: Instant) {
        if !self.is_stopping {
            self.end_term(now);
        }
    }

    pub(crate) fn stop(&mut self) {
        self.is_stopping = true;
    }

    fn begin_term(&mut self, term: Term, now: Instant) -> Role {
        if self.is_leading() {
            self.deposed_at = Some(now);
        }
        self.leader = Evidence { was_reachable: self.role == Role::Searching, ..Evidence::default() };
        self.role = if term.leader == self.own_id { Role::Leading(term.epoch) } else { Role::Following(term) };
        self.hurry(now);
        self.role.clone()
    }

    fn end_term(&mut self, now: Instant) {
        if !self.leader.is_over {
            self.leader.is_over = true;
            self.hurry(now);
        }
    }

    /// A leader that has no workers, and that this coordinator cannot hear, may be cut off from all but the store.
    fn judge_pulse(&mut self, pulse: Pulse, now: Instant) {
        let since = match self.leader.pulse {
            Some((known, since)) if known == pulse => since,
            Some(_) => {
                self.leader.beats_unheard += 1;
                now
            }
            None => now,
        };
        if !pulse.has_workers {
            self.leader.beats_unheard = 0;
        }
        self.leader.pulse = Some((pulse, since));
        self.leader.idle_since = if pulse.has_workers { None } else { self.leader.idle_since.or(Some(now)) };

        let patience = if self.is_reluctant() { 2 * self.timeout } else { self.timeout };
        let is_useless = self.leader.idle_since.is_some_and(|since| now - since > 2 * self.timeout);
        if now - since > patience || (is_useless && !self.is_wary(now) && !self.is_reluctant()) {
            self.end_term(now);
        }
    }

    fn is_wary(&self, now: Instant) -> bool {
        self.deposed_at.is_some_and(|time| now - time < WARY_FOR)
    }

    /// Whether any other coordinator would make a better leader.
    fn is_reluctant(&self) -> bool {
        self.is_stopping || self.leader.disagreement.is_some()
    }
}
