//! Holds each path against the reference, at the model's own width and the case's own batch size. The reference is
//! slow, so it runs the first layers only, and a sample of the batch's rows. With `--quant` it gets the rounded weights.

use anyhow::{Result, ensure};
use skein_model::engine::{Engine, Output, OutputKind, Row, RowOutput, Step};
use skein_model::quant::Rounded;
use skein_model::{DType, Quant, Weights, reference};

use super::engine::begin;
use super::{Case, Rig, prompt};

/// Both kinds of layer: the first, and one that mixes in the first one's value.
const LAYERS: usize = 2;
const DECODE_STEPS: usize = 4;
const SAMPLED_ROWS: usize = 6;
/// How much of a long step is a row of its own that gets checked. CUDA cuts such a row into pieces.
const CHECKED_TOKENS: usize = 270;

pub(crate) struct Verdict {
    /// For each case, the largest relative error of a row's logits.
    pub(crate) errors: Vec<f64>,
    pub(crate) zero_share: f64,
}

/// A sequence, and the logits that the engine gave after it.
type Sample = (Vec<u32>, Vec<f32>);

impl Rig {
    /// Fails if a case is outside the tolerance for the precision that it ran in.
    pub(crate) fn verify(&self, cases: &[Case]) -> Result<Verdict> {
        let rig = Self { model: self.model.first_layers(LAYERS), slots: self.slots.max(2), ..self.clone() };
        let mut engine = rig.load()?;
        let sample = |case: &Case| match *case {
            Case::Decode(streams) => rig.sample_decode(&mut *engine, streams),
            Case::Prefill(tokens) => rig.sample_prefill(&mut *engine, tokens),
        };
        let samples: Vec<Vec<Sample>> = cases.iter().map(sample).collect::<Result<_>>()?;
        let sequences: Vec<_> = samples.iter().flatten().map(|(tokens, _)| tokens.clone()).collect();
        let expected = reference::forward(&Rounded(&rig.model, self.quant), &sequences, 1)?;

        let all_f32 = self.device.backend() == "cpu" && self.state_dtype != Some(DType::F16);
        let tolerance = match (all_f32, self.quant) {
            (true, None) => 2e-5,
            // Quantised matrices get 16-bit inputs.
            (true, Some(_)) => 2e-4,
            // FP8 rounds their inputs too, which the reference does not.
            (false, Some(Quant::Fp8)) => 2e-2,
            (false, _) => 5e-3,
        };
        let mut expected_logits = expected.logits.iter();
        let mut errors = vec![0.; cases.len()];
        for ((case, samples), worst) in cases.iter().zip(samples).zip(&mut errors) {
            for ((_, logits), expected) in samples.iter().zip(&mut expected_logits) {
                let error = reference::relative_error(logits, &expected[0]);
                ensure!(error <= tolerance, "{case} differs from the reference by {error:.1e}, above {tolerance:.0e}");
                *worst = error.max(*worst);
            }
        }
        Ok(Verdict { errors, zero_share: expected.zero_share })
    }

    fn sample_decode(&self, engine: &mut dyn Engine, streams: usize) -> Result<Vec<Sample>> {
        let vocab = self.model.shape().vocab;
        let mut sampled: Vec<usize> =
            (0..SAMPLED_ROWS).map(|index| index * (streams - 1) / (SAMPLED_ROWS - 1)).collect();
        sampled.dedup();
        let tokens = |slot| prompt(slot, DECODE_STEPS, vocab);

        let mut logits = Vec::new();
        for position in 0..DECODE_STEPS {
            let output = |slot| {
                if position == DECODE_STEPS - 1 && sampled.contains(&slot) {
                    OutputKind::Logits
                } else {
                    OutputKind::Sample
                }
            };
            let mut steps = self.decode_steps(streams, |slot| tokens(slot)[position], output);
            if position == 0 {
                steps[0].commands = (0..streams).flat_map(begin).collect();
            }
            for step in steps {
                logits.extend(logits_of(engine.run(&step, &[])?));
            }
        }
        Ok(sampled.into_iter().map(tokens).zip(logits.chunks(vocab).map(<[f32]>::to_vec)).collect())
    }

    fn sample_prefill(&self, engine: &mut dyn Engine, tokens: usize) -> Result<Vec<Sample>> {
        let vocab = self.model.shape().vocab;
        let tokens = prompt(0, tokens.min(self.device.max_step().tokens), vocab);
        let (filler, checked) = tokens.split_at(tokens.len().saturating_sub(CHECKED_TOKENS));
        let rows = [(0, filler, OutputKind::Nothing), (1, checked, OutputKind::Logits)];
        let rows = rows.map(|(slot, tokens, output)| Row { slot, len: tokens.len() as u32, output });
        let step = Step {
            commands: (0..2).flat_map(begin).collect(),
            rows: rows.into_iter().filter(|row| row.len > 0).collect(),
            tokens: tokens.clone(),
            ..Step::default()
        };
        let mut logits = logits_of(engine.run(&step, &[])?);
        Ok(vec![(checked.to_vec(), logits.split_off(logits.len() - vocab))])
    }
}

fn logits_of(output: Output) -> Vec<f32> {
    output.rows.iter().flat_map(RowOutput::values).copied().collect()
}
