//! A leader's followers, and which of its sequences are theirs.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use super::{STANDING_INTERVAL, Standing, ToFollower};
use crate::action::Outbox;
use crate::{Action, FollowerId, SequenceId};

/// How long one follower has to take over, before the next is asked.
const TAKE_OVER_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Followers {
    followers: BTreeMap<FollowerId, Follower>,
    guests: HashMap<SequenceId, Guest>,
    last_told: Option<(Standing, Instant)>,
    last_asked: Option<(FollowerId, Instant)>,
}

#[derive(Default)]
struct Follower {
    is_stopping: bool,
    /// The leader's ids, by the follower's.
    sequences: BTreeMap<SequenceId, SequenceId>,
}

/// A sequence that runs for a follower.
pub(crate) struct Guest {
    pub(crate) follower: FollowerId,
    /// What the follower calls it.
    pub(crate) id: SequenceId,
    /// The tokens that it has been sent, and whose reader has not been heard to take.
    pub(crate) unread: usize,
}

impl Followers {
    pub(crate) fn join(&mut self, follower: FollowerId) {
        self.followers.insert(follower, Follower::default());
        self.last_told = None;
    }

    /// Gives its sequences.
    pub(crate) fn remove(&mut self, follower: FollowerId) -> Vec<SequenceId> {
        let sequences = self.followers.remove(&follower).unwrap_or_default().sequences;
        for id in sequences.values() {
            self.guests.remove(id);
        }
        sequences.into_values().collect()
    }

    pub(crate) fn note_stopping(&mut self, follower: FollowerId) {
        self.followers.entry(follower).and_modify(|follower| follower.is_stopping = true);
    }

    pub(crate) fn add_guest(&mut self, id: SequenceId, guest: Guest) {
        if let Some(follower) = self.followers.get_mut(&guest.follower) {
            follower.sequences.insert(guest.id, id);
            self.guests.insert(id, guest);
        }
    }

    pub(crate) fn remove_guest(&mut self, id: SequenceId) {
        if let Some(guest) = self.guests.remove(&id) {
            self.followers.entry(guest.follower).and_modify(|follower| _ = follower.sequences.remove(&guest.id));
        }
    }

    pub(crate) fn guest(&mut self, id: SequenceId) -> Option<&mut Guest> {
        self.guests.get_mut(&id)
    }

    /// The leader's id for one of a follower's.
    pub(crate) fn sequence(&self, follower: FollowerId, id: SequenceId) -> Option<SequenceId> {
        self.followers.get(&follower)?.sequences.get(&id).copied()
    }

    /// Tells them at an interval, and at once when the pool begins or ceases to serve.
    pub(crate) fn tell(&mut self, standing: Standing, now: Instant, out: &mut Outbox) {
        let is_known = |(told, time): (Standing, Instant)| {
            told.is_serving == standing.is_serving && now - time < STANDING_INTERVAL
        };
        if self.last_told.is_some_and(is_known) {
            return;
        }
        self.last_told = Some((standing, now));
        for &follower in self.followers.keys() {
            out.push(Action::ToFollower(follower, ToFollower::Standing(standing)));
        }
    }

    /// Asks those that are not stopping to take over, one after the other.
    pub(crate) fn find_successor(&mut self, now: Instant, out: &mut Outbox) {
        if self.last_asked.is_some_and(|(_, time)| now - time < TAKE_OVER_TIME) {
            return;
        }
        let last = self.last_asked.map(|(follower, _)| follower);
        let next = self.successors().find(|&follower| Some(follower) > last).or(self.successors().next());
        if let Some(follower) = next {
            self.last_asked = Some((follower, now));
            out.push(Action::ToFollower(follower, ToFollower::TakeOver));
        }
    }

    pub(crate) fn has_successor(&self) -> bool {
        self.successors().next().is_some()
    }

    pub(crate) fn has(&self, follower: FollowerId) -> bool {
        self.followers.contains_key(&follower)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.followers.is_empty()
    }

    fn successors(&self) -> impl Iterator<Item = FollowerId> {
        self.followers.iter().filter(|(_, follower)| !follower.is_stopping).map(|(&id, _)| id)
    }
}
