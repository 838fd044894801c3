//! A reply in pieces, which outlives its connection.

use std::time::Duration;

use skein_proto::v1::{GenerateRequest, GenerateStreamRequest, GenerateStreamResponse, Resume};
use tokio::time::Instant;
use tonic::{Code, Streaming};

use crate::{Client, Error, Repeat, before, inference};

/// How long a stream looks for another of several coordinators, or waits for one to come back.
const RESUME_TIME: Duration = Duration::from_secs(30);
const RESUME_WAIT: Duration = Duration::from_millis(100);

/// A reply that is being generated. Dropping it cancels the request.
///
/// If its coordinator is lost, it goes on through another, or through the same one restarted, with no token lost or
/// repeated. A client with one address tries that only as often as it repeats any call.
#[derive(Debug)]
pub struct ReplyStream {
    client: Client,
    request: GenerateRequest,
    pieces: Streaming<GenerateStreamResponse>,
    /// The coordinator that sends them.
    coordinator: usize,
    so_far: Resume,
    deadline: Option<Instant>,
    /// When it broke, and how often it has since, if no piece has come since then.
    trouble: Option<(Instant, u32)>,
    /// Why it must be resumed. This is kept, since the caller may drop `next` in the middle of that.
    broken: Option<Error>,
}

impl ReplyStream {
    pub(crate) async fn open(client: Client, request: GenerateRequest) -> Result<Self, Error> {
        let deadline = client.deadline();
        let (coordinator, pieces) = call(&client, &request, None).await?;
        Ok(Self {
            client,
            request,
            pieces,
            coordinator,
            so_far: Resume::default(),
            deadline,
            trouble: None,
            broken: None,
        })
    }

    /// The next piece, or `None` when every reply has had the one with its finish reason.
    pub async fn next(&mut self) -> Result<Option<GenerateStreamResponse>, Error> {
        before(self.deadline, async {
            loop {
                if let Some(error) = self.broken.clone() {
                    let outcome = self.resume(error).await;
                    self.broken = None;
                    outcome?;
                }
                match self.pieces.message().await {
                    Ok(Some(piece)) => return Ok(Some(self.note(piece))),
                    Ok(None) => return Ok(None),
                    Err(_) if self.is_whole() => return Ok(None),
                    Err(status) => self.broken = Some(status.into()),
                }
            }
        })
        .await
    }

    fn note(&mut self, mut piece: GenerateStreamResponse) -> GenerateStreamResponse {
        self.trouble = None;
        if !piece.ticket.is_empty() {
            self.so_far.ticket = std::mem::take(&mut piece.ticket);
        }
        if piece.index < self.replies() {
            let replies = &mut self.so_far.replies;
            replies.resize(replies.len().max(piece.index as usize + 1), Default::default());
            let reply = &mut replies[piece.index as usize];
            reply.tokens.extend(&piece.tokens);
            reply.has_ended = piece.usage.is_some();
        }
        piece
    }

    /// Gives the error back if the stream cannot go on.
    async fn resume(&mut self, error: Error) -> Result<(), Error> {
        let has_others = self.client.coordinators.len() > 1;
        let has_begun = !self.so_far.replies.is_empty();
        let is_possible = if has_begun {
            !self.so_far.ticket.is_empty()
        } else {
            Repeat::of(&self.request.state, &self.request.save) == Repeat::Freely
        };
        let is_worth_it =
            error.is_connection_lost() || (has_others && error.is_retryable() && error.code() == Code::Unavailable);
        let (since, breaks) = self.trouble.get_or_insert((Instant::now(), 0));
        *breaks += 1;
        let (since, breaks) = (*since, *breaks);
        let has_patience =
            |tries| if has_others { since.elapsed() < RESUME_TIME } else { tries <= self.client.retries };
        if !(is_possible && is_worth_it && has_patience(breaks)) {
            return Err(error);
        }

        self.client.coordinators.leave(self.coordinator);
        if breaks > 1 {
            tokio::time::sleep(RESUME_WAIT).await;
        }
        loop {
            match call(&self.client, &self.request, has_begun.then(|| self.so_far.clone())).await {
                Ok((coordinator, pieces)) => {
                    self.coordinator = coordinator;
                    self.pieces = pieces;
                    return Ok(());
                }
                Err(refusal) if !refusal.is_retryable() => return Err(refusal),
                Err(_) if has_patience(u32::MAX) => tokio::time::sleep(RESUME_WAIT).await,
                Err(_) => return Err(error),
            }
        }
    }

    fn is_whole(&self) -> bool {
        self.so_far.replies.iter().filter(|reply| reply.has_ended).count() == self.replies() as usize
    }

    fn replies(&self) -> u32 {
        self.request.n.unwrap_or(1)
    }
}

async fn call(
    client: &Client,
    request: &GenerateRequest,
    resume: Option<Resume>,
) -> Result<(usize, Streaming<GenerateStreamResponse>), Error> {
    // A ticket is refused if its state has moved on, so a call that has one is safe to repeat.
    let repeat = if resume.is_some() { Repeat::Freely } else { Repeat::of(&request.state, &request.save) };
    let request = GenerateStreamRequest { request: Some(request.clone()), resume };
    client
        .call_as(
            repeat,
            request,
            |connection, request| async move { inference(connection).generate_stream(request).await },
        )
        .await
}
