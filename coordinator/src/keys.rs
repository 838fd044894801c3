//! Who a call is from. A key says that, and several keys may have one owner.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError};

use skein_proto::security::{Secret, unauthenticated};
use tokio::sync::watch;
use tonic::service::Interceptor;
use tonic::{Request, Status};

use crate::Config;
use crate::control::Owner;
use crate::states::check_name;

/// The owner of all states on a server that has no API keys, and that of the states which every key can use.
pub(crate) const ANYONE: Owner = Owner(0);
pub(crate) const PUBLISHED: Owner = Owner(1);
const FOLDERS: [(Owner, &str); 2] = [(ANYONE, "anyone"), (PUBLISHED, "published")];

#[derive(Clone, Default, PartialEq)]
pub struct Keys {
    /// Without any, anyone may call.
    pub clients: Vec<ClientKey>,
    /// Without one, operations are open only on a server that has no other credential.
    pub admin: Option<Secret>,
}

#[derive(Clone, PartialEq)]
pub struct ClientKey {
    pub secret: Secret,
    /// Without a name, the key is its own owner.
    pub owner: Option<String>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Identity {
    pub(crate) owner: Owner,
    /// Who the key was before it got an owner's name, and so may still have states.
    pub(crate) former_owner: Option<Owner>,
    pub(crate) is_admin: bool,
}

impl Default for Identity {
    fn default() -> Self {
        Self { owner: ANYONE, former_owner: None, is_admin: false }
    }
}

impl Keys {
    /// Whether a key file may give an owner this name.
    pub fn is_owner_name(name: &str) -> bool {
        check_name(name).is_ok() && owner_of_folder(name).is_none()
    }

    /// How many owners share the queue.
    pub(crate) fn owners(&self) -> usize {
        self.clients.iter().map(|key| key.identity().owner).collect::<BTreeSet<_>>().len()
    }

    /// What operators call an owner.
    pub(crate) fn name_of(&self, owner: Owner) -> String {
        let key = self.clients.iter().find(|key| key.identity().owner == owner);
        key.and_then(|key| key.owner.clone()).unwrap_or_else(|| folder_of(owner))
    }
}

impl ClientKey {
    pub(crate) fn identity(&self) -> Identity {
        let own = owner_of_key(&self.secret);
        match &self.owner {
            Some(name) => Identity { owner: owner_named(name), former_owner: Some(own), is_admin: false },
            None => Identity { owner: own, former_owner: None, is_admin: false },
        }
    }
}

/// Lets through the calls that carry a client's key or the admin key, and marks each with its [`Identity`].
#[derive(Clone)]
pub(crate) struct ClientGuard {
    keys: watch::Receiver<Keys>,
    is_private: bool,
    has_credentials: bool,
}

/// Lets through only the admin's calls.
#[derive(Clone)]
pub(crate) struct AdminGuard(pub(crate) ClientGuard);

impl ClientGuard {
    pub(crate) fn new(config: &Config) -> Self {
        let has_credentials = *config.keys.borrow() != Keys::default() || config.link.key.is_some();
        Self { keys: config.keys.clone(), is_private: config.is_private, has_credentials }
    }

    pub(crate) fn has_credentials(&self) -> bool {
        self.has_credentials
    }

    fn identify(&self, request: &Request<()>) -> Option<Identity> {
        let keys = self.keys.borrow();
        let admin = keys.admin.as_ref().filter(|key| key.is_on(request));
        // Every key is tried, so that the time does not tell which one matched.
        let client =
            keys.clients.iter().fold(None, |found, key| if key.secret.is_on(request) { Some(key) } else { found });
        let anyone = Identity { is_admin: admin.is_some() || !self.has_credentials, ..Identity::default() };
        match (client, admin) {
            _ if keys.clients.is_empty() => Some(anyone),
            (None, None) => None,
            _ if self.is_private => Some(anyone),
            (Some(client), _) => Some(client.identity()),
            (None, Some(admin)) => Some(Identity { owner: owner_of_key(admin), ..anyone }),
        }
    }
}

impl Interceptor for ClientGuard {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let identity = self.identify(&request).ok_or_else(|| unauthenticated(&request, "--api-key"))?;
        request.extensions_mut().insert(identity);
        Ok(request)
    }
}

impl Interceptor for AdminGuard {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        match self.0.identify(&request) {
            Some(Identity { is_admin: true, .. }) => Ok(request),
            _ => Err(unauthenticated(&request, "--admin-key")),
        }
    }
}

/// One `T` for each owner, made at its first call.
pub(crate) struct PerOwner<T>(Mutex<BTreeMap<Owner, Arc<T>>>);

impl<T> PerOwner<T> {
    pub(crate) fn new() -> Self {
        Self(Mutex::default())
    }

    pub(crate) fn get(&self, owner: Owner, make: impl FnOnce() -> T) -> Arc<T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(owner).or_insert_with(|| Arc::new(make())).clone()
    }

    pub(crate) fn all(&self) -> Vec<Arc<T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).values().cloned().collect()
    }
}

/// The name of an owner's folders in the store.
pub(crate) fn folder_of(owner: Owner) -> String {
    match FOLDERS.iter().find(|(known, _)| *known == owner) {
        Some((_, folder)) => (*folder).to_owned(),
        None => format!("{:032x}", owner.0),
    }
}

pub(crate) fn owner_of_folder(folder: &str) -> Option<Owner> {
    let special = FOLDERS.iter().find(|(_, known)| *known == folder).map(|(owner, _)| *owner);
    special.or_else(|| u128::from_str_radix(folder, 16).ok().map(Owner).filter(|&owner| folder_of(owner) == folder))
}

pub(crate) fn owner_named(name: &str) -> Owner {
    derive("skein state owner name", name.as_bytes())
}

fn owner_of_key(key: &Secret) -> Owner {
    derive("skein state owner", key.expose())
}

fn derive(context: &str, material: &[u8]) -> Owner {
    Owner(u128::from_be_bytes(blake3::derive_key(context, material).as_chunks().0[0]))
}
