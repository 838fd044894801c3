//! A response's input: the items of the response that it continues, and its own, which may refer to stored ones.

use serde::Deserialize;
use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};
use skein_proto::v1::ToolCall;
use tonic::{Code, Status};

use super::output::{THOUGHT_PREFIX, place_of_item};
use crate::Limits;
use crate::api::within;
use crate::http::conversation::{self, Message};
use crate::http::{Call, Error, Fields, Result};
use crate::responses::Item;

pub(super) struct Input {
    previous_response: Option<String>,
    entries: Vec<Entry>,
}

enum Entry {
    Item(Item),
    /// The id of an item of a stored response's output.
    Reference(String),
}

impl Input {
    pub(super) fn take(fields: &mut Fields, limits: &Limits) -> Result<Self> {
        let previous_response = fields.take("previous_response_id")?;
        if let Some(text) = fields.text("input") {
            let message = to_raw_value(&json!({ "role": "user", "content": text }));
            let message = message.map_err(|error| Status::internal(error.to_string()))?;
            return Ok(Self { previous_response, entries: vec![Entry::Item(message)] });
        }
        let items: Vec<&RawValue> = fields.take("input")?.unwrap_or_default();
        within("the number of input items is", items.len(), limits.max_messages, "max-messages")?;
        let mut entries = Vec::new();
        for (index, item) in items.into_iter().enumerate() {
            entries.extend(entry(item, Fields::new(format!("input[{index}]"), item)?)?);
        }
        Ok(Self { previous_response, entries })
    }

    /// Whether it only names a response, whose answer is over.
    pub(super) fn is_only_previous(&self) -> bool {
        self.previous_response.is_some() && self.entries.is_empty()
    }

    /// The whole conversation. It is bounded as if the client had sent it all.
    pub(super) async fn load(self, call: &Call) -> Result<Vec<Item>> {
        let mut items = Vec::new();
        if let Some(id) = &self.previous_response {
            let (input, output) = load(call, id, "previous_response_not_found", "previous_response_id").await?;
            items = input;
            items.extend(output);
        }
        let mut bytes: usize = items.iter().map(|item| item.get().len()).sum();
        // References to one response's items come together.
        let mut loaded_id = String::new();
        let mut loaded_output = Vec::new();
        for entry in self.entries {
            let item = match entry {
                Entry::Item(item) => item,
                Entry::Reference(id) => {
                    let (response_id, index) = place_of_item(&id).ok_or_else(|| no_item(&id))?;
                    if response_id != loaded_id {
                        (_, loaded_output) = load(call, &response_id, "item_not_found", "input").await?;
                        loaded_id = response_id;
                    }
                    loaded_output.get(index).ok_or_else(|| no_item(&id))?.clone()
                }
            };
            bytes += item.get().len();
            let limit = call.api.config.limits.max_request_bytes;
            within("the conversation's size in bytes is", bytes, limit, "max-request-bytes")?;
            items.push(item);
        }
        Ok(items)
    }
}

/// The items are either the client's, which have been checked, or stored ones.
pub(super) fn messages(items: &[Item]) -> Result<Vec<Message>> {
    let mut messages = Vec::new();
    for item in items {
        messages.extend(message(Fields::new("input".into(), item)?)?);
    }
    Ok(messages)
}

/// Gives nothing for an item that the model is not shown.
fn entry(item: &RawValue, mut fields: Fields) -> Result<Option<Entry>> {
    let is_reference = match fields.peek("type") {
        Some(kind) => kind.get() == r#""item_reference""#,
        None => fields.peek("role").is_none() && fields.peek("id").is_some(),
    };
    if is_reference {
        let id: String = fields.need("id")?;
        return Ok(if id.starts_with(THOUGHT_PREFIX) { None } else { Some(Entry::Reference(id)) });
    }
    Ok(message(fields)?.map(|_| Entry::Item(item.to_owned())))
}

fn message(mut item: Fields) -> Result<Option<Message>> {
    let message = match item.take::<String>("type")?.as_deref() {
        None | Some("message") => {
            let role = conversation::role(&mut item)?;
            Message::new(role, conversation::content(&mut item, "content")?)
        }
        Some("function_call" | "custom_tool_call") => Message::call(ToolCall {
            id: item.text("call_id").unwrap_or_default(),
            name: item.need_text("name")?,
            arguments: conversation::text_or_json(&mut item, "arguments"),
        }),
        Some("function_call_output" | "custom_tool_call_output") => {
            let output = conversation::content(&mut item, "output")?;
            Message::result(item.text("call_id"), output)
        }
        // Another model's thoughts and hosted tools led to its messages, which follow them.
        Some("reasoning" | "mcp_list_tools" | "mcp_approval_request" | "mcp_approval_response") => return Ok(None),
        Some(kind) if kind.ends_with("_call") || kind.ends_with("_call_output") => return Ok(None),
        Some(kind) => return Err(item.error("type", format_args!("is {kind:?}, which is not supported"))),
    };
    Ok(Some(message))
}

/// A stored response's input and its output. `code` and `field` are for the error if there is none.
async fn load(call: &Call, id: &str, code: &'static str, field: &str) -> Result<(Vec<Item>, Vec<Item>)> {
    #[derive(Deserialize)]
    struct Response {
        output: Vec<Item>,
    }
    let stored = match call.api.responses.get(call.caller.identity, id).await {
        Err(status) if status.code() == Code::NotFound => {
            return Err(Error::not_found(code, field, status.message().into()));
        }
        stored => stored?,
    };
    let json = stored.response.get();
    let response = call.api.parse(json.len(), || serde_json::from_str::<Response>(json)).await;
    let response = response.map_err(|error| Status::data_loss(format!("response {id:?} is damaged: {error}")))?;
    Ok((stored.input, response.output))
}

fn no_item(id: &str) -> Error {
    let id: String = id.chars().take(128).collect();
    Error::not_found("item_not_found", "input", format!("no stored response has the item {id:?}"))
}
