//! Recent failures, and the workers that may have caused them. The planner chooses those last.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Members;
use crate::{Fault, Stages, WorkerId};

/// How long a failure counts against a worker, and a lost pipeline against the pool.
pub(super) const REMEMBERED_FOR: Duration = Duration::from_secs(60);

/// A broken link could be the fault of either end. The receiver gets more of the blame, so it is replaced first. If the
/// link then breaks with a new receiver, the sender has been blamed twice, and so is replaced next.
const FULL: u32 = 3;
const SENDER: u32 = 2;

/// Where in a pipeline its failure lies.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Culprit {
    pub(crate) stage: usize,
    pub(crate) fault: Fault,
}

#[derive(Default)]
pub(super) struct Blame {
    /// Each failure, with the workers that were blamed for it and how much.
    failures: VecDeque<(Instant, Vec<(WorkerId, u32)>)>,
    /// When pipelines that were serving failed.
    losses: VecDeque<Instant>,
}

impl Blame {
    pub(super) fn note_culprit(&mut self, stages: &Stages, Culprit { stage, fault }: Culprit, now: Instant) {
        let shares = match fault {
            Fault::LinkBefore if stage > 0 => vec![(stage - 1, SENDER), (stage, FULL)],
            Fault::LinkAfter if stages.len() > 1 => vec![(stage, SENDER), ((stage + 1) % stages.len(), FULL)],
            _ => vec![(stage, FULL)],
        };
        let blamed = shares.into_iter().map(|(stage, share)| (stages[stage].0, share));
        self.failures.push_back((now, blamed.collect()));
    }

    pub(super) fn note_loss(&mut self, now: Instant) {
        self.losses.push_back(now);
    }

    /// A failure is also forgotten once one of its workers has left, since that explains it.
    pub(super) fn forget_old(&mut self, members: &Members, now: Instant) {
        self.losses.retain(|&time| now - time < REMEMBERED_FOR);
        self.failures.retain(|(time, blamed)| {
            now - *time < REMEMBERED_FOR && blamed.iter().all(|(id, _)| members.joined(*id).is_some())
        });
    }

    pub(super) fn of(&self, worker: WorkerId) -> u32 {
        let shares = self.failures.iter().flat_map(|(_, blamed)| blamed);
        shares.filter(|(id, _)| *id == worker).map(|(_, share)| share).sum()
    }

    pub(super) fn recent_losses(&self) -> usize {
        self.losses.len()
    }
}
