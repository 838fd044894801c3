//! Which of a pipeline's slots are free, and the commands that are waiting to be applied to slots.
//!
//! A slot can be given out again at once, even with steps in flight: its next owner's commands travel behind them.

use std::collections::VecDeque;

use skein_model::engine::{AdapterKey, Command};

pub(super) struct SlotTable {
    total: usize,
    free: VecDeque<u32>,
    /// Each slot's adapter, as the stages will have it after the commands below.
    adapters: Vec<Option<AdapterKey>>,
    /// The next step begins with these.
    commands: Vec<Command>,
}

impl SlotTable {
    pub(super) fn new(total: usize) -> Self {
        Self { total, free: (0..total as u32).collect(), adapters: vec![None; total], commands: Vec::new() }
    }

    pub(super) fn take(&mut self) -> Option<u32> {
        self.free.pop_front()
    }

    pub(super) fn release(&mut self, slot: u32) {
        self.free.push_back(slot);
    }

    /// How many slots are held by sequences, by moves or by the prefix cache.
    pub(super) fn in_use(&self) -> usize {
        self.total - self.free.len()
    }

    pub(super) fn reset(&mut self, slot: u32) {
        self.commands.push(Command::Reset { slot });
    }

    pub(super) fn copy(&mut self, slot: u32, from: u32) {
        self.commands.push(Command::Copy { slot, from });
    }

    pub(super) fn set_adapter(&mut self, slot: u32, adapter: Option<AdapterKey>) {
        if self.adapters[slot as usize] != adapter {
            self.adapters[slot as usize] = adapter;
            self.commands.push(Command::SetAdapter { slot, adapter });
        }
    }

    pub(super) fn has_commands(&self) -> bool {
        !self.commands.is_empty()
    }

    pub(super) fn take_commands(&mut self) -> Vec<Command> {
        std::mem::take(&mut self.commands)
    }
}
