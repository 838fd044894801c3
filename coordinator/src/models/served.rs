//! One set of weights, with all that is needed to serve it.

use std::sync::{Arc, OnceLock};

use skein_model::sampling::Sampling;
use skein_model::{Adapter, ChatConfig, Checkpoint, DType, Quant, Tokenizer, Weights};
use skein_proto::cluster::{self, status_of};
use skein_proto::v1::{self, GetModelResponse};
use tokio::sync::watch;
use tonic::Status;

use super::ModelSpec;
use crate::control::{AdapterSettings, ModelId, ModelSettings};
use crate::states::Loaded;
use crate::text::template::{self, Template};
use crate::text::{CallFormat, Compiler};
use crate::{Config, Limits};

/// How many hex digits of a fingerprint clients are shown.
const SHOWN_DIGITS: usize = 16;

/// A model that has been opened.
#[derive(Clone)]
pub struct Model {
    /// It opens the same model again, on any coordinator and at any later time.
    pub spec: ModelSpec,
    /// Another name that it answers to.
    pub alias: Option<String>,
    pub checkpoint: Arc<Checkpoint>,
    /// Without one, only token ids are served.
    pub tokenizer: Option<Arc<Tokenizer>>,
    pub chat: ChatConfig,
    /// How workers quantise the large matrices.
    pub quant: Option<Quant>,
    /// How WKV state is stored. Without it, each back end chooses.
    pub state_dtype: Option<DType>,
    /// How many workers share the model. Without it, the fewest that can hold it do.
    pub stages: Option<usize>,
    /// How many sequences to run at once, if the workers' memory allows.
    pub slots: usize,
    /// How many more slots to keep for the prefix cache. With none, there is no cache.
    pub cache_slots: usize,
}

/// An adapter that has been opened, for the shape of its base.
#[derive(Clone)]
pub struct OpenedAdapter {
    /// It has a name and a base, and opens the same adapter again.
    pub spec: ModelSpec,
    pub adapter: Arc<Adapter>,
}

impl Model {
    pub fn validate(&self) -> Result<(), String> {
        let layers = self.checkpoint.shape().layers;
        match self.stages {
            Some(0) => return Err("a model needs one stage at least".into()),
            Some(stages) if stages > layers => {
                return Err(format!(
                    "cannot split a model of {layers} layers into {stages} stages; ask for at most {layers}"
                ));
            }
            _ if self.slots == 0 => return Err("a model needs one slot at least".into()),
            _ => {}
        }
        self.default_sampling().validate().map_err(|error| error.to_string())
    }

    pub(crate) fn settings(&self) -> ModelSettings {
        let shape = self.checkpoint.shape();
        let cache_slots = self.cache_slots.min(usize::from(u16::MAX).saturating_sub(self.slots));
        ModelSettings {
            name: self.checkpoint.name().to_owned(),
            layers: shape.layers,
            width: shape.width,
            vocab: shape.vocab,
            state_bytes: shape.state_bytes(),
            stages: self.stages,
            slots: self.slots + cache_slots,
            cache_slots,
            adapter: None,
        }
    }

    /// A byte-level model must repeat its tokens, so the built-in one has no penalties.
    fn default_sampling(&self) -> Sampling {
        let is_built_in = self.checkpoint.is_built_in();
        let preset = if is_built_in { Sampling::PRESET.without_penalties() } else { Sampling::PRESET };
        self.spec.sampling(self.chat.sampling.unwrap_or(preset))
    }

    /// Its chat template, and the end tokens that its files name.
    fn compile_chat(&self) -> Result<(Option<Arc<Template>>, Vec<u32>), String> {
        let mut end_tokens = self.chat.end_tokens.clone();
        let Some(tokenizer) = &self.tokenizer else { return Ok((None, end_tokens)) };
        let special_tokens = template::special_tokens(&self.chat, tokenizer, self.checkpoint.shape().vocab);
        end_tokens.extend(self.chat.named_tokens.get("eos_token").and_then(|name| special_tokens.get(name)));
        let Some(source) = &self.chat.template else { return Ok((None, end_tokens)) };
        let template = Template::new(source, &self.chat, &special_tokens).map_err(|cause| {
            let name = self.checkpoint.name();
            format!("the chat template of {name:?} cannot be used: {cause}; --chat-template names another")
        })?;
        Ok((Some(Arc::new(template)), end_tokens))
    }
}

/// To all but the workers, an adapter is one more model.
pub(crate) struct ServedModel {
    pub(crate) id: ModelId,
    pub(crate) spec: ModelSpec,
    pub(crate) settings: ModelSettings,
    pub(crate) checkpoint: Arc<Checkpoint>,
    pub(crate) adapted: Option<Adapted>,
    pub(crate) tokenizer: Option<Arc<Tokenizer>>,
    /// Without one, chats have RWKV's format.
    pub(crate) template: Option<Arc<Template>>,
    /// These end a reply, as the tokenizer's end of text does.
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) quant: Option<Quant>,
    pub(crate) state_dtype: Option<DType>,
    pub(crate) default_sampling: Sampling,
    pub(crate) limits: Limits,
    /// What workers know the weights by: their fingerprint, or on a private coordinator any random value.
    pub(crate) weights_key: [u8; 32],
    /// As clients are shown it. It is empty on a private coordinator.
    pub(crate) fingerprint: String,
    /// A hash of what each token id stands for.
    pub(crate) vocabulary: String,
    /// What a request that names no state starts from, if the model's file has a tuned state in it.
    pub(crate) initial_state: Option<Arc<Loaded>>,
    /// It is made at the first request that has a constraint.
    pub(crate) compiler: Arc<OnceLock<Result<Compiler, String>>>,
    /// Each call that uses the model holds a receiver.
    pub(super) calls: watch::Sender<()>,
}

/// What an adapter is made of.
pub(crate) struct Adapted {
    pub(crate) base: Arc<ServedModel>,
    pub(crate) adapter: Arc<Adapter>,
}

impl ServedModel {
    /// This reads all the weights, unless the coordinator is private.
    pub(super) fn new(model: Model, config: &Config) -> Result<Self, String> {
        model.validate()?;
        let (template, end_tokens) = model.compile_chat()?;
        let mut weights_key = [0; 32];
        let mut fingerprint = String::new();
        if config.is_private {
            fastrand::fill(&mut weights_key);
        } else {
            weights_key = model.checkpoint.fingerprint().map_err(|error| error.to_string())?;
            fingerprint = shown(weights_key);
        }
        let vocabulary = vocabulary_hash(&model);
        Ok(Self {
            id: id_of(&model, &weights_key, &vocabulary),
            settings: model.settings(),
            default_sampling: model.default_sampling(),
            initial_state: Loaded::initial(&model.checkpoint).map(Arc::new),
            spec: model.spec,
            checkpoint: model.checkpoint,
            adapted: None,
            tokenizer: model.tokenizer,
            template,
            end_tokens,
            quant: model.quant,
            state_dtype: model.state_dtype,
            limits: config.limits,
            weights_key,
            fingerprint,
            vocabulary,
            compiler: Arc::default(),
            calls: watch::Sender::new(()),
        })
    }

    /// It has all of its base's but the name, the fingerprint and the sampling defaults that its spec sets.
    pub(super) fn adapter(OpenedAdapter { spec, adapter }: OpenedAdapter, base: Arc<Self>) -> Result<Self, String> {
        let name = spec.name.clone().unwrap_or_default();
        let checkpoint = Checkpoint::clone(&base.checkpoint).named(name.clone()).with_adapter(&adapter);
        let weights_key = checkpoint.fingerprint().map_err(|error| error.to_string())?;
        let default_sampling = spec.sampling(base.default_sampling);
        default_sampling.validate().map_err(|error| error.to_string())?;
        let settings = AdapterSettings { base: base.id, size: adapter.size() };
        Ok(Self {
            id: hash_to_id(&weights_key, serde_json::json!((&name, base.id, sampling_values(default_sampling)))),
            spec,
            settings: ModelSettings { name, adapter: Some(settings), ..base.settings.clone() },
            checkpoint: Arc::new(checkpoint),
            tokenizer: base.tokenizer.clone(),
            template: base.template.clone(),
            end_tokens: base.end_tokens.clone(),
            default_sampling,
            weights_key,
            fingerprint: shown(weights_key),
            vocabulary: base.vocabulary.clone(),
            initial_state: base.initial_state.clone(),
            compiler: base.compiler.clone(),
            calls: watch::Sender::new(()),
            adapted: Some(Adapted { base: base.clone(), adapter }),
            ..*base
        })
    }

    pub(super) fn base(&self) -> Option<&Self> {
        self.adapted.as_ref().map(|adapted| &*adapted.base)
    }

    pub(crate) fn name(&self) -> &str {
        self.checkpoint.name()
    }

    /// As stored states have it. On a private coordinator, the first call reads all the weights.
    pub(crate) fn whole_fingerprint(&self) -> Result<String, Status> {
        Ok(blake3::Hash::from(self.checkpoint.fingerprint().map_err(status_of)?).to_string())
    }

    pub(crate) fn call_format(&self) -> CallFormat {
        self.template.as_ref().map_or(CallFormat::Fence, |template| template.call_format())
    }

    /// A token's text. Without a tokenizer, none has any.
    pub(crate) fn piece(&self, id: u32) -> &[u8] {
        self.tokenizer.as_ref().map_or(&[], |tokenizer| tokenizer.piece(id))
    }

    pub(crate) fn bytes(&self, ids: &[u32]) -> Vec<u8> {
        ids.iter().flat_map(|&id| self.piece(id)).copied().collect()
    }

    pub(crate) fn describe(&self) -> GetModelResponse {
        let shape = self.checkpoint.shape();
        let sampling = self.default_sampling;
        GetModelResponse {
            name: self.name().to_owned(),
            fingerprint: self.fingerprint.clone(),
            base: self.spec.base.clone().unwrap_or_default(),
            version: shape.version.to_string(),
            layers: shape.layers as u32,
            width: shape.width as u32,
            head_size: shape.head_size as u32,
            vocab_size: shape.vocab as u32,
            parameters: shape.parameters(),
            tokenizer: self.tokenizer.as_ref().map(|tokenizer| tokenizer.name().to_owned()).unwrap_or_default(),
            built_in: self.checkpoint.is_built_in(),
            default_sampling: Some(v1::Sampling {
                temperature: Some(sampling.temperature),
                top_p: Some(sampling.top_p),
                top_k: Some(sampling.top_k),
                min_p: Some(sampling.min_p),
                presence_penalty: Some(sampling.presence_penalty),
                frequency_penalty: Some(sampling.frequency_penalty),
                penalty_decay: Some(sampling.penalty_decay),
                repetition_penalty: Some(sampling.repetition_penalty),
                ..v1::Sampling::default()
            }),
        }
    }
}

/// Coordinators of different releases must agree on this, so a new setting may count only when it is used.
fn id_of(model: &Model, weights_key: &[u8; 32], vocabulary: &str) -> ModelId {
    let sampling = sampling_values(model.default_sampling());
    let formats = [i32::from(cluster::Quant::from(model.quant)), cluster::DType::from(model.state_dtype).into()];
    let settings =
        (model.checkpoint.name(), vocabulary, formats, model.stages, model.slots, model.cache_slots, sampling);
    if model.chat == ChatConfig::default() {
        return hash_to_id(weights_key, serde_json::json!(settings));
    }
    hash_to_id(weights_key, serde_json::json!((settings, &model.chat)))
}

fn hash_to_id(weights_key: &[u8; 32], settings: serde_json::Value) -> ModelId {
    let hash = blake3::keyed_hash(weights_key, settings.to_string().as_bytes());
    u64::from_le_bytes(hash.as_bytes().as_chunks().0[0])
}

/// These are in every model's id, so a new field cannot join them. See [`id_of`].
fn sampling_values(sampling: Sampling) -> [f32; 8] {
    let Sampling {
        temperature,
        top_p,
        top_k,
        min_p,
        presence_penalty,
        frequency_penalty,
        penalty_decay,
        repetition_penalty,
        seed: _,
    } = sampling;
    [temperature, top_p, top_k as f32, min_p, presence_penalty, frequency_penalty, penalty_decay, repetition_penalty]
}

fn shown(fingerprint: [u8; 32]) -> String {
    blake3::Hash::from(fingerprint).to_hex()[..SHOWN_DIGITS].to_owned()
}

/// Stored states name their vocabulary by this, so what goes into it can never change.
fn vocabulary_hash(model: &Model) -> String {
    let mut bytes = Vec::new();
    if let Some(tokenizer) = &model.tokenizer {
        for id in 0..model.checkpoint.shape().vocab as u32 {
            let piece = tokenizer.piece(id);
            if !piece.is_empty() {
                bytes.extend([id, piece.len() as u32].map(u32::to_le_bytes).as_flattened());
                bytes.extend(piece);
            }
        }
    }
    blake3::hash(&bytes).to_hex()[..32].to_owned()
}
