//! Tokenizers: text to ids, and each id's bytes. Special tokens have no text, so no text can become one.

mod gguf;
mod json;
mod own;
mod vocabulary;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::OnceLock;

use aho_corasick::{AhoCorasick, Anchored, Input, MatchKind, StartKind};

use crate::checkpoint::{file_name, read_text};
use crate::error::{ensure, invalid};
use crate::{Checkpoint, Result, Weights};

const MAX_IDS: usize = 1 << 20;

pub struct Tokenizer {
    name: String,
    /// The bytes of each id. An id with no text has none.
    pieces: Vec<Vec<u8>>,
    end_of_text: Option<u32>,
    special_tokens: BTreeMap<String, u32>,
    encoder: Encoder,
}

enum Encoder {
    /// Greedy over bytes, as the World vocabulary is used: an automaton, and the id of each of its patterns. Building
    /// it takes longer than most commands do.
    LongestMatch(OnceLock<Result<(AhoCorasick, Vec<u32>)>>),
    /// Byte-pair merges, as the models trained on the Pile have them.
    Merges(Box<tokenizers::Tokenizer>),
}

impl Tokenizer {
    /// Opens `world`, `bytes` (id = byte, with no end of text), a World vocabulary file, a `tokenizer.json`, or a
    /// folder that holds either.
    pub fn open(spec: &str) -> Result<Self> {
        let opened = match spec {
            "world" => Ok(Self::new(spec, vocabulary::world())),
            "bytes" => Ok(Self::new(spec, single_bytes().collect())),
            folder if Path::new(folder).is_dir() => match own::files_in(Path::new(folder)).first() {
                Some(file) => Self::read(file),
                None => Err(invalid!("the folder has neither a tokenizer.json nor a vocabulary file")),
            },
            file => Self::read(Path::new(file)),
        };
        opened.map_err(|cause| invalid!("cannot load the tokenizer {spec:?}: {cause}"))
    }

    /// The named tokenizer, checked against the model; or else the model's own, if that is known.
    pub fn for_model(model: &Checkpoint, spec: Option<&str>) -> Result<Option<Self>> {
        let Some(spec) = spec else {
            return own::find(model).map_err(|cause| invalid!("{cause}; pass the model's own with --tokenizer"));
        };
        let (named, vocab) = (Self::open(spec)?, model.shape().vocab);
        if spec == "bytes" { named.fitting(vocab) } else { named.nearly_fitting(vocab) }.map(Some)
    }

    fn read(path: &Path) -> Result<Self> {
        Self::parse(&file_name(path), &read_text(path)?)
    }

    fn parse(name: &str, text: &str) -> Result<Self> {
        let Some(object) = text.trim_start().strip_prefix('{') else {
            return Ok(Self::new(name, vocabulary::parse(text)?));
        };
        match object.trim_start().as_bytes() {
            // The first key is an id.
            [b'"', b'0'..=b'9', ..] => Ok(Self::new(name, vocabulary::from_ai00(text)?)),
            _ => json::parse(name, text),
        }
    }

    /// A longest-match tokenizer. Its id 0 ends a text, unless that id has text of its own.
    fn new(name: &str, pieces: Vec<Vec<u8>>) -> Self {
        let end_of_text = pieces.first().is_none_or(Vec::is_empty).then_some(0);
        let encoder = Encoder::LongestMatch(OnceLock::new());
        Self { name: name.to_owned(), pieces, end_of_text, special_tokens: BTreeMap::new(), encoder }
    }

    /// Trainers pad a vocabulary up to a multiple of a power of two.
    fn fitting(self, vocab: usize) -> Result<Self> {
        let (name, ids) = (&self.name, self.pieces.len());
        let fits = (0..=7).any(|power| ids.next_multiple_of(1 << power) == vocab);
        ensure!(fits, "the tokenizer {name:?} has {ids} ids, but the model's vocabulary has {vocab}");
        Ok(self)
    }

    /// A tuned model may have a few tokens of its own after the tokenizer's, and Qwen keeps room for such. They are
    /// served as ids with no text.
    fn nearly_fitting(self, vocab: usize) -> Result<Self> {
        let ids = self.pieces.len();
        if (ids..=ids + ids / 32).contains(&vocab) { Ok(self) } else { self.fitting(vocab) }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn end_of_text(&self) -> Option<u32> {
        self.end_of_text
    }

    /// The ids of the special tokens whose names its file gives.
    pub fn special_tokens(&self) -> &BTreeMap<String, u32> {
        &self.special_tokens
    }

    /// The bytes of a token, which need not be UTF-8 on their own.
    pub fn piece(&self, id: u32) -> &[u8] {
        self.pieces.get(id as usize).map_or(&[], Vec::as_slice)
    }

    pub fn encode(&self, text: &[u8]) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.encode_with(text, |id| ids.push(id))?;
        Ok(ids)
    }

    /// Hands over the ids of [`Self::encode`] one by one, for a caller that may not want to keep them all.
    pub fn encode_with(&self, text: &[u8], take: impl FnMut(u32)) -> Result<()> {
        match &self.encoder {
            Encoder::LongestMatch(matcher) => {
                let (automaton, ids) = matcher.get_or_init(|| self.build_matcher()).as_ref().map_err(Clone::clone)?;
                longest_matches(automaton, ids, text, take)
            }
            Encoder::Merges(merges) => {
                let failed = |cause: &dyn std::fmt::Display| invalid!("{:?} cannot read the text: {cause}", self.name);
                let text = str::from_utf8(text).map_err(|error| failed(&error))?;
                let encoding = merges.encode_fast(text, false).map_err(|error| failed(&error))?;
                encoding.get_ids().iter().copied().for_each(take);
                Ok(())
            }
        }
    }

    fn build_matcher(&self) -> Result<(AhoCorasick, Vec<u32>)> {
        let ids: Vec<u32> = (0..self.pieces.len() as u32).filter(|&id| !self.piece(id).is_empty()).collect();
        let automaton = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .start_kind(StartKind::Anchored)
            .build(ids.iter().map(|&id| self.piece(id)))
            .map_err(|error| invalid!("the vocabulary is too large: {error}"))?;
        Ok((automaton, ids))
    }
}

fn longest_matches(automaton: &AhoCorasick, ids: &[u32], text: &[u8], mut take: impl FnMut(u32)) -> Result<()> {
    let mut at = 0;
    while let Some(byte) = text.get(at) {
        let found = automaton.find(Input::new(text).range(at..).anchored(Anchored::Yes));
        let found = found.ok_or_else(|| invalid!("the vocabulary has no token for byte {byte:#04x} at {at}"))?;
        take(ids[found.pattern()]);
        at = found.end();
    }
    Ok(())
}

fn single_bytes() -> impl Iterator<Item = Vec<u8>> {
    (0..=u8::MAX).map(|byte| vec![byte])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_survive_a_round_trip() {
        let world = Tokenizer::open("world").unwrap();
        let noise: Vec<u8> = (0..20_000).map(|index| crate::sampling::mix(index) as u8).collect();
        let tokens = world.encode(&noise).unwrap();
        assert_eq!(tokens.iter().flat_map(|&id| world.piece(id)).copied().collect::<Vec<_>>(), noise);
    }

    #[test]
    fn prefers_the_longest_token_and_reports_a_byte_without_one() {
        let tokenizer = Tokenizer::new("abc", ["", "a", "ab", "abcd", "c"].map(Vec::from).into());
        assert_eq!(tokenizer.encode(b"abcabcda").unwrap(), [2, 4, 3, 1]);
        assert!(tokenizer.encode(b"abxa").unwrap_err().to_string().contains("0x78 at 2"));
    }

    #[test]
    fn only_bytes_has_no_end_of_text() {
        assert_eq!(Tokenizer::open("bytes").unwrap().end_of_text(), None);
        assert_eq!(Tokenizer::open("world").unwrap().end_of_text(), Some(0));
    }
}
