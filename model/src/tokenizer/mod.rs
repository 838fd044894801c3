//! Greedy longest-match tokenizers over bytes, which is how RWKV's World vocabulary is used.

mod vocabulary;

use std::path::Path;
use std::sync::OnceLock;

use aho_corasick::{AhoCorasick, Anchored, Input, MatchKind, StartKind};

use crate::error::{ensure, invalid};
use crate::{Checkpoint, Result, Weights};

pub struct Tokenizer {
    name: String,
    /// The bytes of each id. An id with no text has none.
    pieces: Vec<Vec<u8>>,
    /// The automaton, and the id of each of its patterns. Building it takes longer than most commands do.
    matcher: OnceLock<Result<(AhoCorasick, Vec<u32>)>>,
}

impl Tokenizer {
    /// Opens `world`, `bytes` (id = byte, with no end of text), or a vocabulary file in the World format.
    pub fn open(spec: &str) -> Result<Self> {
        let path = Path::new(spec);
        let pieces = match spec {
            "world" => vocabulary::world(),
            "bytes" => single_bytes().collect(),
            _ => vocabulary::read(path).map_err(|cause| invalid!("cannot load the tokenizer {spec:?}: {cause}"))?,
        };
        Ok(Self::new(&path.file_name().unwrap_or_default().to_string_lossy(), pieces))
    }

    /// The named tokenizer, checked against the model; or else the model's own, if that is known.
    pub fn for_model(model: &Checkpoint, spec: Option<&str>) -> Result<Option<Self>> {
        let vocab = model.shape().vocab;
        let Some(spec) = spec else {
            if model.is_built_in() {
                return Ok(Some(Self::new(model.name(), [Vec::new()].into_iter().chain(single_bytes()).collect())));
            }
            let world = Self::open("world")?;
            return Ok(world.fits(vocab).then_some(world));
        };
        let tokenizer = Self::open(spec)?;
        ensure!(
            tokenizer.fits(vocab),
            "the tokenizer {spec:?} has {} ids, but the model's vocabulary has {vocab}; pass the model's own with \
             --tokenizer",
            tokenizer.pieces.len()
        );
        Ok(Some(tokenizer))
    }

    fn new(name: &str, pieces: Vec<Vec<u8>>) -> Self {
        Self { name: name.to_owned(), pieces, matcher: OnceLock::new() }
    }

    /// Trainers pad a vocabulary up to a multiple of a power of two.
    fn fits(&self, vocab: usize) -> bool {
        (0..=7).any(|power| self.pieces.len().next_multiple_of(1 << power) == vocab)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Id 0, unless that has text.
    pub fn end_of_text(&self) -> Option<u32> {
        self.piece(0).is_empty().then_some(0)
    }

    /// The bytes of a token, which need not be UTF-8 on their own.
    pub fn piece(&self, id: u32) -> &[u8] {
        self.pieces.get(id as usize).map_or(&[], Vec::as_slice)
    }

    pub fn encode(&self, text: &[u8]) -> Result<Vec<u32>> {
        let (automaton, ids) = self.matcher.get_or_init(|| self.build_matcher()).as_ref().map_err(Clone::clone)?;
        let mut tokens = Vec::new();
        let mut at = 0;
        while let Some(byte) = text.get(at) {
            let found = automaton.find(Input::new(text).range(at..).anchored(Anchored::Yes));
            let found = found.ok_or_else(|| invalid!("the vocabulary has no token for byte {byte:#04x} at {at}"))?;
            tokens.push(ids[found.pattern()]);
            at = found.end();
        }
        Ok(tokens)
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
