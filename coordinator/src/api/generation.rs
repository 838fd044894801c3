//! A request's replies, as a stream of pieces. Dropping it cancels the request.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use skein_model::Weights;
use skein_proto::v1::{GenerateRequest, ReplySoFar, State};
use tonic::Status;

use super::constraint::unusable;
use super::relay::relay;
use super::steering::{Course, Steering};
use super::validate::{ValidRequest, entries_per_token};
use super::writer::{Batch, Delivered, Ending, Writer};
use super::{Caller, ModelApi, require, unexpected};
use crate::blocking::off_thread;
use crate::control::{Job, Permit, Task, Update};
use crate::driver::Updates;
use crate::errors::stopping;
use crate::text::{Guide, Verdict};

/// The most tokens and logprobs that are joined into one piece, so that none takes long to encode.
pub(super) const PIECE_ENTRIES: usize = 256;
/// The pieces that a stream with a task of its own keeps for its reader.
const BACKLOG: usize = 16;

/// What was generated since the last piece. Only a reply's last piece has `usage`.
pub(crate) type Piece = skein_proto::v1::GenerateStreamResponse;
pub(crate) type Pieces = BoxStream<'static, Result<Piece, Status>>;

/// The replies of a call that has been accepted.
pub(crate) struct Replies {
    /// Those of the call's first prompt.
    pub(crate) prompt_tokens: u32,
    pub(super) pieces: Pieces,
    /// The driver ends a plain sequence whose reader stalls. It cannot do that for one that waits for a permit, and
    /// cannot free a state or the pieces of many replies. For those, this is how long a reader may stall.
    pub(super) reader_timeout: Option<Duration>,
}

impl Replies {
    /// For a reader in this process, which never stalls.
    pub(crate) fn pieces(self) -> Pieces {
        self.pieces
    }

    /// For a client.
    pub(crate) fn stream(self) -> Pieces {
        match self.reader_timeout {
            Some(timeout) => relay(self.pieces, BACKLOG, timeout),
            None => self.pieces,
        }
    }
}

impl ModelApi {
    pub(crate) async fn generate(&self, caller: Caller, request: GenerateRequest) -> Result<Replies, Status> {
        let (request, guides) = self.validate(caller, request).await?;
        self.start_replies(Arc::new(request), guides, Vec::new()).await
    }

    /// `so_far` is what the client already has of the first replies.
    pub(super) async fn start_replies(
        &self,
        request: Arc<ValidRequest>,
        mut guides: Vec<Guide>,
        mut so_far: Vec<ReplySoFar>,
    ) -> Result<Replies, Status> {
        let is_plain = guides.is_empty() && request.state.is_empty() && request.save.is_none() && request.replies == 1;
        so_far.resize(request.replies as usize, ReplySoFar::default());
        let mut replies = Vec::new();
        for (index, so_far) in (0..).zip(so_far).filter(|(_, so_far)| !so_far.has_ended) {
            // Nothing drops a plain stream that is no longer read, so it must not keep old weights from going.
            let kept = if is_plain { self.without_hold() } else { self.clone() };
            let generation = Generation::start(self, kept, request.clone(), index, guides.pop(), so_far.tokens).await?;
            replies.push(stream::try_unfold(generation, Generation::next).boxed());
        }
        Ok(Replies {
            prompt_tokens: request.prompt.usage().prompt_tokens,
            pieces: if replies.len() == 1 { replies.remove(0) } else { stream::select_all(replies).boxed() },
            reader_timeout: if is_plain { None } else { Some(self.model.limits.reader_timeout) },
        })
    }
}

/// One reply: it takes the sequence's tokens, steers it, and has the tokens written out.
struct Generation {
    api: ModelApi,
    request: Arc<ValidRequest>,
    phase: Phase,
    steering: Option<Box<Steering>>,
    writer: Writer,
}

enum Phase {
    Running(Updates),
    /// The error follows the piece that was sent last.
    Failed(Status),
    Ended,
}

impl Generation {
    /// The reply goes on after the tokens that were `generated` before.
    async fn start(
        api: &ModelApi,
        kept: ModelApi,
        request: Arc<ValidRequest>,
        index: u32,
        mut guide: Option<Guide>,
        generated: Vec<u32>,
    ) -> Result<Box<Self>, Status> {
        let mut params = request.params.clone();
        params.sampling.seed = params.sampling.seed.wrapping_add(u64::from(index) << 32);
        let mut writer = Writer::new(kept.clone(), request.clone(), index);
        if !generated.is_empty() {
            let tokens = generated.clone();
            (writer, guide, params.permit) = off_thread(move || replay(writer, guide, &tokens)).await?;
            writer.score_held_tokens(&generated).await?;
        }
        let guide = guide.filter(|_| params.permit.until != Permit::FREE.until);
        let steering = guide.map(|guide| Steering::new(guide, &params.permit));
        let job = Job { generated, ..request.prompt.job(&api.model, Task::Generate(params)) };
        let phase = Phase::Running(api.submit(request.caller, job).await?);
        Ok(Box::new(Self { api: kept, request, phase, steering, writer }))
    }

    async fn next(mut self: Box<Self>) -> Result<Option<(Piece, Box<Self>)>, Status> {
        loop {
            let mut updates = match std::mem::replace(&mut self.phase, Phase::Ended) {
                Phase::Running(updates) => updates,
                Phase::Failed(status) => return Err(status),
                Phase::Ended => return Ok(None),
            };
            let mut batch = self.receive(&mut updates).await?;
            self.steer(&updates, &mut batch).await?;
            let (mut piece, ending) = self.writer.write(batch);
            match ending {
                None => self.phase = Phase::Running(updates),
                Some(Ending::Failure(status)) => self.phase = Phase::Failed(status),
                Some(_) => {
                    // The slot is freed before the save asks for one.
                    drop(updates);
                    self.save_if_asked(&mut piece).await;
                }
            }
            // Logprobs are most of what a piece costs to encode, so they count towards this task's turn.
            for _ in &piece.logprobs {
                tokio::task::coop::consume_budget().await;
            }
            if piece.usage.is_some() || !piece.tokens.is_empty() {
                return Ok(Some((piece, self)));
            }
        }
    }

    /// Waits for an update, and takes those that came with it.
    async fn receive(&mut self, updates: &mut Updates) -> Result<Batch, Status> {
        let limit = PIECE_ENTRIES / entries_per_token(self.request.params.top_logprobs);
        let mut deliveries = Vec::new();
        let arrival = async { Ok(updates.deliveries.recv_many(&mut deliveries, limit).await) };
        if self.request.caller.in_time(arrival).await? == 0 {
            return Err(stopping());
        }

        let is_forced =
            self.request.has_token_ids && self.steering.as_ref().is_some_and(|steering| steering.is_forcing());
        let mut batch = Batch { is_forced, ..Batch::default() };
        for delivery in deliveries {
            match delivery {
                Ok(Update::Cached(tokens)) => batch.cached = tokens,
                Ok(Update::Token(token, logprobs)) if self.request.stop_tokens.contains(&token) => {
                    batch.ending = Some(Ending::StopToken(token, logprobs));
                    break;
                }
                Ok(Update::Token(token, logprobs)) => batch.tokens.push((token, logprobs)),
                Ok(Update::Finished) => batch.ending = Some(Ending::Length),
                Ok(_) => batch.ending = Some(Ending::Failure(unexpected())),
                Err(status) => batch.ending = Some(Ending::Failure(*status)),
            }
        }
        Ok(batch)
    }

    /// Gives a steered sequence its next permit, or ends the batch where its grammar ends.
    async fn steer(&mut self, updates: &Updates, batch: &mut Batch) -> Result<(), Status> {
        if batch.tokens.is_empty() {
            return Ok(());
        }
        let Some(steering) = self.steering.take() else { return Ok(()) };
        let tokens = batch.tokens.iter().map(|(token, _)| *token).collect();
        match steering.follow(&self.api, updates.id, tokens).await? {
            Course::Steered(steering) => self.steering = Some(steering),
            Course::Free => {}
            Course::Whole(count) => {
                let surplus = batch.tokens.drain(count..).next();
                batch.ending = Some(surplus.map_or(Ending::Stop, |(token, logprobs)| Ending::Surplus(token, logprobs)));
            }
        }
        Ok(())
    }

    async fn save_if_asked(&mut self, last: &mut Piece) {
        if self.request.save.is_none() {
            return;
        }
        match self.request.caller.in_time(Box::pin(self.save())).await {
            Ok(state) => last.state = Some(state),
            Err(status) => last.save_error = status.message().into(),
        }
    }

    /// The slot has read past the reply, and in a chat it has read a thought too. So the state is made anew, from what
    /// was delivered; the prefix cache has the prompt.
    async fn save(&mut self) -> Result<State, Status> {
        let model = self.api.model.clone();
        let request = self.request.clone();
        let Delivered { tokens, text, calls, answer_end } = self.writer.take_delivered();
        let prompt = off_thread(move || match &request.chat {
            Some(chat) => chat.transcript(&model, Some((text, calls))),
            None => request.prompt.followed_by(&model, &tokens, answer_end),
        })
        .await?;
        let ValidRequest { caller, chat, state, save, .. } = &*self.request;
        let (state, _usage) =
            self.api.save(*caller, prompt, chat.as_ref(), state, save.clone().unwrap_or_default()).await?;
        Ok(state)
    }
}

/// Brings a reply to where it was after these tokens, and gives its next permit.
fn replay(
    mut writer: Writer,
    mut guide: Option<Guide>,
    tokens: &[u32],
) -> Result<(Writer, Option<Guide>, Permit), Status> {
    const FOREIGN: &str = "the stream is resumed with tokens that it cannot have had";
    let model = writer.model().clone();
    let request = writer.request().clone();
    let is_possible = |id: &u32| (*id as usize) < model.checkpoint.shape().vocab && !request.stop_tokens.contains(id);
    require(tokens.len() <= request.params.max_tokens && tokens.iter().all(is_possible), FOREIGN)?;
    require(writer.replay(tokens), FOREIGN)?;
    let Some(steered) = &mut guide else { return Ok((writer, guide, Permit::FREE)) };
    for &token in tokens {
        require(steered.advance(token, model.tokenizer.as_deref()) == Ok(Verdict::GoOn), FOREIGN)?;
    }
    let permit = steered.permit().map_err(unusable)?;
    Ok((writer, guide, permit))
}
