//! Keys, for every link.

use std::fmt;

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

    /// Whether the call carries this key.
    pub fn is_on(&self, request: &Request<()>) -> bool {
        request.metadata().get("authorization").is_some_and(|header| self.matches(header))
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

/// Lets through only the calls that carry the cluster token.
#[derive(Clone)]
pub enum Guard {
    Open,
    /// Without a token, it lets nobody through.
    Token(Option<Secret>),
}

impl Interceptor for Guard {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        match self {
            Self::Open => Ok(request),
            Self::Token(Some(token)) if token.is_on(&request) => Ok(request),
            Self::Token(_) => Err(unauthenticated(&request, "--cluster-token")),
        }
    }
}

/// For a call that lacks the key of that setting.
pub fn unauthenticated(request: &Request<()>, setting: &str) -> Status {
    let has_key = request.metadata().contains_key("authorization");
    let fault = if has_key { "the key is wrong" } else { "the call has no key" };
    Status::unauthenticated(format!("{fault}; it needs the server's {setting}"))
}
