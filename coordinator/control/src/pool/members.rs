//! The workers that have joined, and which of them are draining.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Instant;

use skein_model::engine::{Capacity, Footprint};

use crate::planner::{Offer, Placement};
use crate::{ModelId, Stages, WorkerId};

const MAX_UNFINISHED_DRAINS: usize = 256;

#[derive(Debug, Clone)]
pub struct Member {
    pub name: String,
    pub address: String,
    pub backend: String,
    pub device: String,
    /// For all models together.
    pub memory: u64,
    /// Its answer for each model that it has been asked about, or why it cannot run that.
    pub fits: BTreeMap<ModelId, Result<Fit, String>>,
}

/// What a model costs on a worker.
#[derive(Debug, Clone)]
pub struct Fit {
    pub footprint: Footprint,
    /// The largest step that the worker runs.
    pub step: Capacity,
    /// The time of one token in one layer. It is 0 if that was not measured.
    pub layer_seconds: f64,
    /// The layers that the worker has loaded.
    pub held: Option<Range<usize>>,
}

impl Member {
    /// With all of its memory, and no blame.
    pub(crate) fn offer(&self, worker: WorkerId, model: ModelId) -> Option<Offer> {
        let Fit { footprint, layer_seconds, held, .. } = self.fits.get(&model)?.clone().ok()?;
        Some(Offer {
            worker,
            device: self.device.clone(),
            memory: self.memory,
            footprint,
            layer_seconds,
            held,
            blame: 0,
        })
    }
}

/// Why a worker is no longer a member.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Departure {
    Lost,
    Drained,
}

#[derive(Default)]
pub(crate) struct Members {
    records: BTreeMap<WorkerId, MemberRecord>,
    /// The names of workers that were lost while draining. If one returns, it is drained again.
    unfinished_drains: VecDeque<String>,
}

struct MemberRecord {
    member: Member,
    joined: Instant,
    draining_since: Option<Instant>,
}

impl Members {
    pub(super) fn join(&mut self, id: WorkerId, member: Member, now: Instant) {
        let draining_since = self.unfinished_drains.contains(&member.name).then_some(now);
        self.records.insert(id, MemberRecord { member, joined: now, draining_since });
    }

    pub(super) fn drain(&mut self, id: WorkerId, now: Instant) {
        if let Some(record) = self.records.get_mut(&id) {
            record.draining_since.get_or_insert(now);
        }
    }

    pub(super) fn remove(&mut self, id: WorkerId, departure: Departure) -> Option<Member> {
        let record = self.records.remove(&id)?;
        if record.draining_since.is_some() && departure == Departure::Lost {
            self.unfinished_drains.push_front(record.member.name.clone());
            self.unfinished_drains.truncate(MAX_UNFINISHED_DRAINS);
        }
        Some(record.member)
    }

    pub(super) fn note_fit(&mut self, id: WorkerId, model: ModelId, fit: Result<Fit, String>) {
        if let Some(record) = self.records.get_mut(&id) {
            record.member.fits.insert(model, fit);
        }
    }

    pub(super) fn note_held(&mut self, id: WorkerId, model: ModelId, layers: Range<usize>) {
        if let Some(Ok(fit)) = self.records.get_mut(&id).and_then(|record| record.member.fits.get_mut(&model)) {
            fit.held = Some(layers);
        }
    }

    pub(super) fn forget(&mut self, model: ModelId) {
        for record in self.records.values_mut() {
            record.member.fits.remove(&model);
        }
    }

    pub(super) fn have_described(&self, model: ModelId) -> bool {
        self.iter().all(|(_, member)| member.fits.contains_key(&model))
    }

    /// Why a worker cannot run the model, if one has said so.
    pub(super) fn objection(&self, model: ModelId) -> Option<String> {
        self.iter().find_map(|(_, member)| {
            let reason = member.fits.get(&model)?.as_ref().err()?;
            Some(format!("worker {} cannot run it: {reason}", member.name))
        })
    }

    pub(super) fn memory(&self, id: WorkerId) -> u64 {
        self.records.get(&id).map_or(0, |record| record.member.memory)
    }

    /// What a pipeline of these workers can take: steps that fit the smallest of them.
    pub(super) fn capacity(&self, model: ModelId, placement: &Placement) -> Capacity {
        let records = placement.stages.iter().filter_map(|(id, _)| self.records.get(id));
        let steps = records.filter_map(|record| Some(record.member.fits.get(&model)?.as_ref().ok()?.step));
        Capacity {
            slots: placement.slots,
            tokens: steps.clone().map(|step| step.tokens).min().unwrap_or(1),
            logit_rows: steps.map(|step| step.logit_rows).min().unwrap_or(1),
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (WorkerId, &Member)> {
        self.records.iter().map(|(&id, record)| (id, &record.member))
    }

    pub(crate) fn name(&self, id: WorkerId) -> &str {
        self.records.get(&id).map_or("", |record| &record.member.name)
    }

    pub(super) fn len(&self) -> usize {
        self.records.len()
    }

    /// When it joined, if it is a member.
    pub(super) fn joined(&self, id: WorkerId) -> Option<Instant> {
        self.records.get(&id).map(|record| record.joined)
    }

    /// The workers that are draining, and since when.
    pub(crate) fn draining(&self) -> Vec<(WorkerId, Instant)> {
        self.records.iter().filter_map(|(&id, record)| Some((id, record.draining_since?))).collect()
    }

    pub(crate) fn is_draining(&self, id: WorkerId) -> bool {
        self.records.get(&id).is_some_and(|record| record.draining_since.is_some())
    }

    pub(super) fn any_draining(&self, stages: &Stages) -> bool {
        stages.iter().any(|(id, _)| self.is_draining(*id))
    }
}
