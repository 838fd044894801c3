//! Keys and TLS, for every link.

use std::fmt;
use std::sync::Arc;

use subtle::ConstantTimeEq;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig, crypto};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::transport::{Certificate, ClientTlsConfig, Identity};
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

/// Certificates and keys, as PEM.
#[derive(Clone, Default)]
pub struct Tls {
    /// Whom to trust.
    pub authority: Vec<u8>,
    /// This process's certificate chain and private key, which it shows as a server and as a client.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
    /// Whether a server lets in only clients that have a certificate from the authority.
    pub mutual: bool,
    /// The name that a server's certificate must have, if that is not the host that was dialled.
    pub name: Option<String>,
}

impl Tls {
    pub(crate) fn client(&self) -> ClientTlsConfig {
        let mut config = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(&self.authority));
        if let Some((certificate, key)) = &self.identity {
            config = config.identity(Identity::from_pem(certificate, key));
        }
        if let Some(name) = &self.name {
            config = config.domain_name(name);
        }
        config
    }

    /// tonic's own offers HTTP/2 alone, which turns away most HTTP clients.
    pub(crate) fn server(&self) -> Result<ServerConfig, Box<dyn std::error::Error>> {
        let (chain, key) = self.identity.as_ref().ok_or("a server with TLS needs --tls-cert and --tls-key")?;
        #[allow(deprecated, reason = "the other provider needs a C toolchain and minutes to build")]
        let provider = Arc::new(crypto::ring::default_provider());
        let mut verifier = WebPkiClientVerifier::no_client_auth();
        if self.mutual {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&self.authority).flatten());
            verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build()?;
        }
        let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<_, _>>()?;
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, PrivateKeyDer::from_pem_slice(key)?)?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(config)
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls").field("mutual", &self.mutual).field("name", &self.name).finish_non_exhaustive()
    }
}
