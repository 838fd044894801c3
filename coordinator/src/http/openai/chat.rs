//! `/v1/chat/completions`.

use std::collections::HashMap;

use axum::response::Response;
use serde_json::{Value, json};
use skein_proto::v1::generate_request::Prompt;
use skein_proto::v1::{
    Chat, ChatMessage, Effort, GenerateStreamResponse as Piece, RankedToken, Role, TokenLogprob, Tool, ToolCall,
    ToolChoice,
};

use super::generation::{self, HARMLESS, spelling};
use super::{Call, Fields, Result};

pub(super) async fn create(call: Call, mut fields: Fields) -> Result<Response> {
    let (mut request, envelope) = generation::request(&call, &mut fields).await?;
    request.prompt = Some(Prompt::Chat(chat(&mut fields)?));
    request.max_tokens = fields.take("max_completion_tokens")?.or(request.max_tokens);
    request.top_logprobs = match (fields.take("logprobs")?, fields.take("top_logprobs")?) {
        (Some(true), count) => count.or(Some(0)),
        (_, None | Some(0)) => None,
        _ => return Err(fields.error("top_logprobs", "needs `logprobs` to be true")),
    };
    fields.only("modalities", ["text"])?;
    fields.only("verbosity", "medium")?;
    fields.finish(HARMLESS)?;

    let (is_stream, is_ranked, mut calls) = (envelope.is_stream, request.top_logprobs.is_some(), HashMap::new());
    let choice = move |piece: &Piece| {
        let is_first = !calls.contains_key(&piece.index);
        let message = message(piece, is_first, is_stream, calls.entry(piece.index).or_default());
        let content = piece.logprobs.iter().filter_map(ranked);
        let logprobs = is_ranked.then(|| json!({ "content": content.collect::<Value>(), "refusal": null }));
        Value::from_iter([(if is_stream { "delta" } else { "message" }, message), ("logprobs", logprobs.into())])
    };
    let object = if is_stream { "chat.completion.chunk" } else { "chat.completion" };
    envelope.respond(("chatcmpl-", object), call.api.generate(call.caller, request).await?, choice).await
}

fn chat(fields: &mut Fields) -> Result<Chat> {
    let mut chat = Chat {
        messages: messages(fields.objects("messages")?)?,
        think: fields.take("think")?.unwrap_or(false),
        think_budget: fields.take("think_budget")?,
        tools: fields.objects("tools")?.into_iter().map(tool).collect::<Result<_>>()?,
        single_call: fields.take("parallel_tool_calls")? == Some(false),
        ..Chat::default()
    };
    chat.set_effort(match fields.take::<String>("reasoning_effort")?.as_deref() {
        None | Some("none" | "minimal") => Effort::Unspecified,
        Some("low") => Effort::Low,
        Some("medium") => Effort::Medium,
        Some("high" | "xhigh" | "max") => Effort::High,
        Some(_) => {
            return Err(fields.error("reasoning_effort", "must be none, minimal, low, medium, high, xhigh or max"));
        }
    });
    chat.set_tool_choice(match fields.text("tool_choice").as_deref() {
        None | Some("auto") => ToolChoice::Unspecified,
        Some("none") => ToolChoice::None,
        Some("required") => ToolChoice::Required,
        Some(_) => return Err(fields.error("tool_choice", "must be auto, none, required or a function")),
    });
    if let Some(choice) = fields.object("tool_choice")? {
        let mut function = function(choice, &[])?;
        chat.tool_name = function.need("name")?;
        if chat.tool_name.is_empty() {
            return Err(function.error("name", "is empty"));
        }
        function.finish(&[])?;
    }
    Ok(chat)
}

/// The model knows a tool's result only by its place, so results are put in the order of their calls.
fn messages(all: Vec<Fields>) -> Result<Vec<ChatMessage>> {
    let (mut messages, mut places) = (Vec::new(), HashMap::new());
    for mut fields in all {
        let role = match &*fields.need::<String>("role")? {
            "system" | "developer" => Role::System,
            "user" => Role::User,
            "assistant" => Role::Assistant,
            "tool" => Role::Tool,
            _ => return Err(fields.error("role", "must be system, developer, user, assistant or tool")),
        };
        let mut content = content(&mut fields)?;
        if let Some(name) = fields.take::<String>("name")?.filter(|_| role != Role::Tool) {
            content = format!("{name}: {content}");
        }
        let tool_calls: Vec<_> = fields.objects("tool_calls")?.into_iter().map(tool_call).collect::<Result<_>>()?;
        places.extend(tool_calls.iter().enumerate().map(|(place, call)| (call.id.clone(), place)));
        let place = fields.take::<String>("tool_call_id")?.map(|id| places.get(&id).copied());
        // The call may also lie in the state that the messages follow.
        if place == Some(None) && !places.is_empty() {
            return Err(fields.error("tool_call_id", "is not the id of an earlier call"));
        }
        // Clients send back the messages that they got. The format leaves earlier thoughts out.
        fields.finish(&["reasoning_content", "reasoning", "annotations", "parsed"])?;
        messages.push((ChatMessage { role: role.into(), content, tool_calls }, place));
    }
    let results = messages.chunk_by_mut(|a, b| a.0.role() == Role::Tool && b.0.role() == Role::Tool);
    results.for_each(|results| results.sort_by_key(|(_, place)| *place));
    Ok(messages.into_iter().map(|(message, _)| message).collect())
}

fn content(fields: &mut Fields) -> Result<String> {
    let part = |mut part: Fields| {
        part.only("type", "text")?;
        let text: String = part.need("text")?;
        part.finish(&["cache_control", "prompt_cache_breakpoint"]).map(|()| text)
    };
    match fields.text("content") {
        Some(text) => Ok(text),
        None => Ok(fields.objects("content")?.into_iter().map(part).collect::<Result<Vec<_>>>()?.join("\n")),
    }
}

fn tool(fields: Fields) -> Result<Tool> {
    let mut function = function(fields, &[])?;
    let tool = Tool {
        name: function.need("name")?,
        description: function.take("description")?.unwrap_or_default(),
        parameters: function.take::<Value>("parameters")?.map(|schema| schema.to_string()).unwrap_or_default(),
        strict: function.take("strict")?.unwrap_or(false),
    };
    function.finish(&[]).map(|()| tool)
}

fn tool_call(mut fields: Fields) -> Result<ToolCall> {
    let (id, mut function) = (fields.take("id")?.unwrap_or_default(), function(fields, &["index"])?);
    let call =
        ToolCall { id, name: function.need("name")?, arguments: function.take("arguments")?.unwrap_or_default() };
    function.finish(&["parsed_arguments"]).map(|()| call)
}

/// The inside of `{"type": "function", "function": {…}}`.
fn function(mut fields: Fields, harmless: &[&str]) -> Result<Fields> {
    fields.only("type", "function")?;
    let function = fields.need_object("function")?;
    fields.finish(harmless).map(|()| function)
}

/// A whole message, or what a piece adds to one. `calls` counts those that were streamed before.
fn message(piece: &Piece, is_first: bool, is_stream: bool, calls: &mut usize) -> Value {
    let mut message =
        if is_first { json!({ "role": "assistant", "content": null, "refusal": null }) } else { json!({}) };
    if !piece.text.is_empty() || (is_first && piece.tool_calls.is_empty()) {
        message["content"] = piece.text.clone().into();
    }
    if !piece.reasoning.is_empty() {
        message["reasoning_content"] = piece.reasoning.clone().into();
    }
    if !piece.tool_calls.is_empty() {
        let entry = |ToolCall { id, name, arguments }: &ToolCall| {
            let mut call =
                json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } });
            if is_stream {
                call["index"] = std::mem::replace(calls, *calls + 1).into();
            }
            call
        };
        message["tool_calls"] = piece.tool_calls.iter().map(entry).collect();
    }
    message
}

/// The end-of-text token is no part of the content.
fn ranked(RankedToken { token, top }: &RankedToken) -> Option<Value> {
    let entry =
        |token: &TokenLogprob| json!({ "token": spelling(token), "logprob": token.logprob, "bytes": token.piece[..] });
    let mut own = entry(token.as_ref().filter(|token| !token.piece.is_empty())?);
    own["top_logprobs"] = top.iter().map(entry).collect();
    Some(own)
}
