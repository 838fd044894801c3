//! A request's replies, as a stream of pieces. Dropping it cancels the request.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use skein_proto::v1::{FinishReason, GenerateRequest, RankedToken, State, ToolCall, Usage};
use tonic::Status;

use super::relay::relay;
use super::steering::{Course, Steering};
use super::validate::{ValidRequest, entries_per_token};
use super::{Api, Caller, unexpected};
use crate::blocking::off_thread;
use crate::control::{Finish, Job, Logprobs, Task, Update};
use crate::driver::Updates;
use crate::errors::stopping;
use crate::text::{self, Call, Guide, Reply};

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

impl Api {
    pub(crate) async fn generate(&self, caller: Caller, request: GenerateRequest) -> Result<Replies, Status> {
        let has_state = !request.state.is_empty();
        let (request, mut guides) = self.validate(caller, request).await?;
        let is_plain = guides.is_empty() && !has_state && request.replies == 1;
        let request = Arc::new(request);
        let mut replies = Vec::new();
        for index in 0..request.replies {
            let updates = self.driver.submit(job(&request, index)).await?;
            let generation = Generation::new(self.clone(), request.clone(), index, updates, guides.pop());
            replies.push(stream::try_unfold(Box::new(generation), Generation::next).boxed());
        }
        Ok(Replies {
            prompt_tokens: request.prompt.usage().prompt_tokens,
            pieces: if replies.len() == 1 { replies.remove(0) } else { stream::select_all(replies).boxed() },
            reader_timeout: if is_plain { None } else { Some(self.config.limits.reader_timeout) },
        })
    }
}

fn job(request: &ValidRequest, index: u32) -> Job {
    let mut params = request.params.clone();
    params.sampling.seed = params.sampling.seed.wrapping_add(u64::from(index) << 32);
    request.prompt.job(request.caller, Task::Generate(params))
}

/// One reply: it takes the sequence's tokens, steers it, and turns the tokens into text.
struct Generation {
    api: Api,
    request: Arc<ValidRequest>,
    index: u32,
    phase: Phase,
    steering: Option<Box<Steering>>,
    reply: Reply,
    usage: Usage,
    /// The logprobs of tokens whose text is still held back, with their places among the bytes that were generated.
    held_logprobs: VecDeque<(Range<usize>, RankedToken)>,
    generated_bytes: usize,
    has_called: bool,
    /// It stays empty unless a state is to be saved.
    delivered: Delivered,
}

enum Phase {
    Running(Updates),
    /// The error follows the piece that was sent last.
    Failed(Status),
    Ended,
}

#[derive(Default)]
struct Delivered {
    tokens: Vec<u32>,
    text: String,
    calls: Vec<Call>,
}

/// The updates that arrived together.
#[derive(Default)]
struct Batch {
    tokens: Vec<(u32, Option<Box<Logprobs>>)>,
    ending: Option<Ending>,
}

enum Ending {
    /// The end-of-text token or another stop token. It is no part of the reply, but has its logprobs.
    StopToken(u32, Option<Box<Logprobs>>),
    /// A stop string, the last call that is allowed, or the end of the grammar.
    Stop,
    Length,
    Failure(Status),
}

impl Generation {
    fn new(api: Api, request: Arc<ValidRequest>, index: u32, updates: Updates, guide: Option<Guide>) -> Self {
        Self {
            api,
            index,
            phase: Phase::Running(updates),
            steering: guide.map(|guide| Steering::new(guide, &request.params.permit)),
            reply: request.new_reply(),
            usage: request.prompt.usage(),
            request,
            held_logprobs: VecDeque::new(),
            generated_bytes: 0,
            has_called: false,
            delivered: Delivered::default(),
        }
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
            let (mut piece, ending) = self.decode(batch);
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

        let mut batch = Batch::default();
        for delivery in deliveries {
            match delivery {
                Ok(Update::Cached(tokens)) => self.usage.cached_tokens += tokens as u32,
                Ok(Update::Token(token, logprobs)) if self.request.stop_tokens.contains(&token) => {
                    batch.ending = Some(Ending::StopToken(token, logprobs));
                    break;
                }
                Ok(Update::Token(token, logprobs)) => batch.tokens.push((token, logprobs)),
                Ok(Update::Finished(Finish::Length)) => batch.ending = Some(Ending::Length),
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
                batch.tokens.truncate(count);
                batch.ending = Some(Ending::Stop);
            }
        }
        Ok(())
    }

    /// Turns tokens into a piece, as far as the first that ends the reply.
    fn decode(&mut self, Batch { tokens, mut ending }: Batch) -> (Piece, Option<Ending>) {
        let mut piece = Piece { index: self.index, ..Piece::default() };
        let mut written = text::Piece::default();
        for (token, logprobs) in tokens {
            piece.tokens.push(token);
            self.push(token, logprobs.as_deref(), &mut written);
            if self.reply.has_ended() {
                ending = Some(Ending::Stop);
                break;
            }
        }
        let reason = match ending {
            Some(Ending::StopToken(..) | Ending::Stop) => FinishReason::Stop,
            Some(Ending::Length) => FinishReason::Length,
            Some(Ending::Failure(_)) | None => FinishReason::Unspecified,
        };
        if reason == FinishReason::Length && self.request.chat.is_some() && !self.request.has_grammar {
            self.reply.drop_start_of_turn();
        }
        if reason != FinishReason::Unspecified {
            self.reply.finish(&mut written);
        }

        piece.logprobs = self.release_logprobs();
        if let Some(Ending::StopToken(token, Some(logprobs))) = &ending {
            piece.logprobs.push(self.api.with_text(*token, logprobs));
        }
        piece.tool_calls = written.calls.iter().map(tool_call).collect();
        self.has_called |= !written.calls.is_empty();
        if self.request.save.is_some() {
            self.delivered.tokens.extend(&piece.tokens);
            self.delivered.text += &written.text;
            self.delivered.calls.append(&mut written.calls);
        }
        piece.text = written.text;
        piece.reasoning = written.reasoning;

        if reason != FinishReason::Unspecified {
            let is_call = reason == FinishReason::Stop && self.has_called;
            piece.set_finish_reason(if is_call { FinishReason::ToolCalls } else { reason });
            piece.usage = Some(self.usage);
            let stop = self.request.stops.iter().find(|stop| Some(stop.as_bytes()) == self.reply.stop());
            piece.stop = stop.cloned().unwrap_or_default();
        }
        (piece, ending)
    }

    fn push(&mut self, token: u32, logprobs: Option<&Logprobs>, written: &mut text::Piece) {
        if self.usage.completion_tokens as usize == self.request.min_tokens {
            self.reply.stop_at(&self.request.stops);
            if self.request.chat.as_ref().is_some_and(|chat| chat.stops_at_end_of_turn) {
                self.reply.stop_at_end_of_turn();
            }
        }
        self.usage.completion_tokens += 1;
        self.usage.reasoning_tokens += u32::from(self.reply.is_thinking());

        let bytes = self.api.config.piece(token);
        let place = self.generated_bytes..self.generated_bytes + bytes.len();
        self.generated_bytes = place.end;
        if let Some(logprobs) = logprobs {
            self.held_logprobs.push_back((place, self.api.with_text(token, logprobs)));
        }
        self.reply.push(bytes, written);
    }

    /// Gives the logprobs of the tokens that are now known to have a part in the answer, and drops those of a thought.
    fn release_logprobs(&mut self) -> Vec<RankedToken> {
        let answer = self.reply.answer();
        let is_settled = |place: &Range<usize>| place.start < answer.end || place.end <= answer.end;
        let mut released = Vec::new();
        while let Some((place, logprobs)) = self.held_logprobs.pop_front_if(|(place, _)| is_settled(place)) {
            if place.end > answer.start || place.start == answer.start {
                released.push(logprobs);
            }
        }
        released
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
        let config = self.api.config.clone();
        let request = self.request.clone();
        let Delivered { tokens, text, calls } = std::mem::take(&mut self.delivered);
        let delivered_bytes = self.reply.answer().end;
        let prompt = off_thread(move || match &request.chat {
            Some(chat) => chat.transcript(&config, Some((text, calls))),
            None => request.prompt.followed_by(&config, &tokens, delivered_bytes),
        })
        .await?;
        let ValidRequest { caller, chat, save, .. } = &*self.request;
        let (state, _usage) = self.api.save(*caller, prompt, chat.as_ref(), save.clone().unwrap_or_default()).await?;
        Ok(state)
    }
}

fn tool_call(Call { name, arguments }: &Call) -> ToolCall {
    ToolCall { id: format!("call_{:016x}", fastrand::u64(..)), name: name.clone(), arguments: arguments.to_string() }
}
