//! A step: slot commands, and then a ragged batch of rows.

use super::Capacity;
use crate::error::ensure;
use crate::sampling::Sampling;
use crate::{Result, Tensor};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Step {
    /// Applied in order, before the rows.
    pub commands: Vec<Command>,
    /// At most one for each slot.
    pub rows: Vec<Row>,
    /// The rows' tokens, end to end.
    pub tokens: Vec<u32>,
    /// For each token of a [`Want::Score`] row, the id whose log-probability is wanted after it.
    pub targets: Vec<u32>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Command {
    /// Empties the slot's state.
    Reset { slot: u32 },
    /// Makes the slot sample as if it had already generated `history`.
    SetSampler { slot: u32, sampling: Sampling, history: Vec<u32> },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Row {
    pub slot: u32,
    pub len: u32,
    pub want: Want,
}

/// What the last stage makes of a row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Want {
    Nothing,
    /// A token drawn after the last one.
    Sample,
    /// A log-probability after every token.
    Score,
    /// The logits after every token.
    Logits,
}

/// A token after which the head runs.
#[derive(Debug, Clone, Copy)]
pub struct Pick {
    /// An index into [`Step::tokens`].
    pub token: u32,
    pub slot: u32,
    pub want: Want,
    /// The id to score, if that is what is wanted.
    pub target: u32,
}

/// What a stage makes of a step.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Output {
    /// From the last stage, one for each [`Want::Sample`] row: an id, or [`Output::NOT_FINITE`].
    pub tokens: Vec<u32>,
    /// From the last stage, one for each target. It is NaN where the logits were not finite.
    pub logprobs: Vec<f32>,
    /// `residual` and `v_first` for the next stage; or from the last stage, `logits` if any were wanted.
    pub tensors: Vec<Tensor>,
}

impl Output {
    /// Stands for a token that could not be drawn, because a logit was not finite.
    pub const NOT_FINITE: u32 = u32::MAX;
}

impl Step {
    /// Stands for the token last drawn for the row's slot, which lets a one-stage pipeline run ahead of the network.
    pub const LAST_SAMPLED: u32 = u32::MAX;

    /// The tokens after which the head runs, in order. The step must be valid.
    pub fn picks(&self) -> Vec<Pick> {
        let mut picks = Vec::new();
        let mut targets = self.targets.iter().copied();
        let mut end = 0;
        for row in &self.rows {
            end += row.len;
            for token in end - row.picks()..end {
                let target = if row.want == Want::Score { targets.next() } else { None };
                picks.push(Pick { token, slot: row.slot, want: row.want, target: target.unwrap_or(0) });
            }
        }
        picks
    }

    /// Checks everything that a back end relies on to stay inside its memory.
    pub fn validate(&self, capacity: &Capacity, vocab: usize, can_run_ahead: bool) -> Result<()> {
        let check_ids = |ids: &[u32], last_sampled_allowed: bool| {
            for &id in ids.iter().filter(|&&id| !(last_sampled_allowed && id == Self::LAST_SAMPLED)) {
                ensure!((id as usize) < vocab, "token id {id} is outside the model's vocabulary of {vocab}");
            }
            Ok(())
        };
        check_ids(&self.tokens, can_run_ahead)?;
        check_ids(&self.targets, false)?;

        for command in &self.commands {
            let (Command::Reset { slot } | Command::SetSampler { slot, .. }) = command;
            capacity.check_slot(*slot)?;
            if let Command::SetSampler { sampling, history, .. } = command {
                sampling.validate()?;
                check_ids(history, false)?;
            }
        }

        let mut taken = vec![false; capacity.slots];
        let (mut tokens, mut picks, mut targets) = (0, 0, 0);
        for row in &self.rows {
            capacity.check_slot(row.slot)?;
            ensure!(!std::mem::replace(&mut taken[row.slot as usize], true), "slot {} has two rows", row.slot);
            ensure!(row.len > 0, "slot {} has an empty row", row.slot);
            tokens += row.len as usize;
            picks += row.picks() as usize;
            targets += if row.want == Want::Score { row.len as usize } else { 0 };
        }
        ensure!(tokens == self.tokens.len(), "the rows need {tokens} tokens, but the step has {}", self.tokens.len());
        ensure!(targets == self.targets.len(), "the rows need {targets} targets, not {}", self.targets.len());
        ensure!((1..=capacity.tokens).contains(&tokens), "a step has 1 to {} tokens, not {tokens}", capacity.tokens);
        ensure!(picks <= capacity.picks, "a step has at most {} outputs, not {picks}", capacity.picks);
        Ok(())
    }
}

impl Row {
    /// How many of the row's last tokens go through the head.
    pub fn picks(&self) -> u32 {
        match self.want {
            Want::Nothing => 0,
            Want::Sample => 1,
            Want::Score | Want::Logits => self.len,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step() -> Step {
        let row = |slot, len, want| Row { slot, len, want };
        Step {
            commands: vec![Command::Reset { slot: 3 }],
            rows: vec![row(3, 2, Want::Sample), row(0, 1, Want::Nothing), row(1, 2, Want::Score)],
            tokens: vec![1, 2, 3, 4, 5],
            targets: vec![5, 6],
        }
    }

    #[test]
    fn picks_follow_the_rows() {
        let picks: Vec<_> = step().picks().iter().map(|pick| (pick.token, pick.slot, pick.target)).collect();
        assert_eq!(picks, [(1, 3, 0), (3, 1, 5), (4, 1, 6)]);
    }

    #[test]
    fn names_what_is_wrong() {
        let check = |step: &Step| step.validate(&Capacity { slots: 4, tokens: 5, picks: 3 }, 10, false);
        assert_eq!(check(&step()), Ok(()));
        let refused = |change: fn(&mut Step), cause: &str| {
            let mut step = step();
            change(&mut step);
            let error = check(&step).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        };
        refused(|step| step.tokens[2] = 10, "id 10");
        refused(|step| step.tokens[2] = Step::LAST_SAMPLED, "outside the model's vocabulary");
        refused(|step| step.targets[0] = 11, "id 11");
        refused(|step| step.rows[0].slot = 4, "slot 4");
        refused(|step| step.commands[0] = Command::Reset { slot: 9 }, "slot 9");
        refused(|step| step.rows[0].slot = 1, "two rows");
        refused(|step| step.rows[0].len = u32::MAX, "the rows need");
        refused(|step| step.rows[1].want = Want::Logits, "at most 3 outputs");
        refused(|step| step.targets.clear(), "2 targets");
        refused(|step| *step = Step::default(), "1 to 5 tokens");
    }
}
