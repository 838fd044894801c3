//! TLS for servers and clients. Each usual mistake gets a message that names the option which mends it.

use std::fmt;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::rustls::crypto::{self, CryptoProvider};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{
    AlertDescription, CertificateError, ClientConfig, Error, ProtocolVersion, RootCertStore, ServerConfig,
};
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};
use tonic::Status;

use super::Warning;

/// The first byte of every TLS connection.
const HANDSHAKE_RECORD: u8 = 0x16;
/// How long either side waits for the other's last word on a handshake.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(1);

/// Certificates and keys, as PEM.
#[derive(Clone, Default)]
pub struct Tls {
    /// Whom to trust. If it is empty, a client trusts whom its system does.
    pub authority: Vec<u8>,
    /// This process's certificate chain and private key, which it shows as a server and as a client.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
    /// Whether a server lets in only clients that have a certificate from the authority.
    pub mutual: bool,
    /// The name that a server's certificate must have, if that is not the host that was dialled.
    pub name: Option<String>,
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls").field("mutual", &self.mutual).field("name", &self.name).finish_non_exhaustive()
    }
}

/// tonic's own acceptor offers HTTP/2 alone, which turns away most HTTP clients.
pub(super) fn acceptor(tls: &Tls) -> Result<TlsAcceptor, Status> {
    let (chain, key) = identity(tls)?.ok_or_else(|| unusable("a server needs --tls-cert and --tls-key"))?;
    let roots = authority(tls)?;
    let verifier = if tls.mutual {
        WebPkiClientVerifier::builder_with_provider(roots.into(), provider()).build().map_err(unusable)?
    } else {
        WebPkiClientVerifier::no_client_auth()
    };
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder = builder.map_err(unusable)?.with_client_cert_verifier(verifier);
    let mut config = builder.with_single_cert(chain, key).map_err(unusable_identity)?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

pub(super) enum Greeting {
    Secure(Box<server::TlsStream<TcpStream>>),
    /// The client does not speak TLS, and should be told that it must.
    Plain(TcpStream),
}

/// Gives nothing if the handshake fails.
pub(super) async fn accept(acceptor: &TlsAcceptor, socket: TcpStream) -> Option<Greeting> {
    static FAILED: Warning = Warning::new();
    let mut first = [HANDSHAKE_RECORD];
    socket.peek(&mut first).await.ok()?;
    if first != [HANDSHAKE_RECORD] {
        return Some(Greeting::Plain(socket));
    }
    let (error, mut socket) = match acceptor.accept(socket).into_fallible().await {
        Ok(stream) => return Some(Greeting::Secure(Box::new(stream))),
        Err(failure) => failure,
    };
    // A load balancer's check connects and leaves, which is no news.
    let error = tls_error(&error)?;
    let why = match error {
        Error::NoCertificatesPresented => "it has no certificate, which --tls-mutual asks for".to_owned(),
        Error::InvalidCertificate(fault) => format!("its certificate {}", explain_certificate(fault)),
        Error::AlertReceived(alert) => format!("it refused the certificate of --tls-cert ({alert:?})"),
        error => error.to_string(),
    };
    FAILED.log(format_args!("TLS with the caller at {} failed: {why}", socket.peer_addr().ok()?));
    // Closing a socket with unread bytes resets it, and the client would lose the alert that says why.
    socket.shutdown().await.ok()?;
    let _ = timeout(VERDICT_TIMEOUT, tokio::io::copy(&mut socket, &mut tokio::io::sink())).await;
    None
}

/// Makes TLS connections to one server.
#[derive(Clone)]
pub(super) struct Connector {
    connector: TlsConnector,
    name: ServerName<'static>,
}

impl Connector {
    pub(super) fn new(tls: &Tls, host: &str) -> Result<Self, Status> {
        let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let builder = builder.map_err(unusable)?.with_root_certificates(authority(tls)?);
        let mut config = match identity(tls)? {
            Some((chain, key)) => builder.with_client_auth_cert(chain, key).map_err(unusable_identity)?,
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![b"h2".into()];
        let name = tls.name.as_deref().unwrap_or(host);
        let name = ServerName::try_from(name.to_owned())
            .map_err(|_| unusable(format!("{name:?} is neither a host's name nor an IP address (--tls-name)")))?;
        Ok(Self { connector: Arc::new(config).into(), name })
    }

    pub(super) async fn connect(&self, socket: TcpStream) -> io::Result<client::TlsStream<TcpStream>> {
        let mut stream = self.connector.connect(self.name.clone(), socket).await.map_err(explain_to_client)?;
        await_verdict(&mut stream).await.map_err(explain_to_client)?;
        if stream.get_ref().1.alpn_protocol().is_none() {
            return Err(io::Error::other("the TLS server does not offer HTTP/2, which gRPC needs"));
        }
        Ok(stream)
    }
}

/// In TLS 1.3, a client's handshake ends before the server has judged its certificate. The server's next record is an
/// alert, or else a session ticket or data. HTTP/2 would report that alert only as a broken connection.
async fn await_verdict(stream: &mut client::TlsStream<TcpStream>) -> io::Result<()> {
    if stream.get_ref().1.protocol_version() != Some(ProtocolVersion::TLSv1_3) {
        return Ok(());
    }
    if let Some(read) = stream.fill_buf().now_or_never() {
        return read.map(drop);
    }
    if stream.get_ref().1.tls13_tickets_received() == 0 {
        let _ = timeout(VERDICT_TIMEOUT, stream.get_ref().0.peek(&mut [0])).await;
    }
    match stream.fill_buf().now_or_never() {
        Some(Err(error)) => Err(error),
        _ => Ok(()),
    }
}

fn explain_to_client(error: io::Error) -> io::Error {
    const NO_TLS: &str =
        "the server does not seem to speak TLS; leave out --tls-ca and https://, or give it --tls-cert";
    let why = match tls_error(&error) {
        Some(Error::InvalidCertificate(fault)) => format!("the server's certificate {}", explain_certificate(fault)),
        Some(Error::AlertReceived(AlertDescription::CertificateRequired)) => {
            "the server asks for a client's certificate; pass --tls-cert and --tls-key".to_owned()
        }
        Some(Error::AlertReceived(AlertDescription::UnknownCA | AlertDescription::DecryptError)) => {
            "the certificate of --tls-cert is not from an authority in the server's --tls-ca".to_owned()
        }
        Some(Error::AlertReceived(alert)) if format!("{alert:?}").contains("Certificate") => {
            format!("the server refused the certificate of --tls-cert ({alert:?}); its log says why")
        }
        Some(Error::InvalidMessage(_)) => NO_TLS.to_owned(),
        Some(error) => error.to_string(),
        None => format!("{NO_TLS} ({error})"),
    };
    io::Error::other(format!("TLS failed: {why}"))
}

/// Completes a sentence about the other side's certificate.
fn explain_certificate(fault: &CertificateError) -> String {
    use CertificateError::*;
    match fault {
        UnknownIssuer | BadSignature => {
            "is not from a trusted authority; pass the one that signed it to --tls-ca".into()
        }
        NotValidForName | NotValidForNameContext { .. } => {
            format!("is for another name ({fault}); dial that name, or pass it to --tls-name")
        }
        Expired | ExpiredContext { .. } => "has expired; renew its --tls-cert".into(),
        NotValidYet | NotValidYetContext { .. } => "is not valid yet; check both clocks, and its --tls-cert".into(),
        InvalidPurpose | InvalidPurposeContext { .. } => {
            "is for another use; its --tls-cert needs the extended key usages serverAuth and clientAuth".into()
        }
        Other(other) if other.to_string().contains("CaUsedAsEndEntity") => {
            "is an authority's own; its --tls-cert must be one that is signed with CA:FALSE".into()
        }
        _ => format!("cannot be used ({fault}); check its --tls-cert"),
    }
}

fn tls_error(error: &io::Error) -> Option<&Error> {
    error.get_ref()?.downcast_ref()
}

fn authority(tls: &Tls) -> Result<RootCertStore, Status> {
    let mut roots = RootCertStore::empty();
    if tls.authority.is_empty() {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        if roots.is_empty() {
            return Err(unusable("this system trusts no certificates; pass --tls-ca"));
        }
    } else {
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&tls.authority).flatten());
        if roots.is_empty() {
            return Err(unusable("the file of --tls-ca holds no certificate"));
        }
    }
    Ok(roots)
}

type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

fn identity(tls: &Tls) -> Result<Option<Identity>, Status> {
    let Some((chain, key)) = &tls.identity else { return Ok(None) };
    let chain: Vec<_> = CertificateDer::pem_slice_iter(chain)
        .collect::<Result<_, _>>()
        .map_err(|_| unusable("the file of --tls-cert is damaged or cut off"))?;
    if chain.is_empty() {
        return Err(unusable("the file of --tls-cert holds no certificate"));
    }
    let text = String::from_utf8_lossy(key);
    if text.contains("BEGIN ENCRYPTED") || text.contains("4,ENCRYPTED") {
        return Err(unusable("the key of --tls-key is encrypted; `openssl pkey` writes it without its passphrase"));
    }
    // The parser's own words could quote a line of the key.
    let key =
        PrivateKeyDer::from_pem_slice(key).map_err(|_| unusable("the file of --tls-key holds no whole private key"))?;
    Ok(Some((chain, key)))
}

fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "the other provider needs a C toolchain and minutes to build")]
    Arc::new(crypto::ring::default_provider())
}

fn unusable_identity(error: Error) -> Status {
    match error {
        Error::InconsistentKeys(_) => {
            unusable("the key of --tls-key does not belong to the first certificate of --tls-cert")
        }
        Error::InvalidCertificate(fault) => {
            unusable(format!("the certificate of --tls-cert must be X.509 version 3, with a subjectAltName ({fault})"))
        }
        error => unusable(format!("the key of --tls-key must be RSA, P-256, P-384 or Ed25519 ({error})")),
    }
}

fn unusable(why: impl fmt::Display) -> Status {
    Status::invalid_argument(format!("cannot set up TLS: {why}"))
}
