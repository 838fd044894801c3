//! Turns one reply's tokens into the pieces that its client gets.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use skein_proto::v1::{FinishReason, RankedToken, Sample, ToolCall, Usage};
use tonic::Status;

use super::validate::ValidRequest;
use super::{ModelApi, Piece, unexpected};
use crate::control::{Logprobs, Task, Update};
use crate::models::ServedModel;
use crate::text::{self, Call, Reply};

pub(super) struct Writer {
    api: ModelApi,
    request: Arc<ValidRequest>,
    index: u32,
    reply: Reply,
    usage: Usage,
    /// The logprobs of tokens whose text is still held back, with their places among the bytes that were generated.
    held_logprobs: VecDeque<(Range<usize>, RankedToken)>,
    generated_bytes: usize,
    has_called: bool,
    /// It stays empty unless a state is to be saved.
    delivered: Delivered,
}

#[derive(Default)]
pub(super) struct Delivered {
    pub(super) tokens: Vec<u32>,
    pub(super) text: String,
    pub(super) calls: Vec<Call>,
    /// Where the answer ends among the tokens' bytes.
    pub(super) answer_end: usize,
}

/// The updates that arrived together.
#[derive(Default)]
pub(super) struct Batch {
    pub(super) cached: usize,
    pub(super) tokens: Vec<(u32, Option<Box<Logprobs>>)>,
    /// Whether the sequence could sample nothing else.
    pub(super) is_forced: bool,
    pub(super) ending: Option<Ending>,
}

pub(super) enum Ending {
    /// The end-of-text token or another stop token. It is no part of the reply, but has its logprobs.
    StopToken(u32, Option<Box<Logprobs>>),
    /// The token that showed that a grammar's text was whole. It is no part of the reply either.
    Surplus(u32, Option<Box<Logprobs>>),
    /// A stop string, the last call that is allowed, or the end of the grammar.
    Stop,
    Length,
    Failure(Status),
}

impl Writer {
    pub(super) fn new(api: ModelApi, request: Arc<ValidRequest>, index: u32) -> Self {
        Self {
            api,
            index,
            reply: request.new_reply(),
            usage: request.prompt.usage(),
            request,
            held_logprobs: VecDeque::new(),
            generated_bytes: 0,
            has_called: false,
            delivered: Delivered::default(),
        }
    }

    /// Makes a piece of the tokens, as far as the first that ends the reply.
    pub(super) fn write(&mut self, Batch { cached, tokens, is_forced, mut ending }: Batch) -> (Piece, Option<Ending>) {
        self.usage.cached_tokens += cached as u32;
        let mut piece = Piece { index: self.index, ..Piece::default() };
        if self.usage.completion_tokens == 0 {
            piece.ticket = self.request.ticket.clone();
            if self.request.has_token_ids {
                piece.prompt_token_ids.clone_from(&self.request.prompt.tokens);
            }
        }
        let mut written = text::Piece::default();
        for (token, logprobs) in tokens {
            piece.tokens.push(token);
            piece.samples.extend(self.sample(token, &logprobs, is_forced));
            self.push(token, logprobs.as_deref(), &mut written);
            if self.reply.has_ended() {
                ending = Some(Ending::Stop);
                break;
            }
        }
        let reason = match ending {
            Some(Ending::StopToken(..) | Ending::Surplus(..) | Ending::Stop) => FinishReason::Stop,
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
        if let Some(Ending::StopToken(token, logprobs) | Ending::Surplus(token, logprobs)) = &ending {
            piece.samples.extend(self.sample(*token, logprobs, is_forced));
        }
        if let Some(Ending::StopToken(token, Some(logprobs))) = &ending
            && self.request.has_logprobs
        {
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
            self.complete(&mut piece, reason);
        }
        (piece, ending)
    }

    /// Takes tokens whose pieces the client has already. It says whether the reply goes on after them.
    pub(super) fn replay(&mut self, tokens: &[u32]) -> bool {
        let unknown = self.request.has_logprobs.then(|| Box::new(Logprobs { logprob: 0., top: Vec::new() }));
        let tokens = tokens.iter().map(|&token| (token, unknown.clone())).collect();
        self.write(Batch { tokens, ..Batch::default() }).1.is_none()
    }

    /// After a replay, the last tokens' logprobs may still be due. The model gives them again.
    pub(super) async fn score_held_tokens(&mut self, generated: &[u32]) -> Result<(), Status> {
        if self.held_logprobs.is_empty() {
            return Ok(());
        }
        let held = &generated[generated.len() - self.held_logprobs.len()..];
        let from = self.request.prompt.tokens.len() + generated.len() - held.len();
        let mut job =
            self.request.prompt.job(self.model(), Task::Score { from, top_logprobs: self.request.params.top_logprobs });
        job.prompt.extend(generated);
        let (Update::Scored(scores), _) = self.api.run(self.request.caller, job).await? else {
            return Err(unexpected());
        };
        for (((_, ranked), &token), logprobs) in self.held_logprobs.iter_mut().zip(held).zip(scores) {
            *ranked = self.api.with_text(token, &logprobs);
        }
        Ok(())
    }

    pub(super) fn take_delivered(&mut self) -> Delivered {
        Delivered { answer_end: self.reply.answer().end, ..std::mem::take(&mut self.delivered) }
    }

    pub(super) fn model(&self) -> &Arc<ServedModel> {
        &self.api.model
    }

    pub(super) fn request(&self) -> &Arc<ValidRequest> {
        &self.request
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

        let bytes = self.api.model.piece(token);
        let place = self.generated_bytes..self.generated_bytes + bytes.len();
        self.generated_bytes = place.end;
        if let Some(logprobs) = logprobs.filter(|_| self.request.has_logprobs) {
            self.held_logprobs.push_back((place, self.api.with_text(token, logprobs)));
        }
        self.reply.push(bytes, written);
    }

    fn sample(&self, id: u32, logprobs: &Option<Box<Logprobs>>, forced: bool) -> Option<Sample> {
        let logprobs = logprobs.as_ref().filter(|_| self.request.has_token_ids)?;
        Some(Sample { id, logprob: logprobs.logprob, forced })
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

    fn complete(&self, last: &mut Piece, reason: FinishReason) {
        let is_call = reason == FinishReason::Stop && self.has_called;
        last.set_finish_reason(if is_call { FinishReason::ToolCalls } else { reason });
        last.usage = Some(self.usage);
        let stop = self.request.stops.iter().find(|stop| Some(stop.as_bytes()) == self.reply.stop());
        last.stop = stop.cloned().unwrap_or_default();
        last.fingerprint.clone_from(&self.api.model.fingerprint);
    }
}

fn tool_call(Call { name, arguments }: &Call) -> ToolCall {
    ToolCall { id: format!("call_{:016x}", fastrand::u64(..)), name: name.clone(), arguments: arguments.to_string() }
}
