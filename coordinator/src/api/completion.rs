//! One request for each of several prompts, whose replies may begin with an echo of their prompt.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use skein_model::Tokenizer;
use skein_proto::v1::generate_request::Prompt;
use skein_proto::v1::{FinishReason, GenerateRequest, ScoreRequest, TokenIds, Usage, score_request};
use tonic::Status;

use super::generation::PIECE_ENTRIES;
use super::scoring::Next;
use super::validate::{self, entries_per_token};
use super::{Caller, Input, ModelApi, Piece, Pieces, Replies, require, within};
use crate::control::Logprobs;

/// How many of one call's replies are queued at once.
const AT_ONCE: u32 = 256;

/// Reply `r` to prompt `p` has the index `p × n + r`.
pub(crate) struct Completion {
    /// It has no prompt. With `echo`, its `max_tokens` may be 0.
    pub(crate) request: GenerateRequest,
    pub(crate) prompts: Vec<Input>,
    pub(crate) echo: bool,
}

impl ModelApi {
    pub(crate) async fn complete(&self, caller: Caller, completion: Completion) -> Result<Replies, Status> {
        let Completion { request, prompts, echo } = completion;
        let n = self.check_completion(&request, &prompts, echo)?;

        // A fault of the first prompt, or of all, fails the call before a stream has begun.
        let mut prompts = prompts.into_iter();
        let first = prompts.next().ok_or_else(|| Status::invalid_argument("there is no prompt"))?;
        let first = self.complete_one(caller, request.clone(), first, echo).await?;
        if prompts.len() == 0 {
            return Ok(first);
        }

        let api = self.clone();
        let others = stream::iter(prompts.zip(1..)).map(move |(prompt, number)| {
            let api = api.clone();
            let request = request.clone();
            let start = async move { api.complete_one(caller, request, prompt, echo).await.map(Replies::pieces) };
            let renumber = move |piece: Piece| Piece { index: number * n + piece.index, ..piece };
            stream::once(start).try_flatten().map_ok(renumber).boxed()
        });
        let pieces = stream::iter([first.pieces]).chain(others).flatten_unordered(AT_ONCE.div_ceil(n) as usize);
        let reader_timeout = Some(self.model.limits.reader_timeout);
        Ok(Replies { prompt_tokens: first.prompt_tokens, pieces: pieces.boxed(), reader_timeout })
    }

    /// Checks what concerns all the prompts together, and gives the number of replies to each.
    fn check_completion(&self, request: &GenerateRequest, prompts: &[Input], echo: bool) -> Result<u32, Status> {
        within("the number of prompts is", prompts.len(), self.model.limits.max_inputs, "max-inputs")?;
        let n = validate::replies(&self.model.limits, request)?;
        let has_one_reply = prompts.len() == 1 && request.max_tokens != Some(0);
        require(request.save.is_none() || has_one_reply, "saving a state takes one prompt, and a reply to it")?;
        require(request.suffix.is_empty() || !echo, "`echo` and `suffix` rule each other out")?;

        let mut tokens = prompts.len() * request.max_tokens.unwrap_or(0) as usize;
        for prompt in prompts.iter().filter(|_| echo) {
            tokens += match prompt {
                // No token is shorter than a byte.
                Input::Text(text) => text.len(),
                Input::Tokens(ids) => ids.len(),
            };
        }
        let top_logprobs = validate::top_logprobs(&self.model, request.top_logprobs)?;
        let top_logprobs = top_logprobs.or(request.return_token_ids.then_some(0));
        validate::check_response(&self.model, tokens.saturating_mul(n as usize), top_logprobs)?;
        Ok(n)
    }

    async fn complete_one(
        &self,
        caller: Caller,
        mut request: GenerateRequest,
        prompt: Input,
        echo: bool,
    ) -> Result<Replies, Status> {
        let echo = if echo { Some(Arc::new(self.echo(caller, &request, prompt.clone()).await?)) } else { None };
        request.prompt = Some(match prompt {
            // No text is the start of a new document.
            Input::Text(text) if text.is_empty() && request.state.is_empty() && request.suffix.is_empty() => {
                let ids = self.model.tokenizer.as_deref().into_iter().filter_map(Tokenizer::end_of_text).collect();
                Prompt::Tokens(TokenIds { ids })
            }
            Input::Text(text) => Prompt::Text(text),
            Input::Tokens(ids) => Prompt::Tokens(TokenIds { ids }),
        });
        let Some(echo) = echo else { return self.generate(caller, request).await };

        let indexes = 0..request.n.unwrap_or(1);
        let api = self.clone();
        let echoes = stream::iter(indexes.clone()).flat_map(move |index| echo.clone().pieces(api.clone(), index));
        let (prompt_tokens, rest) = if request.max_tokens == Some(0) {
            let prompt_tokens = self.count_tokens(caller, GenerateRequest { max_tokens: None, ..request }).await?;
            let usage = Some(Usage { prompt_tokens, ..Usage::default() });
            let last = Piece { finish_reason: FinishReason::Length.into(), usage, ..Piece::default() };
            (prompt_tokens, stream::iter(indexes).map(move |index| Ok(Piece { index, ..last.clone() })).boxed())
        } else {
            let replies = self.generate(caller, request).await?;
            (replies.prompt_tokens, replies.pieces)
        };
        let reader_timeout = Some(self.model.limits.reader_timeout);
        Ok(Replies { prompt_tokens, pieces: echoes.chain(rest).boxed(), reader_timeout })
    }

    async fn echo(&self, caller: Caller, request: &GenerateRequest, prompt: Input) -> Result<Echo, Status> {
        let tokens = match prompt {
            Input::Text(text) => self.tokenize(caller, text).await?,
            Input::Tokens(ids) => ids,
        };
        let mut logprobs = Vec::new();
        if request.top_logprobs.is_some() && !tokens.is_empty() {
            let state = request.state.clone();
            let follows_text = self.load(caller, &state).await?.is_some_and(|state| state.context.tokens > 0);
            if tokens.len() > 1 || follows_text {
                let input = Some(score_request::Input::Tokens(TokenIds { ids: tokens.clone() }));
                let score = ScoreRequest { input, state, top_logprobs: request.top_logprobs, ..Default::default() };
                let next = if request.max_tokens == Some(0) { Next::Nothing } else { Next::Reply };
                logprobs = self.score_before(caller, score, next).await?.logprobs;
            }
            if logprobs.len() < tokens.len() {
                logprobs.insert(0, Logprobs { logprob: f32::NAN, top: Vec::new() });
            }
        }
        Ok(Echo { tokens, logprobs })
    }
}

struct Echo {
    tokens: Vec<u32>,
    /// None, or one for each token. Unless a state's text comes before it, the first token's is NaN.
    logprobs: Vec<Logprobs>,
}

impl Echo {
    /// The first piece has all the text. The logprobs, which are far larger, are spread over as many as it takes.
    fn pieces(self: Arc<Self>, api: ModelApi, index: u32) -> Pieces {
        let top_logprobs = self.logprobs.last().map(|last| last.top.len());
        let step = PIECE_ENTRIES / entries_per_token(top_logprobs);
        let starts = (0..self.logprobs.len().max(1)).step_by(step);
        let pieces = stream::iter(starts).map(move |start| {
            let mut piece = Piece { index, ..Piece::default() };
            if start == 0 {
                piece.text = String::from_utf8_lossy(&api.model.bytes(&self.tokens)).into();
            }
            let places = self.tokens[start..].iter().zip(&self.logprobs[start..]).take(step);
            piece.logprobs = places.map(|(&id, logprobs)| api.with_text(id, logprobs)).collect();
            piece
        });
        // Nothing here waits, so other tasks must be given their turn.
        let after_a_turn = async |piece| {
            tokio::task::yield_now().await;
            Ok(piece)
        };
        pieces.then(after_a_turn).boxed()
    }
}
