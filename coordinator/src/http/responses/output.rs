//! A reply as OpenAI's response, and as the events that build one.

use axum::http::StatusCode;
use skein_proto::v1::FinishReason;

use crate::api::Piece;
use crate::http::blocks::{Block, Blocks, Change, Kind};
use crate::http::events::{Encoder, Events};
use crate::http::json::{EMPTY_LIST, Encode, List, NULL, Object, encoded, typed};
use crate::http::{Call, Error};
use crate::responses::{ID_PREFIX, Item};
use crate::states::now;

pub(super) const THOUGHT_PREFIX: &str = "rs_";

/// What a request says of its response's form.
pub(super) struct Form {
    /// The fields that a response repeats from its request.
    pub(super) settings: Object,
    pub(super) is_stream: bool,
    pub(super) is_stored: bool,
    /// Some clients show only a summary of the thought. They get all of it as that.
    pub(super) wants_summary: bool,
}

pub(super) struct Output {
    call: Call,
    id: String,
    created: u64,
    form: Form,
    /// The conversation before this reply, if it is to be stored.
    input: Vec<Item>,
    pub(super) blocks: Blocks,
    next_event: u64,
}

/// The names that the events of one kind of text have.
struct TextNames {
    part_events: &'static str,
    text_events: &'static str,
    index: &'static str,
}

const ANSWER: TextNames = TextNames { part_events: "content_part", text_events: "output_text", index: "content_index" };
const THOUGHT: TextNames = TextNames { text_events: "reasoning_text", ..ANSWER };
const SUMMARY: TextNames =
    TextNames { part_events: "reasoning_summary_part", text_events: "reasoning_summary_text", index: "summary_index" };

/// An item's id has its response's id and its index in it. This gives those back.
pub(super) fn place_of_item(id: &str) -> Option<(String, usize)> {
    let (_prefix, rest) = id.split_once('_')?;
    let (response, index) = rest.split_once('_')?;
    Some((format!("{ID_PREFIX}{response}"), index.parse().ok()?))
}

impl Output {
    pub(super) fn new(call: Call, form: Form, input: Vec<Item>) -> Self {
        Self {
            id: call.api.responses.new_id(),
            created: now(),
            input: if form.is_stored { input } else { Vec::new() },
            call,
            form,
            blocks: Blocks::default(),
            next_event: 0,
        }
    }

    /// The response, once it has been stored. If that fails, the reply is still whole, and says that it was not stored.
    pub(super) async fn complete(&mut self) -> Object {
        let response = match self.blocks.finish_reason {
            FinishReason::Length => {
                let details = Object::new().with("reason", "max_output_tokens");
                self.response("incomplete", details, NULL)
            }
            _ => self.response("completed", NULL, NULL).with("completed_at", now()),
        };
        let response = response.with("usage", self.usage());
        if !self.form.is_stored {
            return response.with("store", false);
        }
        let stored = response.clone().with("store", true);
        let input = std::mem::take(&mut self.input);
        match self.call.api.responses.save(self.call.caller.identity, &self.id, input, encoded(stored.clone())).await {
            Ok(()) => stored,
            Err(status) => response.with("store", false).with("save_error", status.message()),
        }
    }

    fn response(&self, status: &str, incomplete_details: impl Encode, error: impl Encode) -> Object {
        (self.form.settings.clone())
            .with("id", &self.id)
            .with("object", "response")
            .with("created_at", self.created)
            .with("status", status)
            .with("incomplete_details", incomplete_details)
            .with("error", error)
            .with("output", (0..self.blocks.all.len()).map(|index| self.whole_item(index)).collect::<List>())
    }

    fn usage(&self) -> Object {
        let usage = self.blocks.usage;
        let input_details = Object::new().with("cached_tokens", usage.cached_tokens).with("cache_write_tokens", 0);
        Object::new()
            .with("input_tokens", usage.prompt_tokens)
            .with("input_tokens_details", input_details)
            .with("output_tokens", usage.completion_tokens)
            .with("output_tokens_details", Object::new().with("reasoning_tokens", usage.reasoning_tokens))
            .with("total_tokens", u64::from(usage.prompt_tokens) + u64::from(usage.completion_tokens))
    }

    fn whole_item(&self, index: usize) -> Object {
        let status = if self.blocks.is_cut_off(index) { "incomplete" } else { "completed" };
        self.item(index, Some(&self.blocks.all[index].text)).with("status", status)
    }

    /// Without `text`, the item is as it starts.
    fn item(&self, index: usize, text: Option<&str>) -> Object {
        let kind = &self.blocks.all[index].kind;
        let parts: List = text.map(|text| self.part(kind, text)).into_iter().collect();
        let item = match kind {
            Kind::Thought if self.form.wants_summary => typed("reasoning").with("summary", parts),
            Kind::Thought => typed("reasoning").with("summary", EMPTY_LIST).with("content", parts),
            Kind::Text => typed("message").with("role", "assistant").with("content", parts),
            Kind::Call { id, name } => {
                typed("function_call").with("call_id", id).with("name", name).with("arguments", text.unwrap_or(""))
            }
        };
        item.with("id", self.item_id(index))
    }

    fn part(&self, kind: &Kind, text: &str) -> Object {
        let part = match kind {
            Kind::Thought if self.form.wants_summary => typed("summary_text"),
            Kind::Thought => typed("reasoning_text"),
            _ => typed("output_text").with("annotations", EMPTY_LIST).with("logprobs", EMPTY_LIST),
        };
        part.with("text", text)
    }

    fn item_id(&self, index: usize) -> String {
        let prefix = match self.blocks.all[index].kind {
            Kind::Thought => THOUGHT_PREFIX,
            Kind::Text => "msg_",
            Kind::Call { .. } => "fc_",
        };
        format!("{prefix}{}_{index}", &self.id[ID_PREFIX.len()..])
    }

    /// The events for a change, each with its name after `response.`.
    fn events_of(&self, change: Change) -> Vec<(String, Object)> {
        let (Change::Start(index) | Change::Grow(index, _) | Change::Stop(index)) = change;
        let Block { kind, text } = &self.blocks.all[index];
        let item_event = |name: &str, item| (name.into(), Object::new().with("output_index", index).with("item", item));
        let added = || item_event("output_item.added", self.item(index, None).with("status", "in_progress"));
        let done = || item_event("output_item.done", self.whole_item(index));
        let in_item = || Object::new().with("item_id", self.item_id(index)).with("output_index", index);

        let names = match kind {
            Kind::Thought if self.form.wants_summary => SUMMARY,
            Kind::Thought => THOUGHT,
            Kind::Text => ANSWER,
            Kind::Call { name, .. } => {
                let arguments = |stage, fields| (format!("function_call_arguments.{stage}"), fields);
                return match change {
                    Change::Start(_) => vec![added()],
                    Change::Grow(_, new) => vec![arguments("delta", in_item().with("delta", &text[new]))],
                    Change::Stop(_) => {
                        vec![arguments("done", in_item().with("name", name).with("arguments", text)), done()]
                    }
                };
            }
        };
        let part_event = |stage, text: &str| {
            (
                format!("{}.{stage}", names.part_events),
                in_item().with(names.index, 0).with("part", self.part(kind, text)),
            )
        };
        let text_event = |stage, field, text: &str| {
            let mut fields = in_item().with(names.index, 0).with(field, text);
            if *kind == Kind::Text {
                fields.set("logprobs", EMPTY_LIST);
            }
            (format!("{}.{stage}", names.text_events), fields)
        };
        match change {
            Change::Start(_) => vec![added(), part_event("added", "")],
            Change::Grow(_, new) => vec![text_event("delta", "delta", &text[new])],
            Change::Stop(_) => vec![text_event("done", "text", text), part_event("done", text), done()],
        }
    }

    fn send(&mut self, name: &str, fields: Object, events: &mut Events) {
        let name = format!("response.{name}");
        events.send_named(&name, fields.with("type", &name).with("sequence_number", self.next_event));
        self.next_event += 1;
    }

    fn send_response(&mut self, name: &str, response: Object, events: &mut Events) {
        self.send(name, Object::new().with("response", response), events);
    }
}

impl Encoder for Output {
    fn begin(&mut self, events: &mut Events) {
        for name in ["created", "in_progress"] {
            self.send_response(name, self.response("in_progress", NULL, NULL), events);
        }
    }

    fn add(&mut self, piece: &Piece, events: &mut Events) {
        for change in self.blocks.add(piece) {
            for (name, fields) in self.events_of(change) {
                self.send(&name, fields, events);
            }
        }
    }

    async fn finish(mut self, events: &mut Events) {
        let name = if self.blocks.finish_reason == FinishReason::Length { "incomplete" } else { "completed" };
        let response = self.complete().await;
        self.send_response(name, response, events);
    }

    fn fail(mut self, error: Error, events: &mut Events) {
        let code = match error.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_exceeded",
            status if status.is_client_error() => "invalid_prompt",
            _ => "server_error",
        };
        let response = self.response("failed", NULL, Object::new().with("code", code).with("message", error.message));
        self.send_response("failed", response, events);
    }
}
