//! The vocabulary inside a GGUF: the World's, or byte-level BPE.

use serde_json::json;
use tokenizers::AddedToken;
use tokenizers::models::bpe::Vocab;

use super::json::{self, Added, File, Merge, Model, Part};
use super::{Tokenizer, vocabulary};
use crate::Result;
use crate::checkpoint::{TokenKind, Vocabulary};
use crate::error::invalid;

const GPT2_WORDS: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const QWEN2_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// A GGUF only names its pre-tokenizer. Each has the pattern of its words here, and its normaliser.
const PRE_TOKENIZERS: [(&str, &str, Option<&str>); 4] = [
    ("qwen2", QWEN2_WORDS, Some("NFC")),
    ("deepseek-r1-qwen", QWEN2_WORDS, Some("NFC")),
    ("gpt-2", GPT2_WORDS, None),
    ("olmo", GPT2_WORDS, Some("NFC")),
];

pub(super) fn read(name: &str, vocabulary: &Vocabulary) -> Result<Tokenizer> {
    match vocabulary.model.as_str() {
        "rwkv" => Ok(Tokenizer::new(name, world_pieces(vocabulary)?)),
        "gpt2" => {
            let mut tokenizer = json::build(name, as_tokenizer_json(vocabulary)?)?;
            tokenizer.pieces.resize(vocabulary.tokens.len(), Vec::new());
            Ok(tokenizer)
        }
        kind => Err(invalid!("the GGUF's tokenizer is of the kind {kind:?}, and Skein reads \"rwkv\" and \"gpt2\"")),
    }
}

/// Each token is stored as the inside of a bytes literal.
fn world_pieces(vocabulary: &Vocabulary) -> Result<Vec<Vec<u8>>> {
    let piece = |(id, (token, kind)): (usize, &(String, TokenKind))| {
        if id == 0 || matches!(kind, TokenKind::Special | TokenKind::Unused) {
            return Ok(Vec::new());
        }
        vocabulary::parse_literal(&format!("b'{token}'")).ok_or_else(|| invalid!("token {token:?} is damaged"))
    };
    vocabulary.tokens.iter().enumerate().map(piece).collect()
}

fn as_tokenizer_json(vocabulary: &Vocabulary) -> Result<File> {
    let named = &vocabulary.pre_tokenizer;
    let Some((_, words, normalizer)) = PRE_TOKENIZERS.into_iter().find(|(name, ..)| name == named) else {
        let known = PRE_TOKENIZERS.map(|(name, ..)| name).join(", ");
        return Err(invalid!("the GGUF's pre-tokenizer is {named:?}, and Skein knows {known}"));
    };
    let steps = json!({ "type": "Sequence", "pretokenizers": [
        { "type": "Split", "pattern": { "Regex": words }, "behavior": "Isolated", "invert": false },
        { "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false },
    ] });

    let mut vocab = Vocab::default();
    let mut added_tokens = Vec::new();
    for (id, (token, kind)) in (0..).zip(&vocabulary.tokens) {
        if *kind != TokenKind::Unused {
            vocab.insert(token.clone(), id);
        }
        if matches!(kind, TokenKind::Special | TokenKind::Added) {
            added_tokens.push(Added { id, token: AddedToken::from(token, *kind == TokenKind::Special) });
        }
    }
    Ok(File {
        added_tokens,
        normalizer: normalizer.map(|kind| Part { r#type: kind.into() }),
        pre_tokenizer: serde_json::from_str(&steps.to_string()).map_err(|error| invalid!("{error}"))?,
        decoder: Some(Part { r#type: "ByteLevel".into() }),
        model: Model {
            vocab: json!(vocab),
            merges: Some(vocabulary.merges.iter().cloned().map(Merge::Joined).collect()),
            ..Model::default()
        },
    })
}
