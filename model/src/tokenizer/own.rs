//! Finds the tokenizer that belongs to a model: inside it, beside it, or built in.

use std::path::{Path, PathBuf};

use super::{Tokenizer, gguf, single_bytes};
use crate::checkpoint::{Origin, file_name, list};
use crate::error::invalid;
use crate::{Checkpoint, Result, Weights, listing};

pub(super) fn find(model: &Checkpoint) -> Result<Option<Tokenizer>> {
    let vocab = model.shape().vocab;
    let fitting = if model.shape().version.is_qwen() { Tokenizer::nearly_fitting } else { Tokenizer::fitting };
    let fit = |tokenizer| fitting(tokenizer, vocab);
    let nearby = match model.origin() {
        Origin::BuiltIn => {
            return Ok(Some(Tokenizer::new(model.name(), [Vec::new()].into_iter().chain(single_bytes()).collect())));
        }
        Origin::WithVocabulary(vocabulary) => return gguf::read(model.name(), vocabulary).and_then(fit).map(Some),
        // What a model's own folder holds under a standard name is its tokenizer, so a fault in that is reported.
        Origin::Folder(folder) => match &files_in(folder)[..] {
            [file, ..] if is_standard(&file_name(file)) => {
                let read = Tokenizer::read(file).map_err(|cause| invalid!("cannot load {file:?}: {cause}"));
                return read.and_then(fit).map(Some);
            }
            files => files.to_vec(),
        },
        Origin::File(file) => files_in(&file.with_file_name(".")),
        Origin::Random => Vec::new(),
    };
    // Any other file may belong to another model.
    let world = std::iter::once_with(|| Tokenizer::open("world"));
    Ok(nearby.iter().map(|file| Tokenizer::read(file)).chain(world).find_map(|read| read.and_then(fit).ok()))
}

fn is_standard(name: &str) -> bool {
    name == "tokenizer.json" || name.starts_with("rwkv_vocab")
}

/// The folder's tokenizer files, likeliest first.
pub(super) fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut names = list(folder).unwrap_or_default();
    names.retain(|name| listing::is_tokenizer(name));
    names.sort_by_key(|name| !is_standard(name));
    names.iter().map(|name| folder.join(name)).collect()
}
