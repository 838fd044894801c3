//! A simulated worker's part of one model: its slots, and what a step does to them.

use std::collections::BTreeMap;
use std::ops::Range;

use skein_model::engine::{AdapterKey, Command, OutputKind, RowOutput, Step};

use super::solo::{advance, logprobs, sample};
use super::{Bug, is_planted};
use crate::{ModelId, PipelineId};

/// The weights stay when their assignment has ended.
pub(super) struct Stage {
    pub(super) assignment: Option<PipelineId>,
    pub(super) layers: Range<usize>,
    pub(super) bytes: u64,
    pub(super) slots: BTreeMap<u32, Slot>,
    pub(super) adapters: BTreeMap<AdapterKey, ModelId>,
}

#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub(super) state: u32,
    samples: usize,
    last: u32,
    /// The state after its last row, if that asked to hold its output.
    held: Option<u32>,
    pub(super) adapter: Option<AdapterKey>,
}

/// A slot that was never written.
pub(super) const UNKNOWN: Slot = Slot { state: 77, samples: 77, last: 77, held: None, adapter: None };

impl Stage {
    pub(super) fn compute(&mut self, model: ModelId, number: u64, step: &Step) -> Vec<RowOutput> {
        for command in &step.commands {
            match command {
                Command::Reset { .. } if is_planted(Bug::SkipsResets) && number > 9 => {}
                Command::Copy { .. } if is_planted(Bug::SkipsCopies) => {}
                Command::SetAdapter { adapter: None, .. } if is_planted(Bug::KeepsASlotsAdapter) => {}
                Command::SetAdapter { slot, adapter } => self.slot(*slot).adapter = *adapter,
                Command::Reset { slot } => self.slot(*slot).state = 0,
                Command::Copy { slot, from } => self.slot(*slot).state = self.slot(*from).state,
                Command::SetSampler { slot, history, .. } => self.slot(*slot).samples = history.len(),
            }
        }
        let mut tokens = step.tokens.iter();
        let mut targets = step.targets.iter();
        let mut outputs = Vec::new();
        for row in &step.rows {
            let model = self.slot(row.slot).adapter.map_or(model, |key| self.adapters[&key]);
            let slot = self.slot(row.slot);
            let top = row.output.top_logprobs();
            let mut scores = Vec::new();
            for &token in tokens.by_ref().take(row.len as usize) {
                slot.state = advance(model, slot.state, if token == Step::LAST_SAMPLED { slot.last } else { token });
                if row.output.scores() {
                    scores.push(logprobs(slot.state, *targets.next().unwrap(), top));
                }
            }
            let held = std::mem::replace(&mut slot.held, (row.output == OutputKind::Hold).then_some(slot.state));
            assert!(row.len > 0 || held == Some(slot.state), "a row samples from an output that is not held");
            if row.output.samples() {
                let mask = step.masks.iter().find(|(masked, _)| *masked == row.slot).map(|(_, mask)| &**mask);
                slot.last = sample(slot.state, slot.samples, mask);
                slot.samples += 1;
            }
            outputs.push(match row.output {
                OutputKind::Nothing | OutputKind::Logits | OutputKind::Hold => RowOutput::Nothing,
                OutputKind::Sample => RowOutput::Sampled(slot.last, None),
                OutputKind::SampleWithLogprobs { .. } => {
                    RowOutput::Sampled(slot.last, Some(logprobs(slot.state, slot.last, top).into()))
                }
                OutputKind::Score { .. } => RowOutput::Scored(scores),
                OutputKind::Hidden => RowOutput::Hidden(vec![(slot.state ^ step.hidden_layer) as f32]),
            });
        }
        outputs
    }

    pub(super) fn slot(&mut self, slot: u32) -> &mut Slot {
        self.slots.entry(slot).or_insert(UNKNOWN)
    }
}
