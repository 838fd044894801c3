//! What a GGUF's metadata says of text: its vocabulary, and how to talk to the model.

use anamnesis::GgufMetadataValue as Value;

use super::chat_config::{ChatConfig, GenerationConfig, with_tool_use};
use super::gguf::{Metadata, text};

pub(crate) struct Vocabulary {
    /// `rwkv`, or `gpt2` for byte-level BPE.
    pub(crate) model: String,
    /// The name of the rule by which BPE cuts a text into words.
    pub(crate) pre_tokenizer: String,
    /// Each as its `model` spells it.
    pub(crate) tokens: Vec<(String, TokenKind)>,
    pub(crate) merges: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TokenKind {
    Normal,
    Special,
    /// Ordinary text that is always one token, such as `<tool_call>`.
    Added,
    /// It pads the vocabulary.
    Unused,
}

pub(super) fn vocabulary(metadata: &Metadata) -> Option<Vocabulary> {
    let tokens = strings(metadata, "tokenizer.ggml.tokens")?.iter().enumerate();
    Some(Vocabulary {
        model: text(metadata, "tokenizer.ggml.model").unwrap_or_default().to_owned(),
        pre_tokenizer: text(metadata, "tokenizer.ggml.pre").unwrap_or_default().to_owned(),
        tokens: tokens.map(|(id, token)| (token.clone(), kind(metadata, id))).collect(),
        merges: strings(metadata, "tokenizer.ggml.merges").unwrap_or_default().to_vec(),
    })
}

pub(super) fn chat_config(metadata: &Metadata) -> ChatConfig {
    let id = |name: &str| metadata.get(&format!("tokenizer.ggml.{name}_token_id")).and_then(Value::as_u32);
    let tokens = strings(metadata, "tokenizer.ggml.tokens").unwrap_or_default();
    let mut config = ChatConfig::default();
    for (variable, name) in [("bos_token", "bos"), ("eos_token", "eos"), ("pad_token", "padding")] {
        if let Some(id) = id(name)
            && let Some(token) = tokens.get(id as usize)
        {
            config.named_tokens.insert(variable.to_owned(), token.clone());
            config.special_tokens.insert(token.clone(), id);
        }
    }
    // RWKV's files end a turn with the token of a blank line, which would cut every answer after its first paragraph.
    let ends_of_turn = ["eot", "eom"].into_iter().filter_map(id);
    let ends_of_turn = ends_of_turn.filter(|&id| kind(metadata, id as usize) == TokenKind::Special);
    config.end_tokens = id("eos").into_iter().chain(ends_of_turn).collect();

    let tool_use = text(metadata, "tokenizer.chat_template.tool_use");
    config.template = text(metadata, "tokenizer.chat_template").map(|default| with_tool_use(default, tool_use));

    let number = |name: &str| match *metadata.get(&format!("general.sampling.{name}"))? {
        Value::F32(number) => Some(number),
        Value::I32(number) => Some(number as f32),
        Value::U32(number) => Some(number as f32),
        _ => None,
    };
    let generation = GenerationConfig {
        temperature: number("temp"),
        top_p: number("top_p"),
        top_k: number("top_k").map(|count| count as i32),
        min_p: number("min_p"),
        repetition_penalty: number("penalty_repeat"),
        ..GenerationConfig::default()
    };
    config.sampling = generation.sampling();
    config
}

fn kind(metadata: &Metadata, id: usize) -> TokenKind {
    let marks = metadata.get("tokenizer.ggml.token_type").and_then(|marks| marks.as_array()?.as_i32_slice());
    match marks.and_then(|marks| marks.get(id)) {
        // These are the unknown token, and the control tokens.
        Some(2 | 3) => TokenKind::Special,
        Some(4) => TokenKind::Added,
        Some(5) => TokenKind::Unused,
        _ => TokenKind::Normal,
    }
}

fn strings<'a>(metadata: &'a Metadata, key: &str) -> Option<&'a [String]> {
    metadata.get(key)?.as_array()?.as_string_slice()
}
