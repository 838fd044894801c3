//! One job's tokens and results. This is all of a sequence that outlives a slot.

use std::time::{Duration, Instant};

use skein_model::engine::{Logprobs, RowOutput};

use super::backups::Backups;
use super::prefix_index::Scope;
use crate::action::Outbox;
use crate::{
    Action, Failure, InitialState, Job, ModelId, Owner, Permit, SequenceId, Settings, Submission, Task, Update,
};

/// After this many pipelines have broken under it with no progress between them, a sequence runs alone. If that
/// pipeline breaks too, the sequence is the cause.
const SUSPECT_AFTER: u32 = 2;

pub(super) struct Sequence {
    id: SequenceId,
    owner: Owner,
    adapter: Option<ModelId>,
    submitted: Instant,
    task: Task,
    initial_state: Option<InitialState>,
    /// The prompt, and then what has been generated.
    tokens: Vec<u32>,
    prompt_len: usize,
    checkpoint: Option<usize>,
    /// The results so far, if the task is to score.
    scores: Vec<Logprobs>,
    /// How many tokens its slot is known to have taken in. It is `None` until the sequence first starts.
    processed: Option<usize>,
    pub(super) backups: Backups,
    reader: Reader,
    suspicion: Suspicion,
}

/// Whoever takes the sequence's updates.
struct Reader {
    /// With this many updates unread, the sequence is paused: it keeps its slot, and gets no rows.
    window: usize,
    unread: usize,
    paused_since: Option<Instant>,
}

/// The pipelines that broke while the sequence had a row in flight.
#[derive(Default)]
struct Suspicion {
    crashes: u32,
    /// Getting through this many tokens clears it.
    cleared_at: usize,
}

impl Sequence {
    pub(super) fn new(
        id: SequenceId,
        submission: Submission,
        adapter: Option<ModelId>,
        settings: &Settings,
        now: Instant,
    ) -> Self {
        let Submission { owner, job, has_started, unread, .. } = submission;
        let prompt_len = job.prompt.len();
        // Its last slot had taken in all but the last token that it sampled.
        let processed = job.generated.len().checked_sub(1).map_or(0, |taken_in| prompt_len + taken_in);
        let mut tokens = job.prompt;
        tokens.extend(job.generated);
        let mut sequence = Self {
            id,
            owner,
            adapter,
            submitted: now,
            reader: Reader { window: settings.reader_window(&job.task), unread: 0, paused_since: None },
            task: job.task,
            initial_state: job.initial_state,
            prompt_len,
            tokens,
            checkpoint: job.checkpoint,
            scores: Vec::new(),
            processed: has_started.then_some(processed),
            backups: Backups::new(settings.snapshot_interval),
            suspicion: Suspicion::default(),
        };
        sequence.note_backlog(unread, now);
        sequence
    }

    pub(super) fn into_submission(self, model: ModelId) -> Submission {
        let has_started = self.has_started();
        let model = self.adapter.unwrap_or(model);
        let Self { owner, task, initial_state, tokens: mut prompt, prompt_len, checkpoint, reader, .. } = self;
        let generated = prompt.split_off(prompt_len);
        let job = Job { model, initial_state, prompt, generated, checkpoint, task };
        Submission { owner, job, may_be_refused: false, has_started, unread: reader.unread }
    }

    /// Goes on in a slot that has taken in `position` tokens.
    pub(super) fn start(&mut self, position: usize, out: &mut Outbox) {
        out.totals.replayed_tokens += self.processed().saturating_sub(position) as u64;
        self.processed = Some(position);
        if let Task::Score { from, .. } = self.task {
            self.scores.truncate((position + 1).saturating_sub(from));
        }
    }

    /// Takes the output of one of its rows, which had `len` tokens. If the sequence ends there, gives its last update.
    pub(super) fn handle_output(&mut self, len: usize, output: RowOutput, out: &mut Outbox) -> Option<Update> {
        self.processed = Some(self.processed() + len);
        if self.processed() >= self.suspicion.cleared_at {
            self.suspicion.crashes = 0;
        }
        match (output, &self.task) {
            (RowOutput::NotFinite, _) => Some(Update::Failed(Failure::NotFinite)),
            (RowOutput::Sampled(token, logprobs), Task::Generate(params)) => {
                self.tokens.push(token);
                out.push(Action::Deliver(self.id, Update::Token(token, logprobs)));
                (self.generated().len() == params.max_tokens).then_some(Update::Finished)
            }
            (RowOutput::Scored(scores), Task::Score { from, .. }) => {
                self.scores.extend(scores);
                if from + self.scores.len() < self.tokens.len() {
                    return None;
                }
                Some(Update::Scored(std::mem::take(&mut self.scores)))
            }
            (RowOutput::Hidden(vector), _) if vector.iter().all(|value| value.is_finite()) => {
                Some(Update::Embedded(vector))
            }
            (RowOutput::Hidden(_), _) => Some(Update::Failed(Failure::NotFinite)),
            _ => None,
        }
    }

    /// Ends the sequence with its last update.
    pub(super) fn end(self, last: Update, out: &mut Outbox) {
        out.push(Action::Deliver(self.id, last));
        self.discard(out);
    }

    /// Ends the sequence in silence.
    pub(super) fn discard(mut self, out: &mut Outbox) {
        self.backups.discard_parked(out);
    }

    pub(super) fn permit(&mut self, permit: Permit) {
        if let Task::Generate(params) = &mut self.task {
            params.permit = permit;
        }
    }

    pub(super) fn note_backlog(&mut self, unread: usize, now: Instant) {
        self.reader.unread = unread;
        if unread < self.reader.window {
            self.reader.paused_since = None;
        } else {
            self.reader.paused_since.get_or_insert(now);
        }
    }

    pub(super) fn is_paused(&self) -> bool {
        self.reader.paused_since.is_some()
    }

    pub(super) fn paused_for(&self, now: Instant) -> Duration {
        self.reader.paused_since.map_or(Duration::ZERO, |since| now - since)
    }

    /// Notes that a pipeline broke with a row of this sequence in flight, which ended at token `sent`.
    pub(super) fn note_crash(&mut self, sent: usize) {
        self.suspicion.crashes += 1;
        self.suspicion.cleared_at = self.suspicion.cleared_at.max(sent);
    }

    pub(super) fn is_suspect(&self) -> bool {
        self.suspicion.crashes >= SUSPECT_AFTER
    }

    /// The longest prefix that the sequence could skip, if the cache had the state after it. The task needs the model's
    /// output at every later token.
    pub(super) fn skippable(&self) -> &[u32] {
        let len = match self.task {
            Task::Generate(_) | Task::Embed { .. } => self.prompt_len - 1,
            Task::Score { from, .. } => from - 1,
            Task::Save => self.prompt_len,
        };
        &self.tokens[..len]
    }

    /// The longest prefix whose state the sequence could leave in the cache. Scoring skips little, but takes in every
    /// token before its last.
    pub(super) fn cacheable(&self) -> &[u32] {
        match self.task {
            Task::Score { .. } => &self.tokens[..self.prompt_len - 1],
            _ => self.skippable(),
        }
    }

    /// Where the job asked for a cache checkpoint.
    pub(super) fn checkpoint(&self) -> Option<usize> {
        self.checkpoint.map(|position| position.min(self.cacheable().len()))
    }

    pub(super) fn scope(&self) -> Scope {
        Scope {
            owner: self.owner,
            adapter: self.adapter,
            initial_state: self.initial_state.as_ref().map(|state| state.id),
        }
    }

    /// Whether its slot holds the state that it was to save.
    pub(super) fn is_ready_to_save(&self) -> bool {
        matches!(self.task, Task::Save) && self.processed == Some(self.tokens.len())
    }

    pub(super) fn wants_snapshot(&self) -> bool {
        self.backups.is_snapshot_due(self.processed())
    }

    pub(super) fn id(&self) -> SequenceId {
        self.id
    }

    pub(super) fn owner(&self) -> Owner {
        self.owner
    }

    pub(super) fn adapter(&self) -> Option<ModelId> {
        self.adapter
    }

    pub(super) fn submitted(&self) -> Instant {
        self.submitted
    }

    pub(super) fn task(&self) -> &Task {
        &self.task
    }

    pub(super) fn initial_state(&self) -> Option<&InitialState> {
        self.initial_state.as_ref()
    }

    pub(super) fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub(super) fn generated(&self) -> &[u32] {
        &self.tokens[self.prompt_len..]
    }

    pub(super) fn prompt(&self) -> &[u32] {
        &self.tokens[..self.prompt_len]
    }

    pub(super) fn processed(&self) -> usize {
        self.processed.unwrap_or(0)
    }

    pub(super) fn has_started(&self) -> bool {
        self.processed.is_some()
    }
}
