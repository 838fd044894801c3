//! Decides whether to form a pipeline now, and of which workers. Those that work are left alone, but for a clear gain.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::blame::{Blame, REMEMBERED_FOR};
use super::memory::Memory;
use super::{JOIN_DELAY, Members, Model, Pipeline};
use crate::planner::{self, NoPlacement, Offer, Placement, USEFUL_SLOTS};
use crate::{ModelId, PipelineId, Settings, WorkerId};

/// A new split must take at most this share of the old one's time.
const CLEAR_GAIN: f64 = 0.7;

/// One model's view of the pool, which changes nothing in it.
pub(super) struct Replanner<'a> {
    pub(super) settings: &'a Settings,
    pub(super) id: ModelId,
    pub(super) model: &'a Model,
    pub(super) members: &'a Members,
    pub(super) blame: &'a Blame,
    pub(super) pipelines: &'a BTreeMap<PipelineId, Pipeline>,
}

pub(super) struct Decision {
    pub(super) verdict: Verdict,
    /// When waiting might give another answer.
    pub(super) look_again: Option<Instant>,
}

pub(super) enum Verdict {
    Form(Placement),
    Leave,
    /// A pipeline is needed, and cannot be formed.
    Cannot(NoPlacement),
    /// One could be, with the memory of the models that this one replaces.
    NeedsRoom,
}

impl Replanner<'_> {
    pub(super) fn decide(&self, now: Instant) -> Decision {
        let free = self.offers(|worker| self.is_free(worker), |_, _| true);
        if self.is_in_need() { self.first_pipeline(&free, now) } else { self.further_pipeline(free, now) }
    }

    /// Whether no pipeline is here to stay.
    pub(super) fn is_in_need(&self) -> bool {
        self.own().all(|pipeline| self.is_retiring(pipeline))
    }

    fn first_pipeline(&self, free: &[Offer], now: Instant) -> Decision {
        let settled = |verdict| Decision { verdict, look_again: None };
        let spares = self.memory().spares();
        let mut placement = planner::plan(free, &self.model.settings);
        if slots(&placement) < self.model.settings.slots.min(USEFUL_SLOTS) {
            let evicting = self.plan_beside(|id, _| !spares.contains(&id));
            if placement.is_err() || slots(&evicting) > slots(&placement) {
                placement = evicting;
            }
        }
        if let Some(replaces @ [_, ..]) = self.model.trial() {
            let later = self.plan_beside(|id, other| !spares.contains(&id) && !replaces.contains(&other.model()));
            match later {
                Ok(later) if slots(&placement) < later.slots.min(USEFUL_SLOTS) => return settled(Verdict::NeedsRoom),
                Ok(_) => {}
                Err(reason) => return settled(Verdict::Cannot(reason)),
            }
        }
        let placement = match placement {
            Ok(placement) => placement,
            Err(reason) => return settled(Verdict::Cannot(reason)),
        };

        // After a restart, the other workers get time to return before one is made to load other layers.
        let has_restarted = self.own().next().is_none() && self.blame.recent_losses() == 0;
        if has_restarted
            && let Some(joined) = self.last_join_that_reloads(&placement, free)
            && now < joined + self.settings.settle_time
        {
            return Decision { verdict: Verdict::Leave, look_again: Some(joined + self.settings.settle_time) };
        }
        settled(Verdict::Form(placement))
    }

    /// A placement on the free workers, as if other models had only the pipelines that count.
    fn plan_beside(&self, counts: impl Fn(PipelineId, &Pipeline) -> bool) -> Result<Placement, NoPlacement> {
        planner::plan(&self.offers(|worker| self.is_free(worker), counts), &self.model.settings)
    }

    /// A replica or a better split is only nice to have, so it can wait for workers that have proved steady.
    fn further_pipeline(&self, mut free: Vec<Offer>, now: Instant) -> Decision {
        let all = free.len();
        let probation = self.probation();
        let has_stayed = |worker| self.members.joined(worker).is_some_and(|joined| now - joined >= probation);
        free.retain(|offer| offer.blame == 0 && has_stayed(offer.worker));
        let look_again = (free.len() < all).then_some(now + self.settings.settle_time.max(JOIN_DELAY));
        let replica = planner::plan(&free, &self.model.settings).ok();
        let placement = self.more_slots().or(replica).or_else(|| self.better_split(&free));
        Decision { verdict: placement.map_or(Verdict::Leave, Verdict::Form), look_again }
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
        let settings = &self.model.settings;
        for pipeline in self.steady() {
            let own = self.offers(|worker| pipeline.stage_of(worker).is_some(), |_, _| true);
            let offers: Vec<_> = own.iter().chain(spares).map(|offer| Offer { held: None, ..offer.clone() }).collect();
            let Ok(other) = planner::plan(&offers, settings) else { continue };
            let slowest =
                |stages| planner::stage_seconds(&offers, stages, settings.layers).into_iter().fold(0., f64::max);
            if slowest(&other.stages) <= CLEAR_GAIN * slowest(pipeline.stages())
                && other.slots >= pipeline.capacity().slots
            {
                return Some(other);
            }
        }
        None
    }

    /// A successor with the same stages, for a pipeline that had to give up slots to a model which has gone since.
    fn more_slots(&self) -> Option<Placement> {
        let settings = &self.model.settings;
        for pipeline in self.steady() {
            let offers = self.offers(|worker| pipeline.stage_of(worker).is_some(), |_, _| true);
            let fits = |slots: &usize| {
                let bytes = planner::stage_bytes(&offers, pipeline.stages(), settings.layers, *slots);
                let memory =
                    |worker| offers.iter().find(|offer| offer.worker == worker).map_or(0, |offer| offer.memory);
                pipeline.stages().iter().zip(bytes).all(|((worker, _), bytes)| bytes <= memory(*worker))
            };
            let present = pipeline.capacity().slots;
            let Some(slots) = (present + 1..=settings.slots).take_while(fits).last() else { continue };
            if slots == settings.slots || present as f64 <= CLEAR_GAIN * slots as f64 {
                return Some(Placement { stages: pipeline.stages().to_vec(), slots });
            }
        }
        None
    }

    /// A worker is free if it is in none of this model's pipelines, or only in one that is about to retire.
    fn is_free(&self, worker: WorkerId) -> bool {
        let mut own = self.own().filter(|pipeline| pipeline.stage_of(worker).is_some());
        own.all(|pipeline| pipeline.is_ready() && self.is_retiring(pipeline))
    }

    /// What the chosen members offer, but for those that are draining. Of other models' pipelines, those that `count`
    /// take memory away.
    fn offers(
        &self,
        is_chosen: impl Fn(WorkerId) -> bool,
        counts: impl Fn(PipelineId, &Pipeline) -> bool,
    ) -> Vec<Offer> {
        let mut offers = Vec::new();
        for (worker, member) in self.members.iter().filter(|&(id, _)| !self.members.is_draining(id) && is_chosen(id)) {
            let Some(offer) = member.offer(worker, self.id) else { continue };
            let memory = self.memory().left(worker, |id, other| other.model() != self.id && counts(id, other));
            offers.push(Offer { memory, blame: self.blame.of(worker), ..self.model.with_adapters(offer) });
        }
        offers
    }

    /// The pipelines that serve, and have no successor yet.
    fn steady(&self) -> impl Iterator<Item = &Pipeline> {
        let has_successor = |pipeline| self.own().any(|other| other.waits_for(pipeline));
        self.own()
            .filter(move |pipeline| pipeline.is_ready() && !has_successor(pipeline) && !self.is_retiring(pipeline))
    }

    fn is_retiring(&self, pipeline: &Pipeline) -> bool {
        pipeline.is_evicted() || self.members.any_draining(pipeline.stages())
    }

    fn own(&self) -> impl Iterator<Item = &Pipeline> {
        self.pipelines.values().filter(|pipeline| pipeline.model() == self.id)
    }

    fn memory(&self) -> Memory<'_> {
        Memory { members: self.members, pipelines: self.pipelines }
    }
}

fn slots(placement: &Result<Placement, NoPlacement>) -> usize {
    placement.as_ref().map_or(0, |placement| placement.slots)
}
