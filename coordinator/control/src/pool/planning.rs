//! When the pool plans, and what it does with each model's plan.

use std::time::Instant;

use super::memory::Memory;
use super::model::Record;
use super::replan::{Decision, Replanner, Verdict};
use super::{Pipeline, Pool, describe_layers};
use crate::action::Outbox;
use crate::planner::{self, NoPlacement, Placement};
use crate::{Action, ModelId, Trial};

impl Pool {
    /// Forms as many pipelines as the workers allow. No model gets a second before each has had its chance of a first.
    pub(crate) fn plan_if_due(&mut self, now: Instant, out: &mut Outbox) {
        if self.plan_at.is_none_or(|due| now < due) {
            return;
        }
        self.plan_at = None;
        self.blame.forget_old(&self.members, now);
        let mut has_formed = false;
        for id in self.order.clone() {
            if self.replanner(id).is_in_need() {
                has_formed |= self.plan_one(id, now, out);
            }
        }
        loop {
            let mut has_grown = false;
            for id in self.order.clone() {
                if !self.replanner(id).is_in_need() && self.models[&id].trial().is_none() {
                    has_grown |= self.plan_one(id, now, out);
                }
            }
            if !has_grown {
                break;
            }
            has_formed = true;
        }
        out.totals.plans += u64::from(has_formed);
    }

    /// Assigns each stage for which no older pipeline is in the way.
    pub(crate) fn assign_free_workers(&mut self, now: Instant, out: &mut Outbox) {
        let mut waiting = Vec::new();
        for (&id, pipeline) in &self.pipelines {
            waiting.extend(pipeline.unassigned().map(|(stage, worker)| (id, stage, worker)));
        }
        for (id, stage, worker) in waiting {
            if !self.memory().is_free_for(id, worker) {
                continue;
            }
            let Some(pipeline) = self.pipelines.get_mut(&id) else { continue };
            pipeline.assign(stage, now);
            out.push(Action::Assign {
                pipeline: id,
                model: pipeline.model(),
                bytes: pipeline.bare_bytes(stage),
                stages: pipeline.stages().clone(),
                stage,
                capacity: pipeline.capacity(),
            });
        }
    }

    pub(super) fn plan_by(&mut self, time: Instant) {
        self.plan_at = Some(self.plan_at.map_or(time, |due| due.min(time)));
    }

    pub(super) fn is_any_in_need(&self) -> bool {
        self.order.iter().any(|&id| self.replanner(id).is_in_need())
    }

    /// Says whether it formed a pipeline.
    fn plan_one(&mut self, id: ModelId, now: Instant, out: &mut Outbox) -> bool {
        let model = &self.models[&id];
        if let Some(time) = model.retry_at.filter(|&time| now < time) {
            self.plan_by(time);
            return false;
        }
        if matches!(model.record, Record::Untried(_)) && !self.members.have_described(id) {
            return false;
        }
        let Decision { verdict, look_again } = self.replanner(id).decide(now);
        if let Some(time) = look_again {
            self.plan_by(time);
        }
        match verdict {
            Verdict::Form(placement) => {
                self.form(id, placement, now, out);
                return true;
            }
            Verdict::Leave => {}
            Verdict::Cannot(reason) => self.note_no_placement(id, &reason),
            Verdict::NeedsRoom => self.model_mut(id).record = Record::FailedTrial(Trial::NeedsRoom),
        }
        false
    }

    fn form(&mut self, id: ModelId, placement: Placement, now: Instant, out: &mut Outbox) {
        let settings = &self.models[&id].settings;
        for (worker, layers) in &placement.stages {
            let (worker, layers) = (self.members.name(*worker), describe_layers(layers));
            out.info(format!("worker {worker} gets {layers}{}", self.of_model(id)));
        }
        let offers: Vec<_> = self.members.iter().filter_map(|(worker, member)| member.offer(worker, id)).collect();
        let bytes = planner::stage_bytes(&offers, &placement.stages, settings.layers, placement.slots);
        let capacity = self.members.capacity(id, &placement);
        let mut pipeline = Pipeline::new(id, placement.stages.into(), bytes, capacity, now);
        pipeline.set_adapters(self.models[&id].adapter_size());
        self.pipelines.insert(out.new_id(), pipeline);
        self.is_handing_over = true;

        while let Some(spare) = self.memory().spare_in_the_way() {
            out.info(format!("a spare pipeline{} makes room", self.of_model(self.pipelines[&spare].model())));
            if self.pipelines[&spare].is_ready() {
                self.pipelines.entry(spare).and_modify(Pipeline::evict);
            } else {
                self.close(spare, now, out);
            }
        }
    }

    fn note_no_placement(&mut self, id: ModelId, reason: &NoPlacement) {
        let is_final = self.settings.fixed_pool == Some(self.members.len());
        let objection = self.members.objection(id);
        let model = self.model_mut(id);
        model.last_failure = match (reason, objection) {
            (NoPlacement::TooFewWorkers { .. }, Some(objection)) => objection,
            _ => reason.to_string(),
        };
        model.give_up_if_untried(is_final);
    }

    fn replanner(&self, id: ModelId) -> Replanner<'_> {
        let Self { settings, members, blame, pipelines, .. } = self;
        Replanner { settings, id, model: &self.models[&id], members, blame, pipelines }
    }

    pub(super) fn memory(&self) -> Memory<'_> {
        Memory { members: &self.members, pipelines: &self.pipelines }
    }
}
