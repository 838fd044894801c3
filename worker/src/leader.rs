//! Finds the coordinator that leads. The worker listens to all that it was told of, and obeys the highest epoch.

use std::collections::BTreeMap;
use std::time::Duration;

use skein_proto::cluster::coordinator_service_client::CoordinatorServiceClient;
use skein_proto::cluster::{Term, WatchLeaderRequest, WatchLeaderResponse};
use skein_proto::transport::{Keepalive, Link};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tonic::Status;

use crate::Coordinator;

/// How often a name is looked up again, for the coordinators that have come or gone.
const LOOKUP_INTERVAL: Duration = Duration::from_secs(1);
/// The longest wait stays below the time that a restarted coordinator gives its old workers to return.
pub(crate) const FIRST_WAIT: Duration = Duration::from_millis(50);
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Leader {
    pub(crate) term: Term,
    pub(crate) client: Coordinator,
    /// Whether it said so itself, at an address that is known to work.
    is_first_hand: bool,
}

/// What each address last said, or why it says nothing.
pub(crate) type News = BTreeMap<String, Result<Option<Leader>, Status>>;

/// The leader to obey, given the term that the worker has obeyed so far. Another pool's counts only when the worker's
/// own has fallen silent, as after a start with another store.
pub(crate) fn choose(news: &News, obeyed: Term) -> Option<&Leader> {
    let leaders = || news.values().filter_map(|said| said.as_ref().ok()?.as_ref());
    let rank = |leader: &&Leader| (leader.term.epoch, leader.is_first_hand);
    match leaders().filter(|leader| leader.term.pool == obeyed.pool).max_by_key(rank) {
        Some(leader) => Some(leader).filter(|leader| leader.term.epoch >= obeyed.epoch),
        None => leaders().max_by_key(rank),
    }
}

/// Keeps the news current, for ever.
pub(crate) async fn listen(link: Link, names: Vec<String>, news: watch::Sender<News>) {
    let mut listeners = BTreeMap::<String, JoinSet<()>>::new();
    loop {
        let mut found = BTreeMap::new();
        for name in &names {
            found.extend(link.resolve(name).await);
        }
        for (address, mut listener) in
            listeners.extract_if(.., |address, _| !found.contains_key(address)).collect::<Vec<_>>()
        {
            listener.shutdown().await;
            news.send_modify(|news| drop(news.remove(&address)));
        }
        for (address, link) in found {
            let listener = listeners.entry(address.clone()).or_default();
            if listener.is_empty() {
                listener.spawn(listen_to(link, address, news.clone()));
            }
        }
        tokio::time::sleep(LOOKUP_INTERVAL).await;
    }
}

async fn listen_to(link: Link, address: String, news: watch::Sender<News>) {
    let note = |said| news.send_modify(|news| drop(news.insert(address.clone(), said)));
    let connect = |address: &str| link.connect_lazy(address, Keepalive::BRISK).map(CoordinatorServiceClient::new);
    let mut wait = FIRST_WAIT;
    loop {
        let listen = async {
            let mut client = connect(&address)?;
            let mut answers = client.watch_leader(WatchLeaderRequest {}).await?.into_inner();
            wait = FIRST_WAIT;
            while let Some(WatchLeaderResponse { term, address: elsewhere }) = answers.message().await? {
                let is_first_hand = elsewhere.is_empty();
                let client = if is_first_hand { Some(client.clone()) } else { connect(&elsewhere).ok() };
                note(Ok(term.zip(client).map(|(term, client)| Leader { term, client, is_first_hand })));
            }
            Ok(())
        };
        note(Err(listen.await.err().unwrap_or_else(|| Status::unavailable("it has stopped"))));
        tokio::time::sleep(wait.mul_f32(0.5 + 0.5 * fastrand::f32())).await;
        wait = LONGEST_WAIT.min(2 * wait);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_worker_never_goes_back_to_a_lower_epoch_of_its_pool() {
        let client =
            CoordinatorServiceClient::new(Link::default().connect_lazy("127.0.0.1:9", Keepalive::BRISK).unwrap());
        let chosen = |heard: &[(u64, u64)], (pool, epoch)| {
            let said = |&(pool, epoch): &(u64, u64)| {
                let leader = Leader { term: Term { pool, epoch }, client: client.clone(), is_first_hand: true };
                (format!("{pool} {epoch}"), Ok(Some(leader)))
            };
            choose(&heard.iter().map(said).collect(), Term { pool, epoch })
                .map(|leader| (leader.term.pool, leader.term.epoch))
        };
        assert_eq!(chosen(&[(7, 3), (7, 4)], (0, 0)), Some((7, 4)));
        assert_eq!(chosen(&[(7, 3)], (7, 4)), None);
        assert_eq!(chosen(&[(7, 4), (8, 9)], (7, 4)), Some((7, 4)));
        assert_eq!(chosen(&[(0, 0)], (7, 4)), Some((0, 0)));
    }
}
