//! One request's stream of pieces. Dropping it cancels the request.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use skein_proto::v1::{FinishReason, GenerateStreamResponse, Usage};
use tokio::time::{Instant, Sleep};
use tokio_stream::Stream;
use tonic::Status;

use super::caller::too_late;
use super::not_finite;
use crate::Config;
use crate::control::{Finish, Update};
use crate::driver::{Updates, stopping};
use crate::text::{Piece, Reply};

/// The most tokens that are joined into one piece.
const PIECE_TOKENS: usize = 1024;

pub(crate) struct Generation {
    config: Arc<Config>,
    /// Gone once the reply has ended.
    updates: Option<Updates>,
    /// An error that follows the piece which was sent last.
    failure: Option<Status>,
    reply: Reply,
    usage: Usage,
    deadline: Option<Pin<Box<Sleep>>>,
}

impl Generation {
    pub(super) fn new(
        config: Arc<Config>,
        updates: Updates,
        reply: Reply,
        prompt_tokens: usize,
        deadline: Option<Instant>,
    ) -> Self {
        let usage = Usage { prompt_tokens: prompt_tokens as u32, completion_tokens: 0 };
        Self {
            config,
            updates: Some(updates),
            failure: None,
            reply,
            usage,
            deadline: deadline.map(|time| Box::pin(tokio::time::sleep_until(time))),
        }
    }

    fn piece(&mut self, updates: Vec<Result<Update, Box<Status>>>) -> GenerateStreamResponse {
        let (mut piece, mut tokens) = (Piece::default(), Vec::new());
        let ending = updates.into_iter().find_map(|update| match update {
            Ok(Update::Token(token)) => {
                tokens.push(token);
                let bytes = self.config.tokenizer.as_ref().map_or(&[][..], |tokenizer| tokenizer.piece(token));
                self.reply.push(bytes, &mut piece).then_some(Ok(FinishReason::Stop))
            }
            Ok(Update::Finished(Finish::Stop)) => Some(Ok(FinishReason::Stop)),
            Ok(Update::Finished(Finish::Length)) => Some(Ok(FinishReason::Length)),
            Ok(_) => Some(Err(not_finite())),
            Err(status) => Some(Err(*status)),
        });
        self.usage.completion_tokens += tokens.len() as u32;

        let mut response = GenerateStreamResponse { tokens, ..Default::default() };
        if let Some(ending) = ending {
            self.updates = None;
            match ending {
                Ok(reason) => {
                    self.reply.finish(&mut piece);
                    (response.finish_reason, response.usage) = (reason.into(), Some(self.usage));
                }
                Err(status) => self.failure = Some(status),
            }
        }
        GenerateStreamResponse { text: piece.text, reasoning: piece.reasoning, ..response }
    }
}

impl Stream for Generation {
    type Item = Result<GenerateStreamResponse, Status>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.updates.is_some()
            && self.deadline.as_mut().is_some_and(|deadline| deadline.as_mut().poll(context).is_ready())
        {
            (self.updates, self.failure) = (None, Some(too_late()));
        }
        if let Some(receiver) = &mut self.updates {
            let mut updates = Vec::new();
            if ready!(receiver.poll_recv_many(context, &mut updates, PIECE_TOKENS)) == 0 {
                updates.push(Err(stopping().into()));
            }
            let piece = self.piece(updates);
            if self.failure.is_none() || !piece.tokens.is_empty() {
                return Poll::Ready(Some(Ok(piece)));
            }
        }
        Poll::Ready(self.failure.take().map(Err))
    }
}
