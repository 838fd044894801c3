//! What lies between coordinators: their links, the store, and the faults of both.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::world::{Agenda, Coordinator, Happening, Node};
use crate::{Event, FollowerId, LinkEnd, Pulse, Reading, Role, StoreCall, Term, ToFollower, ToLeader};

const REDIAL: Duration = Duration::from_millis(200);

/// What a coordinator cannot reach.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Cut {
    /// The other coordinators. What is sent waits, until the link times out.
    Peers,
    /// The same, but a firewall resets and refuses the connections.
    PeersByFirewall,
    PeersAndWorkers,
    Store,
}

impl Cut {
    pub(super) const ALL: [Self; 4] = [Self::Peers, Self::PeersByFirewall, Self::PeersAndWorkers, Self::Store];
}

pub(super) struct Network {
    timeout: Duration,
    nodes: Vec<Endpoint>,
    links: BTreeMap<FollowerId, Link>,
    next_link: FollowerId,
    /// What the ends of closed links have yet to hear.
    endings: VecDeque<(Node, Event)>,
    /// The store: who made each epoch's record, from epoch 1 on, and the epochs' pulses.
    pub(super) terms: Vec<Node>,
    pulses: BTreeMap<u64, Pulse>,
}

#[derive(Default)]
struct Endpoint {
    cut: Option<(Cut, Instant)>,
    /// The leader that it is to link to, and when it next tries.
    dialling: Option<(Term, Instant)>,
    heard_leader: Option<Instant>,
}

struct Link {
    follower: Node,
    leader: Node,
    to_leader: VecDeque<Event>,
    to_follower: VecDeque<Event>,
    last_passable: Instant,
}

impl Network {
    pub(super) fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            nodes: Vec::new(),
            links: BTreeMap::new(),
            next_link: 0,
            endings: VecDeque::new(),
            terms: Vec::new(),
            pulses: BTreeMap::new(),
        }
    }

    pub(super) fn add_node(&mut self) {
        self.nodes.push(Endpoint::default());
    }

    pub(super) fn cut(&mut self, node: Node, cut: Cut, until: Instant) {
        self.nodes[node].cut = Some((cut, until));
    }

    pub(super) fn leader_unheard_for(&self, node: Node, now: Instant) -> Duration {
        self.nodes[node].heard_leader.map_or(Duration::MAX, |heard| now - heard)
    }

    pub(super) fn reaches_workers(&self, node: Node, now: Instant) -> bool {
        self.cut_of(node, now) != Some(Cut::PeersAndWorkers)
    }

    /// A call that gets no answer may still have had its effect.
    pub(super) fn call_store(&mut self, node: Node, call: StoreCall, agenda: &mut Agenda) -> Option<Reading> {
        let is_answered = self.cut_of(node, agenda.now) != Some(Cut::Store);
        if is_answered || agenda.rng.u8(..20) == 0 {
            match call {
                StoreCall::Claim(epoch) if epoch == self.terms.len() as u64 + 1 => self.terms.push(node),
                StoreCall::Claim(epoch) => assert!(epoch <= self.terms.len() as u64, "an epoch was skipped"),
                StoreCall::Pulse(epoch, pulse) => _ = self.pulses.insert(epoch, pulse),
                StoreCall::Read => {}
            }
        }
        let epoch = self.terms.len() as u64;
        let term = self.terms.last().map(|&node| Term { epoch, leader: node as u64, address: node.to_string() });
        is_answered.then(|| Reading { term, pulse: self.pulses.get(&epoch).copied().unwrap_or_default() })
    }

    pub(super) fn change_role(&mut self, node: Node, role: Role, now: Instant) {
        self.endings.retain(|(end, _)| *end != node);
        for (id, link) in self.links.extract_if(.., |_, link| link.follower == node || link.leader == node) {
            self.endings.extend(link.endings(id).into_iter().filter(|(end, _)| *end != node));
        }
        self.nodes[node].dialling = match role {
            Role::Following(term) => Some((term, now)),
            Role::Leading(epoch) => {
                assert_eq!(self.terms[epoch as usize - 1], node, "it leads an epoch that is another's");
                None
            }
            Role::Searching => None,
        };
    }

    pub(super) fn send_to_leader(&mut self, node: Node, message: ToLeader, agenda: &mut Agenda) {
        if let Some((&id, link)) = self.links.iter_mut().find(|(_, link)| link.follower == node) {
            link.to_leader.push_back(Event::FromFollower(id, message));
            agenda.soon(Happening::Traffic);
        }
    }

    pub(super) fn send_to_follower(&mut self, id: FollowerId, message: ToFollower, agenda: &mut Agenda) {
        if let Some(link) = self.links.get_mut(&id) {
            link.to_follower.push_back(Event::FromLeader(message));
            agenda.soon(Happening::Traffic);
        }
    }

    /// The next thing that a running coordinator hears of its links.
    pub(super) fn next_event(&mut self, coordinators: &[Coordinator], now: Instant) -> Option<(Node, Event)> {
        self.close_broken_links(coordinators, now);
        if let Some(index) = self.endings.iter().position(|(node, _)| coordinators[*node].is_running()) {
            return self.endings.remove(index);
        }
        for link in self.links.values_mut().filter(|link| link.last_passable == now) {
            if let Some(event) = link.to_leader.pop_front() {
                return Some((link.leader, event));
            }
            if let Some(event) = link.to_follower.pop_front() {
                self.nodes[link.follower].heard_leader = Some(now);
                return Some((link.follower, event));
            }
        }
        (0..self.nodes.len()).find_map(|node| self.dial(node, coordinators, now))
    }

    fn close_broken_links(&mut self, coordinators: &[Coordinator], now: Instant) {
        self.endings.retain(|(node, _)| !coordinators[*node].is_dead);
        for id in self.links.keys().copied().collect::<Vec<_>>() {
            let ends = [self.links[&id].follower, self.links[&id].leader];
            let is_reset = self.is_refused(ends, coordinators, now);
            let is_passable = self.is_passable(ends, coordinators, now);
            let link = self.links.get_mut(&id).unwrap();
            if is_passable {
                link.last_passable = now;
            } else if is_reset || now - link.last_passable > self.timeout {
                self.endings.extend(link.endings(id));
                self.links.remove(&id);
            }
        }
    }

    fn dial(&mut self, node: Node, coordinators: &[Coordinator], now: Instant) -> Option<(Node, Event)> {
        let is_free = coordinators[node].is_running() && self.links.values().all(|link| link.follower != node);
        let (term, next_try) = self.nodes[node].dialling.as_mut().filter(|(_, time)| is_free && *time <= now)?;
        *next_try = now + REDIAL;
        let (leader, epoch) = (term.leader as Node, term.epoch);
        if self.is_refused([node, leader], coordinators, now) {
            return Some((node, Event::LinkEnded(LinkEnd::Gone)));
        }
        if !self.is_passable([node, leader], coordinators, now) || coordinators[leader].epoch() != Some(epoch) {
            return Some((node, Event::LinkEnded(LinkEnd::Lost)));
        }
        self.next_link += 1;
        let to_follower = [Event::LinkOpened].into();
        let link = Link { follower: node, leader, to_leader: VecDeque::new(), to_follower, last_passable: now };
        self.links.insert(self.next_link, link);
        Some((leader, Event::FollowerJoined(self.next_link)))
    }

    fn is_refused(&self, ends: [Node; 2], coordinators: &[Coordinator], now: Instant) -> bool {
        ends.iter().any(|&node| coordinators[node].is_dead || self.cut_of(node, now) == Some(Cut::PeersByFirewall))
    }

    fn is_passable(&self, ends: [Node; 2], coordinators: &[Coordinator], now: Instant) -> bool {
        let is_open = |node| matches!(self.cut_of(node, now), None | Some(Cut::Store));
        ends.iter().all(|&node| coordinators[node].is_running() && is_open(node))
    }

    fn cut_of(&self, node: Node, now: Instant) -> Option<Cut> {
        self.nodes[node].cut.filter(|(_, until)| now < *until).map(|(cut, _)| cut)
    }
}

impl Link {
    fn endings(&self, id: FollowerId) -> [(Node, Event); 2] {
        [(self.leader, Event::FollowerLeft(id)), (self.follower, Event::LinkEnded(LinkEnd::Lost))]
    }
}
