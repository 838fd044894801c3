//! A step: slot commands, and then a ragged batch of rows.

use std::sync::Arc;

use super::{Capacity, MAX_TOP_LOGPROBS, OutputKind};
use crate::Result;
use crate::error::ensure;
use crate::sampling::{Biases, MAX_BIASES, Sampling};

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
    /// Slots whose sample in this step is restricted, in the order of their rows.
    pub masks: Vec<(u32, Mask)>,
    /// The layer after which the [`OutputKind::Hidden`] rows want the residual stream.
    pub hidden_layer: u32,
}

/// Bit `id % 32` of word `id / 32` says whether that id may be sampled.
pub type Mask = Arc<[u32]>;

/// The number under which an adapter was loaded into a stage.
pub type AdapterKey = u64;

#[derive(Debug, Clone, PartialEq)]
pub enum Command {
    /// Empties the slot's state.
    Reset { slot: u32 },
    /// Gives the slot the state of another.
    Copy { slot: u32, from: u32 },
    /// Makes the slot sample as if it had already generated `history`. `prompt_ids` are the prompt's
    /// [`Sampling::penalised_ids`].
    SetSampler { slot: u32, sampling: Sampling, biases: Biases, prompt_ids: Vec<u32>, history: Vec<u32> },
    /// Makes the slot's rows run with that adapter, or with none. No other command changes this.
    SetAdapter { slot: u32, adapter: Option<AdapterKey> },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Row {
    pub slot: u32,
    pub len: u32,
    pub output: OutputKind,
}

/// A token after which the head runs, and what the back end is to make of its logits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LogitRow {
    /// An index into [`Step::tokens`].
    pub token: u32,
    pub slot: u32,
    /// With [`OutputKind::Logits`], the back end leaves them for the host to read.
    pub output: OutputKind,
    /// For a sample that is restricted, an index into [`Step::masks`].
    pub mask: Option<usize>,
    /// For a score, the id whose logprob is wanted.
    pub target: u32,
}

impl LogitRow {
    /// The output kind as a GPU's tables hold it: its code, and in the upper half the number of top logprobs.
    pub fn packed_output(&self) -> u32 {
        self.output.code() | (self.output.top_logprobs() as u32) << 16
    }
}

impl Step {
    /// Stands for the token last sampled for the row's slot, which lets a one-stage pipeline run ahead of the network.
    pub const LAST_SAMPLED: u32 = u32::MAX;

    /// Whether its rows have no tokens, and sample from what their slots [hold](OutputKind::Hold).
    pub fn only_samples(&self) -> bool {
        self.tokens.is_empty() && !self.rows.is_empty()
    }

    /// The tokens after which the head runs: first those whose logits the host reads, and then the others, each in the
    /// order of the rows. The step must be valid, and each row must have tokens.
    pub fn logit_rows(&self) -> Vec<LogitRow> {
        let mut logit_rows = Vec::new();
        let mut targets = self.targets.iter().copied();
        let mut masks = self.masks.iter().enumerate().peekable();
        for (row, end) in self.rows_with_ends() {
            let mask = masks.next_if(|(_, (slot, _))| *slot == row.slot).map(|(index, _)| index);
            for token in end - row.logit_rows()..end {
                let target = if row.output.scores() { targets.next().unwrap_or(0) } else { 0 };
                logit_rows.push(LogitRow { token, slot: row.slot, output: row.output, mask, target });
            }
        }
        logit_rows.sort_by_key(|row| row.output != OutputKind::Logits);
        logit_rows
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

        let mut taken = vec![false; capacity.slots];
        let mut masks = self.masks.iter().peekable();
        let mut tokens = 0;
        let mut logit_rows = 0;
        let mut read_rows = 0;
        let mut targets = 0;
        for row in &self.rows {
            capacity.check_slot(row.slot)?;
            ensure!(!std::mem::replace(&mut taken[row.slot as usize], true), "slot {} has two rows", row.slot);
            ensure!(row.len > 0 || (self.only_samples() && row.output.samples()), "slot {} has an empty row", row.slot);
            ensure!(can_run_ahead || row.output != OutputKind::Hold, "only a whole model can hold an output");
            ensure!(row.output.top_logprobs() <= MAX_TOP_LOGPROBS, "a row has at most {MAX_TOP_LOGPROBS} top logprobs");
            tokens += row.len as usize;
            logit_rows += row.logit_rows() as usize;
            read_rows += if row.output == OutputKind::Logits { row.len as usize } else { 0 };
            targets += if row.output.scores() { row.len as usize } else { 0 };
            masks.next_if(|(slot, mask)| row.output.samples() && *slot == row.slot && mask.len() == vocab.div_ceil(32));
        }
        ensure!(masks.next().is_none(), "a mask must fit the vocabulary, and belong to a row that samples");
        ensure!(tokens == self.tokens.len(), "the rows need {tokens} tokens, but the step has {}", self.tokens.len());
        ensure!(targets == self.targets.len(), "the rows need {targets} targets, not {}", self.targets.len());
        let fewest = usize::from(self.commands.is_empty() && self.rows.is_empty());
        ensure!(
            (fewest..=capacity.tokens).contains(&tokens),
            "a step has 1 to {} tokens, not {tokens}",
            capacity.tokens
        );
        ensure!(self.rows.len() <= capacity.tokens, "a step has at most {} rows", capacity.tokens);
        ensure!(
            logit_rows <= capacity.logit_rows,
            "a step has at most {} outputs, not {logit_rows}",
            capacity.logit_rows
        );
        let most = Capacity::HEAD_ROWS;
        ensure!(read_rows <= most, "a step gives the logits of at most {most} tokens, not {read_rows}");
        Ok(())
    }
}

impl Command {
    fn validate(&self, capacity: &Capacity, vocab: usize) -> Result<()> {
        let (Self::Reset { slot }
        | Self::Copy { slot, .. }
        | Self::SetSampler { slot, .. }
        | Self::SetAdapter { slot, .. }) = self;
        capacity.check_slot(*slot)?;
        match self {
            Self::Reset { .. } | Self::SetAdapter { .. } => Ok(()),
            Self::Copy { from, .. } => {
                ensure!(from != slot, "slot {slot} cannot be copied to itself");
                capacity.check_slot(*from)
            }
            Self::SetSampler { sampling, biases, prompt_ids, history, .. } => {
                let is_sound =
                    biases.is_sorted_by(|a, b| a.0 < b.0) && biases.iter().all(|(_, bias)| bias.abs() <= 100.);
                ensure!(
                    is_sound && biases.len() <= MAX_BIASES,
                    "a sampler has up to {MAX_BIASES} biases of up to 100, by id"
                );
                check_ids(prompt_ids.iter().chain(history).chain(biases.iter().map(|(id, _)| id)), vocab)?;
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
    pub fn logit_rows(&self) -> u32 {
        match self.output {
            OutputKind::Nothing | OutputKind::Hidden | OutputKind::Hold => 0,
            OutputKind::Sample | OutputKind::SampleWithLogprobs { .. } => 1,
            OutputKind::Score { .. } | OutputKind::Logits => self.len,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step() -> Step {
        let row = |slot, len, output| Row { slot, len, output };
        Step {
            commands: vec![Command::Reset { slot: 3 }],
            rows: vec![
                row(3, 2, OutputKind::Sample),
                row(0, 1, OutputKind::Nothing),
                row(1, 2, OutputKind::Score { top: 0 }),
            ],
            tokens: vec![1, 2, 3, 4, 5],
            targets: vec![5, 6],
            masks: vec![(3, [7].into())],
            hidden_layer: 0,
        }
    }

    #[test]
    fn logit_rows_follow_the_rows() {
        let mut step = step();
        step.rows[0].output = OutputKind::SampleWithLogprobs { top: 2 };
        step.rows[1].output = OutputKind::Logits;
        let rows: Vec<_> =
            step.logit_rows().iter().map(|row| (row.token, row.slot, row.output, row.mask, row.target)).collect();
        let score = OutputKind::Score { top: 0 };
        let expected = [
            (2, 0, OutputKind::Logits, None, 0),
            (1, 3, OutputKind::SampleWithLogprobs { top: 2 }, Some(0), 0),
            (3, 1, score, None, 5),
            (4, 1, score, None, 6),
        ];
        assert_eq!(rows, expected);
    }

    #[test]
    fn the_host_reads_no_more_logits_than_the_head_holds() {
        let check = |output, targets| {
            let rows = vec![Row { slot: 0, len: 1025, output }];
            let step = Step { rows, tokens: vec![0; 1025], targets, ..Step::default() };
            step.validate(&Capacity { slots: 1, tokens: 4096, logit_rows: 4096 }, 10, false)
        };
        assert_eq!(check(OutputKind::Score { top: 1 }, vec![0; 1025]), Ok(()));
        assert!(check(OutputKind::Logits, vec![]).unwrap_err().to_string().contains("at most 1024 tokens"));
    }

    #[test]
    fn names_what_is_wrong() {
        let check = |step: &Step| step.validate(&Capacity { slots: 4, tokens: 5, logit_rows: 3 }, 10, false);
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
        refused(|step| step.rows[1].output = OutputKind::Logits, "at most 3 outputs");
        refused(|step| step.rows[2].output = OutputKind::Score { top: 21 }, "at most 20 top logprobs");
        refused(|step| step.masks[0].0 = 1, "a mask must");
        refused(|step| step.masks[0].1 = [1, 1].into(), "a mask must");
        refused(|step| step.commands[0] = Command::Copy { slot: 0, from: 9 }, "slot 9");
        refused(
            |step| {
                let biases = Biases::default();
                let sampling = Sampling::PRESET;
                step.commands[0] =
                    Command::SetSampler { slot: 0, sampling, biases, prompt_ids: vec![12], history: vec![] };
            },
            "id 12",
        );
        refused(|step| step.rows[0].len = 0, "empty row");
        refused(|step| step.rows[1].output = OutputKind::Hold, "only a whole model");
        refused(|step| step.targets.clear(), "2 targets");
        refused(|step| *step = Step::default(), "1 to 5 tokens");
    }
}
