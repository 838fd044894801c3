//! Models by name: finds files on the Hugging Face hub, and keeps them in the cache that its other clients use.

mod cache;
mod client;
mod download;
mod name;
mod settings;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use skein_model::listing;
use tokio::runtime::Handle;

use crate::output;
use cache::Cache;
use client::Client;
pub(crate) use name::Wanted;
use name::{Choice, MAIN, Name};
use settings::Settings;

/// A file or folder on this machine.
pub(crate) struct Fetched {
    pub(crate) path: String,
    /// What to call it, since the cache names folders by their commit.
    pub(crate) name: String,
    /// A name on the hub that means these very files for ever.
    pub(crate) pinned: String,
    commit: String,
}

/// Brings what `spec` names into the cache, or gives nothing if it is no name on the hub. This blocks.
pub(crate) fn fetch(spec: &str, wanted: Wanted) -> Result<Option<Fetched>> {
    let Some(name) = Name::parse(spec, wanted)? else { return Ok(None) };
    let fetched = tokio::task::block_in_place(|| Handle::current().block_on(newest_or_cached(&name)));
    let fetched = fetched.with_context(|| format!("cannot get {spec:?} from Hugging Face"))?;
    if name.is_size() && !spec.contains('@') {
        output::note(format_args!("{spec} is {} today. To keep to it, pass {spec}@{}", fetched.name, fetched.commit));
    }
    Ok(Some(fetched))
}

/// Weights that are in the cache, whole.
pub(crate) struct Cached {
    /// What to pass to `--model` or `--lora`.
    pub(crate) source: String,
    pub(crate) path: String,
    pub(crate) bytes: u64,
}

/// Every set of weights in the cache, whichever program downloaded it.
pub(crate) fn list_cached() -> Result<Vec<Cached>> {
    let root = Settings::from_environment()?.cache;
    let mut found = Vec::new();
    for repository in cache::repositories(&root) {
        let cache = Cache::new(&root, &repository);
        // Snapshots share the files that did not change. The best one comes first, and needs no revision.
        let mut blobs_by_path = BTreeMap::<String, Vec<Vec<PathBuf>>>::new();
        for commit in cache.snapshots(MAIN) {
            for (path, files) in models_in(&cache.files(&commit)) {
                let snapshot = cache.snapshot(&commit);
                let blobs: Vec<_> = files.iter().filter_map(|file| snapshot.join(file).canonicalize().ok()).collect();
                let known = blobs_by_path.entry(path.clone()).or_default();
                if known.contains(&blobs) {
                    continue;
                }
                let revision = if known.is_empty() { String::new() } else { format!("@{commit}") };
                found.push(Cached {
                    source: format!("{repository}{revision}/{path}").trim_end_matches('/').to_owned(),
                    path: snapshot.join(&path).to_string_lossy().into_owned(),
                    bytes: blobs.iter().filter_map(|blob| blob.metadata().ok()).map(|metadata| metadata.len()).sum(),
                });
                known.push(blobs);
            }
        }
    }
    found.sort_by(|a, b| a.source.cmp(&b.source));
    Ok(found)
}

/// The file or folder to open for each whole model among a snapshot's files, with the files of its weights.
fn models_in(paths: &[String]) -> Vec<(String, Vec<PathBuf>)> {
    let mut names_by_folder = BTreeMap::<&str, Vec<&str>>::new();
    for path in paths {
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        names_by_folder.entry(folder).or_default().push(name);
    }
    let mut models = Vec::new();
    for (folder, mut names) in names_by_folder {
        names.sort_unstable();
        for entry in listing::models(&names) {
            let needed = listing::needed_with(entry, &names);
            if !listing::is_whole(&needed) {
                continue;
            }
            let is_folders_own = listing::is_standard(entry) && listing::entry(&names) == Ok(entry);
            let path = if is_folders_own { folder.to_owned() } else { format!("{folder}/{entry}") };
            let weights = needed.into_iter().filter(|name| listing::is_weights(name));
            let weights = weights.map(|name| Path::new(folder).join(name)).collect();
            models.push((path.trim_start_matches('/').to_owned(), weights));
        }
    }
    models
}

async fn newest_or_cached(name: &Name) -> Result<Fetched> {
    let settings = Settings::from_environment()?;
    let cache = Cache::new(&settings.cache, &name.repository);
    let cached = cached(name, &cache);
    if settings.offline {
        return cached.with_context(|| format!("HF_HUB_OFFLINE is set, and it is not in {:?}", settings.cache));
    }
    // With a copy at hand, an unreachable hub is not worth waiting for.
    match (newest(name, settings, &cache, cached.is_none()).await, cached) {
        (Err(error), Some(cached)) => {
            output::note(format_args!("Using the cached {:?}, since it cannot be updated: {error:#}", cached.name));
            Ok(cached)
        }
        (outcome, _) => outcome,
    }
}

/// A copy that is whole. A size means the newest file in any snapshot.
fn cached(name: &Name, cache: &Cache) -> Option<Fetched> {
    let snapshots: Vec<_> =
        cache.snapshots(&name.revision).into_iter().map(|commit| (cache.files(&commit), commit)).collect();
    let name = name.narrowed(&snapshots.iter().flat_map(|(files, _)| files).cloned().collect::<Vec<_>>()).ok()?;
    snapshots.iter().find_map(|(files, commit)| {
        let choice = name.choose(files).ok().filter(|choice| listing::is_whole(&choice.files))?;
        Some(located(&name, cache, commit, &choice))
    })
}

async fn newest(name: &Name, settings: Settings, cache: &Cache, insist: bool) -> Result<Fetched> {
    let client = Client::new(settings, name.repository.clone(), insist)?;
    let revision = client.revision(&name.revision).await?;
    if let Some(kind) = revision.model_type().filter(|_| name.wanted == Wanted::Weights) {
        listing::check_architecture(kind)?;
    }
    let commit = &revision.sha;
    let mut files = client.files(commit).await?;
    let choice = name.choose(&files.iter().map(|file| file.path.clone()).collect::<Vec<_>>())?;
    files.retain(|file| choice.files.contains(&file.path) && !cache.snapshot(commit).join(&file.path).exists());
    // The weights come last, so that a snapshot which has them has their tokenizer too.
    files.sort_by_key(|file| file.size);
    for file in &files {
        download::into_cache(&client, cache, commit, file).await.with_context(|| format!("{:?}", file.path))?;
    }
    cache.point(&name.revision, commit)?;
    Ok(located(name, cache, commit, &choice))
}

fn located(name: &Name, cache: &Cache, commit: &str, choice: &Choice) -> Fetched {
    let path = cache.snapshot(commit).join(&choice.path).to_string_lossy().into_owned();
    let label = if choice.path.is_empty() { &name.repository } else { &choice.path };
    let pinned = format!("hf://{}@{commit}/{}", name.repository, choice.path).trim_end_matches('/').to_owned();
    Fetched { path, name: label.rsplit('/').next().unwrap_or(label).to_owned(), pinned, commit: commit.to_owned() }
}
