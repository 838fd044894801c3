//! How to open a model. It is the same in the settings file, in a call to load one, and in the store.

use serde::{Deserialize, Serialize};
use skein_model::sampling::Sampling;
use skein_proto::v1::LoadModelRequest;
use tonic::Status;

const MAX_NAME_BYTES: usize = 128;
const MAX_TEXT_BYTES: usize = 4096;

/// Each field is the command-line option of the same name. One that is not set takes the coordinator's own.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelSpec {
    pub name: Option<String>,
    pub source: String,
    /// The name of a model, if the source is an adapter for that.
    pub base: Option<String>,
    pub tokenizer: Option<String>,
    pub chat_template: Option<String>,
    pub lora: Option<String>,
    pub lora_alpha: Option<f32>,
    pub quant: Option<String>,
    pub state_dtype: Option<String>,
    pub stages: Option<u16>,
    pub slots: Option<u16>,
    pub cache_slots: Option<u16>,
    // These are what its requests get by default.
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<u32>,
    pub min_p: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub penalty_decay: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

impl ModelSpec {
    /// Whether an operator may give a model this name.
    pub fn is_name(name: &str) -> bool {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_plain)
    }

    pub(super) fn sampling(&self, usual: Sampling) -> Sampling {
        Sampling {
            temperature: self.temperature.unwrap_or(usual.temperature),
            top_p: self.top_p.unwrap_or(usual.top_p),
            top_k: self.top_k.unwrap_or(usual.top_k),
            min_p: self.min_p.unwrap_or(usual.min_p),
            presence_penalty: self.presence_penalty.unwrap_or(usual.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(usual.frequency_penalty),
            penalty_decay: self.penalty_decay.unwrap_or(usual.penalty_decay),
            repetition_penalty: self.repetition_penalty.unwrap_or(usual.repetition_penalty),
            seed: usual.seed,
        }
    }
}

impl TryFrom<LoadModelRequest> for ModelSpec {
    type Error = Status;

    fn try_from(request: LoadModelRequest) -> Result<Self, Status> {
        let LoadModelRequest { name, source, base, tokenizer, chat_template, lora, quant, state_dtype, .. } = request;
        let texts = [&name, &source, &base, &tokenizer, &chat_template, &lora, &quant, &state_dtype];
        if texts.iter().any(|text| text.len() > MAX_TEXT_BYTES) {
            return Err(Status::invalid_argument(format!("no field may be longer than {MAX_TEXT_BYTES} bytes")));
        }
        if source.is_empty() {
            return Err(Status::invalid_argument("the model has no source"));
        }
        let sampling = request.default_sampling.unwrap_or_default();
        if sampling.seed.is_some() || !sampling.logit_bias.is_empty() {
            return Err(Status::invalid_argument("a model's default sampling has no seed and no biases"));
        }
        let text = |text: String| Some(text).filter(|text| !text.is_empty());
        let count = |count: Option<u32>, field: &str| {
            let too_large = |_| Status::invalid_argument(format!("`{field}` is at most {}", u16::MAX));
            count.map(u16::try_from).transpose().map_err(too_large)
        };
        Ok(Self {
            name: Some(name),
            source,
            base: text(base),
            tokenizer: text(tokenizer),
            chat_template: text(chat_template),
            lora: text(lora),
            lora_alpha: request.lora_alpha,
            quant: text(quant),
            state_dtype: text(state_dtype),
            stages: count(request.stages, "stages")?,
            slots: count(request.slots, "slots")?,
            cache_slots: count(request.cache_slots, "cache_slots")?,
            temperature: sampling.temperature,
            top_p: sampling.top_p,
            top_k: sampling.top_k,
            min_p: sampling.min_p,
            presence_penalty: sampling.presence_penalty,
            frequency_penalty: sampling.frequency_penalty,
            penalty_decay: sampling.penalty_decay,
            repetition_penalty: sampling.repetition_penalty,
        })
    }
}
