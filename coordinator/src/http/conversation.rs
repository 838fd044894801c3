//! The parts of a chat that the dialects share: messages, tools, the choice among them, and thinking.
//!
//! Clients hang their own notes on messages, parts and tools, such as ids and cache marks. The model is shown none of
//! those, so here a field that is not known is passed over.

use std::collections::{HashMap, HashSet};

use serde_json::value::RawValue;
use skein_proto::v1::generate_request::Prompt;
use skein_proto::v1::{Chat, ChatMessage, Effort, GenerateRequest, Role, Tool, ToolCall, ToolChoice};

use super::{Fields, Result};

pub(super) struct Message {
    pub(super) role: Role,
    pub(super) content: String,
    pub(super) calls: Vec<ToolCall>,
    /// The id of the call whose result this is.
    pub(super) result_of: Option<String>,
}

impl Message {
    pub(super) fn new(role: Role, content: String) -> Self {
        Self { role, content, calls: Vec::new(), result_of: None }
    }

    pub(super) fn call(call: ToolCall) -> Self {
        Self { calls: vec![call], ..Self::new(Role::Assistant, String::new()) }
    }

    pub(super) fn result(call_id: Option<String>, content: String) -> Self {
        Self { result_of: call_id, ..Self::new(Role::Tool, content) }
    }
}

/// Makes the chat the request's prompt.
pub(super) fn set_prompt(request: &mut GenerateRequest, mut chat: Chat, messages: Vec<Message>) {
    chat.messages = in_order_of_calls(messages);
    // The start of the user's turn is this format's end of a reply, which other formats mark with a token.
    chat.ignore_end_of_turn = request.ignore_end_of_text;
    request.prompt = Some(Prompt::Chat(chat));
}

/// The model knows a tool's result only by its place. Results whose call is not known stay as they came, at the end.
fn in_order_of_calls(messages: Vec<Message>) -> Vec<ChatMessage> {
    let mut places = HashMap::new();
    let mut placed = Vec::new();
    for (index, Message { role, content, mut calls, result_of }) in messages.into_iter().enumerate() {
        calls.retain(|call| !call.name.is_empty());
        places.extend(calls.iter().enumerate().map(|(place, call)| (call.id.clone(), (index, place))));
        let place = result_of.and_then(|id| places.get(&id).copied()).unwrap_or((usize::MAX, 0));
        placed.push((place, ChatMessage { role: role.into(), content, tool_calls: calls }));
    }
    for results in placed.chunk_by_mut(|(_, a), (_, b)| a.role() == Role::Tool && b.role() == Role::Tool) {
        results.sort_by_key(|(place, _)| *place);
    }
    placed.into_iter().map(|(_, message)| message).collect()
}

pub(super) fn role(fields: &mut Fields) -> Result<Role> {
    match &*fields.need::<String>("role")? {
        "system" | "developer" => Ok(Role::System),
        "user" => Ok(Role::User),
        "assistant" => Ok(Role::Assistant),
        "tool" | "function" => Ok(Role::Tool),
        _ => Err(fields.error("role", "must be system, developer, user, assistant or tool")),
    }
}

/// A field that is text or a list of parts. A tool's result may also be any other JSON.
pub(super) fn content(fields: &mut Fields, name: &str) -> Result<String> {
    let items = fields.peek(name).and_then(|list| serde_json::from_str::<Vec<&RawValue>>(list.get()).ok());
    let Some(items) = items else { return Ok(text_or_json(fields, name)) };
    let mut texts = Vec::new();
    for (index, item) in items.into_iter().enumerate() {
        if let Ok(text) = serde_json::from_str::<Option<String>>(item.get()) {
            texts.extend(text);
            continue;
        }
        let part = Fields::new(format!("{}[{index}]", fields.path_of(name)), item).ok();
        let Some(mut part) = part.filter(|part| part.peek("type").or(part.peek("text")).is_some()) else {
            return Ok(text_or_json(fields, name));
        };
        let kind = part.take::<String>("type")?;
        texts.extend(text_of_part(kind.as_deref().unwrap_or("text"), &mut part)?);
    }
    fields.raw(name);
    Ok(texts.join("\n"))
}

/// Gives nothing for a part that the chat format leaves out.
pub(super) fn text_of_part(kind: &str, part: &mut Fields) -> Result<Option<String>> {
    let mut text = |name| part.peek(name).map(|_| part.need_text(name)).transpose();
    match kind {
        "text" | "input_text" | "output_text" => text("text"),
        "refusal" => text("refusal"),
        // Another model's thoughts and hosted tools led to its words, which follow them.
        "thinking" | "redacted_thinking" | "reasoning" | "server_tool_use" | "mcp_tool_use" => Ok(None),
        _ if kind.ends_with("_tool_result") => Ok(None),
        _ => Err(part.error("type", format_args!("is {kind:?}, but the model reads only text"))),
    }
}

/// The field's text, or else its JSON. It is empty if the field is absent.
pub(super) fn text_or_json(fields: &mut Fields, name: &str) -> String {
    fields.text(name).or_else(|| Some(fields.raw(name)?.get().to_owned())).unwrap_or_default()
}

/// A function as a tool. `schema` is the name of the field that has its parameters.
pub(super) fn tool(mut fields: Fields, schema: &str) -> Result<Tool> {
    // Some languages write an empty object as `[]`.
    let parameters = if fields.begins_with(schema, '{') { text_or_json(&mut fields, schema) } else { String::new() };
    Ok(Tool {
        name: fields.need("name")?,
        description: text_or_json(&mut fields, "description"),
        parameters,
        strict: fields.take("strict")?.unwrap_or(false),
    })
}

/// Takes OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`.
pub(super) fn take_openai_tools(chat: &mut Chat, fields: &mut Fields) -> Result<()> {
    fields.drop_if_empty(&["tool_choice"]);
    chat.tools = fields.each("tools", |fields| tool(function(fields)?, "parameters"))?;
    chat.single_call = fields.take("parallel_tool_calls")? == Some(false);
    if let Some(mode) = fields.text("tool_choice") {
        return set_tool_mode(chat, &mode).ok_or_else(|| fields.error("tool_choice", TOOL_MODES));
    }
    let Some(mut choice) = fields.object("tool_choice")? else { return Ok(()) };
    match choice.take::<String>("type")?.as_deref() {
        None | Some("function") => chat.tool_name = tool_name(&mut choice.object("function")?.unwrap_or(choice))?,
        Some("allowed_tools") => {
            let mut allowed = choice.object("allowed_tools")?.unwrap_or(choice);
            let names = HashSet::<_>::from_iter(allowed.each("tools", |tool| tool_name(&mut function(tool)?))?);
            chat.tools.retain(|tool| names.contains(&tool.name));
            set_tool_mode(chat, &allowed.need::<String>("mode")?).ok_or_else(|| allowed.error("mode", TOOL_MODES))?;
        }
        Some(mode) => set_tool_mode(chat, mode).ok_or_else(|| choice.error("type", only_functions(mode)))?,
    }
    Ok(())
}

pub(super) const TOOL_MODES: &str = "must be auto, none or required, or name a tool";

/// Gives nothing if there is no such mode.
pub(super) fn set_tool_mode(chat: &mut Chat, mode: &str) -> Option<()> {
    chat.set_tool_choice(match mode {
        "auto" => ToolChoice::Unspecified,
        "none" => ToolChoice::None,
        "required" | "any" => ToolChoice::Required,
        _ => return None,
    });
    Some(())
}

pub(super) fn tool_name(fields: &mut Fields) -> Result<String> {
    let name: String = fields.need("name")?;
    if name.is_empty() { Err(fields.error("name", "is empty")) } else { Ok(name) }
}

/// The fields of a function, which chats put under `function` and responses beside `type`.
fn function(mut fields: Fields) -> Result<Fields> {
    match fields.take::<String>("type")?.as_deref() {
        None | Some("function") => Ok(fields.object("function")?.unwrap_or(fields)),
        Some(kind) => Err(fields.error("type", only_functions(kind))),
    }
}

pub(super) fn only_functions(kind: &str) -> String {
    format!("is {kind:?}, but only tools that are the client's own functions are supported")
}

/// Takes every way in which clients turn thinking on or off. A switch that says "off" wins.
pub(super) fn take_thinking(chat: &mut Chat, fields: &mut Fields) -> Result<()> {
    let mut switches = vec![fields.take("think")?, fields.take("enable_thinking")?];
    take_effort(chat, fields, "reasoning_effort")?;
    for name in ["think_budget", "thinking_token_budget"] {
        take_budget(chat, fields, name)?;
    }
    // A template passes over the variables that it does not use.
    if let Some(mut variables) = fields.object("chat_template_kwargs")? {
        switches.extend([variables.take("enable_thinking")?, variables.take("thinking")?]);
        take_effort(chat, &mut variables, "reasoning_effort")?;
    }
    if let Some(mut thinking) = fields.object("thinking")? {
        switches.push(match &*thinking.need::<String>("type")? {
            "enabled" | "adaptive" => Some(true),
            "disabled" => Some(false),
            _ => return Err(thinking.error("type", "must be enabled, adaptive or disabled")),
        });
        take_budget(chat, &mut thinking, "budget_tokens")?;
        thinking.finish(&["display"])?;
    }
    chat.think = switches.contains(&Some(true));
    if switches.contains(&Some(false)) {
        chat.think_budget = Some(0);
    }
    Ok(())
}

pub(super) fn take_effort(chat: &mut Chat, fields: &mut Fields, name: &str) -> Result<()> {
    match fields.take::<String>(name)?.as_deref() {
        None | Some("" | "none" | "minimal") => {}
        Some("low") => chat.set_effort(Effort::Low),
        Some("medium") => chat.set_effort(Effort::Medium),
        Some("high" | "xhigh" | "max") => chat.set_effort(Effort::High),
        Some(_) => return Err(fields.error(name, "must be none, minimal, low, medium, high, xhigh or max")),
    }
    Ok(())
}

/// A negative budget is the same as none.
fn take_budget(chat: &mut Chat, fields: &mut Fields, name: &str) -> Result<()> {
    if let Some(budget) = fields.limit(name, u32::MAX)?.filter(|&budget| budget != u32::MAX) {
        chat.think_budget = Some(budget);
    }
    Ok(())
}
