//! A reply as Anthropic's message, and as the events that build one.

use skein_proto::v1::FinishReason;

use crate::api::Piece;
use crate::http::Error;
use crate::http::blocks::{Block, Blocks, Change, Kind};
use crate::http::events::{Encoder, Events};
use crate::http::json::{List, Object, Verbatim, typed};

/// Clients keep a thought only if it has a signature. Nothing checks it, since earlier thoughts are never read.
const SIGNATURE: &str = "unsigned";

pub(super) struct Reply {
    id: String,
    model: String,
    fingerprint: String,
    pub(super) blocks: Blocks,
}

impl Reply {
    pub(super) fn new(model: String, fingerprint: String, prompt_tokens: u32) -> Self {
        let mut blocks = Blocks::default();
        blocks.usage.prompt_tokens = prompt_tokens;
        Self { id: format!("msg_{:024x}", fastrand::u128(..1 << 96)), model, fingerprint, blocks }
    }

    pub(super) fn message(&self) -> Object {
        self.ending()
            .with("id", &self.id)
            .with("type", "message")
            .with("role", "assistant")
            .with("model", &self.model)
            .with("system_fingerprint", &self.fingerprint)
            .with("content", self.blocks.all.iter().map(whole_block).collect::<List>())
            .with("usage", self.usage())
    }

    fn ending(&self) -> Object {
        let stop = Some(&self.blocks.stop).filter(|stop| !stop.is_empty());
        let (reason, stop) = match self.blocks.finish_reason {
            FinishReason::Unspecified => (None, None),
            FinishReason::Stop if stop.is_some() => (Some("stop_sequence"), stop),
            FinishReason::Stop => (Some("end_turn"), None),
            FinishReason::Length => (Some("max_tokens"), None),
            FinishReason::ToolCalls => (Some("tool_use"), None),
        };
        Object::new().with("stop_reason", reason).with("stop_sequence", stop)
    }

    /// Here the input does not include what was cached.
    fn usage(&self) -> Object {
        let usage = self.blocks.usage;
        Object::new()
            .with("input_tokens", usage.prompt_tokens.saturating_sub(usage.cached_tokens))
            .with("cache_creation_input_tokens", 0)
            .with("cache_read_input_tokens", usage.cached_tokens)
            .with("output_tokens", usage.completion_tokens)
    }

    fn send_change(&self, change: Change, events: &mut Events) {
        match change {
            Change::Start(index) => {
                let block = empty_block(&self.blocks.all[index].kind);
                send(events, "content_block_start", Object::new().with("index", index).with("content_block", block));
            }
            Change::Grow(index, new) => {
                let block = &self.blocks.all[index];
                let (kind, field) = match block.kind {
                    Kind::Thought => ("thinking_delta", "thinking"),
                    Kind::Text => ("text_delta", "text"),
                    Kind::Call { .. } => ("input_json_delta", "partial_json"),
                };
                send_delta(events, index, typed(kind).with(field, &block.text[new]));
            }
            Change::Stop(index) => {
                if self.blocks.all[index].kind == Kind::Thought {
                    send_delta(events, index, typed("signature_delta").with("signature", SIGNATURE));
                }
                send(events, "content_block_stop", Object::new().with("index", index));
            }
        }
    }
}

impl Encoder for Reply {
    fn begin(&mut self, events: &mut Events) {
        send(events, "message_start", Object::new().with("message", self.message()));
    }

    fn add(&mut self, piece: &Piece, events: &mut Events) {
        for change in self.blocks.add(piece) {
            self.send_change(change, events);
        }
    }

    async fn finish(self, events: &mut Events) {
        send(events, "message_delta", Object::new().with("delta", self.ending()).with("usage", self.usage()));
        send(events, "message_stop", Object::new());
    }

    fn fail(self, error: Error, events: &mut Events) {
        events.send_named("error", error.for_anthropic());
    }
}

fn whole_block(Block { kind, text }: &Block) -> Object {
    match kind {
        Kind::Thought => typed("thinking").with("thinking", text).with("signature", SIGNATURE),
        Kind::Text => typed("text").with("text", text),
        Kind::Call { id, name } => {
            typed("tool_use").with("id", id).with("name", name).with("input", Verbatim(Some(text)))
        }
    }
}

fn empty_block(kind: &Kind) -> Object {
    match kind {
        Kind::Thought => typed("thinking").with("thinking", "").with("signature", ""),
        Kind::Text => typed("text").with("text", ""),
        Kind::Call { id, name } => typed("tool_use").with("id", id).with("name", name).with("input", Object::new()),
    }
}

fn send_delta(events: &mut Events, index: usize, delta: Object) {
    send(events, "content_block_delta", Object::new().with("index", index).with("delta", delta));
}

fn send(events: &mut Events, name: &str, fields: Object) {
    events.send_named(name, fields.with("type", name));
}
