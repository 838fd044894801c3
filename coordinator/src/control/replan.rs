//! When a plan is due: which workers may be used, and whether a change is worth making.

use std::time::Instant;

use skein_model::engine::Capacity;

use super::Outbox;
use super::planner::{self, Offer, Placement};
use super::pool::{GRACE, MEMORY, Pipeline, Pool, Standing};

/// A new split must take at most this share of the old one's time.
const CLEAR_GAIN: f64 = 0.7;

impl Pool {
    /// Forms as many pipelines as the free workers allow. Pipelines that work are left alone, but for a clear gain.
    pub(super) fn plan_if_due(&mut self, now: Instant, out: &mut Outbox) {
        if self.plan_at.take_if(|due| *due <= now).is_none() {
            return;
        }
        self.losses.retain(|&time| now - time < MEMORY);
        self.blames.retain(|(time, blamed)| {
            now - *time < MEMORY && blamed.iter().all(|(id, _)| self.members.contains_key(id))
        });
        let before = self.pipelines.len();
        while let Some(placement) = self.next_placement(now) {
            let least = |limit: fn(&Capacity) -> usize| {
                placement.stages.iter().map(|(id, _)| limit(&self.members[id].member.step)).min()
            };
            let (tokens, logit_rows) =
                (least(|step| step.tokens).unwrap_or(1), least(|step| step.logit_rows).unwrap_or(1));
            for (id, layers) in &placement.stages {
                tracing::info!("worker {} gets layers {layers:?}", self.members[id].member.name);
            }
            let pipeline =
                Pipeline::new(placement.stages.into(), Capacity { slots: placement.slots, tokens, logit_rows }, now);
            self.pipelines.insert(out.new_id(), pipeline);
        }
        out.totals.plans += u64::from(self.pipelines.len() > before);
    }

    fn next_placement(&mut self, now: Instant) -> Option<Placement> {
        let is_in_need = self.is_in_need();
        let mut free = self.offers(|id| {
            let is_leaving = |pipeline: &&Pipeline| pipeline.is_ready() && self.is_draining(pipeline);
            self.pipelines
                .values()
                .filter(|pipeline| pipeline.stage_of(id).is_some())
                .all(|pipeline| is_leaving(&pipeline))
        });
        if !is_in_need {
            // What is only nice to have can wait for workers that have proved steady.
            let probation = self.settings.settle_time.saturating_mul((1 << self.losses.len().min(8)) / 2).min(MEMORY);
            let is_steady = |offer: &Offer| offer.blame == 0 && now - self.members[&offer.worker].joined >= probation;
            if free.extract_if(.., |offer| !is_steady(offer)).count() > 0 {
                self.plan_by(now + self.settings.settle_time.max(GRACE));
            }
        }

        match planner::plan(&free, &self.settings) {
            Ok(placement) => {
                // After a restart, give the others time to return before one of them is made to load again.
                let reloads = placement.stages.iter().filter_map(|(id, layers)| {
                    let Standing { member, joined, .. } = &self.members[id];
                    member
                        .offer
                        .held
                        .as_ref()
                        .is_some_and(|held| held != layers)
                        .then(|| *joined + self.settings.settle_time)
                });
                let wait =
                    reloads.max().filter(|&until| until > now && self.losses.is_empty() && self.pipelines.is_empty());
                wait.inspect(|&until| self.plan_by(until)).is_none().then_some(placement)
            }
            Err(reason) if is_in_need => {
                self.is_hopeless |= self.settings.fixed_pool == Some(self.members.len())
                    && self.pipelines.is_empty()
                    && self.members.values().all(|standing| standing.member.offer.held.is_none());
                self.detail = reason.to_string();
                None
            }
            Err(_) => self.better_split(&free),
        }
    }

    fn better_split(&self, spares: &[Offer]) -> Option<Placement> {
        let mut settled =
            self.pipelines.values().filter(|pipeline| pipeline.is_ready() && self.successor(pipeline).is_none());
        settled.find_map(|pipeline| {
            let own = self.offers(|id| pipeline.stage_of(id).is_some());
            let offers: Vec<_> = own.iter().chain(spares).map(|offer| Offer { held: None, ..offer.clone() }).collect();
            let other = planner::plan(&offers, &self.settings)
                .ok()
                .filter(|_| !spares.is_empty() && !self.is_draining(pipeline))?;
            let time =
                |stages| planner::stage_seconds(&offers, stages, self.settings.layers).into_iter().fold(0., f64::max);
            (time(&other.stages) <= CLEAR_GAIN * time(&pipeline.stages) && other.slots >= pipeline.capacity.slots)
                .then_some(other)
        })
    }
}
