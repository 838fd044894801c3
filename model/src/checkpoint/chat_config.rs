//! What a model's files say of how to talk to it: its chat template, special tokens, end tokens and sampling defaults.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::folder::read_json;
use super::listing::{CHAT_TEMPLATE, GENERATION_CONFIG, TOKENIZER_CONFIG};
use super::{Checkpoint, read_text};
use crate::error::{ensure, invalid};
use crate::sampling::Sampling;
use crate::{Result, Weights};

const MAX_TEMPLATE_BYTES: usize = 1 << 20;

/// The default is RWKV's own chat format, with the author's sampling preset.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct ChatConfig {
    /// Jinja, as `transformers` runs it.
    pub template: Option<String>,
    /// The variables of the template that stand for tokens, such as `bos_token`, with their values.
    pub named_tokens: BTreeMap<String, String>,
    /// The ids of special tokens by name. A vocabulary file has no names for them.
    pub special_tokens: BTreeMap<String, u32>,
    /// These end a reply, as the end of text does.
    pub end_tokens: Vec<u32>,
    #[serde(skip)]
    pub sampling: Option<Sampling>,
}

/// Where a model has its config.
#[derive(Clone)]
pub(super) enum Place {
    Nowhere,
    Folder(PathBuf),
    Inside(Box<ChatConfig>),
}

impl ChatConfig {
    /// The choice of the model's own template.
    pub const OWN: &str = "model";
    /// The choice of RWKV's format.
    pub const RWKV: &str = "rwkv";

    /// `choice` is [`Self::OWN`], [`Self::RWKV`] or a template's file. Without one, it depends on the kind of model.
    pub fn for_model(model: &Checkpoint, choice: Option<&str>) -> Result<Self> {
        let mut config = match choice {
            Some(Self::RWKV) => return Ok(Self::default()),
            None if !model.prefers_own_chat => return Ok(Self::default()),
            _ => Self::read(model).map_err(|cause| invalid!("cannot load the model {:?}: {cause}", model.name()))?,
        };
        // llama.cpp lets the name of a format stand for a template.
        config.template = config.template.filter(|template| template.contains('{'));
        match choice {
            Some(Self::OWN) => {
                ensure!(config.template.is_some(), "the model {:?} has no chat template", model.name());
            }
            Some(file) => {
                let unreadable = |cause| invalid!("cannot load the chat template {file:?}: {cause}");
                config.template = Some(read_text(Path::new(file)).map_err(unreadable)?);
            }
            None => {}
        }
        let bytes = config.template.as_ref().map_or(0, String::len);
        ensure!(bytes <= MAX_TEMPLATE_BYTES, "the chat template has {bytes} bytes, and may have {MAX_TEMPLATE_BYTES}");
        Ok(config)
    }

    fn read(model: &Checkpoint) -> Result<Self> {
        let config = match &model.chat {
            Place::Nowhere => Self::default(),
            Place::Folder(folder) => Self::from_folder(folder)?,
            Place::Inside(config) => Self::clone(config),
        };
        let vocab = model.shape().vocab;
        for &id in &config.end_tokens {
            ensure!((id as usize) < vocab, "its end token {id} is outside its vocabulary of {vocab}");
        }
        if let Some(sampling) = config.sampling {
            sampling.validate().map_err(|cause| invalid!("its default {cause}"))?;
        }
        Ok(config)
    }

    fn from_folder(folder: &Path) -> Result<Self> {
        let tokenizer: TokenizerConfig = read_if_present(&folder.join(TOKENIZER_CONFIG))?;
        let generation: GenerationConfig = read_if_present(&folder.join(GENERATION_CONFIG))?;
        let file = folder.join(CHAT_TEMPLATE);
        let template = if file.exists() {
            Some(read_text(&file).map_err(|cause| invalid!("cannot read {CHAT_TEMPLATE:?}: {cause}"))?)
        } else {
            tokenizer.chat_template.and_then(Templates::into_one)
        };

        let mut named_tokens = BTreeMap::new();
        for (variable, token) in [
            ("bos_token", tokenizer.bos_token),
            ("eos_token", tokenizer.eos_token),
            ("pad_token", tokenizer.pad_token),
            ("unk_token", tokenizer.unk_token),
        ] {
            named_tokens.extend(token.map(|token| (variable.to_owned(), token.into_name())));
        }
        let added = tokenizer.added_tokens_decoder.into_iter();
        Ok(Self {
            template,
            named_tokens,
            special_tokens: added.map(|(id, token)| (token.into_name(), id)).collect(),
            sampling: generation.sampling(),
            end_tokens: match generation.eos_token_id {
                Some(Ids::One(id)) => vec![id],
                Some(Ids::Many(ids)) => ids,
                None => Vec::new(),
            },
        })
    }
}

fn read_if_present<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    if path.exists() { read_json(path) } else { Ok(T::default()) }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TokenizerConfig {
    chat_template: Option<Templates>,
    added_tokens_decoder: BTreeMap<u32, Token>,
    bos_token: Option<Token>,
    eos_token: Option<Token>,
    pad_token: Option<Token>,
    unk_token: Option<Token>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a token is a text, or an object with its content")]
enum Token {
    Name(String),
    Added { content: String },
}

impl Token {
    fn into_name(self) -> String {
        let (Self::Name(name) | Self::Added { content: name }) = self;
        name
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "chat_template is a text, or a list of named templates")]
enum Templates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

impl Templates {
    fn into_one(self) -> Option<String> {
        match self {
            Self::One(template) => Some(template),
            Self::Named(list) => {
                let find = |name: &str| list.iter().find(|named| named.name == name).map(|named| &*named.template);
                Some(with_tool_use(find("default")?, find("tool_use")))
            }
        }
    }
}

/// Joins a model's two templates, if it has a second one for chats with tools.
pub(super) fn with_tool_use(default: &str, tool_use: Option<&str>) -> String {
    let Some(tool_use) = tool_use else { return default.to_owned() };
    // Jinja drops one line break at the end of a template, and one after a tag.
    let [tool_use, default] = [tool_use, default].map(|text| text.strip_suffix('\n').unwrap_or(text));
    format!("{{% if tools %}}\n{tool_use}{{% else %}}\n{default}{{% endif %}}")
}

#[derive(Default, Deserialize)]
pub(super) struct GenerationConfig {
    pub(super) eos_token_id: Option<Ids>,
    pub(super) do_sample: Option<bool>,
    pub(super) temperature: Option<f32>,
    pub(super) top_p: Option<f32>,
    /// Some writers turn it off with -1.
    pub(super) top_k: Option<i32>,
    pub(super) min_p: Option<f32>,
    pub(super) repetition_penalty: Option<f32>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "eos_token_id is a token id, or a list of them")]
pub(super) enum Ids {
    One(u32),
    Many(Vec<u32>),
}

impl GenerationConfig {
    /// If it says anything of sampling, then what it leaves out is off.
    pub(super) fn sampling(&self) -> Option<Sampling> {
        let numbers = [self.temperature, self.top_p, self.min_p, self.repetition_penalty];
        if self.do_sample.is_none() && self.top_k.is_none() && numbers.iter().all(Option::is_none) {
            return None;
        }
        Some(Sampling {
            temperature: if self.do_sample == Some(false) { 0. } else { self.temperature.unwrap_or(1.) },
            top_p: self.top_p.unwrap_or(1.),
            top_k: self.top_k.unwrap_or(0).max(0) as u32,
            min_p: self.min_p.unwrap_or(0.),
            repetition_penalty: self.repetition_penalty.unwrap_or(1.),
            ..Sampling::PRESET.without_penalties()
        })
    }
}
