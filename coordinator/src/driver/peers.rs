//! The driver's ends of the links to other coordinators, and its calls to the store about who leads.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use skein_proto::cluster::leader_service_client::LeaderServiceClient;
use skein_proto::cluster::{Hello, PROTOCOL};
use skein_proto::transport::Keepalive;
use skein_proto::v1::Coordinator;
use tokio::sync::{mpsc, watch};
use tonic::Status;

use crate::Config;
use crate::control::{Event, FollowerId, Role, StoreCall, ToFollower, ToLeader, Update};
use crate::peers::{Epochs, Leadership, Link, MAX_MESSAGE_BYTES};

const MAX_FOLLOWERS: usize = 64;

pub(super) struct Peers {
    config: Arc<Config>,
    /// A coordinator that is alone has none.
    epochs: Option<Arc<Epochs>>,
    pub(super) leadership: watch::Sender<Leadership>,
    pub(super) is_linked: Arc<AtomicBool>,
    /// What this coordinator says of itself to a leader.
    pub(super) hello: Hello,
    link: Option<Link>,
    followers: BTreeMap<FollowerId, (String, mpsc::UnboundedSender<ToFollower>)>,
    next_follower: FollowerId,
    /// The tokens sampled for followers' calls. The metrics of those count them, and this coordinator's do not.
    pub(super) followers_tokens: u64,
}

impl Peers {
    pub(super) fn new(config: Arc<Config>, epochs: Option<Arc<Epochs>>, role: Role) -> Self {
        let hello = Hello {
            protocol: PROTOCOL,
            address: config.pool.as_ref().map(|pool| pool.address.clone()).unwrap_or_default(),
            settings: config.shared_settings().into_iter().map(|(option, value)| (option.to_owned(), value)).collect(),
            ..Hello::default()
        };
        Self {
            config,
            epochs,
            leadership: watch::Sender::new(Leadership { role, pool: 0, leader: None }),
            is_linked: Arc::default(),
            hello,
            link: None,
            followers: BTreeMap::new(),
            next_follower: 0,
            followers_tokens: 0,
        }
    }

    pub(super) fn call_store(&self, call: StoreCall, events: mpsc::Sender<Event>) {
        if let Some(epochs) = self.epochs.clone() {
            tokio::spawn(async move { events.send(Event::StoreRead(epochs.call(call).await)).await.is_ok() });
        }
    }

    pub(super) fn change_role(&mut self, role: Role) {
        self.followers.clear();
        self.link = None;
        self.is_linked.store(false, Relaxed);
        let mut leader = None;
        if let Role::Following(term) = &role
            && let Ok(connection) = self.config.link.connect_lazy(&term.address, Keepalive::BRISK)
        {
            let client = LeaderServiceClient::new(connection).max_decoding_message_size(MAX_MESSAGE_BYTES);
            let hello = Hello { leader: term.leader, epoch: term.epoch, ..self.hello.clone() };
            self.link = Some(Link::open(client.clone(), hello, self.config.clone()));
            leader = Some(client);
        }
        let pool = self.epochs.as_ref().map_or(0, |epochs| epochs.pool_id());
        self.leadership.send_replace(Leadership { role, pool, leader });
    }

    /// Waits for the link to the leader, and takes all that it has.
    pub(super) async fn receive(&mut self, events: &mut Vec<Event>, limit: usize) {
        let Some(link) = &mut self.link else { return std::future::pending().await };
        let Some(first) = link.recv().await else { return std::future::pending().await };
        events.push(first);
        events.extend(std::iter::from_fn(|| link.try_recv()).take(limit));
        self.is_linked.store(link.is_open(), Relaxed);
    }

    pub(super) fn send_to_leader(&self, message: ToLeader) {
        if let Some(link) = &self.link {
            link.send(message);
        }
    }

    pub(super) fn add_follower(
        &mut self,
        epoch: u64,
        address: String,
        messages: mpsc::UnboundedSender<ToFollower>,
    ) -> Result<FollowerId, Status> {
        if self.leadership.borrow().role != Role::Leading(epoch) {
            return Err(Status::unavailable(format!("this coordinator does not lead epoch {epoch}")));
        }
        if self.followers.len() >= MAX_FOLLOWERS {
            return Err(Status::failed_precondition(format!("the leader already has {MAX_FOLLOWERS} followers")));
        }
        self.next_follower += 1;
        self.followers.insert(self.next_follower, (address, messages));
        Ok(self.next_follower)
    }

    pub(super) fn remove_follower(&mut self, follower: FollowerId) {
        self.followers.remove(&follower);
    }

    /// The followers whose links have ended without a word.
    pub(super) fn lost_followers(&self) -> Vec<FollowerId> {
        self.followers.iter().filter(|(_, (_, messages))| messages.is_closed()).map(|(&id, _)| id).collect()
    }

    pub(super) fn send_to_follower(&mut self, follower: FollowerId, message: ToFollower) {
        if matches!(message, ToFollower::Update(_, Update::Token(..))) {
            self.followers_tokens += 1;
        }
        if let Some((_, messages)) = self.followers.get(&follower) {
            let _ = messages.send(message);
        }
    }

    /// Those that this one knows of, the leader first.
    pub(super) fn coordinators(&self) -> Vec<Coordinator> {
        let Some(pool) = &self.config.pool else { return Vec::new() };
        let mut addresses = vec![pool.address.clone()];
        addresses.extend(self.followers.values().map(|(address, _)| address.clone()));
        let leadership = self.leadership.borrow();
        if let Role::Following(term) = &leadership.role {
            addresses.insert(0, term.address.clone());
        }
        let has_leader = leadership.role != Role::Searching;
        addresses
            .into_iter()
            .enumerate()
            .map(|(index, address)| Coordinator { address, leads: has_leader && index == 0 })
            .collect()
    }
}
