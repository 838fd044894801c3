//! Finds the pipelines that have stopped getting anywhere, and the place where each is stuck.

use std::time::Instant;

use super::{Culprit, Pipeline};
use crate::scheduler::AwaitedStep;
use crate::{Fault, PipelineId, Progress, Settings};

pub(crate) struct Stall {
    pub(crate) pipeline: PipelineId,
    pub(crate) culprit: Culprit,
    pub(crate) cause: String,
}

pub(super) fn check(
    id: PipelineId,
    pipeline: &Pipeline,
    awaited: Option<AwaitedStep>,
    settings: &Settings,
    now: Instant,
) -> Option<Stall> {
    if let Some(stage) = pipeline.loading_stage() {
        let waited = now - pipeline.last_progress();
        if waited <= settings.pipeline_timeout {
            return None;
        }
        let cause = format!("loading made no progress for {waited:.0?} (--pipeline-timeout)");
        return Some(Stall { pipeline: id, culprit: Culprit { stage, fault: Fault::Own }, cause });
    }

    // Only a few steps are ever in flight, so the stages before a stuck one soon stop making progress too.
    let step = awaited?;
    let waited = now - step.since.max(pipeline.last_progress());
    if waited <= step.limit {
        return None;
    }
    let cause = format!("a step had no result after {waited:.0?} (--step-timeout)");
    Some(Stall { pipeline: id, culprit: locate(pipeline.progress(), step.number), cause })
}

/// The step is stuck in the first stage that has not finished it, or in the link to that stage if it has not arrived.
fn locate(stages: &[Progress], step: u64) -> Culprit {
    let last = stages.len() - 1;
    let stage = stages.iter().position(|stage| stage.finished <= step).unwrap_or(last);
    // Every earlier step has its result, so a token that this very step waits for has left the last stage.
    if stages[stage].awaits_token && stages[stage].received == step + 1 {
        return Culprit { stage: last, fault: Fault::LinkAfter };
    }
    let fault = if stages[stage].received > step { Fault::Own } else { Fault::LinkBefore };
    Culprit { stage, fault }
}
