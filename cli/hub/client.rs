//! The hub's HTTP API, for one repository.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use reqwest::header::{AUTHORIZATION, HeaderMap, LINK, RANGE, RETRY_AFTER};
use reqwest::{RequestBuilder, Response, StatusCode, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::cache::{is_hash, is_plain_path};
use super::settings::Settings;
use crate::output;

const TRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The hub counts requests over five minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const MAX_PAGES: usize = 100;
const MAX_PAGE_BYTES: usize = 8 << 20;

pub(super) struct Client {
    http: reqwest::Client,
    pub(super) settings: Settings,
    repository: String,
    listing_tries: u32,
}

#[derive(Deserialize)]
pub(super) struct Revision {
    pub(super) sha: String,
    #[serde(default)]
    config: Value,
}

#[derive(Deserialize)]
pub(super) struct File {
    r#type: String,
    pub(super) path: String,
    #[serde(default)]
    pub(super) size: u64,
    /// Git's hash. For a large file, that is only the hash of its pointer.
    oid: String,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
}

impl Revision {
    pub(super) fn model_type(&self) -> Option<&str> {
        self.config["model_type"].as_str()
    }
}

impl File {
    /// SHA-256 for a large file, and Git's SHA-1 for a small one.
    pub(super) fn hash(&self) -> Result<&str> {
        let hash = self.lfs.as_ref().map_or(&self.oid, |lfs| &lfs.oid);
        ensure!(is_hash(hash), "the hub hides its hash; if the model is gated, accept its terms and set HF_TOKEN");
        Ok(hash)
    }
}

impl Client {
    /// Unless told to insist, it asks only once for each page of a listing.
    pub(super) fn new(settings: Settings, repository: String, insist: bool) -> Result<Self> {
        let http = reqwest::Client::builder()
            .user_agent(concat!("skein/", env!("CARGO_PKG_VERSION")))
            .read_timeout(settings.download_timeout)
            .build()?;
        Ok(Self { http, settings, repository, listing_tries: if insist { TRIES } else { 1 } })
    }

    /// The commit that a branch or tag is at.
    pub(super) async fn revision(&self, revision: &str) -> Result<Revision> {
        let url = self.url(&["api/models", &self.repository, "revision", revision]);
        let (revision, _): (Revision, _) = self.json(&url).await?;
        ensure!(is_hash(&revision.sha), "the hub names the commit {:?}, which is no hash", revision.sha);
        Ok(revision)
    }

    pub(super) async fn files(&self, commit: &str) -> Result<Vec<File>> {
        let mut url = self.url(&["api/models", &self.repository, "tree", commit]);
        url.set_query(Some("recursive=true"));
        let mut files = Vec::new();
        for _ in 0..MAX_PAGES {
            let (page, headers): (Vec<File>, _) = self.json(&url).await?;
            files.extend(page.into_iter().filter(|file| file.r#type == "file" && is_plain_path(&file.path)));
            // Only the query is taken, since a mirror's links lead to the hub itself.
            let Some(query) = next_page(&headers) else { return Ok(files) };
            url.set_query(Some(query));
        }
        bail!("the repository's listing has more than {MAX_PAGES} pages")
    }

    /// Asks for a file from a byte on. The answer may still start at the first.
    pub(super) async fn content(&self, commit: &str, path: &str, from: u64) -> Result<Response, Failure> {
        let request = self.http.get(self.url(&[&self.repository, "resolve", commit, path]));
        self.send(if from > 0 { request.header(RANGE, format!("bytes={from}-")) } else { request }).await
    }

    async fn json<T: DeserializeOwned>(&self, url: &Url) -> Result<(T, HeaderMap)> {
        let mut patience = Patience { tries: self.listing_tries, failures: 0 };
        let (body, headers) = loop {
            match self.page(url).await {
                Ok(page) => break page,
                Err(failure) => patience.wait(failure).await?,
            }
        };
        let endpoint = self.settings.endpoint.origin().ascii_serialization();
        let parsed = serde_json::from_slice(&body).with_context(|| format!("{endpoint} does not answer as a hub does"));
        Ok((parsed?, headers))
    }

    async fn page(&self, url: &Url) -> Result<(Vec<u8>, HeaderMap), Failure> {
        let mut response = self.send(self.http.get(url.clone()).timeout(self.settings.listing_timeout)).await?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            body.extend(chunk);
            if body.len() > MAX_PAGE_BYTES {
                return Err(Failure::Permanent(anyhow!("the hub's answer is larger than {MAX_PAGE_BYTES} bytes")));
            }
        }
        Ok((body, response.headers().clone()))
    }

    /// Redirects are followed, and the token is not sent on to another host.
    async fn send(&self, mut request: RequestBuilder) -> Result<Response, Failure> {
        if let Some(token) = &self.settings.authorization {
            request = request.header(AUTHORIZATION, token);
        }
        let response = request.send().await?;
        let (status, repository) = (response.status(), &self.repository);
        let permanent = |cause: &str| Err(Failure::Permanent(anyhow!("{status}: {cause}")));
        match status {
            _ if status.is_success() => Ok(response),
            StatusCode::UNAUTHORIZED => {
                permanent(&format!("{repository} does not exist, or needs a valid HF_TOKEN; nor is it a path here"))
            }
            StatusCode::FORBIDDEN => permanent("if the model is gated, accept its terms on the hub and set HF_TOKEN"),
            StatusCode::NOT_FOUND => {
                permanent("the hub has no such repository, revision or file; nor is it a path here")
            }
            StatusCode::TOO_MANY_REQUESTS => {
                let error = anyhow!("{status}: try again later, or set HF_TOKEN for a higher limit");
                Err(Failure::Temporary(error, asked_pause(response.headers())))
            }
            _ if status.is_server_error() => Err(Failure::Temporary(anyhow!("{status}: try again later"), None)),
            _ => permanent("the hub refused the request"),
        }
    }

    fn url(&self, parts: &[&str]) -> Url {
        let mut url = self.settings.endpoint.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(parts.iter().flat_map(|part| part.split('/')));
        }
        url
    }
}

/// The query of the `rel="next"` link.
fn next_page(headers: &HeaderMap) -> Option<&str> {
    let link = headers.get(LINK)?.to_str().ok()?.split(',').find(|link| link.contains(r#"rel="next""#))?;
    Some(link.split_once('?')?.1.split_once('>')?.0)
}

/// From `Retry-After: 55`, or from the hub's own `RateLimit: "api";r=0;t=55`.
fn asked_pause(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok();
    let reset = || text("ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix("t="));
    text(RETRY_AFTER.as_str()).or_else(reset)?.parse().ok().map(Duration::from_secs)
}

pub(super) enum Failure {
    /// Worth another try, after the pause that the hub asked for, if any.
    Temporary(anyhow::Error, Option<Duration>),
    Permanent(anyhow::Error),
}

impl From<reqwest::Error> for Failure {
    /// The address is left out but for its host: after a redirect it holds a signature.
    fn from(error: reqwest::Error) -> Self {
        let host = error.url().and_then(Url::host_str).unwrap_or("the hub").to_owned();
        let error = anyhow::Error::new(error.without_url());
        Self::Temporary(anyhow!("the connection to {host} failed: {}", error.root_cause()), None)
    }
}

/// Counts failures in a row.
pub(super) struct Patience {
    tries: u32,
    failures: u32,
}

impl Patience {
    pub(super) const FULL: Self = Self { tries: TRIES, failures: 0 };

    /// Waits until it is time for the next try, or gives up with the failure.
    pub(super) async fn wait(&mut self, failure: Failure) -> Result<()> {
        self.failures += 1;
        match failure {
            Failure::Temporary(error, asked) if self.failures < self.tries && asked <= Some(LONGEST_PAUSE) => {
                let pause = asked.unwrap_or(FIRST_PAUSE * (1 << (self.failures - 1)));
                if pause.as_secs() > 2 {
                    output::note(format_args!("Waiting {} s, as the hub asks ({error:#})", pause.as_secs()));
                }
                tokio::time::sleep(pause).await;
                Ok(())
            }
            Failure::Temporary(error, _) | Failure::Permanent(error) => Err(error),
        }
    }
}
