//! A step: slot commands, and then a ragged batch of rows.

use std::sync::Arc;

use super::Capacity;
use crate::error::ensure;
use crate::sampling::{Biases, MAX_BIASES, Sampling};
use crate::{Result, Tensor};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Step {
    /// Applied in order, before the rows. A step may have nothing else.
    pub commands: Vec<Command>,
    /// At most one for each slot.
    pub rows: Vec<Row>,
    /// The rows' tokens, end to end.
    pub tokens: Vec<u32>,
    /// For each token of a row that scores, the id whose log-probability is wanted after it.
    pub targets: Vec<u32>,
    /// Slots whose draw in this step is restricted, in the order of their rows.
    pub masks: Vec<(u32, Mask)>,
    /// The layer whose output the [`Want::Hidden`] rows want.
    pub hidden_layer: u32,
}

/// Bit `id % 32` of word `id / 32` says whether that id may be drawn.
pub type Mask = Arc<[u32]>;

#[derive(Debug, Clone, PartialEq)]
pub enum Command {
    /// Empties the slot's state.
    Reset { slot: u32 },
    /// Gives the slot the state of another.
    Copy { slot: u32, from: u32 },
    /// Makes the slot sample as if it had already generated `history`.
    SetSampler { slot: u32, sampling: Sampling, biases: Biases, history: Vec<u32> },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Row {
    pub slot: u32,
    pub len: u32,
    pub want: Want,
}

/// What the pipeline makes of a row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Want {
    Nothing,
    /// A token drawn after the last one.
    Sample,
    /// That, its log-probability, and the most likely tokens.
    RankedSample,
    /// A log-probability after every token.
    Score,
    /// Those, and the most likely tokens.
    RankedScore,
    /// The logits after every token.
    Logits,
    /// The residual stream after the last token, in [`Step::hidden_layer`].
    Hidden,
}

/// A token after which the head runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pick {
    /// An index into [`Step::tokens`].
    pub token: u32,
    pub slot: u32,
    pub emit: Emit,
}

/// What a back end makes of a pick's logits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Emit {
    /// Nothing: the host reads them.
    Logits,
    /// A draw by the slot's sampler, perhaps within the mask at that index of [`Step::masks`].
    Sample {
        mask: Option<usize>,
    },
    Score {
        target: u32,
    },
}

/// What a stage makes of a step.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Output {
    /// From the last stage, one for each row that samples: an id, or [`Output::NOT_FINITE`].
    pub tokens: Vec<u32>,
    /// From the last stage, [`Row::logprobs`] for each row. One is NaN where the logits were not finite.
    pub logprobs: Vec<f32>,
    /// For each of those that is of a ranked row, the [`Output::RANKS`] most likely ids and their log-probabilities.
    pub ranks: Vec<(u32, f32)>,
    /// From the stage that has [`Step::hidden_layer`], a vector for each row that wants one.
    pub hidden: Vec<f32>,
    /// The activations for the next stage; or from the last stage, `logits` if any were wanted.
    pub tensors: Vec<Tensor>,
}

impl Output {
    /// Stands for a token that could not be drawn, because a logit was not finite.
    pub const NOT_FINITE: u32 = u32::MAX;
    /// A smaller vocabulary gives as many as it has.
    pub const RANKS: usize = 20;
}

impl Step {
    /// Stands for the token last drawn for the row's slot, which lets a one-stage pipeline run ahead of the network.
    pub const LAST_SAMPLED: u32 = u32::MAX;

    /// The tokens after which the head runs: first those whose logits the host reads, and then the others, each in the
    /// order of the rows. The step must be valid.
    pub fn picks(&self) -> Vec<Pick> {
        let (mut read, mut emitted) = (Vec::new(), Vec::new());
        let (mut targets, mut masks) = (self.targets.iter().copied(), self.masks.iter().enumerate().peekable());
        for (&Row { slot, len, want }, end) in self.rows_with_ends() {
            let pick = |token, emit| Pick { token, slot, emit };
            if want.samples() {
                let mask = masks.next_if(|(_, (masked, _))| *masked == slot).map(|(index, _)| index);
                read.extend((want == Want::RankedSample).then(|| pick(end - 1, Emit::Logits)));
                emitted.push(pick(end - 1, Emit::Sample { mask }));
            } else if want == Want::Score {
                emitted.extend(
                    (end - len..end).zip(&mut targets).map(|(token, target)| pick(token, Emit::Score { target })),
                );
            } else if matches!(want, Want::RankedScore | Want::Logits) {
                read.extend((end - len..end).map(|token| pick(token, Emit::Logits)));
                targets.by_ref().take(if want.scores() { len as usize } else { 0 }).for_each(drop);
            }
        }
        [read, emitted].concat()
    }

    /// Each row, and where its tokens end.
    pub fn rows_with_ends(&self) -> impl Iterator<Item = (&Row, u32)> {
        self.rows.iter().scan(0, |end, row| {
            *end += row.len;
            Some((row, *end))
        })
    }

    /// Checks everything that a back end relies on to stay inside its memory.
    pub fn validate(&self, capacity: &Capacity, vocab: usize, can_run_ahead: bool) -> Result<()> {
        check_ids(self.tokens.iter().filter(|&&id| !(can_run_ahead && id == Self::LAST_SAMPLED)), vocab)?;
        check_ids(&self.targets, vocab)?;
        self.commands.iter().try_for_each(|command| command.validate(capacity, vocab))?;

        let (mut taken, mut masks) = (vec![false; capacity.slots], self.masks.iter().peekable());
        let (mut tokens, mut picks, mut targets) = (0, 0, 0);
        for row in &self.rows {
            capacity.check_slot(row.slot)?;
            ensure!(!std::mem::replace(&mut taken[row.slot as usize], true), "slot {} has two rows", row.slot);
            ensure!(row.len > 0, "slot {} has an empty row", row.slot);
            tokens += row.len as usize;
            picks += row.picks() as usize;
            targets += if row.want.scores() { row.len as usize } else { 0 };
            masks.next_if(|(slot, mask)| row.want.samples() && *slot == row.slot && mask.len() == vocab.div_ceil(32));
        }
        ensure!(masks.next().is_none(), "a mask must fit the vocabulary, and belong to a row that samples");
        ensure!(tokens == self.tokens.len(), "the rows need {tokens} tokens, but the step has {}", self.tokens.len());
        ensure!(targets == self.targets.len(), "the rows need {targets} targets, not {}", self.targets.len());
        let fewest = usize::from(self.commands.is_empty());
        ensure!(
            (fewest..=capacity.tokens).contains(&tokens),
            "a step has 1 to {} tokens, not {tokens}",
            capacity.tokens
        );
        ensure!(picks <= capacity.picks, "a step has at most {} outputs, not {picks}", capacity.picks);
        Ok(())
    }
}

impl Command {
    fn validate(&self, capacity: &Capacity, vocab: usize) -> Result<()> {
        let (Self::Reset { slot } | Self::Copy { slot, .. } | Self::SetSampler { slot, .. }) = self;
        capacity.check_slot(*slot)?;
        match self {
            Self::Reset { .. } => Ok(()),
            Self::Copy { from, .. } => {
                ensure!(from != slot, "slot {slot} cannot be copied to itself");
                capacity.check_slot(*from)
            }
            Self::SetSampler { sampling, biases, history, .. } => {
                let is_sound =
                    biases.is_sorted_by(|a, b| a.0 < b.0) && biases.iter().all(|(_, bias)| bias.abs() <= 100.);
                ensure!(
                    is_sound && biases.len() <= MAX_BIASES,
                    "a sampler has up to {MAX_BIASES} biases of up to 100, by id"
                );
                check_ids(history.iter().chain(biases.iter().map(|(id, _)| id)), vocab)?;
                sampling.validate()
            }
        }
    }
}

fn check_ids<'a>(ids: impl IntoIterator<Item = &'a u32>, vocab: usize) -> Result<()> {
    for &id in ids {
        ensure!((id as usize) < vocab, "token id {id} is outside the model's vocabulary of {vocab}");
    }
    Ok(())
}

impl Row {
    /// How often the head runs for this row.
    pub fn picks(&self) -> u32 {
        match self.want {
            Want::Nothing | Want::Hidden => 0,
            Want::Sample => 1,
            Want::RankedSample => 2,
            Want::Score | Want::RankedScore | Want::Logits => self.len,
        }
    }

    /// How many log-probabilities it puts out.
    pub fn logprobs(&self) -> usize {
        if self.want.scores() { self.len as usize } else { usize::from(self.want.ranks()) }
    }
}

impl Want {
    pub fn samples(self) -> bool {
        matches!(self, Self::Sample | Self::RankedSample)
    }

    pub fn scores(self) -> bool {
        matches!(self, Self::Score | Self::RankedScore)
    }

    pub fn ranks(self) -> bool {
        matches!(self, Self::RankedSample | Self::RankedScore)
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
            masks: vec![(3, [7].into())],
            hidden_layer: 0,
        }
    }

    #[test]
    fn picks_follow_the_rows() {
        let mut step = step();
        step.rows[0].want = Want::RankedSample;
        let picks: Vec<_> = step.picks().iter().map(|pick| (pick.token, pick.slot, pick.emit)).collect();
        let (sample, score) = (Emit::Sample { mask: Some(0) }, |target| Emit::Score { target });
        assert_eq!(picks, [(1, 3, Emit::Logits), (1, 3, sample), (3, 1, score(5)), (4, 1, score(6))]);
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
        refused(|step| step.masks[0].0 = 1, "a mask must");
        refused(|step| step.masks[0].1 = [1, 1].into(), "a mask must");
        refused(|step| step.commands[0] = Command::Copy { slot: 0, from: 9 }, "slot 9");
        refused(|step| step.targets.clear(), "2 targets");
        refused(|step| *step = Step::default(), "1 to 5 tokens");
    }
}
