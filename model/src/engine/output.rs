//! What a row of a step asks for, and what comes back for it.

use crate::Tensor;

/// The most top logprobs that a row may ask for.
pub const MAX_TOP_LOGPROBS: usize = 20;

/// What the pipeline is to make of a row. Every layer from the scheduler to the kernels says it with this type.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OutputKind {
    /// The row only advances its slot's state.
    Nothing,
    /// A token sampled after the row's last.
    Sample,
    /// That token, with its logprob and the `top` most likely tokens.
    SampleWithLogprobs { top: u8 },
    /// After every token, the logprob of its target and the `top` most likely tokens.
    Score { top: u8 },
    /// The logits after every token.
    Logits,
    /// The residual stream after the row's last token, in [`super::Step::hidden_layer`].
    Hidden,
    /// Nothing yet: the slot holds what the head would read after the row's last token. A later row without tokens can
    /// then sample, with a mask that was worked out meanwhile.
    Hold,
}

impl OutputKind {
    pub fn samples(self) -> bool {
        matches!(self, Self::Sample | Self::SampleWithLogprobs { .. })
    }

    pub fn scores(self) -> bool {
        matches!(self, Self::Score { .. })
    }

    /// How many of the most likely tokens come with each logprob.
    pub fn top_logprobs(self) -> usize {
        match self {
            Self::SampleWithLogprobs { top } | Self::Score { top } => top.into(),
            _ => 0,
        }
    }

    /// The number by which the kernels and the cluster protocol know this kind.
    pub const fn code(self) -> u32 {
        match self {
            Self::Nothing => 0,
            Self::Sample => 1,
            Self::Score { .. } => 2,
            Self::Logits => 3,
            Self::SampleWithLogprobs { .. } => 4,
            Self::Hidden => 5,
            Self::Hold => 6,
        }
    }

    pub fn from_code(code: u32, top: u8) -> Option<Self> {
        let all = [
            Self::Nothing,
            Self::Sample,
            Self::Score { top },
            Self::Logits,
            Self::SampleWithLogprobs { top },
            Self::Hidden,
            Self::Hold,
        ];
        all.into_iter().find(|kind| kind.code() == code)
    }
}

/// What a stage makes of a step.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Output {
    /// One entry for each row of the step, in their order.
    pub rows: Vec<RowOutput>,
    /// The next stage's inputs. The last stage has none.
    pub activations: Vec<Tensor>,
}

/// The answer to a row's [`OutputKind`].
#[derive(Debug, Clone, Default, PartialEq)]
pub enum RowOutput {
    /// The row asked for nothing, or for something that another stage gives.
    #[default]
    Nothing,
    Sampled(u32, Option<Box<Logprobs>>),
    /// One entry for each token of the row.
    Scored(Vec<Logprobs>),
    /// `[tokens, vocab]`.
    Logits(Vec<f32>),
    Hidden(Vec<f32>),
    /// The row cannot be sampled or scored, because a logit was not finite.
    NotFinite,
}

impl RowOutput {
    pub fn token(&self) -> Option<u32> {
        match self {
            Self::Sampled(token, _) => Some(*token),
            _ => None,
        }
    }

    /// The logits or the hidden vector. Other outputs have no values.
    pub fn values(&self) -> &[f32] {
        match self {
            Self::Logits(values) | Self::Hidden(values) => values,
            _ => &[],
        }
    }

    /// The logprobs of a sampled token, or of a scored row's targets.
    pub fn logprobs(&self) -> &[Logprobs] {
        match self {
            Self::Sampled(_, Some(logprobs)) => std::slice::from_ref(logprobs),
            Self::Scored(logprobs) => logprobs,
            _ => &[],
        }
    }
}

/// How likely one token was, and which were the most likely in its place.
#[derive(Debug, Clone, PartialEq)]
pub struct Logprobs {
    pub logprob: f32,
    /// Ids and their logprobs, best first. A vocabulary that is smaller than was asked for gives as many as it has.
    pub top: Vec<(u32, f32)>,
}
