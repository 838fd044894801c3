//! Keys, for every link.

use std::fmt;
use std::sync::Arc;

use subtle::ConstantTimeEq;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::{Request, Status};

/// A key. It is compared in constant time, and cannot be printed.
#[derive(Clone)]
pub struct Secret(AsciiMetadataValue);

impl Secret {
    /// `None` unless the key has 1 to 1,024 printable ASCII characters and no space.
    pub fn new(key: &str) -> Option<Self> {
        let is_plain = (1..=1024).contains(&key.len()) && key.bytes().all(|byte| byte.is_ascii_graphic());
        let mut header: AsciiMetadataValue = format!("Bearer {key}").parse().ok().filter(|_| is_plain)?;
        header.set_sensitive(true);
        Some(Self(header))
    }

    /// For deriving a name from it.
    pub fn expose(&self) -> &[u8] {
        &self.0.as_bytes()["Bearer ".len()..]
    }

    fn matches(&self, header: &AsciiMetadataValue) -> bool {
        self.0.as_bytes().ct_eq(header.as_bytes()).into()
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.matches(&other.0)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// Puts a key on each call.
#[derive(Debug, Clone)]
pub struct Bearer(Option<Secret>);

impl Bearer {
    pub(crate) fn new(key: Option<&Secret>) -> Self {
        Self(key.cloned())
    }
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(Secret(header)) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}

/// Lets through only the calls that carry one of its keys, and marks each with its [`Owner`].
#[derive(Clone)]
pub struct Guard {
    /// Without any list, everyone is let through. An empty list lets nobody through.
    keys: Option<Arc<[Secret]>>,
    setting: &'static str,
}

/// The index of the key that a call carried.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner(pub usize);

impl Guard {
    /// `setting` is what a refusal tells the caller to pass.
    pub fn new(keys: Option<Vec<Secret>>, setting: &'static str) -> Self {
        Self { keys: keys.map(Into::into), setting }
    }
}

impl Interceptor for Guard {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let Some(keys) = &self.keys else { return Ok(request) };
        let header = request.metadata().get("authorization");
        // Every key is tried, so that the time does not tell which one matched.
        let owner = header.and_then(|header| {
            keys.iter().enumerate().fold(None, |found, (index, key)| key.matches(header).then_some(index).or(found))
        });
        let Some(owner) = owner else {
            let fault = if header.is_some() { "the key is wrong" } else { "the call has no key" };
            return Err(Status::unauthenticated(format!("{fault}; it needs the server's {}", self.setting)));
        };
        request.extensions_mut().insert(Owner(owner));
        Ok(request)
    }
}
