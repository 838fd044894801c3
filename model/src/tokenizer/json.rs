//! Hugging Face's `tokenizer.json`, in its byte-level kinds: there each token stands for fixed bytes, which streaming
//! and stop strings rely on.
//!
//! The `tokenizers` library panics on some damaged files, so it is given only parts that have been checked.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::Value;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::normalizers::NFC;
use tokenizers::{AddedToken, PreTokenizerWrapper};

use super::{Encoder, MAX_IDS, Tokenizer};
use crate::Result;
use crate::error::{ensure, invalid};

const END_OF_TEXT: [&str; 4] = ["<|endoftext|>", "<|rwkv_tokenizer_end_of_text|>", "<|end_of_text|>", "</s>"];

#[derive(Deserialize)]
pub(super) struct File {
    #[serde(default)]
    pub(super) added_tokens: Vec<Added>,
    pub(super) normalizer: Option<Part>,
    pub(super) pre_tokenizer: Option<PreTokenizerWrapper>,
    pub(super) decoder: Option<Part>,
    pub(super) model: Model,
}

#[derive(Deserialize)]
pub(super) struct Part {
    pub(super) r#type: String,
}

#[derive(Deserialize)]
pub(super) struct Added {
    pub(super) id: u32,
    #[serde(flatten)]
    pub(super) token: AddedToken,
}

#[derive(Default, Deserialize)]
pub(super) struct Model {
    pub(super) r#type: Option<String>,
    /// Unigram models have a list here, and should be refused for what they are.
    pub(super) vocab: Value,
    pub(super) merges: Option<Vec<Merge>>,
    pub(super) continuing_subword_prefix: Option<String>,
    pub(super) end_of_word_suffix: Option<String>,
    #[serde(default)]
    pub(super) ignore_merges: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum Merge {
    Joined(String),
    Pair(String, String),
}

pub(super) fn parse(name: &str, text: &str) -> Result<Tokenizer> {
    build(name, serde_json::from_str(text).map_err(damaged)?)
}

pub(super) fn build(name: &str, mut file: File) -> Result<Tokenizer> {
    let affixes = [&file.model.continuing_subword_prefix, &file.model.end_of_word_suffix];
    ensure!(
        file.decoder.as_ref().is_some_and(|decoder| decoder.r#type == "ByteLevel")
            && affixes.into_iter().flatten().all(String::is_empty),
        "it is not a byte-level tokenizer, the only kind that Skein reads"
    );
    let vocab: Vocab = serde_json::from_value(file.model.vocab.take()).map_err(damaged)?;
    let mut tokenizer = Tokenizer::new(name, pieces(&vocab, &file.added_tokens)?);
    let ends_text = |added: &&Added| added.token.special && END_OF_TEXT.contains(&added.token.content.as_str());
    tokenizer.end_of_text = file.added_tokens.iter().find(ends_text).map(|added| added.id).or(tokenizer.end_of_text);
    let special = file.added_tokens.iter().filter(|added| added.token.special);
    tokenizer.special_tokens = special.map(|added| (added.token.content.clone(), added.id)).collect();
    if !is_longest_match(&file) {
        tokenizer.encoder = Encoder::Merges(Box::new(merges(file, vocab)?));
    }
    Ok(tokenizer)
}

fn damaged(error: impl std::fmt::Display) -> crate::Error {
    invalid!("it is not a whole tokenizer.json: {error}")
}

/// WordPiece that takes the whole text as one word, which is how the World vocabulary is published.
fn is_longest_match(file: &File) -> bool {
    let is_one_word = matches!(
        &file.pre_tokenizer,
        Some(PreTokenizerWrapper::ByteLevel(step)) if !step.use_regex && !step.add_prefix_space
    );
    is_one_word && file.normalizer.is_none() && file.model.r#type.as_deref() == Some("WordPiece")
}

fn pieces(vocab: &Vocab, added: &[Added]) -> Result<Vec<Vec<u8>>> {
    let ids = vocab.values().chain(added.iter().map(|added| &added.id));
    let count = ids.max().map_or(0, |&last| last as usize + 1);
    ensure!((1..=MAX_IDS).contains(&count), "it has {count} ids; a vocabulary has from 1 to {MAX_IDS}");

    let alphabet = alphabet();
    let mut pieces = vec![Vec::new(); count];
    for (token, &id) in vocab {
        let bytes: Option<Vec<u8>> = token.chars().map(|letter| alphabet.get(&letter).copied()).collect();
        pieces[id as usize] = bytes.unwrap_or_else(|| token.clone().into());
    }
    for Added { id, token } in added {
        pieces[*id as usize] = if token.special { Vec::new() } else { token.content.clone().into() };
    }
    Ok(pieces)
}

/// GPT-2's spelling of bytes: those that print stand for themselves, and the rest take the letters from U+0100 on.
fn alphabet() -> HashMap<char, u8> {
    let (printing, others): (Vec<u8>, Vec<u8>) =
        (0..=u8::MAX).partition(|byte| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff));
    printing.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(others)).collect()
}

fn merges(file: File, mut vocab: Vocab) -> Result<tokenizers::Tokenizer> {
    let File { added_tokens, normalizer, pre_tokenizer, model, .. } = file;
    let kind = model.r#type.unwrap_or_default();
    let merges = model.merges.ok_or_else(|| invalid!("its model is {kind:?}; Skein reads BPE and the World's kind"))?;
    let check = |merge| {
        let (left, right) = match merge {
            Merge::Joined(both) => both.split_once(' ').map(|(left, right)| (left.into(), right.into()))?,
            Merge::Pair(left, right) => (left, right),
        };
        vocab.contains_key(&format!("{left}{right}")).then_some((left, right))
    };
    let merges: Option<_> = merges.into_iter().map(check).collect();
    let merges = merges.ok_or_else(|| damaged("a merge makes a token that is not in the vocabulary"))?;

    // The library takes an added token's id from the vocabulary.
    let ordinary: Vec<_> = added_tokens.into_iter().filter(|added| !added.token.special).collect();
    vocab.extend(ordinary.iter().map(|added| (added.token.content.clone(), added.id)));
    let bpe = BPE::builder().vocab_and_merges(vocab, merges).ignore_merges(model.ignore_merges).build();
    let mut tokenizer = tokenizers::Tokenizer::new(bpe.map_err(damaged)?);
    if let Some(Part { r#type: kind }) = normalizer {
        ensure!(kind == "NFC", "its normalizer is {kind:?}; Skein reads NFC or none");
        tokenizer.with_normalizer(Some(NFC)).map_err(damaged)?;
    }
    tokenizer.with_pre_tokenizer(pre_tokenizer);
    tokenizer.add_tokens(ordinary.into_iter().map(|added| added.token)).map_err(damaged)?;
    Ok(tokenizer)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn added(id: u32, content: &str, special: bool) -> Value {
        json!({
            "id": id, "content": content, "special": special,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": !special,
        })
    }

    /// Made like GPT-NeoX's.
    fn pile() -> Value {
        json!({
            "added_tokens": [added(11, "<|endoftext|>", true), added(12, "  ", false)],
            "normalizer": { "type": "NFC" },
            "pre_tokenizer": { "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true },
            "decoder": { "type": "ByteLevel" },
            "model": {
                "type": "BPE",
                "vocab": {
                    "a": 0, "b": 1, "c": 2, "Ġ": 3, "bc": 4, "ab": 5, "Ġa": 6, "Ã": 7, "©": 8, "<": 9, ">": 10,
                },
                "merges": ["b c", ["Ġ", "a"], "a b"],
            },
        })
    }

    #[test]
    fn merges_by_rank_and_knows_each_tokens_bytes() {
        let tokenizer = parse("pile", &pile().to_string()).unwrap();
        let tokens = tokenizer.encode("abc ab  e\u{301}".as_bytes()).unwrap();
        assert_eq!(tokens, [0, 4, 6, 1, 12, 7, 8]);
        assert_eq!(
            tokens.iter().flat_map(|&id| tokenizer.piece(id)).copied().collect::<Vec<_>>(),
            "abc ab  é".as_bytes()
        );
        assert!(tokenizer.encode(b"\xff").is_err());
    }

    #[test]
    fn no_text_becomes_a_special_token() {
        let tokenizer = parse("pile", &pile().to_string()).unwrap();
        assert_eq!((tokenizer.end_of_text(), tokenizer.piece(11)), (Some(11), &b""[..]));
        assert_eq!(tokenizer.encode(b"<|endoftext|>").unwrap(), [9, 10]);
    }

    #[test]
    fn special_tokens_are_known_by_name() {
        let tokenizer = parse("pile", &pile().to_string()).unwrap();
        assert_eq!(Vec::from_iter(tokenizer.special_tokens().clone()), [("<|endoftext|>".to_owned(), 11)]);
    }

    #[test]
    fn names_what_it_cannot_read() {
        let cases = [
            ("/decoder/type", json!("Metaspace"), "byte-level"),
            ("/normalizer/type", json!("Precompiled"), "Precompiled"),
            ("/model/merges/0", json!("bc bc"), "merge"),
            ("/model/vocab/a", json!(u32::MAX), "4294967296 ids"),
            ("/model", json!({ "type": "WordLevel", "vocab": { "a": 0 } }), "WordLevel"),
        ];
        for (pointer, value, cause) in cases {
            let mut file = pile();
            *file.pointer_mut(pointer).unwrap() = value;
            let error = parse("pile", &file.to_string()).err().unwrap().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
