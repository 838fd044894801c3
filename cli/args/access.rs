//! Keys and TLS, for servers and clients alike.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use skein_coordinator::{ClientKey, Keys};
use skein_proto::security::Secret;
use skein_proto::transport::{Link, Tls};
use skein_sdk::Client;

#[derive(Args, Clone)]
#[command(next_help_heading = "Security (a key may be @FILE, with one key on each line)")]
pub(crate) struct AccessArgs {
    /// A client's key. A server takes several, and gives each owner a fair share. In a file, an owner's name may follow a key
    #[arg(long, value_name = "KEY", hide_default_value = true, hide_short_help = true)]
    api_key: Vec<String>,

    /// The key for operations, such as `drain`
    #[arg(long, value_name = "KEY", hide_default_value = true, hide_short_help = true)]
    admin_key: Option<String>,

    /// The key of every call among coordinators and workers
    #[arg(long, value_name = "KEY", hide_default_value = true, hide_short_help = true)]
    cluster_token: Option<String>,

    /// Use TLS, and trust the certificates in this PEM file [default: the system's, for an https:// address]
    #[arg(long, value_name = "FILE", hide_short_help = true)]
    tls_ca: Option<String>,

    /// This process's certificate chain, which it shows as a server and as a client
    #[arg(long, value_name = "FILE", hide_short_help = true)]
    tls_cert: Option<String>,

    /// Its private key
    #[arg(long, value_name = "FILE", hide_short_help = true)]
    tls_key: Option<String>,

    /// The name that servers' certificates must have [default: the host that is dialled]
    #[arg(long, value_name = "NAME", hide_short_help = true)]
    tls_name: Option<String>,

    /// As a server, let in only clients that have a certificate from --tls-ca
    #[arg(long, hide_short_help = true)]
    tls_mutual: bool,

    /// As a server, listen beyond loopback although anyone could call
    #[arg(long, hide_short_help = true)]
    insecure: bool,
}

impl AccessArgs {
    /// Those of a coordinator. Each call reads their files again.
    pub(crate) fn keys(&self) -> Result<Keys> {
        let keys = Keys { clients: self.api_keys()?, admin: self.admin_key()? };
        for (index, key) in keys.clients.iter().enumerate() {
            let is_known = |other: &ClientKey| other.secret == key.secret && other.owner != key.owner;
            ensure!(!keys.clients[..index].iter().any(is_known), "an --api-key is given twice, with different owners");
        }
        Ok(keys)
    }

    pub(crate) fn has_key_files(&self) -> bool {
        self.api_key.iter().chain(&self.admin_key).any(|key| key.starts_with('@'))
    }

    fn api_keys(&self) -> Result<Vec<ClientKey>> {
        Ok(self.api_key.iter().map(|key| read_keys(key, "--api-key")).collect::<Result<Vec<_>>>()?.concat())
    }

    fn admin_key(&self) -> Result<Option<Secret>> {
        one_key(self.admin_key.as_deref(), "--admin-key")
    }

    pub(crate) fn cluster_link(&self) -> Result<Link> {
        Ok(Link { tls: self.tls(None)?, key: one_key(self.cluster_token.as_deref(), "--cluster-token")? })
    }

    /// A client of the API, which the admin key opens too.
    pub(crate) async fn client(&self, address: &str) -> Result<Client> {
        let key = self.api_keys()?.into_iter().next().map(|key| key.secret).or(self.admin_key()?);
        Ok(Client::connect_with(address, Link { tls: self.tls(Some(address))?, key }.into()).await?)
    }

    pub(crate) async fn admin(&self, address: &str) -> Result<Client> {
        Ok(Client::connect_with(address, Link { tls: self.tls(Some(address))?, key: self.admin_key()? }.into()).await?)
    }

    /// Refuses to be open to a network by accident. `setting` is the key that would guard this server.
    pub(crate) fn check_exposure(&self, address: SocketAddr, has_key: bool, setting: &str) -> Result<()> {
        ensure!(
            address.ip().is_loopback() || has_key || self.tls_mutual || self.insecure,
            "anyone who can reach {address} could call this server; pass {setting} or --tls-mutual, or else --insecure"
        );
        Ok(())
    }

    /// `server` is the address that a client is about to call.
    fn tls(&self, server: Option<&str>) -> Result<Option<Tls>> {
        let authority = match &self.tls_ca {
            Some(path) => read_pem(path, "--tls-ca")?,
            None if server.is_some_and(|address| address.starts_with("https://")) => Vec::new(),
            None => {
                let is_plain = [&self.tls_cert, &self.tls_key, &self.tls_name].iter().all(|option| option.is_none());
                ensure!(is_plain && !self.tls_mutual, "TLS needs --tls-ca, the certificates to trust");
                return Ok(None);
            }
        };
        let identity = match (&self.tls_cert, &self.tls_key) {
            (Some(chain), Some(key)) => Some((read_pem(chain, "--tls-cert")?, read_pem(key, "--tls-key")?)),
            (None, None) => None,
            _ => bail!("TLS needs --tls-cert and --tls-key together"),
        };
        Ok(Some(Tls { authority, identity, mutual: self.tls_mutual, name: self.tls_name.clone() }))
    }
}

fn read_pem(path: &str, setting: &str) -> Result<Vec<u8>> {
    let text = read(path, setting).context("TLS needs files in the PEM format")?;
    ensure!(text.contains("-----BEGIN"), "the file {path:?} of {setting} is not PEM, which TLS needs");
    Ok(text.into_bytes())
}

/// A key for the links inside one process.
pub(crate) fn random_key() -> Result<Secret> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)
        .ok()
        .and_then(|()| Secret::new(&format!("{:x}", u128::from_le_bytes(bytes))))
        .context("cannot make a key")
}

fn one_key(value: Option<&str>, setting: &str) -> Result<Option<Secret>> {
    let mut keys = value.map(|value| read_keys(value, setting)).transpose()?.unwrap_or_default();
    ensure!(keys.len() <= 1 && keys.iter().all(|key| key.owner.is_none()), "{setting} takes one key, with no space");
    Ok(keys.pop().map(|key| key.secret))
}

/// In a file, each line is `KEY` or `KEY OWNER`.
fn read_keys(value: &str, setting: &str) -> Result<Vec<ClientKey>> {
    let text = super::text_or_file(value, setting)?;
    let malformed =
        || format!("a key of {setting} has 1 to 1,024 printable ASCII characters, no space, and no # first");
    let mut keys = Vec::new();
    for line in text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let (key, owner) = match line.split_once([' ', '\t']) {
            Some((key, owner)) if value.starts_with('@') => (key, Some(owner.trim_start().to_owned())),
            _ => (line, None),
        };
        ensure!(
            owner.as_deref().is_none_or(Keys::is_owner_name),
            "an owner's name in the file of {setting} has 1 to 128 letters, digits, `_`, `-` and `.`, and is not `anyone`, \
             `published` or 32 hex digits"
        );
        keys.push(ClientKey { secret: Secret::new(key).with_context(malformed)?, owner });
    }
    ensure!(!keys.is_empty(), malformed());
    Ok(keys)
}

pub(super) fn read(path: &str, setting: &str) -> Result<String> {
    crate::text_file::read(path).with_context(|| format!("cannot read the file {path:?} of {setting}"))
}
