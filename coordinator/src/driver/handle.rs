//! All that the driver can be asked, and how the services ask it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use skein_proto::v1::{GetStatusResponse, Pipeline};
use tokio::sync::{mpsc, oneshot, watch};
use tonic::Status;

use super::Updates;
use crate::admission::Admitted;
use crate::cluster::{Contact, Presence};
use crate::control::{CallId, Event, FollowerId, Job, Member, ModelId, ModelSettings, Owner, ToFollower, Trial};
use crate::errors::stopping;
use crate::models::Held;
use crate::peers::Leadership;
use crate::telemetry::Request;

pub(super) type Reply<T> = oneshot::Sender<Result<T, Status>>;

pub(super) enum Command {
    Admit { owner: Owner, kind: CallKind, reply: Reply<CallPermit> },
    Submit { call: CallId, job: Box<Job>, held: Option<Held>, request: Arc<Request>, reply: Reply<Updates> },
    Tell(Box<Event>),
    TryModel { model: ModelId, settings: ModelSettings, replaces: Vec<ModelId>, reply: Reply<Trial> },
    AddFollower { epoch: u64, address: String, messages: mpsc::UnboundedSender<ToFollower>, reply: Reply<FollowerId> },
    Join { member: Box<Member>, contact: Box<Contact>, reply: Reply<()> },
    Drain { worker: String, reply: Reply<Presence> },
    Status(Reply<GetStatusResponse>),
    DryRun(Reply<Vec<Pipeline>>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallKind {
    /// It may tokenize and run jobs, so it needs room in the queue.
    Work,
    /// It only lists, sends or deletes something.
    Light,
}

/// A call's place in the server. The server does not stop by itself while one of these exists.
pub(crate) struct CallPermit {
    call: CallId,
    /// Whether the server was stopping when the call came.
    pub(crate) is_late: bool,
    ended: mpsc::UnboundedSender<CallId>,
}

impl CallPermit {
    pub(super) fn new(call: CallId, is_late: bool, ended: mpsc::UnboundedSender<CallId>) -> Self {
        Self { call, is_late, ended }
    }

    pub(crate) fn call(&self) -> CallId {
        self.call
    }
}

impl Drop for CallPermit {
    fn drop(&mut self) {
        let _ = self.ended.send(self.call);
    }
}

#[derive(Clone)]
pub(crate) struct Handle {
    pub(super) commands: mpsc::Sender<Command>,
    pub(super) leadership: watch::Receiver<Leadership>,
    pub(super) is_linked: Arc<AtomicBool>,
}

impl Handle {
    /// Only a later change counts as one.
    pub(crate) fn leadership(&self) -> watch::Receiver<Leadership> {
        let mut leadership = self.leadership.clone();
        leadership.mark_unchanged();
        leadership
    }

    /// Whether this is a follower that its leader has let in.
    pub(crate) fn is_linked(&self) -> bool {
        self.is_linked.load(Relaxed)
    }

    pub(crate) async fn admit(&self, owner: Owner, kind: CallKind) -> Result<CallPermit, Status> {
        self.ask(|reply| Command::Admit { owner, kind, reply }).await
    }

    /// Queues one of an admitted call's jobs. If the leader may still refuse it, this waits for its answer.
    pub(crate) async fn submit(&self, call: CallId, job: Job, held: Option<Held>) -> Result<Updates, Status> {
        if let Some(admitted) = Admitted::current() {
            admitted.note_queued();
        }
        let request = Request::current();
        let mut updates = self.ask(|reply| Command::Submit { call, job: Box::new(job), held, request, reply }).await?;
        if updates.may_be_refused {
            updates.recv().await?;
        }
        Ok(updates)
    }

    /// This does not wait for the driver to act. One that has stopped needs to know nothing.
    pub(crate) async fn tell(&self, event: Event) {
        let _ = self.commands.send(Command::Tell(Box::new(event))).await;
    }

    /// Has the workers load a model, once.
    pub(crate) async fn try_model(
        &self,
        model: ModelId,
        settings: ModelSettings,
        replaces: Vec<ModelId>,
    ) -> Result<Trial, Status> {
        self.ask(|reply| Command::TryModel { model, settings, replaces, reply }).await
    }

    pub(crate) async fn add_follower(
        &self,
        epoch: u64,
        address: String,
        messages: mpsc::UnboundedSender<ToFollower>,
    ) -> Result<FollowerId, Status> {
        self.ask(|reply| Command::AddFollower { epoch, address, messages, reply }).await
    }

    pub(crate) async fn join(&self, member: Member, contact: Contact) -> Result<(), Status> {
        self.ask(|reply| Command::Join { member: Box::new(member), contact: Box::new(contact), reply }).await
    }

    /// Begins to drain the worker that has this id, address or name.
    pub(crate) async fn drain(&self, worker: String) -> Result<Presence, Status> {
        self.ask(|reply| Command::Drain { worker, reply }).await
    }

    pub(crate) async fn status(&self) -> Result<GetStatusResponse, Status> {
        self.ask(Command::Status).await
    }

    pub(crate) async fn dry_run(&self) -> Result<Vec<Pipeline>, Status> {
        self.ask(Command::DryRun).await
    }

    async fn ask<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Result<T, Status> {
        let (reply, answer) = oneshot::channel();
        self.commands.send(command(reply)).await.map_err(|_| stopping())?;
        answer.await.map_err(|_| stopping())?
    }
}
