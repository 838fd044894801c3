//! Chooses the rows of a pipeline's next step. Decode rows go first, so that a long prompt never stalls a stream.

use std::collections::BTreeMap;

use skein_model::engine::{Capacity, Step};

use super::prefix_cache::PrefixCache;
use super::running::{Room, Running};
use super::steps::StepsInFlight;
use crate::SequenceId;

/// How many of the oldest prompts compete for one step.
const PROMPT_WINDOW: usize = 512;
/// A few masks take far longer than the rest, so a step may leave with one permit missing for this many that have come.
const ROWS_PER_STRAGGLER: usize = 16;

pub(super) struct Batcher {
    stages: usize,
    capacity: Capacity,
    prefill_chunk: usize,
    /// When not all streams fit a step, they take turns in the order of their ids, and go on from these.
    next_decode: SequenceId,
    next_sample: SequenceId,
}

/// A step that is being filled.
pub(super) struct Draft {
    number: u64,
    pub(super) step: Step,
    /// Whose each row is.
    pub(super) sequences: Vec<SequenceId>,
    logit_rows: usize,
}

/// What the running sequences could do now. Each list has the oldest first.
#[derive(Default)]
struct Survey {
    decodes: Vec<SequenceId>,
    /// Streams that have the permit to sample from the output that they hold.
    samples: Vec<SequenceId>,
    /// Streams whose next row would have to wait at the first stage, each with the step that samples its input.
    early: Vec<(SequenceId, u64)>,
    /// Each with the tokens that it can send in one row.
    prompts: Vec<(SequenceId, usize)>,
    /// Streams that wait for a permit, and have had a row since the last result but one.
    permits_due: usize,
    suspect: Option<SequenceId>,
}

type Sequences = BTreeMap<SequenceId, Running>;

impl Batcher {
    pub(super) fn new(stages: usize, capacity: Capacity, prefill_chunk: usize) -> Self {
        Self { stages, capacity, prefill_chunk, next_decode: 0, next_sample: 0 }
    }

    /// The next step's rows, which may be none. Gives `None` if no step at all should be sent now.
    pub(super) fn next(
        &mut self,
        running: &mut Sequences,
        steps: &StepsInFlight,
        cache: &PrefixCache,
    ) -> Option<Draft> {
        // One more step is in flight than there are stages, so that each stage has its next at hand.
        if steps.passes() > self.stages {
            return None;
        }
        let survey = self.survey(running, steps, cache);
        // That extra step can wait for most of the permits that are due. Otherwise it would leave with only the first.
        let ready = survey.decodes.len() + survey.samples.len();
        if steps.passes() == self.stages && survey.permits_due * ROWS_PER_STRAGGLER > ready {
            return None;
        }
        let mut draft =
            Draft { number: steps.next_number(), step: Step::default(), sequences: Vec::new(), logit_rows: 0 };
        match survey.suspect {
            Some(_) if !steps.is_empty() => return None,
            Some(id) => {
                let tokens =
                    self.capacity.tokens.min(self.prefill_chunk).min(next_stretch(id, &running[&id], cache).max(1));
                draft.add_row(running, id, tokens, self.capacity.logit_rows);
            }
            None if !survey.samples.is_empty() && !steps.newest_only_samples() => {
                let Capacity { tokens: rows, logit_rows, .. } = self.capacity;
                self.next_sample = draft.add_in_turn(running, &survey.samples, self.next_sample, rows, logit_rows);
            }
            None => {
                self.add_decodes(&mut draft, running, &survey);
                self.add_prefills(&mut draft, running, survey.prompts);
            }
        }
        Some(draft)
    }

    fn survey(&self, running: &Sequences, steps: &StepsInFlight, cache: &PrefixCache) -> Survey {
        let mut survey = Survey::default();
        for (&id, sequence) in running {
            let has_work = sequence.can_prefill() || sequence.can_decode();
            if sequence.sequence.is_suspect() && (has_work || sequence.has_rows_in_flight()) {
                survey.suspect.get_or_insert(id);
            } else if sequence.can_prefill() {
                survey.prompts.push((id, next_stretch(id, sequence, cache)));
            } else if sequence.can_decode() {
                // A step has left the last stage by the time that the first is free for the step `stages` later.
                match sequence.last_step() {
                    Some(step) if !sequence.knows_its_input() && steps.next_number() < step + self.stages as u64 => {
                        survey.early.push((id, step));
                    }
                    _ => survey.decodes.push(id),
                }
            } else if sequence.can_sample_held_output() {
                survey.samples.push(id);
            } else if sequence.awaits_permit() && sequence.last_step() >= steps.last_finished() {
                survey.permits_due += 1;
            }
        }
        // A step that waits holds up those behind it. So it is sent only when there is nothing else to send, and has
        // only the streams whose tokens come back first.
        if survey.decodes.is_empty() && survey.prompts.is_empty() {
            let first = survey.early.iter().map(|(_, step)| *step).min();
            survey.decodes.extend(survey.early.iter().filter(|(_, step)| Some(*step) == first).map(|(id, _)| id));
        }
        survey
    }

    fn add_decodes(&mut self, draft: &mut Draft, running: &mut Sequences, survey: &Survey) {
        // While prompts wait, an eighth of the step is kept for them.
        let for_decodes = |all: usize| if survey.prompts.is_empty() { all } else { (all - all.div_ceil(8)).max(1) };
        // Each stage works on a different share of the streams.
        let share = (running.len() - survey.prompts.len()).div_ceil(self.stages);
        let rows = share.min(for_decodes(self.capacity.tokens));
        let logit_rows = for_decodes(self.capacity.logit_rows);
        self.next_decode = draft.add_in_turn(running, &survey.decodes, self.next_decode, rows, logit_rows);
    }

    /// The oldest prompt is sure of half the budget, and the rest goes to the shortest. So a short request passes a
    /// long prompt, and a flood of short ones does not starve it.
    fn add_prefills(&self, draft: &mut Draft, running: &mut Sequences, mut prompts: Vec<(SequenceId, usize)>) {
        let room = self.capacity.tokens - draft.step.tokens.len();
        let nobody_waits = self.stages == 1 && prompts.len() == running.len();
        let mut budget = room;
        if !nobody_waits {
            let prompt_tokens = prompts.iter().map(|(id, _)| running[id].sequence.tokens().len()).sum();
            budget = room.min(self.chunk(prompt_tokens, draft.step.tokens.len()));
        }

        prompts.truncate(PROMPT_WINDOW);
        if prompts.is_empty() {
            return;
        }
        let (oldest, oldest_tokens) = prompts.remove(0);
        prompts.sort_unstable_by_key(|&(id, tokens)| (tokens, id));
        let all_logit_rows = self.capacity.logit_rows;

        // If the oldest fits its half, it goes first, so that nobody takes the outputs that it needs to finish.
        let half = budget.div_ceil(2);
        if oldest_tokens <= half {
            budget -= draft.add_row(running, oldest, oldest_tokens, all_logit_rows);
            for (id, tokens) in prompts {
                budget -= draft.add_row(running, id, tokens.min(budget), all_logit_rows);
            }
            return;
        }
        // Otherwise it goes last, and takes all that is left. Scoring needs its half of the logit rows too.
        let logit_rows = if running[&oldest].is_scoring() { all_logit_rows / 2 } else { all_logit_rows };
        for (id, tokens) in prompts {
            budget -= draft.add_row(running, id, tokens.min(budget - half), logit_rows);
        }
        draft.add_row(running, oldest, oldest_tokens.min(budget), all_logit_rows);
    }

    /// The prompt tokens in a step, given the whole length of the prompts that are under way.
    fn chunk(&self, prompt_tokens: usize, decodes: usize) -> usize {
        let mut size = self.prefill_chunk;
        // A few prompts are better spread over more steps. The stages and the links of a split pipeline all work at once
        // only if there is a step for each. And a small batch reads the weights anyway, so a prompt rides along cheaply.
        let wants_steps = self.stages > 1 || (1..size / 4).contains(&decodes);
        if wants_steps && prompt_tokens / (2 * self.stages.max(2)) < size {
            size = size.div_ceil(2);
        }
        // The decode rows count too, so that steps are of even size and fill the matmuls' tiles.
        size - decodes.min(size / 2)
    }
}

/// The tokens that a sequence can send in one row. A row ends at a cache checkpoint, since the state is copied there.
fn next_stretch(id: SequenceId, sequence: &Running, cache: &PrefixCache) -> usize {
    cache.next_checkpoint(id).map_or(sequence.unsent(), |position| position - sequence.sent())
}

impl Draft {
    /// Adds a row for up to `rows` of the streams, beginning with `next`. Gives the one to begin with next time.
    fn add_in_turn(
        &mut self,
        running: &mut Sequences,
        streams: &[SequenceId],
        mut next: SequenceId,
        rows: usize,
        logit_rows: usize,
    ) -> SequenceId {
        let (served, waiting) = streams.split_at(streams.partition_point(|&id| id < next));
        for &id in waiting.iter().chain(served).take(rows) {
            self.add_row(running, id, 1, logit_rows);
            if self.sequences.last() != Some(&id) {
                return id;
            }
            next = id + 1;
        }
        next
    }

    /// Adds a row of up to `tokens`, within `logit_rows` for the whole step. Gives the tokens that it took.
    fn add_row(&mut self, running: &mut Sequences, id: SequenceId, tokens: usize, logit_rows: usize) -> usize {
        let room = Room { tokens, logit_rows: logit_rows.saturating_sub(self.logit_rows) };
        let Some(sequence) = running.get_mut(&id) else { return 0 };
        let Some(row) = sequence.add_row(&mut self.step, self.number, room) else { return 0 };
        self.sequences.push(id);
        self.logit_rows += row.logit_rows() as usize;
        row.len as usize
    }
}
