//! Holds each path against the reference, at the model's own width and the case's own batch size. The reference is
//! slow, so it runs the first layers only, and a few of the batch's rows. With `--quant` it gets the rounded weights.

use anyhow::{Result, ensure};
use skein_model::engine::Engine;
use skein_model::quant::Rounded;
use skein_model::reference::{self, relative_error, worse};
use skein_model::sampling::Sampler;
use skein_model::{DType, Quant, Tensor};

use super::engine::sampling;
use super::probes::{Found, Probe};
use super::{Case, Rig};

/// Both kinds of layer: the first, and one that mixes in the first one's value.
const LAYERS: usize = 2;

pub(crate) struct Verdict {
    /// For each case.
    pub(crate) errors: Vec<Errors>,
    pub(crate) zero_share: f64,
}

/// The worst of each kind. The first three are relative L2 errors.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Errors {
    pub(crate) logits: f64,
    /// Of what one layer adds to the residual stream. That is a small part of the stream, so the logits hide its error.
    pub(super) layer: f64,
    pub(super) state: f64,
    /// The share of sampled tokens that are not the reference's. Rounding can break a near tie the other way.
    pub(super) samples: f64,
}

impl Errors {
    const F32: Self = Self { logits: 2e-5, layer: 1e-4, state: 1e-4, samples: 0.25 };
    /// On the CPU, quantised matrices get 16-bit inputs.
    const INTEGERS: Self = Self { logits: 2e-4, layer: 1e-3, state: 1e-3, samples: 0.25 };
    /// Noise of 1% in the output of one time mix or one channel mix is beyond this.
    const F16: Self = Self { logits: 5e-3, layer: 3e-3, state: 5e-3, samples: 0.25 };
    /// FP8 rounds each input of a matmul by about 3%, which the reference does not.
    const FP8: Self = Self { logits: 2e-2, layer: 0.15, state: 0.1, samples: 0.5 };

    fn check(&self, limit: &Self, case: Case) -> Result<()> {
        for (what, error, limit) in [
            ("logits differ", self.logits, limit.logits),
            ("layers' outputs differ", self.layer, limit.layer),
            ("states differ", self.state, limit.state),
            ("samples differ", self.samples, limit.samples),
        ] {
            ensure!(error <= limit, "in {case}, the {what} from the reference's by {error:.1e}, above {limit:.1e}");
        }
        Ok(())
    }

    pub(super) fn worst(self, other: Self) -> Self {
        Self {
            logits: worse(self.logits, other.logits),
            layer: worse(self.layer, other.layer),
            state: worse(self.state, other.state),
            samples: worse(self.samples, other.samples),
        }
    }
}

impl Rig {
    /// Fails if a case is outside the tolerance for the precision that it ran in.
    pub(crate) fn verify(&self, cases: &[Case]) -> Result<Verdict> {
        let rig = Self { model: self.model.first_layers(LAYERS), slots: self.slots.max(2), ..self.clone() };
        let verdict = rig.compare(&mut *rig.load(&rig.model)?, cases)?;
        let all_f32 = self.device.backend() == "cpu" && self.state_dtype != Some(DType::F16);
        let limit = match (all_f32, self.quant) {
            (true, None) => Errors::F32,
            (true, Some(_)) => Errors::INTEGERS,
            (false, Some(Quant::Fp8)) => Errors::FP8,
            (false, _) => Errors::F16,
        };
        cases.iter().zip(&verdict.errors).try_for_each(|(&case, errors)| errors.check(&limit, case))?;
        Ok(verdict)
    }

    fn compare(&self, engine: &mut dyn Engine, cases: &[Case]) -> Result<Verdict> {
        let mut errors = vec![Errors::default(); cases.len()];
        let mut probes: Vec<Vec<Probe>> = Vec::new();
        for (case, errors) in cases.iter().zip(&mut errors) {
            match *case {
                Case::Decode(streams) => probes.push(self.probe_decode(engine, streams)?),
                Case::Prefill(tokens) => {
                    let (short_row, long_row) = self.probe_prefill(engine, tokens)?;
                    probes.push(short_row);
                    errors.state = state_error(&long_row.at_once, &long_row.in_pieces);
                }
            }
        }

        let mut sequences: Vec<_> = probes.iter().flatten().map(|probe| probe.tokens.clone()).collect();
        sequences.sort();
        sequences.dedup();
        let expected = reference::forward(&Rounded(&self.model, self.quant), &sequences, 1)?;

        for (probes, errors) in probes.iter().zip(&mut errors) {
            let samples = probes.iter().filter(|probe| matches!(probe.found, Found::Token { .. })).count();
            for Probe { tokens, found } in probes {
                let sequence = sequences.partition_point(|other| other < tokens);
                let logits = &expected.logits[sequence][0];
                match found {
                    Found::Token { slot, token } => {
                        if Sampler::new(sampling(*slot), &tokens[1..]).sample(logits, None) != Some(*token) {
                            errors.samples += 1. / samples as f64;
                        }
                    }
                    Found::Hidden { layer, values } => {
                        let residuals = &expected.residuals[sequence];
                        let added = |after: &[f32]| -> Vec<f32> {
                            after.iter().zip(&residuals[*layer]).map(|(after, before)| after - before).collect()
                        };
                        errors.layer =
                            worse(errors.layer, relative_error(&added(values), &added(&residuals[layer + 1])));
                    }
                    Found::Logits(values) => errors.logits = worse(errors.logits, relative_error(values, logits)),
                    Found::State(state) => {
                        errors.state = worse(errors.state, state_error(state, &expected.states[sequence]));
                    }
                }
            }
        }
        Ok(Verdict { errors, zero_share: expected.zero_share })
    }
}

fn state_error(actual: &[Tensor], expected: &[Tensor]) -> f64 {
    let errors =
        actual.iter().zip(expected).map(|(actual, expected)| relative_error(&actual.to_f32(), &expected.to_f32()));
    errors.fold(0., worse)
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use skein_model::sampling::mix;
    use skein_model::{Checkpoint, Shape, Weights};
    use skein_worker::{BackendChoice, Device};

    use super::*;

    const CASES: [Case; 3] = [Case::Decode(1), Case::Decode(9), Case::Prefill(600)];

    /// A model whose tensor of that name has each value changed, with a random sign.
    struct Faulty<'a>(&'a Checkpoint, &'a str, fn(f32, f32) -> f32);

    impl Weights for Faulty<'_> {
        fn shape(&self) -> &Shape {
            self.0.shape()
        }

        fn read(&self, name: &str, rows: Range<usize>) -> skein_model::Result<Tensor> {
            let tensor = self.0.read(name, rows)?;
            if name != self.1 {
                return Ok(tensor);
            }
            let sign = |index| if mix(index) & 1 == 0 { 1. } else { -1. };
            let values = tensor.to_f32().into_iter().zip(0..).map(|(value, index)| self.2(value, sign(index)));
            Tensor::from_f32(name, &tensor.desc().shape, values.collect())
        }
    }

    fn rig() -> Rig {
        let published = *Checkpoint::open("random:0.1b,layers=2").unwrap().shape();
        Rig {
            device: Device::open(BackendChoice::Cpu, 0).unwrap(),
            model: Checkpoint::random(Shape { width: 256, hidden: 1024, vocab: 500, ..published }).unwrap(),
            quant: None,
            state_dtype: Some(DType::F16),
            slots: 9,
        }
    }

    /// What each case says, by the tolerance of a GPU.
    fn findings(name: &str, fault: fn(f32, f32) -> f32) -> Vec<String> {
        let rig = rig();
        let mut engine = rig.load(&Faulty(&rig.model, name, fault)).unwrap();
        let errors = rig.compare(&mut *engine, &CASES).unwrap().errors;
        let failures = errors.iter().zip(CASES).filter_map(|(errors, case)| errors.check(&Errors::F16, case).err());
        failures.map(|error| error.to_string()).collect()
    }

    #[test]
    fn a_sound_engine_passes() {
        assert_eq!(findings("", |value, _| value), [""; 0]);
    }

    #[test]
    fn one_percent_of_noise_in_any_one_block_fails_every_case() {
        for layer in 0..LAYERS {
            for block in ["att.output", "ffn.value"] {
                let findings =
                    findings(&format!("blocks.{layer}.{block}.weight"), |value, sign| value * (1. + 0.01 * sign));
                let named = findings.iter().filter(|finding| finding.contains("layers' outputs"));
                assert_eq!(named.count(), CASES.len(), "{layer} {block}: {findings:?}");
            }
        }
    }

    #[test]
    fn a_decay_that_is_a_tenth_too_fast_fails_every_case() {
        assert_eq!(findings("blocks.1.att.w0", |value, _| value + 0.1).len(), CASES.len());
    }

    #[test]
    fn samples_from_other_logits_are_noticed() {
        let rig = rig();
        let mut engine = rig.load(&Faulty(&rig.model, "head.weight", |value, sign| value * sign)).unwrap();
        assert!(rig.compare(&mut *engine, &[Case::Decode(9)]).unwrap().errors[0].samples > Errors::FP8.samples);
    }
}
