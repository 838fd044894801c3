//! One pipeline's slots and steps. Making a step costs as much as its rows, however many sequences there are.

use std::collections::{BTreeSet, VecDeque};

use skein_model::engine::{Capacity, Row, Step, Want};

use super::transfers::Move;
use super::{Sequence, SequenceId, Sequences, Stages};

/// How many of the oldest prompts compete for one step.
const PROMPT_WINDOW: usize = 512;

pub(super) struct Lane {
    pub(super) stages: Stages,
    pub(super) capacity: Capacity,
    token_seconds: f32,
    pub(super) is_open: bool,
    pub(super) free_slots: VecDeque<u32>,
    pub(super) members: BTreeSet<SequenceId>,
    /// Members that may be able to decode, in the order of their turns, and those that may have tokens to read.
    turns: VecDeque<SequenceId>,
    prompts: BTreeSet<SequenceId>,
    /// Members that may be due for a snapshot.
    pub(super) unsaved: BTreeSet<SequenceId>,
    /// Members that must run alone.
    suspects: BTreeSet<SequenceId>,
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
    picks: usize,
}

impl Lane {
    pub(super) fn new(stages: Stages, capacity: Capacity, token_seconds: f32) -> Self {
        let (members, turns, prompts, unsaved, suspects, in_flight, moves) = Default::default();
        let free_slots = (0..capacity.slots as u32).collect();
        Self {
            stages,
            capacity,
            token_seconds,
            is_open: true,
            free_slots,
            members,
            turns,
            prompts,
            unsaved,
            suspects,
            in_flight,
            finished_steps: 0,
            moves,
        }
    }

    /// Picks the rows of the next step: decoding sequences first, so that a long prompt never stalls a stream.
    pub(super) fn poll_step(&mut self, sequences: &mut Sequences, prefill_chunk: usize) -> Option<(u64, Step)> {
        // One step more than there are stages, so that each has its next step at hand.
        if self.in_flight.len() > self.stages.len() {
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

        let Draft { step, owners, .. } = Some(draft).filter(|draft| !draft.owners.is_empty())?;
        for id in &owners {
            self.wake(*id, sequences.get_mut(id)?);
        }
        let number = self.next_step();
        self.in_flight.push_back(owners.into_iter().zip(step.rows.iter().copied()).collect());
        Some((number, step))
    }

    /// The rows of the oldest step, if that is the number of tokens and log-probabilities which they ask for.
    pub(super) fn finish_step(&mut self, tokens: usize, logprobs: usize) -> Option<Vec<(SequenceId, Row)>> {
        let rows = self.in_flight.pop_front_if(|rows| {
            let count =
                |want| rows.iter().filter(|(_, row)| row.want == want).map(|(_, row)| row.picks() as usize).sum();
            (tokens, logprobs) == (count(Want::Sample), count(Want::Score))
        })?;
        self.finished_steps += 1;
        Some(rows)
    }

    pub(super) fn next_step(&self) -> u64 {
        self.finished_steps + self.in_flight.len() as u64
    }

    /// Gives the sequence a slot. There must be room.
    pub(super) fn enter(&mut self, id: SequenceId) -> u32 {
        self.members.insert(id);
        self.free_slots.pop_front().expect("the caller has seen room")
    }

    /// The slot is free at once, since its next owner's commands travel behind the steps in flight. Only a move that
    /// has begun keeps it.
    pub(super) fn leave(&mut self, id: SequenceId, slot: u32) {
        for set in [&mut self.members, &mut self.prompts, &mut self.unsaved, &mut self.suspects] {
            set.remove(&id);
        }
        self.moves.retain(|moving| moving.sequence != id || moving.has_begun);
        if !self.moves.iter().any(|moving| moving.slot == slot) {
            self.free_slots.push_back(slot);
        }
    }

    /// Looks at a member again, after something has changed for it.
    pub(super) fn wake(&mut self, id: SequenceId, sequence: &mut Sequence) {
        if sequence.wants_snapshot() {
            self.unsaved.insert(id);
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
        if self.is_open { self.free_slots.len() } else { 0 }
    }

    /// How slow the lane would be with one more sequence. Speeds are rounded, so that equal lanes fill evenly.
    pub(super) fn burden(&self) -> f32 {
        (self.members.len() + 1) as f32 * 4f32.powf(self.token_seconds.max(1e-3).log(4.).round())
    }

    pub(super) fn in_flight_ids(&self) -> BTreeSet<SequenceId> {
        self.in_flight.iter().flatten().map(|(id, _)| *id).collect()
    }

    fn add_decodes(&mut self, draft: &mut Draft, sequences: &mut Sequences) {
        // Each stage works on a different share of the streams. While prompts wait, they get an eighth of the step.
        let has_prompts = !self.prompts.is_empty();
        let reserved = |room: usize| if has_prompts { room - room.div_ceil(8).min(room - 1) } else { room };
        let share = (self.members.len() - self.prompts.len()).div_ceil(self.stages.len());
        let limit = share.min(reserved(self.capacity.picks)).min(reserved(self.capacity.tokens));
        while draft.owners.len() < limit
            && let Some(id) = self.turns.pop_front()
        {
            if let Some(sequence) = sequences.get_mut(&id).filter(|_| self.members.contains(&id))
                && std::mem::take(&mut sequence.has_turn)
                && sequence.can_decode(self.stages.len() == 1)
            {
                draft.add_row(sequences, id, 1, self.capacity);
            }
        }
    }

    /// The oldest prompt is sure of half the budget, and the rest goes to the shortest. So a short request passes a
    /// long prompt, and a flood of short ones does not starve it.
    fn add_prefills(&mut self, draft: &mut Draft, sequences: &mut Sequences, prefill_chunk: usize) {
        let mut prompts: Vec<_> =
            self.prompts.iter().take(PROMPT_WINDOW).map(|&id| (sequences[&id].unread(), id)).collect();
        let Some(&(oldest_unread, oldest)) = prompts.first() else { return };
        prompts[1..].sort_unstable();

        let nobody_waits = self.stages.len() == 1 && self.members.len() == self.prompts.len();
        let room = self.capacity.tokens - draft.step.tokens.len();
        let mut budget = if nobody_waits { room } else { room.min(prefill_chunk) };
        let reserved = oldest_unread.min(budget.div_ceil(2));
        // The oldest must also find a pick left.
        let shared = Capacity { picks: self.capacity.picks - 1, ..self.capacity };
        for &(_, id) in &prompts[1..] {
            budget -= draft.add_row(sequences, id, budget - reserved, shared);
        }
        draft.add_row(sequences, oldest, budget, self.capacity);
    }
}

impl Draft {
    /// Adds a row of up to `tokens`, and says how many it took.
    fn add_row(&mut self, sequences: &mut Sequences, id: SequenceId, tokens: usize, capacity: Capacity) -> usize {
        let picks = capacity.picks.saturating_sub(self.picks);
        let row = sequences.get_mut(&id).and_then(|sequence| sequence.add_row(&mut self.step, tokens, picks));
        row.map_or(0, |row| {
            self.owners.push(id);
            self.picks += row.picks() as usize;
            row.len as usize
        })
    }
}
