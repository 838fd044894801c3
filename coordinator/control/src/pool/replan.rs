//! Decides whether to form a pipeline now, and of which workers. Those that work are left alone, but for a clear gain.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::blame::{Blame, REMEMBERED_FOR};
use super::{JOIN_DELAY, Members, Pipeline};
use crate::planner::{self, NoPlacement, Offer, Placement};
use crate::{PipelineId, Settings, WorkerId};

/// A new split must take at most this share of the old one's time.
const CLEAR_GAIN: f64 = 0.7;

/// A view of the pool, which changes nothing in it.
pub(super) struct Replanner<'a> {
    pub(super) settings: &'a Settings,
    pub(super) members: &'a Members,
    pub(super) blame: &'a Blame,
    pub(super) pipelines: &'a BTreeMap<PipelineId, Pipeline>,
}

pub(super) struct Decision {
    /// The pipeline to form, if any. It is an error if one is needed and cannot be formed.
    pub(super) placement: Result<Option<Placement>, NoPlacement>,
    /// When waiting might give another answer.
    pub(super) look_again: Option<Instant>,
}

impl Replanner<'_> {
    pub(super) fn decide(&self, now: Instant) -> Decision {
        let free = self.offers(|worker| self.is_free(worker));
        if self.is_in_need() { self.first_pipeline(&free, now) } else { self.further_pipeline(free, now) }
    }

    /// Whether no pipeline is here to stay.
    pub(super) fn is_in_need(&self) -> bool {
        self.pipelines.values().all(|pipeline| self.members.any_draining(pipeline.stages()))
    }

    fn first_pipeline(&self, free: &[Offer], now: Instant) -> Decision {
        let placement = match planner::plan(free, self.settings) {
            Ok(placement) => placement,
            Err(reason) => return Decision { placement: Err(reason), look_again: None },
        };
        // After a restart, the other workers get time to return before one is made to load other layers.
        let has_restarted = self.pipelines.is_empty() && self.blame.recent_losses() == 0;
        if has_restarted
            && let Some(joined) = self.last_join_that_reloads(&placement, free)
            && now < joined + self.settings.settle_time
        {
            return Decision { placement: Ok(None), look_again: Some(joined + self.settings.settle_time) };
        }
        Decision { placement: Ok(Some(placement)), look_again: None }
    }

    /// A replica or a better split is only nice to have, so it can wait for workers that have proved steady.
    fn further_pipeline(&self, mut free: Vec<Offer>, now: Instant) -> Decision {
        let all = free.len();
        let probation = self.probation();
        let has_stayed = |worker| self.members.joined(worker).is_some_and(|joined| now - joined >= probation);
        free.retain(|offer| offer.blame == 0 && has_stayed(offer.worker));
        let look_again = (free.len() < all).then_some(now + self.settings.settle_time.max(JOIN_DELAY));
        let placement = planner::plan(&free, self.settings).ok().or_else(|| self.better_split(&free));
        Decision { placement: Ok(placement), look_again }
    }

    /// How long a worker must have been a member. That is no time in a calm pool, and doubles with each recent loss.
    fn probation(&self) -> Duration {
        let Some(doublings) = self.blame.recent_losses().checked_sub(1) else { return Duration::ZERO };
        let factor = 2u32.saturating_pow(doublings as u32);
        self.settings.settle_time.saturating_mul(factor).min(REMEMBERED_FOR)
    }

    /// Of the workers that would have to drop the layers that they hold, when the newest joined.
    fn last_join_that_reloads(&self, placement: &Placement, offers: &[Offer]) -> Option<Instant> {
        let must_reload = |offer: &&Offer| {
            let stage = placement.stages.iter().find(|(worker, _)| *worker == offer.worker);
            stage.is_some_and(|(_, layers)| offer.held.as_ref().is_some_and(|held| held != layers))
        };
        offers.iter().filter(must_reload).filter_map(|offer| self.members.joined(offer.worker)).max()
    }

    /// A successor to a serving pipeline that the spare workers would make clearly quicker.
    fn better_split(&self, spares: &[Offer]) -> Option<Placement> {
        if spares.is_empty() {
            return None;
        }
        for pipeline in self.pipelines.values() {
            let has_successor = self.pipelines.values().any(|other| other.waits_for(pipeline));
            if !pipeline.is_ready() || has_successor || self.members.any_draining(pipeline.stages()) {
                continue;
            }
            let own = self.offers(|worker| pipeline.stage_of(worker).is_some());
            let offers: Vec<_> = own.iter().chain(spares).map(|offer| Offer { held: None, ..offer.clone() }).collect();
            let Ok(other) = planner::plan(&offers, self.settings) else { continue };
            let slowest =
                |stages| planner::stage_seconds(&offers, stages, self.settings.layers).into_iter().fold(0., f64::max);
            if slowest(&other.stages) <= CLEAR_GAIN * slowest(pipeline.stages())
                && other.slots >= pipeline.capacity().slots
            {
                return Some(other);
            }
        }
        None
    }

    /// A worker is free if it is in no pipeline, or only in one that is about to retire.
    fn is_free(&self, worker: WorkerId) -> bool {
        let mut own = self.pipelines.values().filter(|pipeline| pipeline.stage_of(worker).is_some());
        own.all(|pipeline| pipeline.is_ready() && self.members.any_draining(pipeline.stages()))
    }

    /// What the chosen members offer, but for those that are draining.
    fn offers(&self, is_chosen: impl Fn(WorkerId) -> bool) -> Vec<Offer> {
        let members = self.members.iter().filter(|&(id, _)| !self.members.is_draining(id) && is_chosen(id));
        members.map(|(worker, member)| Offer { worker, blame: self.blame.of(worker), ..member.offer.clone() }).collect()
    }
}
