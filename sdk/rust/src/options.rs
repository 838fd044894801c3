use std::time::Duration;

use skein_proto::security::Secret;
use skein_proto::transport::Link;
use tonic::Status;

use crate::Error;

/// How to connect, and how patient to be.
#[derive(Debug, Clone)]
pub struct Options {
    pub(crate) link: Link,
    pub(crate) timeout: Option<Duration>,
    pub(crate) retries: u32,
}

impl Default for Options {
    fn default() -> Self {
        Self { link: Link::default(), timeout: None, retries: 2 }
    }
}

impl Options {
    /// The deadline of each call, with its retries and its whole stream. Default: none.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// How often a call is repeated while the server is away or full. Default: 2. Each time, all of the client's
    /// coordinators are tried. A stream goes on where it was, so no text ever comes twice.
    pub fn retries(self, retries: u32) -> Self {
        Self { retries, ..self }
    }

    /// An API key, or the admin key.
    pub fn key(mut self, key: &str) -> Result<Self, Error> {
        let malformed = || Status::invalid_argument("a key has 1 to 1,024 printable ASCII characters, and no space");
        self.link.key = Some(Secret::new(key).ok_or_else(malformed)?);
        Ok(self)
    }

    /// Uses TLS, and trusts these PEM certificates.
    pub fn tls_authority(mut self, pem: &[u8]) -> Self {
        self.link.tls.get_or_insert_default().authority = pem.to_vec();
        self
    }

    /// A PEM certificate chain and its private key, for a server that asks for one.
    pub fn tls_identity(mut self, certificate: &[u8], key: &[u8]) -> Self {
        self.link.tls.get_or_insert_default().identity = Some((certificate.to_vec(), key.to_vec()));
        self
    }

    /// The name that the server's certificate must have, if that is not the host that is dialled.
    pub fn tls_name(mut self, name: &str) -> Self {
        self.link.tls.get_or_insert_default().name = Some(name.to_owned());
        self
    }
}

#[doc(hidden)]
impl From<Link> for Options {
    fn from(link: Link) -> Self {
        Self { link, ..Self::default() }
    }
}
