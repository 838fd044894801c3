//! The `HF_*` variables, read as the hub's own client reads them.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::Url;
use reqwest::header::HeaderValue;

pub(super) const HUB: &str = "https://huggingface.co";

pub(super) struct Settings {
    pub(super) endpoint: Url,
    pub(super) cache: PathBuf,
    pub(super) authorization: Option<HeaderValue>,
    pub(super) offline: bool,
    pub(super) progress_bars: bool,
    /// For a page of a listing.
    pub(super) listing_timeout: Duration,
    /// For the next bytes of any answer.
    pub(super) download_timeout: Duration,
}

impl Settings {
    pub(super) fn from_environment() -> Result<Self> {
        let caches = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        let endpoint = variable("HF_ENDPOINT").unwrap_or(HUB.into());
        let endpoint = endpoint.parse().ok().filter(|url: &Url| ["http", "https"].contains(&url.scheme()));

        let token_file = path("HF_TOKEN_PATH").or_else(|| Some(home.as_ref()?.join("token")));
        let token = variable("HF_TOKEN").or_else(|| std::fs::read_to_string(token_file?).ok());
        let token = token.filter(|token| !token.trim().is_empty() && !switch("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
        Ok(Self {
            endpoint: endpoint.context("HF_ENDPOINT is not an http or https address")?,
            cache: cache.or_else(|| Some(home?.join("hub"))).context("there is no home folder; set HF_HOME")?,
            authorization: token.as_deref().map(bearer).transpose()?,
            offline: switch("HF_HUB_OFFLINE"),
            progress_bars: !switch("HF_HUB_DISABLE_PROGRESS_BARS"),
            listing_timeout: timeout("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
        })
    }
}

fn bearer(token: &str) -> Result<HeaderValue> {
    let mut header = HeaderValue::try_from(format!("Bearer {}", token.trim()))
        .context("HF_TOKEN, or the token file, holds more than a token")?;
    header.set_sensitive(true);
    Ok(header)
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    path.strip_prefix("~").ok().and_then(|rest| Some(env::home_dir()?.join(rest))).or(Some(path))
}

fn switch(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

fn timeout(name: &str) -> Duration {
    Duration::from_secs(variable(name).and_then(|seconds| seconds.parse().ok()).unwrap_or(10).clamp(1, 3600))
}
