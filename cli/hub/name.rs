//! What a name on the hub looks like, and which of a repository's files it means.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::percent_decode_str;
use skein_model::listing;

use super::settings::HUB;

/// Where short names are looked up.
const PUBLISHED: &str = "BlinkDL/rwkv7-g1";
pub(super) const MAIN: &str = "main";

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Wanted {
    /// A model or a LoRA, with the files that belong to it.
    Weights,
    Tokenizer,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Name {
    pub(super) repository: String,
    pub(super) revision: String,
    pub(super) wanted: Wanted,
    target: Target,
}

#[derive(Debug, Clone, PartialEq)]
enum Target {
    /// A file or a folder. The repository's root is empty.
    Path(String),
    /// The newest published model of a size, such as `1.5b`.
    Size(String),
}

/// The file or folder to open, and every file that it needs.
pub(super) struct Choice {
    pub(super) path: String,
    pub(super) files: Vec<String>,
}

impl Name {
    /// Reads `size[@revision]`, `[hf://]owner/repo[@revision][/path]`, or the address of a page on the hub. What exists
    /// on this machine, or looks like a mistyped path on it, is no name.
    pub(super) fn parse(spec: &str, wanted: Wanted) -> Result<Option<Self>> {
        let page = spec.strip_prefix(HUB).and_then(|rest| rest.strip_prefix('/')?.split(['?', '#']).next());
        let page = page.map(|page| percent_decode_str(page).decode_utf8_lossy());
        if let Some(name) = spec.strip_prefix("hf://").or(page.as_deref()) {
            let name = Self::in_repository(name, wanted);
            return name.map(Some).with_context(|| format!("{spec:?} does not name OWNER/REPOSITORY[/FILE]"));
        }
        let (first, rest) = spec.split_once('/').unwrap_or((spec, ""));
        let (size, revision) = spec.split_once('@').unwrap_or((spec, MAIN));
        Ok(if Path::new(first).exists() || listing::is_weights(rest) && !rest.contains('/') {
            None
        } else if wanted == Wanted::Weights && is_size(&size.to_lowercase()) {
            let published = Self::in_repository(&format!("{PUBLISHED}@{revision}"), wanted);
            published.map(|name| Self { target: Target::Size(size.to_lowercase()), ..name })
        } else {
            Self::in_repository(spec, wanted)
        })
    }

    fn in_repository(name: &str, wanted: Wanted) -> Option<Self> {
        let parts: Vec<_> = name.trim_end_matches('/').split('/').collect();
        let (owner, (repository, revision), path) = match parts[..] {
            [owner, repository, "blob" | "resolve" | "tree", revision, ref path @ ..] => {
                (owner, (repository, revision), path)
            }
            [owner, repository, ref path @ ..] => {
                (owner, repository.split_once('@').unwrap_or((repository, MAIN)), path)
            }
            _ => return None,
        };
        let is_word = |word: &&str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric())
                && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        };
        [owner, repository, revision].iter().all(is_word).then(|| Self {
            repository: format!("{owner}/{repository}"),
            revision: revision.into(),
            wanted,
            target: Target::Path(path.join("/")),
        })
    }

    pub(super) fn is_size(&self) -> bool {
        matches!(self.target, Target::Size(_))
    }

    /// With a size replaced by the newest file of that size among these.
    pub(super) fn narrowed(&self, paths: &[String]) -> Result<Self> {
        Ok(Self { target: Target::Path(self.path(paths)?.into()), ..self.clone() })
    }

    fn path<'a>(&'a self, paths: &'a [String]) -> Result<&'a str> {
        match &self.target {
            Target::Path(path) => Ok(path),
            Target::Size(size) => newest(paths, size),
        }
    }

    /// Picks among the paths of a repository's files.
    pub(super) fn choose(&self, paths: &[String]) -> Result<Choice> {
        let path = self.path(paths)?;
        let (folder, file) = match paths.iter().any(|known| known == path) {
            true => path.rsplit_once('/').map_or(("", Some(path)), |(folder, file)| (folder, Some(file))),
            false => (path, None),
        };
        let prefix = if folder.is_empty() { String::new() } else { format!("{folder}/") };
        let inside: Vec<_> = paths.iter().filter_map(|path| path.strip_prefix(&prefix)).collect();
        ensure!(!inside.is_empty(), "the repository has no {path:?}; it has {}", listing::few(paths));

        let names: Vec<_> = inside.iter().copied().filter(|name| !name.contains('/')).collect();
        let needed = match (self.wanted, file) {
            (Wanted::Weights, Some(file)) => listing::needed_with(file, &names),
            (Wanted::Weights, None) => listing::needed_with(listing::entry(&names)?, &names),
            (Wanted::Tokenizer, Some(file)) => vec![file],
            (Wanted::Tokenizer, None) => names.into_iter().filter(|name| listing::is_tokenizer(name)).collect(),
        };
        ensure!(!needed.is_empty(), "it has neither a tokenizer.json nor a vocabulary file");
        Ok(Choice { path: path.into(), files: needed.iter().map(|name| format!("{prefix}{name}")).collect() })
    }
}

fn is_size(text: &str) -> bool {
    text.strip_suffix('b').is_some_and(|number| number.starts_with(char::is_numeric) && number.parse::<f32>().is_ok())
}

/// Files are named like `rwkv7-g1d-0.1b-20260129-ctx8192.pth`. Those that begin `rwkv7a` or `rwkv7b` are other designs.
fn newest<'a>(paths: &'a [String], wanted: &str) -> Result<&'a str> {
    let describe = |path: &'a String| match path.strip_suffix(".pth")?.split('-').collect::<Vec<_>>()[..] {
        ["rwkv7", _, size, date, ..] if is_size(size) => Some((size, date.parse::<u32>().ok()?, path.as_str())),
        _ => None,
    };
    let mut models: Vec<_> = paths.iter().filter_map(describe).collect();
    models.sort();
    if let Some((.., path)) = models.iter().rfind(|(size, ..)| *size == wanted) {
        return Ok(path);
    }
    let mut sizes: Vec<_> = models.iter().map(|(size, ..)| *size).collect();
    sizes.dedup();
    sizes.sort_by_key(|size| size.len());
    bail!("{PUBLISHED} has no model of that size; its sizes are {}", sizes.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(spec: &str) -> Option<Name> {
        Name::parse(spec, Wanted::Weights).unwrap()
    }

    #[test]
    fn paths_on_this_machine_are_no_names() {
        let local = ["tiny", "random:1.5b", "/a/b", "./a/b", "../a/b", "~/a/b", "tests/typo", "a/b.PTH", "a b/c", "a/"];
        for spec in local {
            assert_eq!(parse(spec), None, "{spec}");
        }
    }

    #[test]
    fn reads_each_spelling() {
        let spellings =
            ["a/b@v2/c/d.pth", "hf://a/b@v2/c/d.pth", "https://huggingface.co/a/b/resolve/v2/c/d.pth?download=true"];
        for spec in spellings {
            let Name { repository, revision, target, .. } = parse(spec).unwrap();
            assert_eq!((&*repository, &*revision, target), ("a/b", "v2", Target::Path("c/d.pth".into())));
        }
        assert_eq!(parse("hf://tests/b").unwrap().revision, MAIN);
        assert_eq!(parse("1.5B").unwrap().target, Target::Size("1.5b".into()));
        assert_eq!(
            parse("1.5b@V2").map(|name| (name.revision, name.target)),
            Some(("V2".into(), Target::Size("1.5b".into())))
        );
        for spec in ["https://huggingface.co/a/b/blob/main/98%25%20x.pth", "hf://a/b/98% x.pth"] {
            assert_eq!(parse(spec).unwrap().target, Target::Path("98% x.pth".into()));
        }
        assert!(Name::parse("hf://a/b@..", Wanted::Weights).is_err());
    }
}
