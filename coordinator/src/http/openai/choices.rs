//! What chats and completions share: a response that is a list of choices, whole or streamed.

use std::borrow::Cow;
use std::collections::HashMap;
use std::mem::take;

use axum::response::Response;
use skein_proto::v1::{FinishReason, GenerateRequest, TokenLogprob, Usage};

use crate::api::{Buffer, Gathered, ModelApi, Piece, Replies};
use crate::http::events::{self, Encoder, Events};
use crate::http::json::{self, Encode, List, NULL, Object};
use crate::http::models::AskedModel;
use crate::http::{Call, Error, Fields, Result, options};
use crate::states::now;

pub(super) const END_OF_TEXT: &str = "<|endoftext|>";

/// A route's own part of a choice. It gathers a whole reply, or in a stream one piece at a time.
pub(super) trait Choice: Gathered + Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    /// Whether each choice has a prompt of its own. Otherwise the prompt's ids stand beside the choices, as in vLLM.
    const HAS_PROMPT: bool;

    /// Takes out what has been gathered since the last call.
    fn take(&mut self, format: Format) -> Object;
}

/// What a request says of its response's form.
#[derive(Clone, Copy)]
pub(super) struct Format {
    pub(super) is_stream: bool,
    pub(super) has_logprobs: bool,
    has_token_ids: bool,
    /// How many choices each prompt has.
    n: u32,
    usage: StreamedUsage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum StreamedUsage {
    Never,
    AtEnd,
    InEachChunk,
}

/// What both routes take from a request.
pub(super) struct Asked {
    pub(super) model: AskedModel,
    /// It has no prompt yet.
    pub(super) request: GenerateRequest,
    pub(super) format: Format,
}

impl Asked {
    pub(super) fn take(call: &Call, fields: &mut Fields, top_logprobs: Option<u32>) -> Result<Self> {
        let mut request = options::request(fields, &call.api.config.limits)?;
        request.top_logprobs = top_logprobs;
        request.save = options::save(fields)?;
        request.return_token_ids = fields.take("return_token_ids")?.unwrap_or(false);
        request.n = fields.count("n")?;
        options::add_format(&mut request, fields, "response_format")?;
        let n = request.n.unwrap_or(1);
        fields.only("best_of", n)?;

        let mut usage = StreamedUsage::Never;
        if let Some(mut options) = fields.object("stream_options")?
            && options.take("include_usage")? == Some(true)
        {
            let is_continuous = options.take("continuous_usage_stats")? == Some(true);
            usage = if is_continuous { StreamedUsage::InEachChunk } else { StreamedUsage::AtEnd };
        }
        let is_stream = fields.take("stream")?.unwrap_or(false);
        let format = Format {
            is_stream,
            has_logprobs: top_logprobs.is_some(),
            has_token_ids: request.return_token_ids,
            n,
            usage,
        };
        Ok(Self { model: AskedModel::take(fields)?, request, format })
    }
}

pub(super) async fn respond<C: Choice>(
    api: &ModelApi,
    model: String,
    format: Format,
    replies: Replies,
) -> Result<Response> {
    let mut envelope = Envelope {
        id: format!("{}{:024x}", C::ID_PREFIX, fastrand::u128(..1 << 96)),
        created: now(),
        model,
        fingerprint: api.model.fingerprint.clone(),
        prompt_ids: None,
        usage: Usage::default(),
        format,
    };
    if format.is_stream {
        let so_far = Usage { prompt_tokens: replies.prompt_tokens, ..Usage::default() };
        return Ok(events::respond(replies, Chunks::<C> { envelope, open: HashMap::new(), so_far }));
    }
    let mut lease = api.server.lease();
    let finish = |mut choice: Gathering<C>, last: &Piece| {
        let mut item = Buffer::default();
        if last.index > 0 {
            item.put(b",");
        }
        envelope.choice(&mut choice, last).encode(&mut item);
        item
    };
    let choices = List(replies.gather(&mut lease, finish).await?);
    json::respond(lease, envelope.around(C::OBJECT, choices).with("usage", usage(envelope.usage)))
}

struct Envelope {
    id: String,
    created: u64,
    model: String,
    fingerprint: String,
    /// They wait here for the next response or chunk.
    prompt_ids: Option<List>,
    format: Format,
    /// That of the replies which have ended.
    usage: Usage,
}

impl Envelope {
    /// Completes a choice after a piece, and counts its tokens. A prompt counts once, however many replies it has.
    fn choice<C: Choice>(&mut self, gathering: &mut Gathering<C>, piece: &Piece) -> Object {
        let reason = match piece.finish_reason() {
            FinishReason::Unspecified => None,
            FinishReason::Stop => Some("stop"),
            FinishReason::Length => Some("length"),
            FinishReason::ToolCalls => Some("tool_calls"),
        };
        let mut choice = gathering.choice.take(self.format).with("index", piece.index).with("finish_reason", reason);
        if self.format.has_token_ids {
            choice.set("token_ids", take(&mut gathering.ids));
            choice.set("token_logprobs", take(&mut gathering.logprobs));
            choice.set("token_forced", take(&mut gathering.forced));
            match gathering.prompt_ids.take() {
                Some(ids) if C::HAS_PROMPT => choice.set("prompt_token_ids", ids),
                Some(ids) => self.prompt_ids = Some(ids),
                None => {}
            }
        }
        if let Some(state) = &piece.state {
            choice.set("state", &state.id);
        } else if !piece.save_error.is_empty() {
            choice.set("save_error", &piece.save_error);
        }
        if let Some(usage) = piece.usage {
            let total = &mut self.usage;
            total.completion_tokens = total.completion_tokens.saturating_add(usage.completion_tokens);
            total.reasoning_tokens = total.reasoning_tokens.saturating_add(usage.reasoning_tokens);
            if piece.index.is_multiple_of(self.format.n) {
                total.prompt_tokens = total.prompt_tokens.saturating_add(usage.prompt_tokens);
                total.cached_tokens = total.cached_tokens.saturating_add(usage.cached_tokens);
            }
        }
        choice
    }

    fn around(&mut self, object: &str, choices: List) -> Object {
        let response = Object::new()
            .with("id", &self.id)
            .with("object", object)
            .with("created", self.created)
            .with("model", &self.model)
            .with("system_fingerprint", &self.fingerprint)
            .with("choices", choices);
        match self.prompt_ids.take() {
            Some(ids) => response.with("prompt_token_ids", ids),
            None => response,
        }
    }
}

/// A route's own part of a choice, and the samples that `return_token_ids` adds to it.
#[derive(Default)]
struct Gathering<C> {
    choice: C,
    prompt_ids: Option<List>,
    ids: List,
    logprobs: List,
    forced: List,
}

impl<C: Choice> Gathered for Gathering<C> {
    fn add(&mut self, piece: &Piece) {
        self.choice.add(piece);
        if !piece.prompt_token_ids.is_empty() {
            self.prompt_ids = Some(piece.prompt_token_ids.iter().collect());
        }
        for sample in &piece.samples {
            self.ids.push(sample.id);
            self.logprobs.push(sample.logprob);
            self.forced.push(sample.forced);
        }
    }

    fn size(&self) -> usize {
        let lists = [&self.ids, &self.logprobs, &self.forced].into_iter().chain(&self.prompt_ids);
        self.choice.size() + lists.map(|list| list.0.len()).sum::<usize>()
    }
}

struct Chunks<C> {
    envelope: Envelope,
    /// The choices that have begun and not ended, by index.
    open: HashMap<u32, Gathering<C>>,
    so_far: Usage,
}

impl<C: Choice> Encoder for Chunks<C> {
    fn begin(&mut self, _: &mut Events) {}

    fn add(&mut self, piece: &Piece, events: &mut Events) {
        let open = self.open.entry(piece.index).or_default();
        open.add(piece);
        let choice = self.envelope.choice(open, piece);
        if piece.usage.is_some() {
            self.open.remove(&piece.index);
        }
        self.so_far.completion_tokens += piece.tokens.len() as u32;

        let chunk = self.envelope.around(C::CHUNK_OBJECT, List::from_iter([choice]));
        events.send(match self.envelope.format.usage {
            StreamedUsage::Never => chunk,
            StreamedUsage::AtEnd => chunk.with("usage", NULL),
            StreamedUsage::InEachChunk => chunk.with("usage", usage(self.so_far)),
        });
    }

    async fn finish(self, events: &mut Events) {
        let Self { mut envelope, .. } = self;
        if envelope.format.usage != StreamedUsage::Never {
            events.send(envelope.around(C::CHUNK_OBJECT, List::default()).with("usage", usage(envelope.usage)));
        }
        events.send_verbatim("data: [DONE]\n\n");
    }

    fn fail(self, error: Error, events: &mut Events) {
        events.send(error.for_openai());
    }
}

fn usage(usage: Usage) -> Object {
    Object::new()
        .with("prompt_tokens", usage.prompt_tokens)
        .with("completion_tokens", usage.completion_tokens)
        .with("total_tokens", u64::from(usage.prompt_tokens) + u64::from(usage.completion_tokens))
        .with("prompt_tokens_details", Object::new().with("cached_tokens", usage.cached_tokens))
        .with("completion_tokens_details", Object::new().with("reasoning_tokens", usage.reasoning_tokens))
}

/// A token as OpenAI spells it. Different tokens never look alike.
pub(super) fn spelling(token: &TokenLogprob) -> Cow<'_, str> {
    match str::from_utf8(&token.piece) {
        Ok("") if token.id == 0 => END_OF_TEXT.into(),
        Ok("") => format!("<|{}|>", token.id).into(),
        Ok(text) => text.into(),
        Err(_) => format!("bytes:{}", token.piece.escape_ascii()).into(),
    }
}
