//! One pipeline's slots and steps. Making a step costs as much as its rows, however many sequences there are.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use skein_model::engine::{Capacity, Command, Row, RowOutput, Step};

use super::cache::Cache;
use super::transfers::Move;
use super::{Sequence, SequenceId, Sequences, Settings, Stages};

/// How many of the oldest prompts compete for one step.
const PROMPT_WINDOW: usize = 512;
/// A few masks take far longer than the rest, so a step leaves with one permit missing for this many that have come.
const ROWS_PER_STRAGGLER: usize = 16;

pub(super) struct Lane {
    pub(super) stages: Stages,
    pub(super) capacity: Capacity,
    token_seconds: f32,
    pub(super) is_open: bool,
    pub(super) free_slots: VecDeque<u32>,
    /// How many slots sequences may hold. The cache has the others, and any that are idle.
    max_running: usize,
    pub(super) has_cache: bool,
    pub(super) cache: Cache,
    /// What the next step begins with.
    pub(super) commands: Vec<Command>,
    pub(super) members: BTreeSet<SequenceId>,
    /// Members that wait for another to read a prefix, and those whose wait has just ended.
    pub(super) followers: BTreeMap<SequenceId, SequenceId>,
    pub(super) released: BTreeSet<SequenceId>,
    /// Members that may be able to decode, in the order of their turns, and those that may have tokens to read.
    turns: VecDeque<SequenceId>,
    prompts: BTreeSet<SequenceId>,
    /// Members that may be due for a snapshot.
    pub(super) unsaved: BTreeSet<SequenceId>,
    /// Members that must run alone.
    suspects: BTreeSet<SequenceId>,
    /// Members that have sampled a token in the last step, and wait to be told what may follow it.
    steered: BTreeSet<SequenceId>,
    /// Results are matched to sequences through this, never by slot: a slot may have a new owner by then.
    in_flight: VecDeque<Vec<(SequenceId, Row)>>,
    pub(super) finished_steps: u64,
    pub(super) moves: Vec<Move>,
}

/// A step being filled, with the owner of each row.
#[derive(Default)]
struct Draft {
    step: Step,
    owners: Vec<SequenceId>,
    logit_rows: usize,
}

impl Lane {
    pub(super) fn new(stages: Stages, capacity: Capacity, token_seconds: f32, settings: &Settings) -> Self {
        let (cache, commands, followers, released) = Default::default();
        let (members, turns, prompts, unsaved, suspects, steered, in_flight, moves) = Default::default();
        let free_slots = (0..capacity.slots as u32).collect();
        Self {
            stages,
            capacity,
            token_seconds,
            is_open: true,
            free_slots,
            max_running: settings.running(capacity.slots),
            has_cache: settings.cache_slots > 0,
            cache,
            commands,
            followers,
            released,
            members,
            turns,
            prompts,
            unsaved,
            suspects,
            steered,
            in_flight,
            finished_steps: 0,
            moves,
        }
    }

    /// Picks the rows of the next step: decoding sequences first, so that a long prompt never stalls a stream.
    pub(super) fn poll_step(&mut self, sequences: &mut Sequences, prefill_chunk: usize) -> Option<(u64, Step)> {
        // One step more than there are stages, so that each has its next step at hand. That one waits for the permits
        // that are on their way, or it would leave with only the first.
        let is_complete = self.steered.len() * ROWS_PER_STRAGGLER <= self.turns.len();
        if self.in_flight.len() >= self.stages.len() + usize::from(is_complete) {
            return None;
        }
        let mut draft = Draft::default();
        self.suspects.retain(|id| sequences[id].is_suspect());
        match self.suspects.iter().find(|id| sequences[id].can_run()) {
            Some(_) if !self.in_flight.is_empty() => return None,
            Some(&id) => _ = draft.add_row(sequences, id, self.capacity.tokens.min(prefill_chunk), self.capacity),
            None => {
                self.prompts.retain(|id| sequences[id].can_prefill());
                self.add_decodes(&mut draft, sequences);
                self.add_prefills(&mut draft, sequences, prefill_chunk);
            }
        }

        let Draft { mut step, owners, .. } =
            Some(draft).filter(|draft| draft.owners.len() + self.commands.len() > 0)?;
        step.commands.splice(..0, self.commands.drain(..));
        for id in &owners {
            self.wake(*id, sequences.get_mut(id)?);
        }
        let number = self.next_step();
        self.in_flight.push_back(owners.into_iter().zip(step.rows.iter().copied()).collect());
        Some((number, step))
    }

    /// The rows of the oldest step, if the output has as much of everything as they ask for.
    pub(super) fn finish_step(&mut self, outputs: &[RowOutput]) -> Option<Vec<(SequenceId, Row)>> {
        let rows = self.in_flight.pop_front_if(|rows| rows.len() == outputs.len())?;
        self.finished_steps += 1;
        self.steered.clear();
        Some(rows)
    }

    fn next_step(&self) -> u64 {
        self.finished_steps + self.in_flight.len() as u64
    }

    /// How many steps must have finished before all that has been decided so far has happened.
    pub(super) fn horizon(&self) -> u64 {
        self.next_step() + u64::from(!self.commands.is_empty())
    }

    /// Gives the sequence a slot. There must be room.
    pub(super) fn enter(&mut self, id: SequenceId, sequence: &Sequence) -> u32 {
        self.members.insert(id);
        self.touch(sequence);
        self.take_slot().expect("the caller has seen room")
    }

    pub(super) fn take_slot(&mut self) -> Option<u32> {
        self.free_slots.pop_front().or_else(|| self.cache.evict())
    }

    /// The slot is free at once, since its next owner's commands travel behind the steps in flight. Only a move that
    /// has begun keeps it.
    pub(super) fn leave(&mut self, id: SequenceId, sequence: &mut Sequence, slot: u32) {
        self.break_promises(id, sequence);
        self.followers.remove(&id);
        self.steered.remove(&id);
        for set in [&mut self.released, &mut self.members, &mut self.prompts, &mut self.unsaved, &mut self.suspects] {
            set.remove(&id);
        }
        self.moves.retain(|moving| moving.sequence != id || moving.has_begun);
        if !self.moves.iter().any(|moving| moving.slot == slot) {
            self.free_slots.push_back(slot);
        }
    }

    /// Looks at a member again, after something has changed for it.
    pub(super) fn wake(&mut self, id: SequenceId, sequence: &mut Sequence) {
        if !sequence.is_moving {
            self.pass_mark(id, sequence);
        }
        if sequence.wants_snapshot() {
            self.unsaved.insert(id);
        }
        if sequence.awaits_permit() {
            self.steered.insert(id);
        } else {
            self.steered.remove(&id);
        }
        if sequence.is_suspect() {
            self.suspects.insert(id);
        } else if sequence.can_prefill() {
            self.prompts.insert(id);
        } else if sequence.can_decode(self.stages.len() == 1) && !std::mem::replace(&mut sequence.has_turn, true) {
            self.turns.push_back(id);
        }
    }

    pub(super) fn room(&self) -> usize {
        let held = self.capacity.slots - self.free_slots.len() - self.cache.slots();
        if self.is_open { self.max_running.saturating_sub(held) } else { 0 }
    }

    /// How slow the lane would be with one more sequence. Speeds are rounded, so that equal lanes fill evenly.
    pub(super) fn burden(&self) -> f32 {
        (self.members.len() + 1) as f32 * 4f32.powf(self.token_seconds.max(1e-3).log(4.).round())
    }

    /// Whose rows a step in flight has.
    pub(super) fn owners(&self, step: u64) -> impl Iterator<Item = SequenceId> {
        let rows = step.checked_sub(self.finished_steps).and_then(|index| self.in_flight.get(index as usize));
        rows.into_iter().flatten().map(|(id, _)| *id)
    }

    pub(super) fn in_flight_ids(&self) -> BTreeSet<SequenceId> {
        self.in_flight.iter().flatten().map(|(id, _)| *id).collect()
    }

    fn add_decodes(&mut self, draft: &mut Draft, sequences: &mut Sequences) {
        // Each stage works on a different share of the streams. While prompts wait, they get an eighth of the step.
        let has_prompts = !self.prompts.is_empty();
        let reserved = |room: usize| if has_prompts { room - room.div_ceil(8).min(room - 1) } else { room };
        let share = (self.members.len() - self.prompts.len()).div_ceil(self.stages.len());
        let limit = share.min(reserved(self.capacity.tokens));
        let capacity = Capacity { logit_rows: reserved(self.capacity.logit_rows), ..self.capacity };
        while draft.owners.len() < limit
            && let Some(&id) = self.turns.front()
        {
            let is_due = self.members.contains(&id) && sequences[&id].has_turn;
            if is_due
                && sequences[&id].can_decode(self.stages.len() == 1)
                && draft.add_row(sequences, id, 1, capacity) == 0
            {
                return;
            }
            self.turns.pop_front();
            if let Some(sequence) = sequences.get_mut(&id).filter(|_| is_due) {
                sequence.has_turn = false;
            }
        }
    }

    /// The oldest prompt is sure of half the budget, and the rest goes to the shortest. So a short request passes a
    /// long prompt, and a flood of short ones does not starve it.
    fn add_prefills(&mut self, draft: &mut Draft, sequences: &mut Sequences, prefill_chunk: usize) {
        let mut prompts: Vec<_> =
            self.prompts.iter().take(PROMPT_WINDOW).map(|&id| (sequences[&id].stretch(), id)).collect();
        let Some(&(oldest_unread, oldest)) = prompts.first() else { return };
        prompts[1..].sort_unstable();

        let nobody_waits = self.stages.len() == 1 && self.members.len() == self.prompts.len();
        let room = self.capacity.tokens - draft.step.tokens.len();
        let mut budget = if nobody_waits { room } else { room.min(prefill_chunk) };
        let reserved = oldest_unread.min(budget.div_ceil(2));
        // The oldest must also find a logit row left.
        let shared = Capacity { logit_rows: self.capacity.logit_rows - 1, ..self.capacity };
        for &(_, id) in &prompts[1..] {
            budget -= draft.add_row(sequences, id, budget - reserved, shared);
        }
        draft.add_row(sequences, oldest, budget, self.capacity);
    }
}

impl Draft {
    /// Adds a row of up to `tokens`, and says how many it took.
    fn add_row(&mut self, sequences: &mut Sequences, id: SequenceId, tokens: usize, capacity: Capacity) -> usize {
        let logit_rows = capacity.logit_rows.saturating_sub(self.logit_rows);
        let row = sequences.get_mut(&id).and_then(|sequence| sequence.add_row(&mut self.step, tokens, logit_rows));
        row.map_or(0, |row| {
            self.owners.push(id);
            self.logit_rows += row.logit_rows() as usize;
            row.len as usize
        })
    }
}
