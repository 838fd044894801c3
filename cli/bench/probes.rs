//! Runs a case on an engine, as it is timed, and records what some of its rows give.

use anyhow::{Context, Result};
use skein_model::engine::{Engine, OutputKind, Row, RowOutput, Step};
use skein_model::{Tensor, Weights};

use super::engine::{begin, run};
use super::{Rig, prompt};

/// With the probes after them, these are enough for every phase of a log of deferred writes.
const SAMPLING_STEPS: usize = 4;
const PROBED_ROWS: usize = 6;
/// The reference is too slow for a longer row. CUDA already cuts one of this length into pieces.
const PROBED_TOKENS: usize = 270;

/// What the engine gave after some tokens.
pub(super) struct Probe {
    pub(super) tokens: Vec<u32>,
    pub(super) found: Found,
}

pub(super) enum Found {
    /// The sample of the slot's sampler, which has also sampled all the tokens but the first.
    Token {
        slot: usize,
        token: u32,
    },
    /// The residual stream after a layer.
    Hidden {
        layer: usize,
        values: Vec<f32>,
    },
    Logits(Vec<f32>),
    State(Vec<Tensor>),
}

/// The engine's state after a long row, and after the same tokens in rows as short as one that is probed.
pub(super) struct LongRow {
    pub(super) at_once: Vec<Tensor>,
    pub(super) in_pieces: Vec<Tensor>,
}

impl Rig {
    pub(super) fn probe_decode(&self, engine: &mut dyn Engine, streams: usize) -> Result<Vec<Probe>> {
        let vocab = self.model.shape().vocab;
        let mut probed: Vec<usize> = (0..PROBED_ROWS).map(|index| index * (streams - 1) / (PROBED_ROWS - 1)).collect();
        probed.dedup();
        let mut tokens: Vec<Vec<u32>> = (0..streams).map(|slot| prompt(slot, 1, vocab)).collect();
        let mut probes = Vec::new();

        let mut steps = self.first_decode_steps(streams);
        for _ in 1..SAMPLING_STEPS {
            steps.extend(self.decode_steps(streams, |_| Step::LAST_SAMPLED, |_| OutputKind::Sample));
        }
        for (output, slot) in outputs(engine, &steps)?.into_iter().zip((0..streams).cycle()) {
            let token = output.token().context("a row gave no token")?;
            if probed.contains(&slot) {
                probes.push(Probe { tokens: tokens[slot].clone(), found: Found::Token { slot, token } });
            }
            tokens[slot].push(token);
        }

        // A row gives one kind of output, so each kind takes one more token.
        for (index, (kind, layer)) in self.output_kinds().enumerate() {
            if index > 0 {
                tokens.iter_mut().for_each(|tokens| tokens.push((tokens[index] + 1) % vocab as u32));
            }
            let output = |slot| if probed.contains(&slot) { kind } else { OutputKind::Sample };
            let mut steps = self.decode_steps(streams, |slot| tokens[slot][SAMPLING_STEPS + index], output);
            steps.iter_mut().for_each(|step| step.hidden_layer = layer as u32);
            let outputs = outputs(engine, &steps)?;
            for &slot in &probed {
                probes.push(Probe { tokens: tokens[slot].clone(), found: found(&outputs[slot], layer, vocab) });
            }
        }
        for slot in probed {
            probes.push(Probe { tokens: tokens[slot].clone(), found: Found::State(self.state(engine, slot)?) });
        }
        Ok(probes)
    }

    /// The step has a row that is probed, in slot 1, after a long row that fills it up.
    pub(super) fn probe_prefill(&self, engine: &mut dyn Engine, tokens: usize) -> Result<(Vec<Probe>, LongRow)> {
        let vocab = self.model.shape().vocab;
        let tokens = prompt(0, tokens.min(self.device.max_step().tokens), vocab);
        let (long, probed) = tokens.split_at(tokens.len().saturating_sub(PROBED_TOKENS));
        let row = |slot, tokens: &[u32], output| Row { slot, len: tokens.len() as u32, output };
        let mut probes = Vec::new();
        for (kind, layer) in self.output_kinds() {
            let rows = [row(0, long, OutputKind::Nothing), row(1, probed, kind)];
            let step = Step {
                commands: (0..2).flat_map(begin).collect(),
                rows: rows.into_iter().filter(|row| row.len > 0).collect(),
                tokens: tokens.clone(),
                hidden_layer: layer as u32,
                ..Step::default()
            };
            let output = outputs(engine, &[step])?.pop().context("a step gave no output")?;
            probes.push(Probe { tokens: probed.to_vec(), found: found(&output, layer, vocab) });
        }
        probes.push(Probe { tokens: probed.to_vec(), found: Found::State(self.state(engine, 1)?) });

        let mut steps = vec![Step { commands: begin(1).into(), ..Step::default() }];
        for piece in long.chunks(PROBED_TOKENS) {
            let rows = vec![row(1, piece, OutputKind::Nothing)];
            steps.push(Step { rows, tokens: piece.to_vec(), ..Step::default() });
        }
        outputs(engine, &steps)?;
        Ok((probes, LongRow { at_once: self.state(engine, 0)?, in_pieces: self.state(engine, 1)? }))
    }

    /// Each with the layer that it looks at.
    fn output_kinds(&self) -> impl Iterator<Item = (OutputKind, usize)> {
        (0..self.model.shape().layers).map(|layer| (OutputKind::Hidden, layer)).chain([(OutputKind::Logits, 0)])
    }

    fn state(&self, engine: &mut dyn Engine, slot: usize) -> Result<Vec<Tensor>> {
        let mut state = Vec::new();
        for layer in 0..self.model.shape().layers {
            state.extend(engine.read_state(slot as u32, layer)?);
        }
        Ok(state)
    }
}

/// Those of all the steps' rows.
fn outputs(engine: &mut dyn Engine, steps: &[Step]) -> Result<Vec<RowOutput>> {
    let mut rows = Vec::new();
    run(engine, steps, |output| {
        rows.extend(output.rows);
        false
    })?;
    Ok(rows)
}

fn found(output: &RowOutput, layer: usize, vocab: usize) -> Found {
    match output {
        RowOutput::Logits(logits) => Found::Logits(logits[logits.len() - vocab..].to_vec()),
        _ => Found::Hidden { layer, values: output.values().to_vec() },
    }
}
