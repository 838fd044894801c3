//! Shares the process's open files among those who connect, and takes them back from those who have stalled.
//!
//! A quarter of the limit is never given to callers: the process needs it for the store and for its own connections.
//! Clients may have five eighths. The last eighth is the way in for workers and probes, and for a client that is to be
//! told of its refusal. A connection shows whose it is only by its calls, so each begins as a stranger's.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::future::{BoxFuture, Fuse, FusedFuture};
use futures_util::{FutureExt, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::{Notify, Semaphore, SemaphorePermit, watch};
use tokio::time::{Sleep, sleep, timeout};
use tonic::transport::server::{Connected, TcpConnectInfo, TcpIncoming};

use super::Warning;

/// The limit is raised to this, if the system allows. It also bounds the memory that connections take.
const WANTED_FILES: u64 = 1 << 16;
/// The usual soft limit, for a system that does not tell its own.
const USUAL_FILES: u64 = 1024;
/// How long a stranger has to make its call, or to read the answer, when its room is wanted.
const STRANGERS_TIME: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// The limit belongs to the process, so all of its servers share one room.
static ROOM: LazyLock<Room> = LazyLock::new(|| {
    let limit = rlimit::increase_nofile_limit(WANTED_FILES).unwrap_or(USUAL_FILES).min(WANTED_FILES) as usize;
    Room {
        limit,
        sockets: Semaphore::new(limit / 4 * 3),
        clients: Semaphore::new(limit / 8 * 5),
        crowded: Notify::new(),
    }
});

struct Room {
    limit: usize,
    sockets: Semaphore,
    clients: Semaphore,
    /// Tells strangers that their sockets are wanted.
    crowded: Notify,
}

/// The process's limit on open files.
pub(super) fn limit() -> usize {
    ROOM.limit
}

/// Waits for room and for a connection. The permit must be kept for as long as the socket.
pub(super) async fn accept(incoming: &mut TcpIncoming) -> Option<(TcpStream, SemaphorePermit<'static>)> {
    static CANNOT_ACCEPT: Warning = Warning::new();
    loop {
        let Ok(permit) = timeout(RETRY_INTERVAL, ROOM.sockets.acquire()).await else {
            ROOM.crowded.notify_waiters();
            continue;
        };
        match incoming.next().await? {
            Ok(socket) => return Some((socket, permit.ok()?)),
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            // The connection stays in the queue, so trying again at once would spin.
            Err(error) => {
                CANNOT_ACCEPT.log(format_args!("cannot accept a connection: {error}"));
                ROOM.crowded.notify_waiters();
                sleep(RETRY_INTERVAL).await;
            }
        }
    }
}

/// The other end of a connection, as its calls have shown it. Clones share that knowledge.
#[derive(Clone)]
pub(super) struct Peer {
    pub(super) addresses: TcpConnectInfo,
    /// Whether it speaks plain text to a server that has TLS.
    pub(super) lacks_tls: bool,
    state: Arc<watch::Sender<State>>,
}

struct State {
    role: Role,
    /// The calls that are waiting for their answers.
    calls: usize,
}

enum Role {
    Stranger,
    Client { _permit: SemaphorePermit<'static> },
    Worker,
}

impl Peer {
    pub(super) fn new(socket: &TcpStream) -> Self {
        let state = watch::Sender::new(State { role: Role::Stranger, calls: 0 });
        Self { addresses: socket.connect_info(), lacks_tls: false, state: Arc::new(state) }
    }

    /// Makes a stranger a client, if the clients have room for one more.
    pub(super) fn try_admit(&self) {
        if self.is_stranger()
            && let Ok(permit) = ROOM.clients.try_acquire()
        {
            self.state.send_modify(|state| state.role = Role::Client { _permit: permit });
        }
    }

    /// A worker takes none of the clients' room, and its pings decide whether it is alive.
    pub(super) fn admit_as_worker(&self) {
        self.state.send_modify(|state| state.role = Role::Worker);
    }

    pub(super) fn is_stranger(&self) -> bool {
        matches!(self.state.borrow().role, Role::Stranger)
    }

    /// Keeps the connection open until the guard is dropped.
    pub(super) fn begin_call(&self) -> CallGuard<'_> {
        self.state.send_modify(|state| state.calls += 1);
        CallGuard(self)
    }

    /// Completes when the connection is still a stranger's, after `patience` or as soon as its room is wanted.
    pub(super) async fn overstayed(self, patience: Duration) {
        let is_dispensable = |state: &State| matches!(state.role, Role::Stranger) && state.calls == 0;
        let _ = timeout(patience, ROOM.crowded.notified()).await;
        loop {
            let _ = self.state.subscribe().wait_for(is_dispensable).await;
            sleep(STRANGERS_TIME).await;
            if is_dispensable(&self.state.borrow()) {
                return;
            }
        }
    }
}

pub(super) struct CallGuard<'a>(&'a Peer);

impl Drop for CallGuard<'_> {
    fn drop(&mut self) {
        self.0.state.send_modify(|state| state.calls -= 1);
    }
}

/// Times how long an operation has been making no progress.
pub(super) struct StallTimer {
    limit: Duration,
    sleep: Option<Pin<Box<Sleep>>>,
}

impl StallTimer {
    pub(super) fn new(limit: Duration) -> Self {
        Self { limit, sleep: None }
    }

    pub(super) fn reset(&mut self) {
        self.sleep = None;
    }

    /// Starts the timer if it is not running, and is ready once it has run out.
    pub(super) fn poll_expired(&mut self, context: &mut Context<'_>) -> Poll<()> {
        self.sleep.get_or_insert_with(|| Box::pin(sleep(self.limit))).as_mut().poll(context)
    }
}

/// A TCP stream, with or without TLS.
pub(super) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// A connection that fails, and so gets closed, when a stranger overstays or a client stops reading.
pub(super) struct Socket {
    io: Box<dyn Io>,
    peer: Peer,
    overstayed: Fuse<BoxFuture<'static, ()>>,
    writing: StallTimer,
    _permit: SemaphorePermit<'static>,
}

impl Socket {
    pub(super) fn new(io: Box<dyn Io>, peer: Peer, permit: SemaphorePermit<'static>, patience: Duration) -> Self {
        let overstayed = peer.clone().overstayed(patience).boxed().fuse();
        Self { io, peer, overstayed, writing: StallTimer::new(patience), _permit: permit }
    }

    fn watch_write(&mut self, context: &mut Context<'_>, write: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        if write.is_pending() {
            return self.poll_stalled(context).map(Err);
        }
        self.writing.reset();
        write
    }

    fn poll_stalled(&mut self, context: &mut Context<'_>) -> Poll<io::Error> {
        if matches!(self.peer.state.borrow().role, Role::Worker) {
            return Poll::Pending;
        }
        ready!(self.writing.poll_expired(context));
        Poll::Ready(io::Error::new(io::ErrorKind::TimedOut, "the client has stopped reading"))
    }
}

impl Connected for Socket {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer.clone()
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.io).poll_read(context, buffer);
        if read.is_ready() {
            return read;
        }
        if !self.overstayed.is_terminated() {
            ready!(self.overstayed.poll_unpin(context));
        }
        Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, "the connection has made no call")))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let write = Pin::new(&mut self.io).poll_write(context, bytes);
        self.watch_write(context, write)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let write = Pin::new(&mut self.io).poll_write_vectored(context, slices);
        self.watch_write(context, write)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        match Pin::new(&mut self.io).poll_flush(context) {
            Poll::Pending => self.poll_stalled(context).map(Err),
            flushed => flushed,
        }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        match Pin::new(&mut self.io).poll_shutdown(context) {
            Poll::Pending => self.poll_stalled(context).map(Err),
            closed => closed,
        }
    }
}
