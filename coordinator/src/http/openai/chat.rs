//! `/v1/chat/completions`.

use std::borrow::Cow;
use std::mem::take;

use axum::response::Response;
use serde::Serialize;
use skein_proto::v1::{Chat, RankedToken, Role, TokenLogprob, ToolCall};

use super::choices::{self, Asked, Choice, Format, spelling};
use crate::api::{Gathered, Piece};
use crate::http::conversation::{self, Message};
use crate::http::json::{List, NULL, Object, Text};
use crate::http::{Call, Fields, JsonBody, Result, options};

pub(super) async fn create(call: Call, body: JsonBody) -> Result<Response> {
    let Asked { model, mut request, format } = call.read(body, |fields| translate(&call, fields)).await?;
    let (api, model) = call.resolve(model, &mut request.state).await?;
    let replies = api.generate(call.caller, request).await?;
    choices::respond::<ChatChoice>(&api, model, format, replies).await
}

fn translate(call: &Call, mut fields: Fields) -> Result<Asked> {
    let top_logprobs = match (fields.take("logprobs")?, fields.count("top_logprobs")?) {
        (Some(true), count) => Some(count.unwrap_or(0)),
        (_, None | Some(0)) => None,
        _ => return Err(fields.error("top_logprobs", "needs `logprobs` to be true")),
    };
    let mut asked = Asked::take(call, &mut fields, top_logprobs)?;
    let mut chat = Chat::default();
    conversation::take_openai_tools(&mut chat, &mut fields)?;
    conversation::take_thinking(&mut chat, &mut fields)?;
    if let Some(mut reasoning) = fields.object("reasoning")? {
        conversation::take_effort(&mut chat, &mut reasoning, "effort")?;
        match reasoning.take("enabled")? {
            Some(true) => chat.think = true,
            Some(false) => chat.think_budget = Some(0),
            None => {}
        }
        reasoning.finish(&["summary"])?;
    }

    let mut messages = fields.each("messages", message)?;
    match fields.take("continue_final_message")? {
        Some(true) => fields.only("add_generation_prompt", false)?,
        // An empty message from the user ends an answer that would be continued.
        Some(false) => messages.push(Message::new(Role::User, String::new())),
        None => {}
    }
    let may_think = chat.think_budget.map_or(chat.think || chat.effort != 0, |budget| budget > 0);
    conversation::set_prompt(&mut asked.request, chat, messages);

    fields.only("add_generation_prompt", true)?;
    if may_think {
        fields.only("include_reasoning", true)?;
    }
    // This chooses among `functions`, which are refused.
    if fields.text("function_call").is_some_and(|mode| mode != "none" && mode != "auto") {
        return Err(fields.error("function_call", "is not supported; use `tool_choice`"));
    }
    fields.only("modalities", ["text"])?;
    fields.only("verbosity", "medium")?;
    fields.refuse("web_search_options")?;
    options::finish(fields, &["reasoning_format", "include_reasoning"])?;
    Ok(asked)
}

fn message(mut fields: Fields) -> Result<Message> {
    let role = conversation::role(&mut fields)?;
    let mut content = conversation::content(&mut fields, "content")?;
    fields.refuse("audio")?;
    fields.only("images", Vec::<String>::new())?;
    if role == Role::Tool {
        return Ok(Message::result(fields.text("tool_call_id"), content));
    }
    content += &fields.text("refusal").unwrap_or_default();
    if let Some(name) = fields.text("name").filter(|name| !name.is_empty() && !content.is_empty()) {
        content = format!("{name}: {content}");
    }

    let mut calls = fields.each("tool_calls", |mut call| {
        let id = call.text("id").unwrap_or_default();
        // The input of a custom tool is not JSON, so such a call has only its name.
        let function = call.object("function")?.or(call.object("custom")?);
        Ok(earlier_call(id, function.unwrap_or(call)))
    })?;
    calls.extend(fields.object("function_call")?.map(|function| earlier_call(String::new(), function)));
    Ok(Message { calls, ..Message::new(role, content) })
}

fn earlier_call(id: String, mut function: Fields) -> ToolCall {
    let name = function.text("name").unwrap_or_default();
    ToolCall { id, name, arguments: conversation::text_or_json(&mut function, "arguments") }
}

#[derive(Default)]
struct ChatChoice {
    content: Text,
    reasoning: Text,
    calls: Vec<ToolCall>,
    call_bytes: usize,
    logprobs: List,
    /// Whether a chunk has been sent, and how many calls.
    has_begun: bool,
    sent_calls: usize,
}

impl Gathered for ChatChoice {
    fn add(&mut self, piece: &Piece) {
        self.content.push(&piece.text);
        self.reasoning.push(&piece.reasoning);
        for call in &piece.tool_calls {
            self.call_bytes += size_of::<ToolCall>() + call.id.len() + call.name.len() + call.arguments.len();
            self.calls.push(call.clone());
        }
        for RankedToken { token, top } in &piece.logprobs {
            // The end-of-text token is no part of the content.
            if let Some(token) = token.as_ref().filter(|token| !token.piece.is_empty()) {
                let top_logprobs = Some(top.iter().map(Logprob::of).collect());
                self.logprobs.push(Logprob { top_logprobs, ..Logprob::of(token) });
            }
        }
    }

    fn size(&self) -> usize {
        self.content.0.len() + self.reasoning.0.len() + self.call_bytes + self.logprobs.0.len()
    }
}

impl Choice for ChatChoice {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    const HAS_PROMPT: bool = false;

    fn take(&mut self, format: Format) -> Object {
        let is_first = !self.has_begun;
        self.has_begun = true;
        let mut message = Object::new();
        if is_first {
            message = message.with("role", "assistant").with("refusal", NULL);
        }
        if !self.content.0.is_empty() || (is_first && self.calls.is_empty()) {
            message.set("content", take(&mut self.content));
        } else if is_first {
            message.set("content", NULL);
        }
        if !self.reasoning.0.is_empty() {
            message.set("reasoning_content", take(&mut self.reasoning));
        }
        if !self.calls.is_empty() {
            message.set("tool_calls", self.take_calls(format));
        }

        let choice = Object::new().with(if format.is_stream { "delta" } else { "message" }, message);
        if !format.has_logprobs {
            return choice.with("logprobs", NULL);
        }
        choice.with("logprobs", Object::new().with("content", take(&mut self.logprobs)).with("refusal", NULL))
    }
}

impl ChatChoice {
    fn take_calls(&mut self, format: Format) -> List {
        let mut calls = List::default();
        for ToolCall { id, name, arguments } in self.calls.drain(..) {
            let function = Object::new().with("name", name).with("arguments", arguments);
            let mut call = Object::new().with("id", id).with("type", "function").with("function", function);
            if format.is_stream {
                call.set("index", self.sent_calls);
            }
            self.sent_calls += 1;
            calls.push(call);
        }
        calls
    }
}

#[derive(Serialize)]
struct Logprob<'a> {
    token: Cow<'a, str>,
    logprob: f32,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Self>>,
}

impl<'a> Logprob<'a> {
    fn of(token: &'a TokenLogprob) -> Self {
        Self { token: spelling(token), logprob: token.logprob, bytes: &token.piece, top_logprobs: None }
    }
}
