//! Hugging Face folders: shards with their index, and the files beside them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::listing::{self, INDEX_SUFFIX};
use super::{Contents, Stored, file};
use crate::Result;
use crate::error::{ensure, invalid};

/// The file to open for a path: the path itself, a folder's weights, or a shard's index.
pub(super) fn entry(path: &Path) -> Result<PathBuf> {
    if path.is_dir() {
        let names = list(path)?;
        return Ok(path.join(listing::entry(&borrow(&names))?));
    }
    let beside = list(&path.with_file_name(".")).unwrap_or_default();
    Ok(listing::index_of(&file_name(path), &borrow(&beside)).map_or(path.into(), |index| path.with_file_name(index)))
}

pub(super) fn is_index(path: &Path) -> bool {
    file_name(path).ends_with(INDEX_SUFFIX)
}

pub(super) fn read_shards(index: &Path) -> Result<Contents> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let shards: BTreeSet<_> = read_json::<Index>(index)?.weight_map.into_values().collect();
    let mut whole = Contents::from(Stored::new());
    for shard in &shards {
        let path = index.with_file_name(shard);
        ensure!(file_name(&path) == *shard, "the index names the shard {shard:?}, which is outside its folder");
        ensure!(path.exists(), "the shard {shard:?} is missing; the model has {}", shards.len());
        let contents = file::read(&path).map_err(|cause| invalid!("shard {shard:?}: {cause}"))?;
        whole.is_pth = contents.is_pth;
        whole.qwen = contents.qwen;
        for (name, tensor) in contents.tensors {
            ensure!(!whole.tensors.contains_key(&name), "tensor {name:?} is in two shards");
            whole.tensors.insert(name, tensor);
        }
    }
    Ok(whole)
}

pub(super) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let parsed =
        file::read_text(path).and_then(|text| serde_json::from_str(&text).map_err(|error| invalid!("{error}")));
    parsed.map_err(|cause| invalid!("cannot read {:?}: {cause}", file_name(path)))
}

/// The names in a folder, in order. Hidden files are left out: macOS leaves a `._NAME` beside each that it copies.
pub(crate) fn list(folder: &Path) -> Result<Vec<String>> {
    let entries = folder.read_dir().map_err(|error| invalid!("{error}"))?;
    let mut names: Vec<_> = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    Ok(names)
}

pub(crate) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn borrow(names: &[String]) -> Vec<&str> {
    names.iter().map(String::as_str).collect()
}
