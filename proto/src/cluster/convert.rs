//! Messages to and from `skein-model`'s types. The engine checks what they mean; this checks that they are whole.

use std::collections::BTreeMap;

use skein_model::engine::{Logprobs, OutputKind, RowOutput};
use skein_model::sampling::Sampling;
use skein_model::{self as model, Ranks, Shape, Switches, Version, engine};
use tonic::Status;

use super::command::Action;
use super::{
    Command, DType, Footprint, Mask, ModelShape, ModelSwitches, Quant, Reset, RowResult, SetAdapter, SetSampler, Step,
    StepResult,
};

pub fn status_of(error: model::Error) -> Status {
    match error {
        model::Error::Invalid(message) => Status::invalid_argument(message),
        model::Error::Failed(message) => Status::internal(message),
    }
}

impl Step {
    pub fn pack(assignment: u64, number: u64, step: engine::Step) -> Self {
        Self {
            assignment,
            number,
            commands: step.commands.into_iter().map(Command::from).collect(),
            slots: step.rows.iter().map(|row| row.slot).collect(),
            lengths: step.rows.iter().map(|row| row.len).collect(),
            outputs: step.rows.iter().map(|row| row.output.code() as i32).collect(),
            top_logprobs: step.rows.iter().map(|row| row.output.top_logprobs() as u32).collect(),
            tokens: step.tokens,
            targets: step.targets,
            masks: pack_masks(&step.masks),
            hidden_layer: step.hidden_layer,
            ..Self::default()
        }
    }

    pub fn unpack(&self) -> Result<engine::Step, Status> {
        Ok(engine::Step {
            commands: self.commands.iter().cloned().map(TryInto::try_into).collect::<Result<_, _>>()?,
            rows: self.rows()?,
            tokens: self.tokens.clone(),
            targets: self.targets.clone(),
            masks: unpack_masks(&self.masks)?,
            hidden_layer: self.hidden_layer,
        })
    }

    fn rows(&self) -> Result<Vec<engine::Row>, Status> {
        let count = self.slots.len();
        if [self.lengths.len(), self.outputs.len(), self.top_logprobs.len()] != [count; 3] {
            return Err(Status::invalid_argument("a step's slots, lengths and outputs differ in number"));
        }
        let row = |index: usize| {
            let code = self.outputs[index];
            let top = self.top_logprobs[index].try_into().unwrap_or(u8::MAX);
            match OutputKind::from_code(code as u32, top) {
                Some(output) => Ok(engine::Row { slot: self.slots[index], len: self.lengths[index], output }),
                None => Err(Status::invalid_argument(format!("a row wants the unknown output {code}"))),
            }
        };
        (0..count).map(row).collect()
    }

    /// Adds the hidden vectors among a stage's outputs, which travel on with the step.
    pub fn carry_hidden(&mut self, outputs: &[RowOutput]) {
        for output in outputs {
            if let RowOutput::Hidden(vector) = output {
                self.hidden.extend(vector);
            }
        }
    }

    /// The last stage's outputs, with the hidden vectors that the step has carried.
    pub fn result(&self, outputs: Vec<RowOutput>, width: usize) -> StepResult {
        let mut rows: Vec<RowResult> = outputs.into_iter().map(Into::into).collect();
        let hidden_rows =
            rows.iter_mut().zip(&self.outputs).filter(|(_, code)| **code as u32 == OutputKind::Hidden.code());
        for ((row, _), vector) in hidden_rows.zip(self.hidden.chunks(width)) {
            row.hidden = vector.to_vec();
        }
        StepResult { number: self.number, rows }
    }
}

/// Streams with one grammar have few different masks, and those would be most of a step's bytes.
fn pack_masks(masks: &[(u32, engine::Mask)]) -> Vec<Mask> {
    let mut sent = BTreeMap::<&[u8], u32>::new();
    let mut packed = Vec::with_capacity(masks.len());
    for ((slot, words), index) in masks.iter().zip(0..) {
        let bytes = bytemuck::cast_slice(words);
        let same_as = Some(*sent.entry(bytes).or_insert(index)).filter(|&first| first < index);
        let allowed = if same_as.is_some() { Vec::new() } else { bytes.to_vec() }.into();
        packed.push(Mask { slot: *slot, allowed, same_as });
    }
    packed
}

fn unpack_masks(packed: &[Mask]) -> Result<Vec<(u32, engine::Mask)>, Status> {
    let mut masks: Vec<(u32, engine::Mask)> = Vec::with_capacity(packed.len());
    for &Mask { slot, ref allowed, same_as } in packed {
        let words = match same_as.map(|index| masks.get(index as usize)) {
            None => allowed.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect(),
            Some(Some((_, earlier))) => earlier.clone(),
            Some(None) => return Err(Status::invalid_argument("a mask names one that does not come before it")),
        };
        masks.push((slot, words));
    }
    Ok(masks)
}

/// Logits are too large for this message, and travel as a tensor.
impl From<RowOutput> for RowResult {
    fn from(output: RowOutput) -> Self {
        let mut result = Self { token: output.token(), not_finite: output == RowOutput::NotFinite, ..Self::default() };
        for Logprobs { logprob, top } in output.logprobs() {
            result.logprobs.push(*logprob);
            result.top_ids.extend(top.iter().map(|(id, _)| id));
            result.top_logprobs.extend(top.iter().map(|(_, logprob)| logprob));
        }
        if let RowOutput::Hidden(vector) = output {
            result.hidden = vector;
        }
        result
    }
}

/// The scheduler checks that the output fits its row.
impl From<RowResult> for RowOutput {
    fn from(result: RowResult) -> Self {
        let each = result.top_ids.len().checked_div(result.logprobs.len()).unwrap_or(0);
        let mut tops = result.top_ids.into_iter().zip(result.top_logprobs);
        let with_top = |logprob| Logprobs { logprob, top: tops.by_ref().take(each).collect() };
        let mut logprobs: Vec<_> = result.logprobs.into_iter().map(with_top).collect();
        match result.token {
            _ if result.not_finite => Self::NotFinite,
            Some(token) => Self::Sampled(token, logprobs.pop().map(Box::new)),
            None if !logprobs.is_empty() => Self::Scored(logprobs),
            None if !result.hidden.is_empty() => Self::Hidden(result.hidden),
            None => Self::Nothing,
        }
    }
}

impl SetSampler {
    /// With no history and no prompt ids.
    pub fn new(sampling: Sampling, biases: &[(u32, f32)]) -> Self {
        let (biased_ids, biases) = biases.iter().copied().unzip();
        Self {
            temperature: sampling.temperature,
            top_p: sampling.top_p,
            top_k: sampling.top_k,
            min_p: sampling.min_p,
            presence_penalty: sampling.presence_penalty,
            frequency_penalty: sampling.frequency_penalty,
            penalty_decay: sampling.penalty_decay,
            repetition_penalty: Some(sampling.repetition_penalty),
            seed: sampling.seed,
            biased_ids,
            biases,
            ..Self::default()
        }
    }

    pub fn sampling(&self) -> Sampling {
        Sampling {
            temperature: self.temperature,
            top_p: self.top_p,
            top_k: self.top_k,
            min_p: self.min_p,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            penalty_decay: self.penalty_decay,
            repetition_penalty: self.repetition_penalty.unwrap_or(1.),
            seed: self.seed,
        }
    }

    pub fn biases(&self) -> skein_model::sampling::Biases {
        self.biased_ids.iter().copied().zip(self.biases.iter().copied()).collect()
    }
}

impl From<engine::Command> for Command {
    fn from(command: engine::Command) -> Self {
        match command {
            engine::Command::Reset { slot } => Self { slot, action: Some(Action::Reset(Reset {})) },
            engine::Command::Copy { slot, from } => Self { slot, action: Some(Action::CopyFrom(from)) },
            engine::Command::SetAdapter { slot, adapter } => {
                Self { slot, action: Some(Action::SetAdapter(SetAdapter { adapter })) }
            }
            engine::Command::SetSampler { slot, sampling, biases, prompt_ids, history } => {
                let sampler = SetSampler { prompt_ids, history, ..SetSampler::new(sampling, &biases) };
                Self { slot, action: Some(Action::SetSampler(sampler)) }
            }
        }
    }
}

impl TryFrom<Command> for engine::Command {
    type Error = Status;

    fn try_from(Command { slot, action }: Command) -> Result<Self, Status> {
        match action.ok_or_else(|| Status::invalid_argument(format!("slot {slot} has an unknown command")))? {
            Action::Reset(_) => Ok(Self::Reset { slot }),
            Action::CopyFrom(from) => Ok(Self::Copy { slot, from }),
            Action::SetAdapter(SetAdapter { adapter }) => Ok(Self::SetAdapter { slot, adapter }),
            Action::SetSampler(sampler) => {
                let (sampling, biases) = (sampler.sampling(), sampler.biases());
                Ok(Self::SetSampler {
                    slot,
                    sampling,
                    biases,
                    prompt_ids: sampler.prompt_ids,
                    history: sampler.history,
                })
            }
        }
    }
}

impl From<Shape> for ModelShape {
    fn from(shape: Shape) -> Self {
        Self {
            layers: shape.layers as u32,
            width: shape.width as u32,
            hidden: shape.hidden as u32,
            vocab: shape.vocab as u32,
            head_size: shape.head_size as u32,
            rank_w: shape.ranks.w as u32,
            rank_a: shape.ranks.a as u32,
            rank_v: shape.ranks.v as u32,
            rank_g: shape.ranks.g as u32,
            rank_mix: shape.ranks.mix as u32,
            version: shape.version.to_string(),
            switches: shape.version.is_qwen().then_some(ModelSwitches {
                norm_epsilon: shape.switches.norm_epsilon,
                heads_per_key: shape.switches.heads_per_key as u32,
                has_head_norm: shape.switches.has_head_norm,
            }),
        }
    }
}

impl TryFrom<ModelShape> for Shape {
    type Error = Status;

    fn try_from(shape: ModelShape) -> Result<Self, Status> {
        let version = Version::ALL.into_iter().find(|version| version.to_string() == shape.version);
        let [w, a, v, g, mix] =
            [shape.rank_w, shape.rank_a, shape.rank_v, shape.rank_g, shape.rank_mix].map(|rank| rank as usize);
        Ok(Self {
            version: version.ok_or_else(|| Status::invalid_argument("the model has an unknown RWKV version"))?,
            layers: shape.layers as usize,
            width: shape.width as usize,
            hidden: shape.hidden as usize,
            vocab: shape.vocab as usize,
            head_size: shape.head_size as usize,
            ranks: Ranks { w, a, v, g, mix },
            switches: shape.switches.map_or(Switches::RWKV, |switches| Switches {
                norm_epsilon: switches.norm_epsilon,
                heads_per_key: switches.heads_per_key as usize,
                has_head_norm: switches.has_head_norm,
            }),
        })
    }
}

impl From<Option<model::Quant>> for Quant {
    fn from(quant: Option<model::Quant>) -> Self {
        match quant {
            None => Self::Unspecified,
            Some(model::Quant::Int8) => Self::Int8,
            Some(model::Quant::Nf4) => Self::Nf4,
            Some(model::Quant::Fp8) => Self::Fp8,
        }
    }
}

impl Quant {
    pub fn known(self) -> Option<model::Quant> {
        match self {
            Self::Unspecified => None,
            Self::Int8 => Some(model::Quant::Int8),
            Self::Nf4 => Some(model::Quant::Nf4),
            Self::Fp8 => Some(model::Quant::Fp8),
        }
    }
}

impl From<engine::Footprint> for Footprint {
    fn from(engine::Footprint { embedding, layer, head, layer_state, sampler, scratch }: engine::Footprint) -> Self {
        Self { embedding, layer, head, layer_state, sampler, scratch }
    }
}

impl From<Footprint> for engine::Footprint {
    fn from(Footprint { embedding, layer, head, layer_state, sampler, scratch }: Footprint) -> Self {
        Self { embedding, layer, head, layer_state, sampler, scratch }
    }
}

impl From<Option<model::DType>> for DType {
    fn from(dtype: Option<model::DType>) -> Self {
        match dtype {
            None => Self::Unspecified,
            Some(model::DType::F32) => Self::F32,
            Some(model::DType::F16) => Self::F16,
            Some(model::DType::Bf16) => Self::Bf16,
        }
    }
}

impl DType {
    pub fn known(self) -> Option<model::DType> {
        match self {
            Self::Unspecified => None,
            Self::F32 => Some(model::DType::F32),
            Self::F16 => Some(model::DType::F16),
            Self::Bf16 => Some(model::DType::Bf16),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_output_and_its_kind_survive_the_wire() {
        let logprobs = |logprob| Logprobs { logprob, top: vec![(3, -0.5), (1, logprob)] };
        let rows = [
            (OutputKind::Nothing, RowOutput::Nothing),
            (OutputKind::Sample, RowOutput::Sampled(0, None)),
            (OutputKind::Sample, RowOutput::NotFinite),
            (OutputKind::SampleWithLogprobs { top: 2 }, RowOutput::Sampled(7, Some(logprobs(-1.).into()))),
            (OutputKind::Score { top: 2 }, RowOutput::Scored(vec![logprobs(-2.), logprobs(-3.)])),
            (OutputKind::Hidden, RowOutput::Hidden(vec![1., 2.])),
        ];
        let (kinds, outputs): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
        let rows = kinds.into_iter().map(|output| engine::Row { slot: 1, len: 2, output }).collect();
        let step = engine::Step { rows, ..Default::default() };
        let packed = Step::pack(0, 0, step.clone());
        assert_eq!(packed.unpack().unwrap(), step);
        let result = packed.result(outputs.clone(), 2);
        assert_eq!(result.rows.into_iter().map(RowOutput::from).collect::<Vec<_>>(), outputs);
    }

    #[test]
    fn equal_masks_travel_once() {
        let masks = [(4, [1, 2]), (7, [3, 0]), (9, [1, 2])].map(|(slot, words)| (slot, words.into())).to_vec();
        let mut packed = pack_masks(&masks);
        assert_eq!(packed.iter().map(|mask| mask.allowed.len()).collect::<Vec<_>>(), [8, 8, 0]);
        assert_eq!(unpack_masks(&packed).unwrap(), masks);
        packed[2].same_as = Some(2);
        assert!(unpack_masks(&packed).is_err());
    }
}
