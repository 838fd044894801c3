//! The workers that have joined, and which of them are draining.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Instant;

use skein_model::engine::Capacity;

use crate::planner::{Offer, Placement};
use crate::{Stages, WorkerId};

const MAX_UNFINISHED_DRAINS: usize = 256;

#[derive(Debug, Clone)]
pub struct Member {
    pub name: String,
    pub address: String,
    pub backend: String,
    pub offer: Offer,
    /// The largest step that it runs.
    pub step: Capacity,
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

    pub(super) fn note_held(&mut self, id: WorkerId, layers: Range<usize>) {
        if let Some(record) = self.records.get_mut(&id) {
            record.member.offer.held = Some(layers);
        }
    }

    /// What a pipeline of these workers can take: steps that fit the smallest of them.
    pub(super) fn capacity(&self, placement: &Placement) -> Capacity {
        let records = placement.stages.iter().filter_map(|(id, _)| self.records.get(id));
        let steps = records.map(|record| record.member.step);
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
