//! A follower's link to its leader. It is opened again whenever it ends, until the role changes.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use skein_proto::cluster::follow_request::Says;
use skein_proto::cluster::{FollowRequest, Hello};
use skein_proto::transport::{cause, was_refused};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tonic::{Code, Status};

use super::convert::{RequestWriter, ResponseReader};
use super::{LeaderClient, Outgoing, REDIAL};
use crate::Config;
use crate::control::{Event, LinkEnd, ToLeader};

/// How many of the leader's messages may wait for the driver.
const INBOX: usize = 1024;
const REDIAL_IF_REFUSED: Duration = Duration::from_secs(1);

/// Dropping it closes it, and nothing that it has received is seen after that.
pub(crate) struct Link {
    news: mpsc::Receiver<News>,
    /// Each connection has its own, so that nothing meant for one is sent on the next. The calls that were admitted bound
    /// what is on it.
    outgoing: Option<mpsc::UnboundedSender<ToLeader>>,
    _task: JoinSet<()>,
}

enum News {
    Opened(mpsc::UnboundedSender<ToLeader>),
    Event(Event),
}

impl Link {
    pub(crate) fn open(leader: LeaderClient, hello: Hello, config: Arc<Config>) -> Self {
        let (sender, news) = mpsc::channel(INBOX);
        let mut task = JoinSet::new();
        task.spawn(async move {
            loop {
                let status = converse(leader.clone(), hello.clone(), &config, &sender).await.err();
                let end = status.as_ref().map_or(LinkEnd::Lost, end_of);
                let wait = if matches!(end, LinkEnd::Disagrees(_)) { REDIAL_IF_REFUSED } else { REDIAL };
                let _ = sender.send(News::Event(Event::LinkEnded(end))).await;
                tokio::time::sleep(wait).await;
            }
        });
        Self { news, outgoing: None, _task: task }
    }

    /// Waits for the next event.
    pub(crate) async fn recv(&mut self) -> Option<Event> {
        let news = self.news.recv().await?;
        Some(self.event_of(news))
    }

    pub(crate) fn try_recv(&mut self) -> Option<Event> {
        let news = self.news.try_recv().ok()?;
        Some(self.event_of(news))
    }

    /// A connection that has ended takes nothing, and its end is reported by itself.
    pub(crate) fn send(&self, message: ToLeader) {
        if let Some(outgoing) = &self.outgoing {
            let _ = outgoing.send(message);
        }
    }

    pub(crate) fn is_open(&self) -> bool {
        self.outgoing.as_ref().is_some_and(|outgoing| !outgoing.is_closed())
    }

    fn event_of(&mut self, news: News) -> Event {
        match news {
            News::Opened(outgoing) => {
                self.outgoing = Some(outgoing);
                Event::LinkOpened
            }
            News::Event(event) => event,
        }
    }
}

async fn converse(
    mut leader: LeaderClient,
    hello: Hello,
    config: &Config,
    news: &mpsc::Sender<News>,
) -> Result<(), Status> {
    let (outgoing, messages) = mpsc::unbounded_channel();
    let call = leader.follow(requests(hello, messages, config.limits.heartbeat));
    let patience = config.limits.eviction_timeout;
    let silent = |_| Status::unavailable("the leader is silent");
    let mut responses = timeout(patience, call).await.map_err(silent)??.into_inner();

    let _ = news.send(News::Opened(outgoing)).await;
    let mut reader = ResponseReader::default();
    while let Some(response) = timeout(patience, responses.message()).await.map_err(silent)?? {
        if let Some(message) = reader.read(response)? {
            let _ = news.send(News::Event(Event::FromLeader(message))).await;
        }
    }
    Ok(())
}

fn requests(hello: Hello, messages: mpsc::UnboundedReceiver<ToLeader>, heartbeat: Duration) -> Outgoing<FollowRequest> {
    let rest = stream::unfold((messages, RequestWriter::default()), move |(mut messages, mut writer)| async move {
        let requests = match timeout(heartbeat, messages.recv()).await {
            Ok(message) => writer.write(message?),
            Err(_) => vec![FollowRequest::default()],
        };
        Some((stream::iter(requests), (messages, writer)))
    });
    let first = FollowRequest { job: 0, says: Some(Says::Hello(hello)) };
    Outgoing(stream::iter([first]).chain(rest.flatten()).boxed())
}

/// The codes are those that `Follow` promises in peers.proto.
fn end_of(status: &Status) -> LinkEnd {
    match status.code() {
        _ if was_refused(status) => LinkEnd::Gone,
        Code::NotFound => LinkEnd::Gone,
        Code::FailedPrecondition | Code::Unauthenticated => {
            LinkEnd::Disagrees(cause(status).replace(char::is_control, " "))
        }
        _ => LinkEnd::Lost,
    }
}
