//! A request's replies, as a stream of pieces. Dropping it cancels the request.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use skein_proto::v1::{FinishReason, GenerateRequest, GenerateStreamResponse, RankedToken, ToolCall, Usage};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::prompt::{Prompt, encode, pending};
use super::steering::steer;
use super::validate::ValidRequest;
use super::{Api, Caller, relay, unexpected};
use crate::blocking::off_thread;
use crate::control::{Finish, Job, Logprobs, Task, Update};
use crate::driver::{Delivery, Updates};
use crate::errors::stopping;
use crate::text::chat::Turn;
use crate::text::{Call, Piece, Reply};

/// The most tokens that are joined into one piece.
const PIECE_TOKENS: usize = 1024;

pub(crate) type Pieces = BoxStream<'static, Result<GenerateStreamResponse, Status>>;

impl Api {
    pub(crate) async fn generate(&self, caller: Caller, request: GenerateRequest) -> Result<Pieces, Status> {
        let (order, mut guides) = self.order(caller, request).await?;
        let (order, mut replies) = (Arc::new(order), Vec::new());
        for index in 0..order.replies as u32 {
            let updates = self.driver.submit(job(&order, index)).await?;
            let updates = match guides.pop() {
                Some(guide) => steer(self.clone(), guide, updates),
                None => updates,
            };
            let generation = Generation::new(self.clone(), order.clone(), index, updates);
            replies.push(stream::try_unfold(generation, Generation::next).boxed());
        }
        let pieces = if replies.len() == 1 { replies.remove(0) } else { stream::select_all(replies).boxed() };
        Ok(if order.prompt.state.is_some() { push(pieces, self.config.limits.reader_timeout) } else { pieces })
    }
}

/// A stream that nobody reads would hold its state's memory for as long as its connection lasts. This one ends.
fn push(mut pieces: Pieces, timeout: Duration) -> Pieces {
    let pieces = relay::spawn(1, timeout, async move |reader| {
        let feed = async {
            while let Some(piece) = pieces.try_next().await? {
                reader.send(Ok(piece)).await?;
            }
            Ok(())
        };
        feed.await.err().map(Err)
    });
    ReceiverStream::new(pieces).boxed()
}

/// Each reply as one piece, in the order of their indexes.
pub(crate) async fn gather(mut pieces: Pieces) -> Result<Vec<GenerateStreamResponse>, Status> {
    let mut replies = Vec::<GenerateStreamResponse>::new();
    while let Some(piece) = pieces.try_next().await? {
        replies.resize_with(replies.len().max(piece.index as usize + 1), Default::default);
        let whole = &mut replies[piece.index as usize];
        whole.text += &piece.text;
        whole.reasoning += &piece.reasoning;
        whole.tokens.extend(piece.tokens);
        whole.tool_calls.extend(piece.tool_calls);
        whole.logprobs.extend(piece.logprobs);
        (whole.finish_reason, whole.usage) = (piece.finish_reason, piece.usage);
        (whole.index, whole.state, whole.save_error) = (piece.index, piece.state, piece.save_error);
    }
    Ok(replies)
}

fn job(order: &ValidRequest, index: u32) -> Job {
    let mut params = order.params.clone();
    params.sampling.seed = params.sampling.seed.wrapping_add(u64::from(index) << 32);
    // The end of text has a log-probability too, so it must arrive like any token.
    params.end_of_text.take_if(|_| params.top_logprobs.is_some());
    order.prompt.job(order.caller, Task::Generate(params))
}

struct Generation {
    api: Api,
    order: Arc<ValidRequest>,
    index: u32,
    /// Gone once the reply has ended.
    updates: Option<Updates>,
    /// An error that follows the piece which was sent last.
    failure: Option<Status>,
    reply: Reply,
    usage: Usage,
    /// Tokens whose text is still held back, with their places among all the bytes that were generated.
    ranked: VecDeque<(Range<usize>, RankedToken)>,
    bytes: usize,
    /// What a saved state is made from. Only the calls are kept if none is wanted.
    tokens: Vec<u32>,
    text: String,
    calls: Vec<Call>,
}

impl Generation {
    fn new(api: Api, order: Arc<ValidRequest>, index: u32, updates: Updates) -> Self {
        let (reply, usage, (ranked, tokens, text, calls)) = (order.reply(), order.prompt.usage(), Default::default());
        Self {
            api,
            order,
            index,
            updates: Some(updates),
            failure: None,
            reply,
            usage,
            ranked,
            bytes: 0,
            tokens,
            text,
            calls,
        }
    }

    async fn next(mut self) -> Result<Option<(GenerateStreamResponse, Self)>, Status> {
        while let Some(updates) = &mut self.updates {
            let mut news = Vec::new();
            if self
                .order
                .caller
                .in_time(async { Ok(updates.deliveries.recv_many(&mut news, PIECE_TOKENS).await) })
                .await?
                == 0
            {
                return Err(stopping());
            }
            let mut piece = self.piece(news);
            if piece.usage.is_some() && self.order.save.is_some() {
                match self.order.caller.in_time(Box::pin(self.save())).await {
                    Ok(state) => piece.state = Some(state),
                    Err(status) => piece.save_error = status.message().into(),
                }
            }
            if piece.usage.is_some() || !piece.tokens.is_empty() {
                return Ok(Some((piece, self)));
            }
        }
        self.failure.map_or(Ok(None), Err)
    }

    fn piece(&mut self, news: Vec<Delivery>) -> GenerateStreamResponse {
        let (mut piece, mut response) =
            (Piece::default(), GenerateStreamResponse { index: self.index, ..Default::default() });
        let mut end_of_text = None;
        let ending = news.into_iter().find_map(|update| match update {
            Ok(Update::Cached(tokens)) => {
                self.usage.cached_tokens += tokens as u32;
                None
            }
            Ok(Update::Token(token, score)) if Some(token) == self.order.params.end_of_text => {
                end_of_text = score.map(|score| self.api.ranked(token, *score));
                Some(Ok(FinishReason::Stop))
            }
            Ok(Update::Token(token, score)) => {
                response.tokens.push(token);
                self.push(token, score, &mut piece).then_some(Ok(FinishReason::Stop))
            }
            Ok(Update::Finished(Finish::Stop)) => Some(Ok(FinishReason::Stop)),
            Ok(Update::Finished(Finish::Length)) => Some(Ok(FinishReason::Length)),
            Ok(_) => Some(Err(unexpected())),
            Err(status) => Some(Err(*status)),
        });
        self.usage.completion_tokens += response.tokens.len() as u32;
        self.updates.take_if(|_| ending.is_some());
        let reason = ending.and_then(|ending| ending.map_err(|status| self.failure = Some(status)).ok());
        if reason == Some(FinishReason::Length) && self.order.chat.is_some() && !self.order.is_guided {
            self.reply.drop_start_of_turn();
        }
        if reason.is_some() {
            self.reply.finish(&mut piece);
        }

        response.logprobs = self.release_ranked().chain(end_of_text).collect();
        response.tool_calls = piece.calls.iter().map(tool_call).collect();
        self.calls.append(&mut piece.calls);
        if self.order.save.is_some() {
            self.tokens.extend(&response.tokens);
            self.text += &piece.text;
        }
        if let Some(reason) = reason {
            let has_called = reason == FinishReason::Stop && !self.calls.is_empty();
            response.set_finish_reason(if has_called { FinishReason::ToolCalls } else { reason });
            response.usage = Some(self.usage);
        }
        GenerateStreamResponse { text: piece.text, reasoning: piece.reasoning, ..response }
    }

    /// Says whether the token ends the reply.
    fn push(&mut self, token: u32, score: Option<Box<Logprobs>>, piece: &mut Piece) -> bool {
        let (start, bytes) = (self.bytes, self.api.config.piece(token));
        self.bytes += bytes.len();
        self.ranked.extend(score.map(|score| (start..self.bytes, self.api.ranked(token, *score))));
        self.reply.push(bytes, piece)
    }

    fn release_ranked(&mut self) -> impl Iterator<Item = RankedToken> {
        let answer = self.reply.answer();
        let settled = std::iter::from_fn(move || {
            self.ranked.pop_front_if(|(at, _)| at.start < answer.end || at.end <= answer.end)
        });
        settled.filter(move |(at, _)| at.end > answer.start || at.start == answer.start).map(|(_, token)| token)
    }

    /// The slot has read past the reply, and in a chat it has read a thought too. So the state is made anew, from what
    /// was delivered; the prefix cache has the prompt.
    async fn save(&mut self) -> Result<skein_proto::v1::State, Status> {
        let (config, order, shown) = (self.api.config.clone(), self.order.clone(), self.reply.answer().end);
        let (tokens, turn) = (std::mem::take(&mut self.tokens), Turn::Assistant(self.text.clone(), self.calls.clone()));
        let prompt = off_thread(move || {
            let (Prompt { state, text, .. }, bytes) = (&order.prompt, &config.bytes(&tokens)[..shown]);
            match (&order.chat, text) {
                (Some(chat), _) => chat.transcript(&config, Some(turn)),
                (None, Some(text)) => Prompt::from_text(&config, state.clone(), [text, bytes].concat()),
                (None, None) => {
                    let ends = tokens.iter().scan(0, |end, &id| {
                        *end += config.piece(id).len();
                        Some(*end)
                    });
                    let whole = &tokens[..ends.take_while(|&end| end <= shown).count()];
                    let rest = &bytes[config.bytes(whole).len()..];
                    let rest = if rest.is_empty() { Vec::new() } else { encode(&config, rest)? };
                    let ids = [&order.prompt.tokens[pending(state).len()..], whole, &rest].concat();
                    Prompt::from_tokens(&config, state.clone(), &ids)
                }
            }
        })
        .await?;
        let ValidRequest { caller, chat, save, .. } = &*self.order;
        let saved = self.api.save(*caller, prompt, chat.as_ref(), save.clone().unwrap_or_default()).await;
        saved.map(|(state, _)| state)
    }
}

fn tool_call(Call { name, arguments }: &Call) -> ToolCall {
    ToolCall { id: format!("call_{:016x}", fastrand::u64(..)), name: name.clone(), arguments: arguments.to_string() }
}
