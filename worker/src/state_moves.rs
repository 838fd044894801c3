//! States on their way into and out of slots. They move a layer at a time, between steps, so that the other streams
//! never wait for a whole state.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use skein_model::engine::{Command, Engine, Step};
use skein_model::{Result, Tensor};
use tokio::sync::oneshot;

/// Its slot and its state have been checked, so only the device can make it fail.
pub(crate) struct StateMove {
    pub(crate) slot: u32,
    /// The layers that are still to be moved.
    pub(crate) layers: Range<usize>,
    pub(crate) direction: Direction,
}

pub(crate) enum Direction {
    Read { so_far: Vec<Tensor>, reply: oneshot::Sender<Vec<Tensor>> },
    Write { by_layer: std::vec::IntoIter<Vec<Tensor>>, reply: oneshot::Sender<()> },
}

#[derive(Default)]
pub(crate) struct StateMoves(VecDeque<StateMove>);

impl StateMoves {
    pub(crate) fn push(&mut self, state_move: StateMove) {
        self.0.push_back(state_move);
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// Moves layers for about that long, and one at least.
    pub(crate) fn advance(&mut self, engine: &mut dyn Engine, time: Duration) -> Result<()> {
        let started = Instant::now();
        loop {
            self.move_layer(engine)?;
            if self.0.is_empty() || started.elapsed() >= time {
                return Ok(());
            }
        }
    }

    /// A move acts on its slot as it was when the move came. So it is finished before any later step touches that slot.
    pub(crate) fn finish_before(&mut self, step: &Step, engine: &mut dyn Engine) -> Result<()> {
        while self.0.iter().any(|state_move| touches(step, state_move.slot)) {
            self.move_layer(engine)?;
        }
        Ok(())
    }

    fn move_layer(&mut self, engine: &mut dyn Engine) -> Result<()> {
        let Some(mut oldest) = self.0.pop_front() else { return Ok(()) };
        if let Some(layer) = oldest.layers.next() {
            match &mut oldest.direction {
                Direction::Read { so_far, .. } => so_far.extend(engine.read_state(oldest.slot, layer)?),
                Direction::Write { by_layer, .. } => {
                    engine.write_state(oldest.slot, layer, &by_layer.next().unwrap_or_default())?
                }
            }
        }
        if !oldest.layers.is_empty() {
            self.0.push_front(oldest);
            return Ok(());
        }
        // A caller that has left needs no answer.
        match oldest.direction {
            Direction::Read { so_far, reply } => _ = reply.send(so_far),
            Direction::Write { reply, .. } => _ = reply.send(()),
        }
        Ok(())
    }
}

fn touches(step: &Step, wanted: u32) -> bool {
    let in_command = |command: &Command| match *command {
        Command::Reset { slot } => slot == wanted,
        Command::Copy { slot, from } => slot == wanted || from == wanted,
        Command::SetSampler { .. } | Command::SetAdapter { .. } => false,
    };
    step.rows.iter().any(|row| row.slot == wanted) || step.commands.iter().any(in_command)
}

#[cfg(test)]
mod tests {
    use skein_model::engine::{Capacity, OutputKind, Plan, Row};
    use skein_model::{Checkpoint, Weights};

    use super::*;
    use crate::{BackendChoice, Device};

    fn step(slot: u32) -> Step {
        Step { rows: vec![Row { slot, len: 1, output: OutputKind::Nothing }], tokens: vec![7], ..Step::default() }
    }

    #[test]
    fn other_slots_run_between_the_layers_of_a_move_and_its_own_slot_waits() {
        let model = Checkpoint::open("tiny").unwrap();
        let layers = 0..model.shape().layers;
        let plan = Plan::new(*model.shape(), layers.clone(), Capacity { slots: 2, tokens: 1, logit_rows: 1 }).unwrap();
        let mut engine = Device::open(BackendChoice::Cpu, 0).unwrap().load(plan, None, &model).unwrap();
        engine.run(&step(0), &[]).unwrap();
        let expected: Vec<_> = layers.clone().flat_map(|layer| engine.read_state(0, layer).unwrap()).collect();

        let mut moves = StateMoves::default();
        let (reply, mut answer) = oneshot::channel();
        moves.push(StateMove { slot: 0, layers, direction: Direction::Read { so_far: Vec::new(), reply } });
        moves.advance(&mut *engine, Duration::ZERO).unwrap();
        moves.finish_before(&step(1), &mut *engine).unwrap();
        assert!(answer.try_recv().is_err());
        moves.finish_before(&step(0), &mut *engine).unwrap();
        assert_eq!(answer.try_recv().unwrap(), expected);
    }
}
