//! All that the driver can be asked, and how the services ask it.

use std::sync::Arc;

use skein_proto::v1::{GetStatusResponse, Pipeline};
use tokio::sync::{mpsc, oneshot};
use tonic::Status;

use super::Updates;
use crate::admission::Admitted;
use crate::cluster::{Contact, Presence};
use crate::control::{CallId, Job, Member, Owner, Permit, SequenceId};
use crate::errors::stopping;
use crate::telemetry::Request;

type Reply<T> = oneshot::Sender<Result<T, Status>>;

pub(super) enum Command {
    Admit { owner: Owner, kind: CallKind, reply: Reply<CallPermit> },
    Submit { job: Box<Job>, request: Arc<Request>, reply: Reply<Updates> },
    Permit(SequenceId, Permit),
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
    ended: mpsc::UnboundedSender<CallId>,
}

impl CallPermit {
    pub(super) fn new(call: CallId, ended: mpsc::UnboundedSender<CallId>) -> Self {
        Self { call, ended }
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
pub(crate) struct Handle(mpsc::Sender<Command>);

impl Handle {
    pub(super) fn new(commands: mpsc::Sender<Command>) -> Self {
        Self(commands)
    }

    pub(crate) async fn admit(&self, owner: Owner, kind: CallKind) -> Result<CallPermit, Status> {
        self.ask(|reply| Command::Admit { owner, kind, reply }).await
    }

    /// Queues one of an admitted call's jobs.
    pub(crate) async fn submit(&self, job: Job) -> Result<Updates, Status> {
        if let Some(admitted) = Admitted::current() {
            admitted.note_queued();
        }
        self.ask(|reply| Command::Submit { job: Box::new(job), request: Request::current(), reply }).await
    }

    /// Lets a sequence sample further. This does not wait for the driver.
    pub(crate) async fn permit(&self, id: SequenceId, permit: Permit) -> Result<(), Status> {
        self.0.send(Command::Permit(id, permit)).await.map_err(|_| stopping())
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
        self.0.send(command(reply)).await.map_err(|_| stopping())?;
        answer.await.map_err(|_| stopping())?
    }
}
